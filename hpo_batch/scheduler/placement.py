"""One check's device, budget and bytes. This is all that the probe sees of the scheduler."""

import gc
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from hpo_batch.decision import Decision, Share
from hpo_batch.device.base import Device
from hpo_batch.device.storages import parked_on_host
from hpo_batch.errors import DeviceBusy
from hpo_batch.scheduler import ledger, monitor, pool, reservations
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.scheduler.policy import Entry, Room
from hpo_batch.scheduler.reservations import BYTES_WORTH_FREEING, Hold, Owner
from hpo_batch.scheduler.rules import BudgetRules
from hpo_batch.scheduler.waiting import Taken, Waiter
from hpo_batch.units import MIB, format_bytes

# A GPU other than the largest is tried if the size asked for is predicted to leave this much of it.
_SHARE_THAT_SURELY_FITS = 0.97
# An attempt holds this much over its prediction. One that runs out of it is run again with all.
_ATTEMPT_HEADROOM, _ATTEMPT_SLACK_BYTES = 1.5, 128 * MIB


class Placement:
    """Only the largest GPU may lower or refuse a batch, so the answer is the same whichever is free.

    Args:
        held: The caller's storages that the workload uses, and that may wait on the host.
        stop_worker: Ends the check's worker process. Its next call must start another.
        is_inline: Whether attempts run in this process, which then needs no further context.
        is_rank: Whether other ranks hold their GPUs while this check waits.
        owner: The trial, if there is one.
        trains: Whether a plan's bytes are going to be reserved.
        caps: Whether its training is held to them.

    Attributes:
        has_choice: Whether a prediction of the need would help :meth:`choose`.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        rules: BudgetRules,
        *,
        held: Sequence[torch.UntypedStorage],
        stop_worker: Callable[[], None],
        timeout_s: float,
        is_inline: bool = False,
        is_rank: bool = False,
        owner: Owner | None = None,
        trains: bool = False,
        caps: bool = False,
    ) -> None:
        largest_bytes = max(device.capacity_bytes() for device in devices)
        self._devices = {device.name: device for device in devices}
        self._rules = {device.name: rules.for_device(device, largest_bytes) for device in devices}
        self.is_inline, self._owner, self._caps = is_inline, owner, caps
        self.trains, self.has_choice = trains, trains and len(devices) > 1
        self._timeout_s = timeout_s
        entry = Entry(id=uuid.uuid4().hex, process="", group="", since=time.monotonic(), is_alone=caps)
        self._waiter, self._closing = Waiter(entry, held, stop_worker, timeout_s, is_rank), ExitStack()
        self._budgets: dict[str, DeviceBudget] = {}
        self._rooms: dict[str, Room] = {}
        self._too_small: set[str] = set()
        self._weight_bytes = 0
        self._has_drained = self._has_grown = False
        # A trial's later checks first try the room of its first, since training needs no worker's context.
        self._earlier_rooms = dict(owner.rooms) if owner else {}
        self._has_trained = False  # this workload has, at a size that the check would accept

    def __enter__(self) -> "Placement":
        with ExitStack() as stack:
            if self._owner:
                stack.enter_context(self._owner.checking)
            ledger.join()
            group, is_under_way = reservations.begin_check(self._owner, self.trains)
            is_pinned = pool.begin_check(self.trains) or is_under_way
            monitor.check_begins(self._devices.values())
            stack.callback(monitor.check_ends)
            stack.callback(self._waiter.close)
            with ledger.editing() as own:
                # The line is waiting for a trial that is under way, so its further checks go first.
                entry, label = self._waiter.entry, self._owner.label if self._owner else ""
                since = 0.0 if is_under_way else entry.since
                self._waiter.entry = replace(
                    entry, process=own.id, group=group, since=since, label=label, is_pinned=is_pinned
                )
            for device in self._devices.values():
                _free_stranded_memory(device, self._waiter.held)
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @property
    def timeout_s(self) -> float:
        """For waits on a lease. In a pool its holder may be waiting for this process's context."""
        return 0.0 if pool.has_context() else self._timeout_s

    def device(self, budget: DeviceBudget) -> Device:
        return self._devices[budget.device]

    def choose(self, need_bytes: int = 0, wanted_bytes: int = 0, weight_bytes: int = 0) -> DeviceBudget:
        """Choose a device, wait for room to trace on it, and measure its budget.

        Args:
            need_bytes: What the size asked for is predicted to need, once that is known.
            wanted_bytes: What its training would reserve. The device is one that has that much now.
            weight_bytes: The model's, if the study's excess depends on them.
        """
        self._weight_bytes = weight_bytes or self._weight_bytes
        while True:
            if not (usable := self._usable()):
                self._wait_for_others(next(iter(self._budgets.values())), 0)
                continue
            largest = self._largest(usable)
            wanted = {
                self.device(budget): budget.with_excess(wanted_bytes)
                if wanted_bytes
                else self._waiter.held_bytes(self.device(budget))
                for budget in (usable if self.has_choice else largest[:1])
                if budget in largest or need_bytes <= budget.allowed_bytes * _SHARE_THAT_SURELY_FITS
            }
            if not largest[0].context_bytes:  # then a trace takes no memory
                return largest[0]
            taken = self._waiter.take(wanted, in_worker=not self.is_inline)
            if taken.size_bytes >= 0:
                return self._measure(taken.device, taken.room)

    def hold(self, budget: DeviceBudget, need_bytes: int, is_sure: bool) -> int | None:
        """Wait for an attempt's bytes, and return its cap; None if the room has shrunk below the budget.

        Args:
            is_sure: Whether to hold little more than the need. Only a pass counts under such a cap.
        """
        if self.has_context_grown(budget):
            return None
        least_bytes = min(need_bytes, budget.allowed_bytes)
        if not budget.context_bytes:
            return budget.allowed_bytes if self._take(budget, least_bytes, least_bytes) else None
        cap_bytes = int(need_bytes * _ATTEMPT_HEADROOM) + _ATTEMPT_SLACK_BYTES
        is_all = not is_sure or cap_bytes >= budget.allowed_bytes
        # Its training will want the margin too, and a later trial that took it would go first.
        if not (taken := self._take(budget, least_bytes, budget.whole_bytes if is_all else cap_bytes)):
            return None
        return budget.allowed_bytes if is_all or taken.size_bytes < cap_bytes else cap_bytes

    def hold_alone(self, budget: DeviceBudget, need_bytes: int) -> int | None:
        """Wait until no other trial runs on the device. Our own reservation is given up meanwhile.

        Returns how many of its contexts are then ours, the worker's too; None if the room has shrunk.
        """
        device = self.device(budget)
        if not self._take(budget, min(need_bytes, budget.allowed_bytes), device.capacity_bytes()):
            return None
        with ledger.editing():
            others = ledger.processes()[1:]
        waiting = sum(bool(each.entries and each.resident_bytes.get(device.identity())) for each in others)
        return waiting + 1 + (device.has_context() and not self.is_inline)

    @contextmanager
    def making_way(self, budget: DeviceBudget) -> Iterator[None]:
        """What the caller holds waits on the host, unless there is room for it beside the worker's copy."""
        device = self.device(budget)
        held_bytes = self._waiter.held_bytes(device)
        has_room = not held_bytes or self._waiter.take_more(device, held_bytes)
        with parked_on_host(() if has_room else self._waiter.held):
            device.release_cache()
            yield

    def step_aside(self, budget: DeviceBudget) -> None:
        """Give up the bytes while waiting for something else. Then :meth:`come_back` or :meth:`choose`."""
        self._waiter.step_aside([self.device(budget)], parks=True)

    def come_back(self, budget: DeviceBudget) -> bool:
        """Wait for room to trace on the same device. Returns False if the room has shrunk."""
        return self._take(budget, 0, self._waiter.parked_bytes) is not None

    def has_context_grown(self, budget: DeviceBudget) -> bool:
        """Whether a worker has measured a larger context than the budget leaves room for."""
        return self.device(budget).worker_bytes > budget.context_bytes

    def is_final(self, budget: DeviceBudget, decision: Decision) -> bool:
        """Whether an answer stands. If not, :meth:`choose` again, since another budget may do better."""
        if self.has_context_grown(budget):
            return False
        if not decision.is_lowered:
            return True
        largest = self._largest(list(self._budgets.values()))
        if all(budget.device != each.device for each in largest) or (
            not decision.candidate and budget.allowed_bytes < largest[0].allowed_bytes
        ):
            self._too_small.add(budget.device)
            return False
        if decision.candidate or decision.limit.bound == "kernel":
            return True
        for each in self._budgets.values():
            if each.is_refused_by_others(decision.need_bytes):
                self._wait_for_others(each, decision.need_bytes)
                return False
        trained_size = (
            self._owner.sizes.get((budget.device, decision.limit.signature), 0) if self._owner else 0
        )
        if self._owner and trained_size >= decision.smallest_size and not self._has_trained:
            # What is in the way is the trial's own, and most likely the model that this one replaces.
            self._has_trained, self._earlier_rooms = True, dict(self._owner.rooms)
            return False
        return True

    def reserve(self, budget: DeviceBudget, decision: Decision, model: object) -> Share | None:
        """Wait for a training's bytes, and keep them. Returns None if the room has changed meanwhile."""
        device, size_bytes = self.device(budget), budget.with_excess(decision.reserved_bytes)
        parts = decision.limit.breakdown
        hold = Hold(
            owner=self._owner,
            group=self._waiter.entry.group,
            device=device,
            size_bytes=size_bytes,
            kept_bytes=parts.weights + parts.gradients + parts.optimizer,
            model=reservations.weak(model),
            caps=self._caps,
        )
        shared_bytes = reservations.bytes_with(hold)
        least_bytes = 0 if self._has_trained else min(decision.peak_bytes, size_bytes)
        most_bytes = least_bytes if budget.device in self._earlier_rooms else size_bytes
        if not (taken := self._take(budget, least_bytes, most_bytes, training_bytes=shared_bytes)):
            return None
        if decision.is_lowered and budget.context_bytes and not self._has_grown:
            self._has_grown = True  # the contexts and neighbours that we could only guess are known now
            if self._budget(device, taken.room).allowed_bytes > budget.allowed_bytes:
                return None
        held_bytes = self._waiter.held_bytes(device)
        beside_bytes = max(device.resident_bytes() - device.worker_bytes - held_bytes, 0)
        is_capped = reservations.add(hold, self._waiter.entry, beside_bytes)
        if self._owner:
            self._owner.rooms.setdefault(device.name, self._rooms[device.name])
            key = (device.name, decision.limit.signature)
            self._owner.sizes[key] = max(self._owner.sizes.get(key, 0), decision.micro_batch_size)
        cap_bytes = taken.size_bytes if is_capped and taken.size_bytes < budget.whole_bytes else 0
        own_bytes = min(reservations.trials_bytes(hold), taken.size_bytes)
        reserved_bytes = min(device.worker_bytes + beside_bytes + own_bytes, device.capacity_bytes())
        pool.report("training", device.name, reserved_bytes)
        return Share(
            token=hold.token,
            device_id=device.identity(),
            reserved_bytes=reserved_bytes,
            cap_bytes=cap_bytes,
            held_bytes=held_bytes,
            waited_s=self._waiter.waited_s,
        )

    def crowded_device(self, budget: DeviceBudget) -> DeviceBudget | None:
        """The device that would allow more than this budget, were it not for other people's processes."""
        best = max(self._budgets.values(), key=lambda each: each.idle_bytes)
        return best if best.is_lowered_by_others and best.idle_bytes > budget.allowed_bytes else None

    def _take(
        self, budget: DeviceBudget, least_bytes: int, most_bytes: int, training_bytes: int | None = None
    ) -> Taken | None:
        """Wait for our own trials for as long as they run, and for other people's processes for a while."""
        device, in_worker = self.device(budget), not self.is_inline and training_bytes is None
        while True:
            taken = self._waiter.take({device: training_bytes or most_bytes}, in_worker=in_worker)
            # The host's memory ebbs and flows, so there a budget stands for as long as it can be had.
            is_short = taken.size_bytes < (most_bytes if budget.context_bytes else least_bytes)
            if is_short and self._budget(device, taken.room).whole_bytes < budget.whole_bytes:
                self._earlier_rooms.pop(budget.device, None)
                return None
            if taken.size_bytes >= least_bytes:
                return taken
            if not self._waiter.pause_for_others(device, taken.room.others_bytes):
                raise self._busy(device, least_bytes, taken.size_bytes)

    def _budget(self, device: Device, room: Room) -> DeviceBudget:
        held_bytes = self._waiter.held_bytes(device)
        budget = self._rules[device.name].budget(device, room, held_bytes, self._weight_bytes)
        return replace(budget, caps_training=self._caps)

    def _measure(self, device: Device, room: Room) -> DeviceBudget:
        budget = self._budget(device, room)
        if (earlier := self._earlier_rooms.get(device.name)) and earlier.total_bytes > room.total_bytes:
            before = self._budget(device, earlier)
            training_bytes = room.total_bytes - (0 if device.has_context() else device.worker_bytes)
            if self._has_trained or before.whole_bytes * (1 - before.margin) <= training_bytes:
                budget = before
        self._budgets[device.name], self._rooms[device.name] = budget, room
        return budget

    def _usable(self) -> list[DeviceBudget]:
        """Those of the devices with room for a context at least, whichever of our trials are running."""
        measured = [self._measure(device, self._waiter.room(device)) for device in self._devices.values()]
        usable = [each for each in measured if self._rooms[each.device].total_bytes > each.context_bytes]
        largest = self._largest(usable)[:1] if usable else []
        return [each for each in usable if each.device not in self._too_small or each in largest]

    def _largest(self, budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
        """The one with the largest budget, and then its like, which differ only by our workers' contexts."""
        best, *others = sorted(budgets, key=lambda budget: -budget.allowed_bytes)
        capacity_bytes = self.device(best).capacity_bytes()
        return [best] + [
            other
            for other in others
            if other.allowed_bytes == best.allowed_bytes
            or (self.device(other).capacity_bytes() == capacity_bytes and not other.is_lowered_by_others)
        ]

    def _wait_for_others(self, budget: DeviceBudget, need_bytes: int) -> None:
        device = self.device(budget)
        if not self._has_drained:  # they may have left, which shows only between our trials
            self._has_drained = True
            self._waiter.take({device: device.capacity_bytes()}, in_worker=True)
            self._waiter.step_aside([device], parks=False)
        elif not self._waiter.pause_for_others(device, budget.others_bytes):
            left_bytes = budget.allowed_bytes if need_bytes else self._rooms[budget.device].total_bytes
            raise self._busy(device, need_bytes, left_bytes)
        self._too_small.clear()

    def _busy(self, device: Device, need_bytes: int, left_bytes: int) -> DeviceBusy:
        need, left = format_bytes(need_bytes or device.worker_bytes), format_bytes(max(left_bytes, 0))
        return DeviceBusy(
            f"{device.name} is busy: this needs {need}, and after {self._waiter.patience_s:g} s other "
            f"processes leave only {left}. End them, or use another device."
        )


def _free_stranded_memory(device: Device, held: Sequence[torch.UntypedStorage]) -> None:
    """A model that is built after a trial is cut from that trial's segments, and so keeps them all."""
    device.release_workspaces()
    if device.stranded_bytes() > BYTES_WORTH_FREEING:
        gc.collect()
        device.release_cache()
    if device.stranded_bytes() > BYTES_WORTH_FREEING:
        with parked_on_host(held):
            device.release_cache()
