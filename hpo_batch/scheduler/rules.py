"""From the room on a device to a budget."""

from dataclasses import dataclass, field, replace

from hpo_batch.device.base import Device
from hpo_batch.memory.excess import Excess
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.scheduler.policy import Room
from hpo_batch.units import Budget

# Less than this share of a device is the driver's, or a display's.
_SHARE_WORTH_TELLING = 0.05


@dataclass(frozen=True, kw_only=True)
class BudgetRules:
    """What the caller has settled about a budget.

    Attributes:
        given: The user's budget. Without one, it is all that our trials can share.
        excess: What the study's training holds beyond its workloads.
        ranks: Those that share the device, and its room, equally.
        nccl_bytes: What to leave free for NCCL.
        own_nccl_bytes: So much of what others seem to hold may be this process's NCCL.
    """

    given: Budget | None
    margin: float
    excess: Excess = field(default_factory=Excess)
    ranks: int = 1
    nccl_bytes: int = 0
    own_nccl_bytes: int = 0

    def for_device(self, device: Device, largest_capacity_bytes: int) -> "BudgetRules":
        """Only the largest GPU has to hold the user's budget, and only a GPU's allocator shows an excess."""
        given, capacity_bytes = self.given, device.capacity_bytes()
        if given and capacity_bytes < largest_capacity_bytes:
            given = Budget(min(given.bytes_of(capacity_bytes), capacity_bytes))
        return replace(self, given=given, excess=self.excess if device.has_cache else Excess())

    def budget(self, device: Device, room: Room, held_bytes: int, weight_bytes: int) -> DeviceBudget:
        """The budget for a workload of which `held_bytes` are on the device already."""
        others_bytes = room.others_bytes - min(max(room.others_bytes, 0), self.own_nccl_bytes)
        is_crowded = device.is_crowded(device.capacity_bytes() - others_bytes)
        idle_room_bytes = room.total_bytes + max(others_bytes, 0)
        # With a budget of the user's, what a neighbour takes is waited for.
        room_bytes = idle_room_bytes if self.given and is_crowded else room.total_bytes
        whole_bytes, allowed_bytes = self._within(device, room_bytes, held_bytes, weight_bytes)
        idle_bytes = self._within(device, idle_room_bytes, held_bytes, weight_bytes)[1]
        is_limited_by_others = self.given is None and is_crowded
        worth_telling = max(device.capacity_bytes() * _SHARE_WORTH_TELLING, device.worker_bytes / 2)
        are_others_real = is_limited_by_others or (device.has_cache and others_bytes > worth_telling)
        return DeviceBudget(
            device=device.name,
            whole_bytes=whole_bytes,
            allowed_bytes=allowed_bytes,
            idle_bytes=idle_bytes,
            most_bytes=replace(self, given=None)._within(device, idle_room_bytes, held_bytes, 0)[0],
            training_bytes=self._usable(device, room_bytes, held_bytes) if device.has_context() else 0,
            others_bytes=others_bytes,
            context_bytes=device.worker_bytes,
            margin=self.margin,
            excess=self.excess,
            weight_bytes=weight_bytes,
            caching=device.caching,
            has_cache=device.has_cache,
            is_limited_by_others=is_limited_by_others,
            is_lowered_by_others=are_others_real and allowed_bytes < idle_bytes,
        )

    def _within(
        self, device: Device, total_bytes: int, held_bytes: int, weight_bytes: int
    ) -> tuple[int, int]:
        """The whole budget, and what that allows the workload."""
        whole_bytes = probed_bytes = self._usable(device, total_bytes - device.worker_bytes, held_bytes)
        if self.excess.takes_bytes and device.has_context():
            # No probe holds the excess, so it may take the place of a worker's context.
            whole_bytes = self._usable(device, total_bytes, held_bytes)
        left_bytes = self.excess.left_of(int(whole_bytes * (1 - self.margin)), weight_bytes)
        probed_bytes = max(int(probed_bytes * (1 - self.margin)), 1)
        return whole_bytes, min(left_bytes, probed_bytes, self.excess.most_bytes or left_bytes)

    def _usable(self, device: Device, total_bytes: int, held_bytes: int) -> int:
        room_bytes = max(total_bytes - self.nccl_bytes, 0) // self.ranks
        own_cap_bytes = device.bytes_under_own_cap() + held_bytes
        if self.given is None:
            return device.default_budget(int(min(room_bytes, own_cap_bytes)))
        budget_bytes = device.usable_budget(self.given.bytes_of(device.capacity_bytes()), room_bytes)
        return device.default_budget(int(own_cap_bytes)) if own_cap_bytes < budget_bytes else budget_bytes
