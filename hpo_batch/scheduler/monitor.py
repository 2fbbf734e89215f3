"""A thread that runs while this process has entries. It sends the heartbeat, and ends idle reservations."""

import atexit
import gc
import os
import threading
import time
from collections.abc import Iterable

from hpo_batch.device.base import Device
from hpo_batch.errors import tolerating
from hpo_batch.scheduler import ledger, liveness, policy, reservations

_INTERVAL_S = 1.0


class _Monitor:
    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}
        self.checks = 0
        self.thread: threading.Thread | None = None
        self.exiting = threading.Event()

    def run(self) -> None:
        clock = liveness.IdleClock()
        try:
            while not self.exiting.wait(_INTERVAL_S):
                with liveness.own_work():
                    if not self._look(clock):
                        return
        finally:
            if self.thread is threading.current_thread():
                self.thread = None

    def stop(self) -> None:
        """A daemon thread that is inside torch when Python exits can abort the process."""
        self.exiting.set()
        if thread := self.thread:
            thread.join(_INTERVAL_S)

    def _look(self, clock: liveness.IdleClock) -> bool:
        """Returns whether there is still something to watch."""
        with ledger.editing() as own:
            own.heartbeat = now = time.monotonic()
            processes, devices = ledger.processes(), list(self.devices.values())
            entries = policy.live_entries(processes)
            allocations = sum(device.allocation_count() for device in devices)
            idle_s = clock.idle_s(allocations, [process.pid for process in processes[1:]])
            if not (self.checks or reservations.holds()):
                gpus = [device for device in devices if device.has_context()]
                if idle_s:
                    _empty_caches(gpus)
                if idle_s or not gpus or now - own.last_active > policy.BETWEEN_TRIALS_S:
                    self.thread, self.devices = None, {}
                    return False
            for check in list(own.entries.values()):
                if not check.is_training and policy.has_lapsed(check, idle_s, entries):
                    del own.entries[check.id]
            held = [(hold, own.entries.get(hold.key)) for hold in reservations.holds()]
        for hold, entry in held:
            if entry and policy.is_waited_for(entry, entries):
                if hold.owner.is_over() if hold.owner else hold.is_open_ended and not hold.thread.is_alive():
                    reservations.release([hold])
                elif policy.has_lapsed(entry, idle_s, entries):
                    reservations.lapse(hold)
        return True


_monitor = _Monitor()


def check_begins(devices: Iterable[Device]) -> None:
    with ledger.editing():
        _monitor.checks += 1
        _monitor.devices |= {device.name: device for device in devices}
        if _monitor.thread is None:
            _monitor.thread = threading.Thread(target=_monitor.run, name="hpo-batch-scheduler", daemon=True)
            _monitor.thread.start()


def check_ends() -> None:
    with ledger.editing():
        _monitor.checks -= 1


def _empty_caches(gpus: list[Device]) -> None:
    """The exception that ends a trial keeps its tensors for a moment after its reservation has ended."""
    with tolerating(RuntimeError, doing="emptying the cache"):
        if any(gpu.resident_bytes() > gpu.worker_bytes + reservations.BYTES_WORTH_FREEING for gpu in gpus):
            gc.collect()
            for gpu in gpus:
                gpu.release_cache()


def _start_afresh() -> None:
    global _monitor
    _monitor = _Monitor()


atexit.register(lambda: _monitor.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
