"""Share a host's devices between our workers: each waits for its bytes in order, and none is given twice."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from hpo_batch.device import training
from hpo_batch.device.base import Device
from hpo_batch.device.locks import Claim, Worker, locked_workers, withdraw
from hpo_batch.device.storages import parked_on_host
from hpo_batch.errors import DeviceBusy
from hpo_batch.units import format_bytes

logger = logging.getLogger("hpo_batch.probe")

LONGEST_WAIT_FOR_OTHERS_S = 60
_POLL_S, _LONGEST_PAUSE_S = 0.1, 2.0
_WAIT_WORTH_TELLING_S = 1


class Room(NamedTuple):
    """A device's memory, whichever of our trials are running.

    Attributes:
        total_bytes: What our trials can share: the capacity less our workers' contexts and `others_bytes`.
        others_bytes: What other people's processes hold.
        free_bytes: What nobody holds now, with what the call itself holds.
    """

    total_bytes: int
    others_bytes: int
    free_bytes: int


class Grant(NamedTuple):
    device: Device
    size_bytes: int  # besides a context
    room: Room


class Reservation:
    """One call's bytes. They grow from a tracer's context to an attempt's, and may pass to the training.

    A call that must wait first gives up all that it holds, so no two wait for each other.

    Args:
        held: The caller's storages that the reservation covers, and that may wait on the host.
        vacate: Ends the call's workers.
        is_alone: Whether the training needs a GPU that no other thread of this process uses.
        is_rank: Whether other ranks hold their bytes while this call waits, so that it may not wait for ever.
    """

    def __init__(
        self,
        held: Sequence[torch.UntypedStorage],
        vacate: Callable[[], None],
        timeout_s: float,
        is_alone: bool = False,
        is_rank: bool = False,
    ) -> None:
        self.held, self._vacate, self._is_alone, self._is_rank = held, vacate, is_alone, is_rank
        self._timeout_s, self.wait_s = timeout_s, min(timeout_s, LONGEST_WAIT_FOR_OTHERS_S)
        self._claim = Claim(time.monotonic_ns(), threading.get_ident())
        self._has_worker = self._has_told = self._has_waited = False
        self.nccl_bytes = 0  # so much of what others seem to hold may be this process's NCCL
        self._parking, self.parked_bytes = ExitStack(), 0

    def close(self) -> None:
        with self._parking:
            withdraw(self._claim)

    def room(self, device: Device) -> Room:
        with locked_workers() as workers:
            return self._measure(workers, device)

    def held_bytes(self, device: Device) -> int:
        return sum(storage.nbytes() for storage in self.held if device.holds(storage))

    def acquire(self, wanted: Mapping[Device, int], *, in_worker: bool, is_trace: bool = False) -> Grant:
        """Wait for so many bytes on any one of the devices, or for all that our trials can share there.

        Args:
            in_worker: Whether they are for a worker process, which needs a context besides.
            is_trace: Whether the call has yet to find out what it needs.
        """
        started = last_blocked = time.monotonic()
        is_waiting = False
        if not in_worker:
            self._end_worker()
        while True:
            is_overdue = time.monotonic() - last_blocked > self.wait_s
            with locked_workers() as workers:
                grant, blockers = self._try(workers, wanted, in_worker, is_trace, is_overdue)
                self._claim.keeps_place = grant is not None and is_trace and self._has_waited
            if grant:
                self._has_worker = in_worker
                self._parking.close()
                self.parked_bytes = 0
                return grant
            if not is_waiting or (blockers and self._claim.size_bytes):
                self._give_up(wanted, parks=bool(blockers))
                is_waiting = self._has_waited = True
                continue
            if self._is_rank and time.monotonic() - started > self._timeout_s and blockers:
                raise DeviceBusy(
                    f"{_names(wanted)} is reserved by another trial or rank. A rank waits no longer than the "
                    f"prober's timeout of {self._timeout_s:g} s, since the other ranks hold their GPUs."
                )
            if not all(training.has_no_known_end(claim) for _, claim in blockers):
                last_blocked = time.monotonic()
            elif is_overdue:
                raise DeviceBusy(
                    f"{_names(wanted)} is reserved by another thread, whose check had no trial that ends. "
                    "Let that thread end, or run its training in a study."
                )
            if not self._has_told and time.monotonic() - started > _WAIT_WORTH_TELLING_S:
                self._has_told = True
                logger.warning(_waiting_message(wanted, blockers))
            training.release_finished()
            time.sleep(_POLL_S)

    def extend(self, device: Device, size_bytes: int) -> bool:
        """Take so many bytes more, if that needs no wait."""
        with locked_workers() as workers:
            room, total_bytes = self._measure(workers, device), self._claim.size_bytes + size_bytes
            if self._blockers(workers, device, room, total_bytes) or total_bytes > room.free_bytes:
                return False
            self._claim.size_bytes = total_bytes
            return True

    def step_aside(self, devices: Collection[Device], *, parks: bool) -> None:
        """Leave the bytes to others until the next `acquire`, which has the same place in line."""
        self._give_up(devices, parks=parks)
        withdraw(self._claim)

    def tries(self, devices: Collection[Device]) -> Iterator[None]:
        """Yields at once, and again after ever longer pauses, for as long as we wait for other people."""
        yield
        give_up, pause_s = time.monotonic() + self.wait_s, _POLL_S
        while time.monotonic() < give_up:
            self.step_aside(devices, parks=False)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            yield

    def pass_on(self) -> Claim:
        """The bytes, which no longer end with this call."""
        claim, self._claim = self._claim, Claim(self._claim.since_ns, self._claim.thread)
        return claim

    def _try(
        self,
        workers: list[Worker],
        wanted: Mapping[Device, int],
        in_worker: bool,
        is_trace: bool,
        is_overdue: bool,
    ) -> tuple[Grant | None, list[tuple[Worker, Claim]]]:
        """Take the bytes on the best device that has them. Else get in line, and say behind whom."""
        claim, own, blockers = self._claim, workers[0], []
        claim.waits_for = {}
        if claim not in own.claims:
            own.claims.append(claim)
        for device in sorted(wanted, key=lambda device: self._preference(workers, device)):
            name, room = device.identity(), self._measure(workers, device, is_overdue)
            context_bytes = 0 if not in_worker and device.has_context() else device.worker_bytes
            size_bytes = max(min(wanted[device] + context_bytes, room.total_bytes), 0)
            if self._is_alone and (threads := self._threads_ahead(own, device)):
                claim.waits_for[name] = 0  # which holds up no other process
                blockers += threads
                continue
            ahead = self._blockers(workers, device, room, size_bytes, is_trace)
            if not ahead and size_bytes <= room.free_bytes:
                claim.device, claim.size_bytes, claim.waits_for = name, size_bytes, {}
                if not in_worker and size_bytes > context_bytes > 0:  # it stays when the trial is over
                    own.resident_bytes[name] = own.resident_bytes.get(name, 0) + context_bytes
                    claim.size_bytes -= context_bytes
                return Grant(device, size_bytes - context_bytes, room), []
            claim.waits_for[name] = size_bytes
            blockers += ahead or self._holders(workers, device)
        return None, blockers

    def _blockers(
        self, workers: list[Worker], device: Device, room: Room, size_bytes: int, is_trace: bool = False
    ) -> list[tuple[Worker, Claim]]:
        """The claims that hold the bytes, or that were waiting for them first."""
        name, own = device.identity(), self._claim
        holders, earlier = self._holders(workers, device), []
        if own.device != name or size_bytes > own.size_bytes:
            earlier = [pair for pair in self._rivals(workers) if pair[1].since_ns < own.since_ns]
        waiting = [pair for pair in earlier if name in pair[1].waits_for]
        taken = [claim.size_bytes for _, claim in holders] + [claim.waits_for[name] for _, claim in waiting]
        if sum(taken) + size_bytes > room.total_bytes:
            return holders + waiting
        return [pair for pair in earlier if pair[1].keeps_place and pair[1].device == name and not is_trace]

    def _threads_ahead(self, own: Worker, device: Device) -> list[tuple[Worker, Claim]]:
        """The threads of this process that use the device, or were waiting for it first."""
        waiting = [pair for pair in self._rivals([own]) if device.identity() in pair[1].waits_for]
        earlier = [pair for pair in waiting if pair[1].since_ns < self._claim.since_ns]
        return self._holders([own], device) + (earlier if self._claim.device != device.identity() else [])

    def _measure(self, workers: list[Worker], device: Device, is_overdue: bool = False) -> Room:
        """What is in use beside our running trials cannot be told from theirs, so it is remembered.

        Nor is it believed at once that others hold more: one of ours may be building its next model.
        """
        name, own, capacity_bytes = device.identity(), workers[0], device.capacity_bytes()
        held_bytes, has_worker = self.held_bytes(device), self._has_worker and self._claim.device == name
        if device.worker_bytes and not self._holders(workers[:1], device):
            own.resident_bytes[name] = device.resident_bytes() - held_bytes
        usable_bytes = capacity_bytes - sum(worker.resident_bytes.get(name, 0) for worker in workers)
        free_bytes = device.free_bytes() + held_bytes
        known = [worker.others[name] for worker in workers if name in worker.others]
        measured_ns, others_bytes = max(known, default=[0, 0])
        are_all_here = all(worker.claims for worker in workers[1:] if name in worker.resident_bytes)
        if self._holders(workers, device) or (has_worker and device.worker_bytes):
            others_bytes = min(others_bytes, capacity_bytes - free_bytes)
        elif usable_bytes - free_bytes <= others_bytes or are_all_here or is_overdue or not known:
            measured_ns, others_bytes = time.monotonic_ns(), usable_bytes - free_bytes
        own.others[name] = [measured_ns, others_bytes]
        total_bytes = usable_bytes - others_bytes
        others_bytes -= min(max(others_bytes, 0), self.nccl_bytes)
        return Room(total_bytes, others_bytes, free_bytes + device.worker_bytes * has_worker)

    def _preference(self, workers: list[Worker], device: Device) -> tuple[bool, bool, int, int]:
        """Stay where we are, since a context never leaves. Else take the least busy, then the smallest."""
        is_current = self._claim.device == device.identity()
        load = len(self._holders(workers, device))
        return not device.has_context(), not is_current, load, device.capacity_bytes()

    def _holders(self, workers: list[Worker], device: Device) -> list[tuple[Worker, Claim]]:
        name = device.identity()
        return [pair for pair in self._rivals(workers) if pair[1].device == name and pair[1].size_bytes]

    def _rivals(self, workers: list[Worker]) -> list[tuple[Worker, Claim]]:
        """All claims but this thread's: its training stands still while it probes."""
        return [
            (worker, claim)
            for worker in workers
            for claim in worker.claims
            if worker is not workers[0] or claim.thread != self._claim.thread
        ]

    def _end_worker(self) -> None:
        self._vacate()
        self._has_worker = False

    def _give_up(self, devices: Collection[Device], *, parks: bool) -> None:
        self._end_worker()
        training.release()
        if any(device.has_context() for device in devices):
            gc.collect()  # the last trial's model may lie in a reference cycle
        if parks:
            self.parked_bytes += sum(storage.nbytes() for storage in self.held)
            self._parking.enter_context(parked_on_host([s for s in self.held if s.nbytes()]))
        self._claim.device, self._claim.size_bytes = "", 0
        for device in devices:
            device.release_workspaces()
            if held_bytes := self.held_bytes(device):
                self._claim.device, self._claim.size_bytes = device.identity(), held_bytes


def _names(devices: Mapping[Device, int]) -> str:
    return " or ".join(device.name for device in devices)


def _waiting_message(wanted: Mapping[Device, int], blockers: list[tuple[Worker, Claim]]) -> str:
    device = next(iter(wanted))
    size = format_bytes(wanted[device] or device.worker_bytes)
    pids = ", ".join(map(str, sorted({worker.pid for worker, _ in blockers})))
    behind = f"behind the trials of process {pids}" if pids else "which another process holds"
    return f"hpo-batch is waiting for {size} on {_names(wanted)}, {behind}."
