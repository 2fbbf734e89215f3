"""The answer to a request. A `Plan`, a `Limit`, a trial's attributes and the store's rows are views of it."""

import math
from dataclasses import dataclass, field
from typing import Literal

from hpo_batch.records import Candidate, Description, Environment, Limit, Observation, Origin
from hpo_batch.speeds import Speeds


@dataclass(frozen=True, kw_only=True)
class Share:
    """A plan's reservation.

    Attributes:
        token: What `reservations.release_plan` takes.
        device_id: The same in every process of the host: a GPU's UUID, or ``cpu``.
        reserved_bytes: All that the trial takes of the device.
        cap_bytes: What the training is held to, if that is less than the budget; else 0.
        held_bytes: The part of the training's tensors that is on the device already.
        waited_s: How long the check has waited for memory.
    """

    token: str
    device_id: str
    reserved_bytes: int
    cap_bytes: int
    held_bytes: int
    waited_s: float


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The answer to a request. It holds no model, so keeping it takes no memory from training.

    Attributes:
        candidate: How to train. None exactly when the outcome is "too_big".
        limit: What was found for whole batches, with no checkpointing.
        option: The index of the request's option that gave the candidate.
        asked_batch: The size that was wanted.
        smallest_size: The fewest samples in a forward pass that the request allows.
        may_checkpoint_more: Whether the request allows more blocks to be checkpointed than are.
        need_bytes: At that size. It is over the budget exactly when too big.
        wanted_bytes: At `asked_batch`, whole.
        peak_bytes: What the training will take.
        tensor_bytes: The part of that which its tensors take at their peak.
        workspace_bytes: The most that a kernel takes on top of that where it finds room.
        reserved_bytes: What to reserve for it, before the study's excess.
        lowers_validation: Whether more memory would give validation a larger size.
        lower_eval_size: The validation size, if it is lower than the user's own; else 0.
        is_summed: The loss is a sum over samples, so micro-batches add up with no weights.
        inexact_split: Why the split is not the same training as the whole batch; empty if it is.
        is_fact: False if the bound came from a worker that crashed, hung or was killed.
        origin: The trial that asked.
        late_oom: What to store if the training runs out of memory after all.
        speeds: The times of its steps, if they were asked for.
        share: The reservation, once the scheduler has made it.
    """

    outcome: Literal["fits", "shrunk", "split", "checkpointed", "too_big"]
    candidate: Candidate | None = None
    limit: Limit
    option: int = 0
    asked_batch: int
    smallest_size: int
    may_checkpoint_more: bool = False
    need_bytes: int
    wanted_bytes: int
    peak_bytes: int = 0
    tensor_bytes: int = 0
    workspace_bytes: int = 0
    reserved_bytes: int = 0
    lowers_validation: bool = False
    lower_eval_size: int = 0
    is_summed: bool = False
    inexact_split: str = ""
    message: str = ""
    warnings: tuple[str, ...] = ()
    is_fact: bool
    device: str
    environment: Environment
    description: Description
    origin: Origin = field(default_factory=Origin)
    late_oom: Observation | None = field(default=None, repr=False)
    speeds: Speeds = field(default_factory=Speeds)
    share: Share | None = None

    @property
    def micro_batch_size(self) -> int:
        """The samples in one forward pass; 0 for a refusal."""
        return self.candidate.forward_size if self.candidate else 0

    @property
    def checkpointed_blocks(self) -> int:
        return self.candidate.checkpointed_blocks if self.candidate else 0

    @property
    def constraint(self) -> float:
        return math.log(max(self.need_bytes, 1) / self.limit.budget_bytes)

    @property
    def is_lowered(self) -> bool:
        """Whether the batch, its micro-batch or validation is smaller, checkpointed or refused."""
        return self.outcome != "fits" or self.lowers_validation

    @property
    def cap_bytes(self) -> int:
        """What the training is held to, if that is less than the budget; else 0."""
        return self.share.cap_bytes if self.share else 0
