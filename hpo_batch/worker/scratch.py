"""A temporary file that a worker can open."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO


@contextmanager
def scratch_file() -> Iterator[tuple[IO[bytes], str]]:
    """The open file and its path. On Linux it has no name on disk, so `kill -9` leaves nothing behind."""
    descriptor, name = tempfile.mkstemp(prefix="hpo-batch-")
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    try:
        with open(descriptor, "w+b") as file:
            if os.path.exists(path) and os.path.samefile(path, name):
                os.unlink(name)
            else:
                path = name
            yield file, path
    finally:
        with suppress(OSError):
            os.unlink(name)


@contextmanager
def scratch_log() -> Iterator[tuple[IO[bytes], str]]:
    """Like `scratch_file`, for output that we can do without."""
    with ExitStack() as stack:
        try:
            log = stack.enter_context(scratch_file())
        except OSError:
            log = stack.enter_context(open(os.devnull, "r+b")), os.devnull
        yield log
