"""Say on a terminal what is taking long, in one line that is wiped afterwards."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TextIO

from hpo_batch.errors import tolerating

_QUIET_S = 3.0
_REDRAW_S = 1.0

# What each of the enclosing blocks is doing, outermost first. They share one line.
_enclosing: ContextVar[list[str]] = ContextVar("enclosing")


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that says how far the work has come."""
    parts = _enclosing.get([])
    with ExitStack() as stack:
        stack.callback(_enclosing.reset, _enclosing.set(parts))
        parts.append(doing)
        stack.callback(parts.pop)
        if len(parts) == 1 and is_terminal(sys.stderr):
            done = threading.Event()
            thread = threading.Thread(target=_draw, args=(sys.stderr, parts, done), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
        place = len(parts) - 1
        yield lambda detail: parts.__setitem__(place, f"{doing}, {detail}" if doing else detail)


def is_terminal(stream: TextIO | None) -> bool:
    with tolerating(AttributeError, ValueError, doing="looking for a terminal"):  # it is replaced, or closed
        return stream is not None and stream.isatty()
    return False


def _draw(stream: TextIO, parts: list[str], done: threading.Event) -> None:
    """The cursor waits at the line's start, so that a warning is written over the line and not after it."""
    started, line = time.monotonic(), ""
    with tolerating(OSError, ValueError, doing="showing progress"):
        while not done.wait(_REDRAW_S if line else _QUIET_S):
            width = shutil.get_terminal_size().columns - 1
            line = f"hpo-batch: {', '.join(parts)} ({time.monotonic() - started:.0f} s)".ljust(width)[:width]
            stream.write(f"\r{line}\r")
            stream.flush()
        if line:
            stream.write(f"\r{' ' * len(line)}\r")
            stream.flush()
