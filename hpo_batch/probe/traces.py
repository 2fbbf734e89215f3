"""One task's traces at several sizes, and the curve through them.

Each size that is run or given as an answer is traced itself. A contrastive loss is quadratic, a triplet
loss cubic, and a chunked loop looks linear until its chunk is full.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice, pairwise

from hpo_batch.memory.allocator import live_after, peak_live
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import TracedSteps
from hpo_batch.memory.growth import REPEATS_OF_A_VALIDATION_BATCH, PileCopies
from hpo_batch.probe.actions import RecordedSteps
from hpo_batch.records import Breakdown
from hpo_batch.trace.result import Trace

# Later traces no longer move the curve, so a search that follows it comes to rest.
MOST_TRACES_IN_A_CURVE = 12
# A curve that is this near to a trace has foreseen it.
_TOLERANCE = 0.005


@dataclass(frozen=True)
class Traces:
    """The traces of one task.

    Attributes:
        by_size: In the order in which they were taken. The first is at the base size.
        caching: Whether a caching allocator serves the steps.
        stored_curve: What the store has for this task.
        recorded_curve: That of real allocations, if an attempt has contradicted the traces.
    """

    by_size: Mapping[int, Trace]
    caching: bool
    stored_curve: Curve | None = None
    recorded_curve: Curve | None = None

    def __contains__(self, size: int) -> bool:
        return size in self.by_size

    def __getitem__(self, size: int) -> Trace:
        return self.by_size[size]

    def add(self, size: int, trace: Trace) -> "Traces":
        return replace(self, by_size={**self.by_size, size: trace})

    def with_stored(self, curve: Curve | None) -> "Traces":
        """The same object if nothing is new, since its curve remembers its replays."""
        return self if curve == self.stored_curve else replace(self, stored_curve=curve)

    def add_recorded(self, by_size: Mapping[int, RecordedSteps]) -> "Traces":
        """Only sizes that allocate alike are fitted: a kernel may take no scratch, or find no room for it."""
        counts = Counter(each.ends for each in by_size.values())
        size = max((size for size, each in by_size.items() if counts[each.ends] > 1), default=0)
        if not (largest := by_size.get(size)):
            return self
        curve = self._fit({size: each.events for size, each in by_size.items() if each.ends == largest.ends})
        # Where the traces foresee its peak, they know better at which size uneven scratch levels off.
        traced_bytes = peak_live(self._fitted.requests(size))
        is_foreseen = abs(peak_live(largest.events) - traced_bytes) <= traced_bytes * _TOLERANCE
        if curve.anchors or (is_foreseen and self._fitted.uneven):
            return self
        if largest.has_convolutions:
            curve = curve.with_optional(_workspaces(largest.events, set(self._fitted.needed_requests(size))))
        return replace(self, recorded_curve=replace(curve, step_ends=largest.ends))

    @property
    def base_size(self) -> int:
        return next(iter(self.by_size))

    @property
    def base(self) -> Trace:
        return self[self.base_size]

    @cached_property
    def curve(self) -> Curve:
        """Real allocations come first. Then the stored curve, which has more sizes, if it foresees ours."""
        stored = self.stored_curve
        if recorded := self.recorded_curve or (stored and stored.step_ends and self.base.exact and stored):
            return recorded
        if stored and self.base.exact and all(self.is_foreseen(size, stored) for size in self._whole):
            return stored
        return self._fitted

    @property
    def has_stored_curve(self) -> bool:
        return self.curve is self.stored_curve

    @cached_property
    def steps(self) -> TracedSteps | None:
        """The steps for the allocator model, if it can follow them through an epoch."""
        base, curve = self.base, self.curve
        if not self.caching or base.error:
            return None
        if curve.step_ends:
            steps = TracedSteps(curve, curve.step_ends, base.leaves_a_graph)
            return steps if not curve.anchors and steps.can_go_on() else None
        if any(curve.requests(size) != events for size, events in self._whole.items()):
            curve = self._fitted  # a replay depends on every allocation, and not only on the peak
        ends = base.model_end, *base.step_ends
        steps = TracedSteps(replace(curve, anchors=()), ends, base.leaves_a_graph)
        return steps if len(curve.events) == len(base.events) and steps.can_go_on() else None

    def is_foreseen(self, size: int, curve: Curve) -> bool:
        foreseen_bytes = curve.live_bytes(size)
        return abs(self[size].peak_bytes - foreseen_bytes) <= foreseen_bytes * _TOLERANCE

    def raises(self, size: int) -> bool:
        """Whether the step was traced at this size and raised, though it does not at the base size."""
        trace = self.by_size.get(size)
        return bool(trace and trace.error and not trace.is_cut_short and not self.base.error)

    def held_bytes(self, size: int) -> int:
        """What is alive after the last step at a size. It is predicted if that size was not traced."""
        if size in self:
            return self[size].held_after_steps[-1] if self[size].step_ends else 0
        return live_after(self.steps.curve.requests(size)[: self.steps.ends[-1]]) if self.steps else 0

    def pile_copies(self, growth_bytes: Callable[[Trace], int]) -> PileCopies:
        """Of what follows the steps, only the part that grows with their size is taken for a copy."""
        traces = [self[size] for size in sorted(self._whole)[:2]]
        if len(traces) < 2 or not (step_bytes := growth_bytes(self.base)):
            return PileCopies()
        steps = self.base.steps
        more_bytes = steps[-1].allocated_bytes - steps[-2].allocated_bytes
        in_each_step = more_bytes / step_bytes if 0 < more_bytes <= step_bytes else 0
        smaller, larger = (growth_bytes(trace) * trace.last_epoch_steps for trace in traces)
        copied_bytes = max(traces[1].copied_bytes(larger) - traces[0].copied_bytes(smaller), 0)
        return PileCopies(in_each_step, copied_bytes / (larger - smaller) if larger > smaller else 0)

    @property
    def sums_graphs(self) -> bool:
        """Whether validation ends with the graphs of all its steps alive, as a sum of their losses does."""
        base = self.base
        return base.leaves_a_graph and 2 * base.lasting_bytes[-2] > base.lasting_bytes[-1]

    def graph_bytes(self, size: int, sample_count: int | None) -> int:
        """What validation at this size leaves alive through the next epoch of training."""
        if not self.base.leaves_a_graph:
            return 0
        nearest = min(self._whole, key=lambda traced: abs(math.log(traced / size)))
        samples = (sample_count or REPEATS_OF_A_VALIDATION_BATCH * size) if self.sums_graphs else size
        return self[nearest].lasting_bytes[-1] * samples // nearest

    def size_to_tell_a_cubic(self, multiple: int) -> int | None:
        """A fourth size to trace, if the third is off the line: a parabola goes through any three."""
        if len(self._whole) != 3 or self.has_stored_curve or self.recorded_curve:
            return None
        first, second, third = self._whole
        if self.is_foreseen(third, self._fit({size: self[size].needed_events for size in (first, second)})):
            return None
        between = math.isqrt(max(second, third) * min(second, third)) // multiple * multiple
        return between if between > first and between not in self else None

    @cached_property
    def _whole(self) -> dict[int, list[int]]:
        """The events to fit. A single sample takes other paths, so it is left out."""
        whole = (size for size, trace in self.by_size.items() if size >= self.base_size and not trace.error)
        return {size: self[size].events for size in islice(whole, MOST_TRACES_IN_A_CURVE)}

    @cached_property
    def _fitted(self) -> Curve:
        """cuDNN takes a workspace while there is room, and does without when there is none."""
        sizes = list(self._whole) or [self.base_size]
        curve = self._fit({size: self[size].events for size in sizes})
        if curve.anchors and self.base.optional:  # its allocations are not those of every trace
            return self._fit({size: self[size].needed_events for size in sizes})
        return _first_equal(curve.with_optional(self.base.optional))

    def _fit(self, events: Mapping[int, list[int]]) -> Curve:
        base = self.base
        # A guessed route may train parameters that no real batch reaches.
        resident = Breakdown(weights=base.resident.weights) if base.follows_data else base.resident
        return Curve.fit(events, caching=self.caching, resident=resident)


@lru_cache(maxsize=8)
def _first_equal(curve: Curve) -> Curve:
    """A curve remembers its replays, and a trace that it foresaw leaves it as it was."""
    return curve


def _workspaces(events: Sequence[int], needed_sizes: Container[int]) -> frozenset[int]:
    """The allocations that are freed at once, and that are of no size that the trace has."""
    sizes = [event for event in events if event >= 0]
    brief = (~after for before, after in pairwise(events) if before >= 0 > after and sizes[~after] == before)
    return frozenset(number for number in brief if sizes[number] not in needed_sizes)
