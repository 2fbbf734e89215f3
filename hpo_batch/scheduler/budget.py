"""The bytes that one check may use on a device. They do not depend on which of our trials are running."""

from dataclasses import dataclass, field

from hpo_batch.memory.epochs import caps_for
from hpo_batch.memory.excess import Excess
from hpo_batch.units import MIB

_SLACK_BYTES = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class DeviceBudget:
    """What the workload may use, with all that the caller holds on the device counted exactly once.

    Attributes:
        device: Its name, such as ``cuda:0``.
        whole_bytes: The budget, for the workload and its excess.
        allowed_bytes: What that leaves for the workload, less the margin.
        idle_bytes: The same, were there no other people's processes.
        most_bytes: The largest budget that could be given, were the device idle.
        training_bytes: The budget once no worker's context takes room. 0 if that is no more.
        others_bytes: What other people's processes hold.
        context_bytes: What a process holds here outside the budget.
        excess: What the study's training holds beyond a workload with `weight_bytes` of weights.
        caps_training: Whether the training will be held to its reservation.
        is_limited_by_others: Other people hold much of the device, and the budget is what they have left.
        is_lowered_by_others: Other people hold enough for that to be worth telling.
    """

    device: str
    whole_bytes: int
    allowed_bytes: int
    idle_bytes: int = 0
    most_bytes: int = 0
    training_bytes: int = 0
    others_bytes: int = 0
    context_bytes: int = 0
    margin: float = 0.0
    excess: Excess = field(default_factory=Excess)
    weight_bytes: int = 0
    caching: bool = False
    has_cache: bool = False
    caps_training: bool = False
    is_limited_by_others: bool = False
    is_lowered_by_others: bool = False

    def allowed_under(self, budget_bytes: int) -> int:
        """What another budget would leave for the workload, on a device that can give it."""
        return self.excess.left_of(int(budget_bytes * (1 - self.margin)), self.weight_bytes)

    def caps(self) -> list[int]:
        return caps_for(self.allowed_bytes, self.margin, self.context_bytes)

    def with_excess(self, size_bytes: int) -> int:
        """What to reserve for a training that needs so much as it is described."""
        size_bytes += self.excess.bytes_beside(size_bytes, self.weight_bytes)
        return self.whole_bytes if self.excess.is_uncertain else min(size_bytes, self.whole_bytes)

    def is_refused_by_others(self, need_bytes: int) -> bool:
        """Whether a need that this budget refuses would fit if the device were idle."""
        return self.is_limited_by_others and need_bytes <= self.idle_bytes


def with_headroom(peak_bytes: int, share: float = 1.2) -> int:
    """What to reserve on a GPU. Held to its probed peak, a loop can still run out of memory."""
    return int(peak_bytes * share) + _SLACK_BYTES
