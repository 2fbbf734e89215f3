"""The values that a probe reads from the store and writes to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpo_batch.decision import Decision
from hpo_batch.memory.curve import Curve
from hpo_batch.records import Description, Environment, Limit, Mode, Observation, Origin

TrialState = Literal["complete", "pruned", "failed"]


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What is stored about one signature in one environment. Curves are keyed by mode and variant."""

    curves: Mapping[tuple[Mode, str], Curve] = field(default_factory=dict)
    observations: tuple[Observation, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProbeReport:
    """What one call learned. It is saved whole or not at all."""

    signature: str
    environment: Environment
    description: Description
    origin: Origin
    learned: Measurements  # only what is new; empty on a hit
    limit: Limit | None  # the answer given; None for a late OOM, or when the call gave no answer
    seconds: float  # how long the call took


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What is stored of a decision: the batch that was asked for, and the one given, or 0 for a refusal."""

    signature: str
    name: str | None
    device: str
    asked_batch: int
    batch_size: int
    micro_batch_size: int
    asked_bytes: int  # estimated, unless that batch fits
    peak_bytes: int
    budget_bytes: int

    @classmethod
    def of(cls, decision: Decision) -> "Grant":
        return cls(
            signature=decision.limit.signature,
            name=decision.description.name,
            device=decision.environment.device,
            asked_batch=decision.asked_batch,
            batch_size=decision.candidate.batch_size if decision.candidate else 0,
            micro_batch_size=decision.micro_batch_size,
            asked_bytes=decision.wanted_bytes,
            peak_bytes=decision.peak_bytes,
            budget_bytes=decision.limit.budget_bytes,
        )


@dataclass(frozen=True, kw_only=True)
class Check:
    """One of a trial's checks. Times are microseconds since 1970."""

    grant: Grant | None  # None if the prober gave no answer
    outcome: str
    message: str = ""
    began_us: int
    answered_us: int
    waited_seconds: float = 0.0  # of that time, for others to free memory
    gpu: str | None = None  # which of the node's GPUs
    reserved_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """How a trial stands. A later record of the same trial replaces it."""

    study: str
    trial: int
    run: str  # tells its study from others of this name
    params: Mapping[str, Any]
    grant: Grant | None  # of the check that decided the outcome
    outcome: str = ""
    message: str = ""
    retry_of: int | None = None
    trained_bytes: int | None = None  # the peak of the training itself
    checks: Sequence[Check] = ()
    state: TrialState | None = None  # None until it is known to have ended
    error: str | None = None  # what it raised
    ended_us: int | None = None
