"""Temporary files that a worker can use."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from hpo_batch.errors import tolerating


@contextmanager
def scratch_file() -> Iterator[tuple[IO[bytes], str]]:
    """The open file and its path. On Linux it has no name on disk, so `kill -9` leaves nothing behind."""
    descriptor, name = tempfile.mkstemp(prefix="hpo-batch-")
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    try:
        with open(descriptor, "w+b") as file:
            if os.path.exists(path) and os.path.samefile(path, name) and _is_ours(path):
                os.unlink(name)
            else:
                path = name
            yield file, path
    finally:
        with tolerating(OSError, doing="removing a scratch file"):
            os.unlink(name)


def _is_ours(link: str) -> bool:
    """Once a process has changed its user, its entries in /proc are root's, and closed to its workers."""
    return os.lstat(link).st_uid == os.geteuid()


def scratch_log() -> IO[bytes]:
    """A file for a process's output. It is in memory where it can be, so that a full disk fails no print."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("hpo-batch-log"), "w+b")
    return tempfile.TemporaryFile(prefix="hpo-batch-")
