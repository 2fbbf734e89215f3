"""What is asked of a prober, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from hpo_batch.memory.excess import Excess
from hpo_batch.probe.plan import Plan
from hpo_batch.records import Environment, Limit
from hpo_batch.scheduler.budget import Answer, Share
from hpo_batch.scheduler.reservations import Owner
from hpo_batch.store.exchange import ProbeReport


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is asked of a prober.

    Attributes:
        sizes: The acceptable batch sizes, ascending. The last is the one wanted. None asks for the limit.
        up_to: The ceiling of that limit. The default follows from the data.
        split: Whether the wanted size may be trained in micro-batches.
        may_split_inexactly: Whether it may, although that changes the loss.
        can_make_room_for_validation: The caller has a way to, and asks again. So a validation size that
            must not be lowered is answered with a size of 0, and not with a refusal.
        may_lower_validation: Whether the size of `eval_data` may be lowered. If not, it can refuse a trial.
        trainer_eval_size: A trainer's validation batch size. Its adapter empties the cache around validation.
        is_for_sampler: A sampler or pruner asks, and has no way to tell the trial which GPU to use.
        excess: What the study's training is known to hold beyond its workloads.
        owner: The trial, whose checks share one reservation.
        ranks_on_device: How many of the ranks that check together use this device; 0 for a check alone.
        nccl_bytes: What a live group's NCCL has been measured to take.
        most, most_eval: The largest forward and validation sizes that another rank allows; 0 for any.
    """

    sizes: Sequence[int] | None = None
    up_to: int | None = None
    split: bool = False
    may_split_inexactly: bool = False
    can_make_room_for_validation: bool = False
    may_lower_validation: bool = True
    trainer_eval_size: int = 0
    is_for_sampler: bool = False
    excess: Excess = field(default_factory=Excess)
    owner: Owner | None = field(default=None, repr=False, compare=False)
    ranks_on_device: int = 0
    nccl_bytes: int | None = None
    most: int = 0
    most_eval: int = 0


@dataclass(frozen=True, kw_only=True)
class Decision:
    """A prober's answer.

    Attributes:
        plan: None when the batch is too big, or when only the limit was asked for.
        micro_batch_size: The samples in one forward pass; 0 exactly when too big.
        need_bytes: At the smallest size that would be accepted; over the budget exactly when too big.
        peak_bytes: What the training will take.
        tensor_bytes: The part of that which its tensors take at their peak.
        reserved_bytes: What to reserve for it, before the study's excess.
        cap_bytes: What it is held to, if that is less than the budget; else 0.
        held_bytes: The part of the training's tensors that is on the device already.
        lower_eval_size: The validation size, if it is lower than the one wanted; else 0.
        inexact_split: Why the split is not the same training as the whole batch; empty if it is.
        share: Its reservation, if it has one.
        is_fact: False if the bound came from a worker that crashed, hung or was killed.
        late_oom: What to store if the plan runs out of memory after all.
    """

    outcome: Literal["fits", "shrunk", "split", "too_big"]
    plan: Plan | None = None
    micro_batch_size: int = 0
    limit: Limit
    need_bytes: int
    wanted_bytes: int
    device: str
    peak_bytes: int = 0
    tensor_bytes: int = 0
    reserved_bytes: int = 0
    cap_bytes: int = 0
    held_bytes: int = 0
    share: Share | None = None
    lowers_validation: bool = False
    lower_eval_size: int = 0
    inexact_split: str = ""
    message: str = ""
    is_fact: bool
    environment: Environment
    late_oom: ProbeReport | None = field(default=None, repr=False)

    @property
    def constraint(self) -> float:
        return math.log(max(self.need_bytes, 1) / self.limit.budget_bytes)

    def answer(self, request: Request) -> Answer:
        """What the scheduler must know of it."""
        parts = self.limit.breakdown
        return Answer(
            signature=self.limit.signature,
            size=self.micro_batch_size,
            smallest_size=request.sizes[0] if request.sizes and not request.split else 1,
            is_lowered=self.outcome != "fits" or self.lowers_validation,
            need_bytes=0 if self.limit.bound == "kernel" else self.need_bytes,
            peak_bytes=self.peak_bytes,
            wanted_bytes=self.reserved_bytes,
            kept_bytes=parts.weights + parts.gradients + parts.optimizer,
        )
