"""Whether a process is dead, stopped or idle."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from hpo_batch.scheduler import policy
from hpo_batch.scheduler.policy import Process

if sys.platform != "win32":
    import fcntl

# Loggers and a notebook's kernel use a little of a core all the time, and now and then a burst.
_IDLE_SHARE_OF_A_CORE, _IDLE_BURST_S = 0.03, 0.1
# To find a process's children means to read all of the host's processes.
_CHILDREN_INTERVAL_S = 5.0

_own_work_s = 0.0


def mark_alive(file: IO[bytes]) -> None:
    """Lock a file for as long as this process lives. Other containers see that, though not its pid."""
    if sys.platform != "win32":
        fcntl.lockf(file, fcntl.LOCK_EX)  # unlike `flock`, a forked data loader does not keep it


def is_dead(process: Process, marked: Path) -> bool:
    if sys.platform == "win32":
        return _status(process) is None
    try:
        with marked.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except FileNotFoundError:
        return _status(process) is None
    return True


def is_stopped(process: Process, now: float) -> bool:
    """Ctrl-Z shows at once. A frozen job, or a process in another container, shows by its silence."""
    status = _status(process)
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return True
    # A long call that keeps the GIL is silent too.
    return (
        bool(process.entries) and now - process.heartbeat > policy.IDLE_S and status != psutil.STATUS_RUNNING
    )


def _status(process: Process) -> str | None:
    with suppress(psutil.Error):
        found = psutil.Process(process.pid)
        if abs(found.create_time() - process.created) < 2:  # the kernel's boot time is not exact
            return str(found.status())
    return None


@contextmanager
def own_work() -> Iterator[None]:
    """The CPU time of the scheduler's own polling is no sign that anything trains."""
    global _own_work_s
    started = time.thread_time()
    try:
        yield
    finally:
        _own_work_s += time.thread_time() - started


class IdleClock:
    """For how long this process and its children have allocated nothing, and used next to no CPU time."""

    def __init__(self) -> None:
        self._active = self._read = self._children_read = time.monotonic()
        self._cpu_s, self._burst_s = time.process_time() - _own_work_s, 0.0
        self._children_cpu_s: dict[int, float] = {}
        self._allocations = 0

    def idle_s(self, allocations: int, workers: Collection[int]) -> float:
        """Read the clock.

        Args:
            allocations: How many this process has made on its devices so far.
            workers: The pids of processes that check for themselves. Such a child may be waiting for us.
        """
        now, cpu_s = time.monotonic(), time.process_time() - _own_work_s
        self._burst_s += cpu_s - self._cpu_s - _IDLE_SHARE_OF_A_CORE * (now - self._read)
        is_active = self._burst_s > _IDLE_BURST_S or allocations != self._allocations
        if is_active or self._are_children_active(now, workers):
            self._active, self._burst_s = now, 0.0
        self._read, self._cpu_s, self._allocations = now, cpu_s, allocations
        self._burst_s = max(self._burst_s, 0.0)
        return now - self._active

    def _are_children_active(self, now: float, workers: Collection[int]) -> bool:
        if (elapsed_s := now - self._children_read) < min(_CHILDREN_INTERVAL_S, policy.IDLE_S / 3):
            return False
        before, self._children_cpu_s, self._children_read = self._children_cpu_s, {}, now
        excluded = set(workers)
        for child in psutil.Process().children(recursive=True):  # parents come first
            with suppress(psutil.Error):
                if child.pid in excluded or child.ppid() in excluded:
                    excluded.add(child.pid)
                else:
                    self._children_cpu_s[child.pid] = sum(child.cpu_times()[:2])
        used_s = sum(cpu_s - before.get(pid, 0.0) for pid, cpu_s in self._children_cpu_s.items())
        return used_s > _IDLE_SHARE_OF_A_CORE * elapsed_s + _IDLE_BURST_S
