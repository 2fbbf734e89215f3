"""Time a call by the clock, and by the CPU time of this process and its workers."""

import time
from typing import Any, NamedTuple

import psutil


class Timed(NamedTuple):
    """On one thread of an idle host the two times agree. Other work on the host lengthens only the first."""

    result: Any
    seconds: float
    cpu_seconds: float


def timed(call, *arguments):
    started, used = time.perf_counter(), _cpu_seconds()
    return Timed(call(*arguments), time.perf_counter() - started, _cpu_seconds() - used)


def _cpu_seconds():
    """A worker's time passes to the fork server when it ends."""
    return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())
