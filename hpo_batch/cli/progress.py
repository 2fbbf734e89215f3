"""Progress on standard error: a spinner on a terminal, and plain lines in a log."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from hpo_batch.cli import output
from hpo_batch.errors import HpoBatchWarning


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.hint(record.getMessage())


@contextlib.contextmanager
def working(doing: str, *, details: bool = True) -> Iterator[Callable[[str], None]]:
    """Yields a function that tells the next stage. With ``details``, the prober's log is shown too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_stdout_to_stderr())
        stack.enter_context(_plain_warnings())
        if details:
            stack.enter_context(_relayed(logging.getLogger("hpo_batch.probe")))
        terminal = output.console(stderr=True)
        if not terminal.is_terminal:
            output.hint(doing)
            yield output.hint
            return
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        progress = stack.enter_context(Progress(*columns, console=terminal, transient=True))
        task = progress.add_task(output.printable(doing))
        yield lambda stage: progress.update(task, description=output.printable(stage))


@contextlib.contextmanager
def _relayed(logger: logging.Logger) -> Iterator[None]:
    handler, level, propagates = _Relay(logging.INFO), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # the user's file may set up logging too
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Our warnings need no file and line here, since those would be our own."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, HpoBatchWarning):
            output.hint(f"Warning: {message}")
        else:
            usual(message, category, *place, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What the user's code prints, in this process or a child, must not spoil our JSON."""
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
