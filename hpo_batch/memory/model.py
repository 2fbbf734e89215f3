"""Predict whether a candidate fits, and what it needs. The probe, its advice and `predict/` all ask here."""

from collections.abc import Callable
from dataclasses import dataclass

from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import TracedSteps, fits_epochs, sizes_near
from hpo_batch.records import Candidate

# Aiming a little under the limit lets a slightly low prediction pass at the first attempt.
AIM = 0.985
# What the user asked for is run, whatever the curve says, if it is predicted this near the limit.
NEAR = 1.03
# Whatever the order of its steps, a loop needs less than this many times the cache of three equal ones.
_WORST_FRAGMENTATION = 2
# Real steps that need this share of the cap less than their trace, as compiled ones may, do not follow it.
_TRACE_TOLERANCE = 0.02


@dataclass(frozen=True)
class MemoryModel:
    """The curves of a workload's training and validation, and the steps to replay through the allocator.

    Attributes:
        training, validation: Corrected by whatever real steps have measured.
        training_steps, validation_steps: As they were traced. None if epochs cannot be foreseen from them.
        empties_cache: Whether the loop calls `empty_cache()` between training and validation.
        graph_bytes: For a validation size, what it leaves alive through the next epoch of training.
    """

    training: Curve
    training_steps: TracedSteps | None = None
    validation: Curve | None = None
    validation_steps: TracedSteps | None = None
    empties_cache: bool = False
    graph_bytes: Callable[[int], int] | None = None

    def need(self, candidate: Candidate, cap_bytes: int | None = None) -> int:
        """The peak of the heavier of training and validation. Under a cap, a cache takes less."""
        return max(curve.bytes_at(size, cap_bytes) for curve, size in self._parts(candidate))

    def need_side_by_side(self, candidate: Candidate) -> int:
        """What it takes if validation can use none of training's cache."""
        return sum(curve.bytes_at(size) for curve, size in self._parts(candidate))

    def fits(self, candidate: Candidate, *caps: int) -> bool:
        """Whether its steps fit under the first cap, and whole epochs under each."""
        is_served = all(curve.fits(size, caps[0]) for curve, size in self._parts(candidate))
        is_served = is_served and self.trains_beside_the_graph(candidate, caps[0])
        return is_served and not self.fragments(candidate, *caps)

    def trains_beside_the_graph(self, candidate: Candidate, cap_bytes: int) -> bool:
        if not (self.graph_bytes and candidate.eval_batch_size):
            return True
        room_bytes = cap_bytes - self.training.live_bytes(candidate.forward_size)
        return self.graph_bytes(candidate.eval_batch_size) <= room_bytes

    def fragments(self, candidate: Candidate, *caps: int) -> bool:
        """Whether a replay of whole epochs runs out of memory under one of the caps."""
        if not self.may_fragment(candidate, caps[0]) or not self.replays(candidate, caps[0]):
            return False
        assert self.training_steps
        untraced_bytes = max(self._untraced_bytes(candidate), 0)
        return not fits_epochs(
            self.training_steps,
            candidate.forward_size,
            self.validation_steps if candidate.eval_batch_size else None,
            candidate.eval_batch_size,
            caps=tuple(cap - untraced_bytes for cap in caps),
            empties_cache=self.empties_cache,
        )

    def may_fragment(self, candidate: Candidate, cap_bytes: int) -> bool:
        """False if there is so much room that the order of the steps cannot matter."""
        return self.training.caching and _WORST_FRAGMENTATION * self.need_side_by_side(candidate) > cap_bytes

    def replays(self, candidate: Candidate, cap_bytes: int) -> bool:
        """Whether training's epochs can be replayed: its traces allow that, and real steps follow them."""
        if self.training_steps is None:
            return False
        return self._untraced_bytes(candidate) >= -_TRACE_TOLERANCE * cap_bytes

    def largest(self, up_to: int, multiple: int, *caps: int) -> int:
        """The training size that a probe is predicted to end at; 0 if none fits."""
        most = self.training.largest(caps[0], up_to) // multiple * multiple
        if most + multiple > up_to:
            return most
        aimed = self.training.largest(int(caps[0] * AIM), most) // multiple * multiple or most
        nearby = filter(None, sizes_near(aimed, multiple))
        return next((size for size in nearby if not self.fragments(Candidate(size), *caps)), aimed)

    def largest_eval_side_by_side(self, candidate: Candidate, cap_bytes: int, up_to: int) -> int:
        """The largest validation size that fits beside all that training's cache holds."""
        assert self.validation
        cache_bytes = self.training.bytes_at(candidate.forward_size) - sum(self.training.resident.values())
        return self.validation.largest(cap_bytes - cache_bytes, up_to)

    def _parts(self, candidate: Candidate) -> list[tuple[Curve, int]]:
        parts = [(self.training, candidate.forward_size)]
        if self.validation and candidate.eval_batch_size:
            parts.append((self.validation, candidate.eval_batch_size))
        return parts

    def _untraced_bytes(self, candidate: Candidate) -> int:
        """What real training was seen to need beyond the steps that are replayed."""
        assert self.training_steps
        size = candidate.forward_size
        return self.training.live_bytes(size) - self.training_steps.curve.live_bytes(size)
