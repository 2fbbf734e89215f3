"""The bytes that one call may use on a device. They do not depend on which of our trials are running."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from hpo_batch.device.base import Device
from hpo_batch.device.reservation import Grant, Reservation, Room
from hpo_batch.device.storages import parked_on_host
from hpo_batch.errors import DeviceBusy
from hpo_batch.memory.epochs import caps_for
from hpo_batch.memory.excess import Excess
from hpo_batch.units import MIB, Budget, format_bytes

# Partly filled segments strand a few MiB in any process. More is worth a collection, or moving the model.
_STRANDED_BYTES_WORTH_FREEING = 64 * MIB
# An attempt reserves this much over its prediction. One that runs out of it is run again with all.
_ATTEMPT_HEADROOM, _ATTEMPT_SLACK_BYTES = 1.5, 128 * MIB
# Less than this share of a device is the driver's, or a display's.
_SHARE_WORTH_TELLING = 0.05


class BudgetChanged(DeviceBusy):
    """While a call waited, the room that its budget was made for changed. It is placed again."""


@dataclass(eq=False)
class DeviceBudget:
    """What the workload may use, with all that the caller holds on the device counted exactly once.

    Attributes:
        given: The user's budget. Without one, it is all that our trials can share.
        is_inline: Whether attempts run in this process, which then needs no further context.
        excess: What the study's training holds beyond a workload with `weight_bytes` of weights.
        ranks: Those that share the device, and its room, equally.
        nccl_bytes: What to leave free for NCCL.
        whole_bytes: The budget, for the workload and its excess.
        allowed_bytes: What that leaves for the workload, less the margin.
        idle_bytes: The same, were there no other people's processes.
    """

    device: Device
    reservation: Reservation
    given: Budget | None
    margin: float
    timeout_s: float
    is_inline: bool = False
    excess: Excess = field(default_factory=Excess)
    weight_bytes: int = 0
    ranks: int = 1
    nccl_bytes: int = 0
    room: Room = field(init=False)
    whole_bytes: int = 0
    allowed_bytes: int = 0
    idle_bytes: int = 0

    def measure(self, room: Room | None = None) -> None:
        self.room = room = room or self.reservation.room(self.device)
        self.whole_bytes = self._whole_within(room.total_bytes)
        self.allowed_bytes = self._allowed_within(room.total_bytes)
        self.idle_bytes = self._allowed_within(room.total_bytes + max(room.others_bytes, 0))

    @property
    def is_squeezed(self) -> bool:
        """Whether the budget is what happened to be left, and other people hold much of the device."""
        return self.given is None and self._is_crowded(self.room.others_bytes)

    @property
    def is_lowered_by_others(self) -> bool:
        worth_telling = max(self.device.capacity_bytes() * _SHARE_WORTH_TELLING, self.device.worker_bytes / 2)
        is_real = self.is_squeezed or (self.device.has_cache and self.room.others_bytes > worth_telling)
        return is_real and self.allowed_bytes < self.idle_bytes

    def is_refused_by_others(self, need_bytes: int) -> bool:
        """Whether a need that this budget refuses would fit if the device were idle."""
        return self.is_squeezed and need_bytes <= self.idle_bytes

    @property
    def most_bytes(self) -> int:
        """The largest budget that could be given, were the GPU idle."""
        idle_bytes = self.room.total_bytes + max(self.room.others_bytes, 0)
        return replace(self, given=None)._whole_within(idle_bytes)

    def allowed_under(self, budget_bytes: int) -> int:
        """What another budget would leave for the workload, on a device that can give it."""
        return self.excess.left_of(int(budget_bytes * (1 - self.margin)), self.weight_bytes)

    def caps(self) -> list[int]:
        return caps_for(self.allowed_bytes, self.margin, self.device.worker_bytes)

    def with_excess(self, size_bytes: int) -> int:
        """What to reserve for a training that needs so much as it is described."""
        size_bytes += self.excess.bytes_beside(size_bytes, self.weight_bytes)
        return self.whole_bytes if self.excess.is_uncertain else min(size_bytes, self.whole_bytes)

    def acquire(self, least_bytes: int, most_bytes: int, *, in_worker: bool) -> Grant:
        """Wait for our own trials for as long as they run, and for other people's processes for a while."""
        for _ in self.reservation.tries([self.device]):
            grant = self.reservation.acquire({self.device: most_bytes}, in_worker=in_worker)
            # The host's memory ebbs and flows, so there a budget stands for as long as it can be had.
            is_short = grant.size_bytes < (most_bytes if self.device.worker_bytes else least_bytes)
            if is_short and self._whole_within(grant.room.total_bytes) < self.whole_bytes:
                raise BudgetChanged
            if grant.size_bytes >= least_bytes:
                return grant
        raise self.busy(least_bytes, grant.size_bytes)

    def acquire_for_attempt(self, need_bytes: int, is_sure: bool) -> int:
        """Wait for an attempt's bytes, and return its cap."""
        least_bytes = min(need_bytes, self.allowed_bytes)
        most_bytes = min(int(need_bytes * _ATTEMPT_HEADROOM) + _ATTEMPT_SLACK_BYTES, self.allowed_bytes)
        if not self.device.worker_bytes:
            self.acquire(least_bytes, least_bytes, in_worker=not self.is_inline)
            return self.allowed_bytes
        most_bytes = most_bytes if is_sure else self.allowed_bytes
        # Its training will want the margin too, and a later trial that took it would go first.
        claimed_bytes = self.whole_bytes if most_bytes == self.allowed_bytes else most_bytes
        grant = self.acquire(least_bytes, claimed_bytes, in_worker=not self.is_inline)
        return most_bytes if grant.size_bytes >= most_bytes else self.allowed_bytes

    @contextmanager
    def making_way(self) -> Iterator[None]:
        """What the caller holds waits on the host, unless there is room for it beside the worker's copy."""
        held_bytes = self.reservation.held_bytes(self.device)
        has_room = not held_bytes or self.reservation.extend(self.device, held_bytes)
        with parked_on_host(() if has_room else self.reservation.held):
            self.device.release_cache()
            yield

    def busy(self, need_bytes: int, left_bytes: int) -> DeviceBusy:
        need, left = format_bytes(need_bytes or self.device.worker_bytes), format_bytes(max(left_bytes, 0))
        return DeviceBusy(
            f"{self.device.name} is busy: this needs {need}, and after {self.reservation.wait_s:g} s other "
            f"processes leave only {left}. End them, or use another device."
        )

    def free_stranded_memory(self) -> None:
        """A model that is built after a trial is cut from that trial's segments, and so keeps them all."""
        device = self.device
        device.release_workspaces()
        if device.stranded_bytes() > _STRANDED_BYTES_WORTH_FREEING:
            gc.collect()
            device.release_cache()
        if device.stranded_bytes() > _STRANDED_BYTES_WORTH_FREEING:
            with parked_on_host(self.reservation.held):
                device.release_cache()

    def _budget_within(self, total_bytes: int) -> int:
        device = self.device
        room_bytes = max(total_bytes - device.worker_bytes - self.nccl_bytes, 0) // self.ranks
        own_cap_bytes = device.bytes_under_own_cap() + self.reservation.held_bytes(device)
        if self.given is None:
            return device.default_budget(int(min(room_bytes, own_cap_bytes)))
        others_bytes = self.room.total_bytes + self.room.others_bytes - total_bytes
        if self._is_crowded(others_bytes):  # what a neighbour takes is waited for
            room_bytes += others_bytes
        budget_bytes = device.usable_budget(self.given.bytes_of(device.capacity_bytes()), room_bytes)
        return device.default_budget(int(own_cap_bytes)) if own_cap_bytes < budget_bytes else budget_bytes

    def _whole_within(self, total_bytes: int) -> int:
        """No probe holds the excess, so it may take the place of a worker's context."""
        has_spare_context = self.excess != Excess() and self.device.has_context()
        return self._budget_within(total_bytes + (self.device.worker_bytes if has_spare_context else 0))

    def _allowed_within(self, total_bytes: int) -> int:
        left_bytes = self.allowed_under(self._whole_within(total_bytes))
        probed_bytes = max(int(self._budget_within(total_bytes) * (1 - self.margin)), 1)
        return min(left_bytes, probed_bytes, self.excess.most_bytes or left_bytes)

    def _is_crowded(self, others_bytes: int) -> bool:
        return self.device.is_crowded(self.device.capacity_bytes() - others_bytes)
