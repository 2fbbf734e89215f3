"""Every error and warning that the package raises."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of all of our errors."""


class UsageError(Error, ValueError, TypeError):
    """An argument or a setting cannot be used. The message names the cause and the fix."""


class WorkloadError(Error):
    """The user's model, data, loss or optimizer is at fault. The message holds its traceback."""


class InvalidWorkload(WorkloadError, UsageError):
    """A workload cannot be probed as it is written. The message names the cause and the fix."""


class WorkerLost(WorkloadError):
    """The process that ran the step crashed, was killed or ran out of time, and left no result."""


class WorkerNotStarted(Error):
    """The process that runs steps could not be started."""


class DoesNotFit(Error):
    """No acceptable batch size fits the budget, and there is no trial to prune."""


class DeviceBusy(Error):
    """Others held the memory for longer than we wait. This says nothing about the model."""


class StoreError(Error):
    """A query, import or removal failed. A probe never raises it: it warns and goes on."""


class HpoBatchWarning(UserWarning):
    """The category of all of our warnings."""


@contextmanager
def tolerating(*kinds: type[Exception], doing: str) -> Iterator[None]:
    """Like ``contextlib.suppress``, with a debug line in the log."""
    try:
        yield
    except kinds as error:
        logging.getLogger("hpo_batch").debug("Ignored while %s: %r", doing, error)


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in our code the cause was found."""
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    ours = ("hpo_batch", "tenacity", "contextlib")
    level = next((depth for depth, package in enumerate(packages, 1) if package not in ours), 2)
    warnings.warn(message, HpoBatchWarning, stacklevel=level)
