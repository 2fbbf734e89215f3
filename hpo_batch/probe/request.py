"""What is asked of a prober."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from hpo_batch.memory.excess import Excess
from hpo_batch.records import SPLITS, Remedy

if TYPE_CHECKING:
    from hpo_batch.scheduler.reservations import Owner


@dataclass(frozen=True, kw_only=True)
class Request:
    """The sizes and remedies that the caller accepts, and who asks.

    Attributes:
        sizes: The acceptable batch sizes, ascending. The last is the one wanted. None asks for the limit.
        up_to: The ceiling of that limit. The default follows from the data.
        remedies: What may be done if the wanted size does not fit, in order. With none, `sizes` decides.
        may_lower_validation: Whether the size of `eval_data` may be lowered. If not, it can refuse a trial.
        can_make_room_for_validation: The caller has a way to, and asks again. So a validation size that
            must not be lowered is answered with a size of 0, and not with a refusal.
        trainer_eval_size: A trainer's validation batch size.
        is_for_sampler: A sampler or pruner asks, and has no way to tell the trial which GPU to use.
        is_yes_or_no: Only whether the one size fits is asked: no other is tried, and nothing is reserved.
        is_timed: Whether the speeds of sizes up to the limit are asked for too.
        excess: What the study's training is known to hold beyond its workloads.
        owner: The trial, whose checks share one reservation.
        ranks_on_device: How many of the ranks that check together use this device; 0 for a check alone.
        nccl_bytes: What a live group's NCCL has been measured to take.
        most, most_eval: The largest forward and validation sizes that another rank allows; 0 for any.
        first_option, fewest_blocks: The option and the checkpointed blocks that another rank needs.
    """

    sizes: Sequence[int] | None = None
    up_to: int | None = None
    remedies: tuple[Remedy, ...] = ()
    may_lower_validation: bool = True
    can_make_room_for_validation: bool = False
    trainer_eval_size: int = 0
    is_for_sampler: bool = False
    is_yes_or_no: bool = False
    is_timed: bool = False
    excess: Excess = field(default_factory=Excess)
    owner: "Owner | None" = field(default=None, repr=False, compare=False)
    ranks_on_device: int = 0
    nccl_bytes: int | None = None
    most: int = 0
    most_eval: int = 0
    first_option: int = 0
    fewest_blocks: int = 0

    @property
    def split(self) -> bool:
        return not SPLITS.isdisjoint(self.remedies)

    @property
    def may_split_inexactly(self) -> bool:
        return "inexact_split" in self.remedies

    @property
    def may_checkpoint(self) -> bool:
        return "checkpoint" in self.remedies

    def options(self) -> list["Request"]:
        """A request for each remedy alone, and then for checkpointing together with each of the others."""
        if not (self.sizes and self.remedies):
            return [self]
        options: list[tuple[Remedy, ...]] = [(remedy,) for remedy in self.remedies]
        if self.may_checkpoint:
            options += [("checkpoint", remedy) for remedy in self.remedies if remedy != "checkpoint"]
        return [
            replace(self, remedies=each, sizes=self.sizes if "shrink" in each else self.sizes[-1:])
            for each in options
        ]

    @property
    def empties_cache(self) -> bool:
        """A trainer's adapter empties the cache between training and validation."""
        return self.trainer_eval_size > 0
