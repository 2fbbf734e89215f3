"""The values that a probe reads from the store and writes to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hpo_batch.memory.curve import Curve
from hpo_batch.records import Description, Environment, Limit, Mode, Observation, Origin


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
