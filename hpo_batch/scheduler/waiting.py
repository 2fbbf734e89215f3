"""One check's place in line. Its bytes grow from a tracer's context to those of the training."""

import gc
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.storages import parked_on_host
from hpo_batch.errors import DeviceBusy
from hpo_batch.scheduler import ledger, liveness, policy, pool
from hpo_batch.scheduler.policy import Entry, Process, Room
from hpo_batch.units import format_bytes

logger = logging.getLogger("hpo_batch.probe")

LONGEST_WAIT_FOR_OTHERS_S = 60
_POLL_S, _LONGEST_PAUSE_S = 0.1, 2.0
_WAIT_WORTH_TELLING_S, _MOST_NAMED = 1, 3
# The driver frees the memory of a process that has died only after a moment.
_TEARDOWN_S = 3.0

# The processes that a warning has named. Workers that take turns would otherwise warn in every trial.
_named: set[str] = set()


class Taken(NamedTuple):
    device: Device
    size_bytes: int  # besides a context; negative if there is no room even for that
    room: Room


class Waiter:
    """A check that must wait first gives up all that it holds, so that no two wait for each other.

    Args:
        held: The caller's storages that the entry covers, and that may wait on the host.
        stop_worker: Ends the check's worker process, and so frees its context.
        is_rank: Whether other ranks hold their bytes meanwhile, so that it may not wait for ever.
    """

    def __init__(
        self,
        entry: Entry,
        held: Sequence[torch.UntypedStorage],
        stop_worker: Callable[[], None],
        timeout_s: float,
        is_rank: bool,
    ) -> None:
        self.entry, self.held, self._stop_worker = entry, held, stop_worker
        self._timeout_s, self._is_rank = timeout_s, is_rank
        self.patience_s = min(timeout_s, LONGEST_WAIT_FOR_OTHERS_S)
        self._parking, self.parked_bytes = ExitStack(), 0
        self.waited_s = 0.0
        self._has_worker = self._has_told = False
        self._last_blocked, self._gives_up, self._pause_s = -math.inf, math.inf, _POLL_S

    def close(self) -> None:
        with self._parking:
            try:
                self._stop_worker()
            finally:
                with ledger.editing() as own:
                    own.entries.pop(self.entry.id, None)
                    own.last_active = time.monotonic()

    def held_bytes(self, device: Device) -> int:
        return sum(storage.nbytes() for storage in self.held if device.holds(storage))

    def room(self, device: Device) -> Room:
        with ledger.editing():
            return self._measure(device)[0]

    def take(self, wanted: Mapping[Device, int], *, in_worker: bool) -> Taken:
        """Wait for so many bytes on any one of the devices, or for all that our trials can share there.

        Args:
            in_worker: Whether they are for a worker process, which needs a context besides.
        """
        started, is_waiting = time.monotonic(), False
        if not in_worker:
            self._end_worker(wanted)
        self.entry = replace(self.entry, in_worker=in_worker, has_context=pool.has_context())
        while True:
            waited_s = time.monotonic() - started
            with liveness.own_work(), ledger.editing():
                taken, blockers = self._try(wanted, in_worker, is_overdue=waited_s > self.patience_s)
            if taken:
                self._has_worker, self.parked_bytes = in_worker, 0
                self._gives_up += waited_s
                self.waited_s += waited_s if is_waiting else 0.0
                self._parking.close()
                pool.report("checking")
                return taken
            pool.report("waiting")
            if self.entry.needs_contexts:
                pool.ask_for_contexts(self.entry)
            if not is_waiting or (blockers and self.entry.size_bytes):
                self._give_up(wanted, parks=bool(blockers))
                is_waiting = True
                continue
            if blockers:
                self._last_blocked = time.monotonic()
            if blockers and self._is_rank and waited_s > self._timeout_s:
                raise DeviceBusy(
                    f"{_names(wanted)} is reserved by another trial or rank. A rank waits no longer than the "
                    f"prober's timeout of {self._timeout_s:g} s, since the other ranks hold their GPUs."
                )
            if blockers and waited_s > _WAIT_WORTH_TELLING_S and not self._has_told:
                self._tell(wanted, blockers)
            time.sleep(_POLL_S)

    def take_more(self, device: Device, size_bytes: int) -> bool:
        """Take so many bytes more, if that needs no wait."""
        with ledger.editing():
            size_bytes += self.entry.size_bytes + self.entry.context_bytes
            room, entries = self._measure(device)
            return not self._blockers(device, size_bytes, room, entries) and self._claim(
                device, size_bytes, self.entry.context_bytes, room
            )

    def step_aside(self, devices: Collection[Device], *, parks: bool) -> None:
        """Leave the bytes to others until the next :meth:`take`, which has the same place in line."""
        self._give_up(devices, parks=parks)
        with ledger.editing() as own:
            own.entries.pop(self.entry.id, None)

    def pause_for_others(self, device: Device, others_bytes: int) -> bool:
        """Give other people's processes a moment to leave. Returns False once they have had long enough."""
        self._gives_up = min(self._gives_up, time.monotonic() + self.patience_s)
        if time.monotonic() >= self._gives_up:
            return False
        if self._pause_s > _WAIT_WORTH_TELLING_S and not self._has_told:
            self._has_told = True
            logger.warning(
                f"hpo-batch is waiting up to {self.patience_s:g} s for {device.name}, of which processes "
                f"that run no trial hold {format_bytes(max(others_bytes, 0))}."
            )
        self.step_aside([device], parks=False)
        time.sleep(self._pause_s)
        self.waited_s += self._pause_s
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return True

    def _try(
        self, wanted: Mapping[Device, int], in_worker: bool, is_overdue: bool
    ) -> tuple[Taken | None, list[Entry]]:
        """Take the bytes on the best device that has them. Else get in line, and say behind whom."""
        wants, out_of_reach, blockers = {}, {}, []
        measured = {device: self._measure(device) for device in wanted}
        for device in sorted(wanted, key=lambda device: self._preference(device, measured[device][1])):
            (room, entries), name = measured[device], device.identity()
            context_bytes = device.worker_bytes if in_worker or not device.has_context() else 0
            size_bytes = max(min(wanted[device] + context_bytes, room.total_bytes), 0)
            if room.yielding_bytes and size_bytes > room.present_bytes:
                out_of_reach[name] = size_bytes
                continue
            ahead = self._blockers(device, size_bytes, room, entries)
            lasting_bytes = 0 if in_worker else min(context_bytes, size_bytes)
            if not ahead and self._claim(device, size_bytes, lasting_bytes, room):
                return Taken(device, size_bytes - context_bytes, room), []
            # If the bytes are ours by right and yet not free, only a pause in our trials shows who has them.
            wants[name] = room.present_bytes if is_overdue and not ahead else size_bytes
            blockers += ahead or policy.holders(self.entry, name, entries)
        self._update(wants=wants or out_of_reach, needs_contexts=not wants)
        return None, blockers if wants else [self.entry]

    def _claim(self, device: Device, size_bytes: int, context_bytes: int, room: Room) -> bool:
        """Publish that the bytes are ours, and take that back if another process has just done the same."""
        if size_bytes > min(room.free_bytes, max(room.present_bytes, 0)):
            return False
        before, name = self.entry, device.identity()
        claimed = {"size_bytes": size_bytes - context_bytes, "context_bytes": context_bytes}
        self._update(device=name, wants={}, needs_contexts=False, **claimed)
        if not self._blockers(device, size_bytes, *self._measure(device)):
            return True
        self.entry = before
        self._update()
        return False

    def _blockers(self, device: Device, size_bytes: int, room: Room, entries: list[Entry]) -> list[Entry]:
        return policy.blockers(self.entry, device.identity(), size_bytes, room.present_bytes, entries)

    def _measure(self, device: Device) -> tuple[Room, list[Entry]]:
        """What others hold cannot be told from our trials' memory, so it is measured while none runs."""
        name, capacity_bytes, held_bytes = device.identity(), device.capacity_bytes(), self.held_bytes(device)
        free_bytes = device.free_bytes() + held_bytes
        own, *rest = processes = ledger.processes()
        entries, now = policy.live_entries(processes), time.monotonic()
        holders = policy.holders(self.entry, name, entries)
        if device.worker_bytes and not any(holder.process == own.id for holder in holders):
            own.resident_bytes[name] = device.resident_bytes() - held_bytes
        usable_bytes = capacity_bytes - policy.resident_bytes(self.entry, name, processes)
        worker_bytes = device.worker_bytes if self._has_worker and self.entry.device == name else 0
        known = [tuple(process.others[name]) for process in processes if name in process.others]
        when, others_bytes = max(known, default=(0.0, 0))
        is_settled = policy.is_settled(name, rest, now) and now - self._last_blocked > _TEARDOWN_S
        if holders or worker_bytes:
            others_bytes = min(others_bytes, capacity_bytes - free_bytes)
        elif is_settled or not known or usable_bytes - free_bytes <= others_bytes or not device.worker_bytes:
            when, others_bytes = now, usable_bytes - free_bytes
        own.others[name] = (when, int(others_bytes))
        left_bytes = policy.left_behind_bytes(name, device.worker_bytes, rest, now)
        yielding_bytes = policy.yielding_bytes(self.entry, name, own.pool, rest)
        yielding_bytes += pool.leftover_bytes(device, self.entry)
        total_bytes = int(usable_bytes - others_bytes + yielding_bytes)
        room = Room(total_bytes, int(others_bytes + left_bytes), free_bytes + worker_bytes, yielding_bytes)
        return room, entries

    def _preference(self, device: Device, entries: list[Entry]) -> tuple[bool, bool, bool, int, int]:
        """Stay where we are, since a context never leaves. Else take the least busy, then the smallest."""
        name, entry = device.identity(), self.entry
        is_reserved = any(
            each.is_training and (each.group, each.device) == (entry.group, name) for each in entries
        )
        load = len(policy.holders(entry, name, entries))
        return not is_reserved, not device.has_context(), entry.device != name, load, device.capacity_bytes()

    def _update(self, **changes: Any) -> None:
        with ledger.editing() as own:
            own.entries[self.entry.id] = self.entry = replace(self.entry, **changes)

    def _end_worker(self, devices: Collection[Device]) -> None:
        if any(device.worker_bytes for device in devices):
            self._stop_worker()
        self._has_worker = False

    def _give_up(self, devices: Collection[Device], *, parks: bool) -> None:
        self._end_worker(devices)
        if any(device.has_context() for device in devices):
            gc.collect()  # the last trial's model may lie in a reference cycle
        if parks:
            self.parked_bytes += sum(storage.nbytes() for storage in self.held)
            self._parking.enter_context(parked_on_host([each for each in self.held if each.nbytes()]))
        name, size_bytes = "", 0
        for device in devices:
            device.release_workspaces()
            if held_bytes := self.held_bytes(device):
                name, size_bytes = device.identity(), held_bytes
        self._update(device=name, size_bytes=size_bytes, context_bytes=0)

    def _tell(self, wanted: Mapping[Device, int], blockers: list[Entry]) -> None:
        self._has_told, device = True, next(iter(wanted))
        with ledger.editing() as own:
            whom = _behind(blockers, processes := ledger.processes())
        # To wait for each other is what a pool's workers are meant to do.
        _named.update(process.id for process in processes if own.pool and process.pool == own.pool)
        is_news = _named.isdisjoint(blocker.process for blocker in blockers)
        _named.update(blocker.process for blocker in blockers)
        size = format_bytes(wanted[device] or device.worker_bytes)
        message = f"hpo-batch is waiting for {size} on {_names(wanted)}, behind {whom}."
        logger.log(logging.WARNING if is_news else logging.INFO, message)


def _names(devices: Collection[Device]) -> str:
    return " or ".join(device.name for device in devices)


def _behind(blockers: list[Entry], processes: list[Process]) -> str:
    pids = {process.id: process.pid for process in processes}
    names = (f"{each.label or 'a check'} in process {pids.get(each.process, '?')}" for each in blockers)
    listed = list(dict.fromkeys(names))
    more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + more
