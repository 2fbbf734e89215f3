"""Progress on standard error: one line on a terminal, and plain lines in a log."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from hpo_batch.cli import output
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.formatting import printable
from hpo_batch.patching import patched
from hpo_batch.progress import is_terminal, progress


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.hint(record.getMessage())


@contextlib.contextmanager
def working(doing: str, *, details: bool = True) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the next stage. With ``details``, a log also gets the prober's lines."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_stdout_to_stderr())
        stack.enter_context(_plain_warnings())
        if is_terminal(sys.stderr):
            show = stack.enter_context(progress(""))
            show(printable(doing))
            yield lambda stage: show(printable(stage))
            return
        if details:
            stack.enter_context(_logged_to_stderr(logging.getLogger("hpo_batch.probe")))
        output.hint(doing)
        yield output.hint


@contextlib.contextmanager
def _logged_to_stderr(logger: logging.Logger) -> Iterator[None]:
    handler, level, propagates = _StderrHandler(logging.INFO), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # the user's file may set up logging too
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


def _plain_warnings() -> contextlib.AbstractContextManager[None]:
    """Show our warnings without a file and a line, which here would be our own."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, HpoBatchWarning):
            output.hint(f"Warning: {message}")
        else:
            usual(message, category, *place, **more)

    return patched(warnings, "showwarning", show)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Divert what the user's code prints, in this process or a child, so that our JSON stays clean."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
