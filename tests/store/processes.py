"""Runs test code in forked processes, as root or not."""

import multiprocessing
import os
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

FORK = multiprocessing.get_context("fork")
UNNAMED_USER = 54321


def spawn(target, *args):
    process = FORK.Process(target=target, args=args, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def leave_root():
    """Root ignores permissions, so become a user who has no name and no home."""
    if os.geteuid() == 0:
        os.setgid(UNNAMED_USER)
        os.setuid(UNNAMED_USER)


@contextmanager
def public_folder():
    with tempfile.TemporaryDirectory(prefix="hpo-batch-test-") as name:
        os.chmod(name, 0o777)
        yield Path(name)


def until(condition, patience_s=60):
    give_up = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
