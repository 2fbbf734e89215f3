"""Say on a terminal what is taking long, in one line that is wiped afterwards."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from hpo_batch.errors import tolerating

_QUIET_S = 3.0
_REDRAW_S = 1.0

# The command has a spinner of its own.
is_shown = True


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that says how far the work has come."""
    stream, details = sys.stderr, [""]

    def update(detail: str) -> None:
        details[0] = f", {detail}"

    if not (is_shown and _is_terminal(stream)):
        yield update
        return
    done = threading.Event()
    thread = threading.Thread(target=_draw, args=(stream, lambda: doing + details[0], done), daemon=True)
    thread.start()
    try:
        yield update
    finally:
        done.set()
        thread.join()


def _is_terminal(stream: TextIO | None) -> bool:
    with tolerating(AttributeError, ValueError, doing="looking for a terminal"):  # it is replaced, or closed
        return stream is not None and stream.isatty()
    return False


def _draw(stream: TextIO, text: Callable[[], str], done: threading.Event) -> None:
    """The cursor waits at the line's start, so that a warning is written over the line and not after it."""
    started, line = time.monotonic(), ""
    with tolerating(OSError, ValueError, doing="showing progress"):
        while not done.wait(_REDRAW_S if line else _QUIET_S):
            width = shutil.get_terminal_size().columns - 1
            line = f"hpo-batch: {text()} ({time.monotonic() - started:.0f} s)".ljust(width)[:width]
            stream.write(f"\r{line}\r")
            stream.flush()
        if line:
            stream.write(f"\r{' ' * len(line)}\r")
            stream.flush()
