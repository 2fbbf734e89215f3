"""A step's memory as a function of the batch size, fitted allocation by allocation.

The peak itself is never fitted, since it moves from the optimizer to the activations as the batch grows.
Measurements correct the live bytes: what a capped allocator reserves says little about what it needs.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from hpo_batch.memory import polynomials as fitting
from hpo_batch.memory.allocator import peak_live, replay, without_optional
from hpo_batch.memory.polynomials import Polynomial
from hpo_batch.records import Breakdown, Observation

# Fit is not monotone under a caching allocator, so this many sizes below an answer are replayed too.
_SIZES_CHECKED_BELOW = 16


class _Peaks(NamedTuple):
    reserved_bytes: int
    allocated_bytes: int


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Every allocation of the traced steps as a polynomial in the batch size, and their order.

    Attributes:
        caching: Whether CUDA's caching allocator serves the requests. If not, the need is their sum.
        resident: Weights, gradients and optimizer state.
        polynomials: The distinct sizes, each as its coefficients from the constant up: three, or four.
        events: An index into ``polynomials`` allocates; ``~k`` frees allocation number ``k``.
        anchors: Batch sizes with their known peak of live bytes, through which the curve is bent.
        uneven: The sizes that no polynomial fits, such as scratch memory that sets in at one batch size and
            levels off at another. Each is an index into ``polynomials``, and its bytes at ``traced_sizes``.
            It runs straight from one of those to the next.
        optional: The numbers of the allocations that count only while there is room, as cuDNN's workspaces.
        step_ends: Only for a curve of real allocations, whose events are not those of a trace: their number
            until the model is built, and until the end of each step.
    """

    caching: bool
    resident: Breakdown
    polynomials: tuple[Polynomial, ...]
    events: tuple[int, ...]
    anchors: tuple[tuple[int, int], ...] = ()
    traced_sizes: tuple[int, ...] = ()
    uneven: tuple[tuple[int, tuple[int, ...]], ...] = ()
    optional: frozenset[int] = frozenset()
    step_ends: tuple[int, ...] = ()
    # A replay takes milliseconds, and a search repeats many. Copies that differ only in anchors share this.
    _memo: dict[tuple[Any, ...], Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def fit(cls, traces: Mapping[int, Sequence[int]], *, caching: bool, resident: Breakdown) -> "Curve":
        """The curve through the allocator events that were traced at each of several batch sizes.

        Traces that allocate in another order than the smallest (a chunked loop, say) become anchors.
        """
        smallest, *larger = sorted(traces)
        order = _order(traces[smallest])
        sizes = (smallest, *(size for size in larger if _order(traces[size]) == order))
        anchors: tuple[tuple[int, int], ...] = ()
        if len(sizes) == 1 or len(sizes) < len(traces):
            anchors = tuple((size, peak_live(traces[size])) for size in sorted(traces))
        if len(sizes) == 1:
            fixed = sum(resident.values())
            line = ((fixed, 0.0, 0.0), (0.0, max(anchors[0][1] - fixed, 1) / smallest, 0.0))
            return cls(caching=caching, resident=resident, polynomials=line, events=(0, 1), anchors=anchors)
        columns: dict[tuple[int, ...], int] = {}
        events = tuple(
            columns.setdefault(column, len(columns)) if column[0] >= 0 else column[0]
            for column in zip(*(traces[size] for size in sizes), strict=True)
        )
        polynomials = tuple(fitting.through(sizes, column) for column in columns)
        uneven = tuple(
            (index, column)
            for column, index in columns.items()
            if len(sizes) > 2 and not fitting.follows(polynomials[index], sizes, column)
        )
        return cls(
            caching=caching,
            resident=resident,
            polynomials=polynomials,
            events=events,
            anchors=anchors,
            traced_sizes=sizes if uneven else (),
            uneven=uneven,
        )

    @property
    def is_linear(self) -> bool:
        """Whether every allocation lies on a line through all of its traces."""
        return not (self.uneven or self.anchors or any(any(each[2:]) for each in self.polynomials))

    @property
    def uneven_bytes(self) -> int:
        """The largest allocation that follows no polynomial."""
        return max((max(column) for _, column in self.uneven), default=0)

    def corrected(self, observations: Iterable[Observation]) -> "Curve":
        """This curve, bent through what real steps measured."""
        measured: dict[int, int] = {}
        for seen in observations:
            if seen.tensor_bytes:
                measured[seen.batch_size] = max(self.needed_bytes(seen), measured.get(seen.batch_size, 0))
        if not measured:
            return self
        errors = [(size, peak - self.live_bytes(size)) for size, peak in sorted(measured.items())]
        anchors = {size: peak + _interpolate(errors, size) for size, peak in self.anchors} | measured
        return replace(self, anchors=tuple(sorted(anchors.items())))

    def holding(self, size_bytes: int, at_the_end_bytes: int = 0) -> "Curve":
        """This curve, with so many more bytes alive from its start to its end, and others after its end."""
        if not size_bytes:
            return self
        if (key := ("holding", size_bytes, at_the_end_bytes)) not in self._memo:
            first, more = len(self.polynomials), [size for size in (size_bytes, at_the_end_bytes) if size]
            events = (event if event >= 0 else event - 1 for event in self.events)
            self._memo[key] = replace(
                self,
                polynomials=(*self.polynomials, *((float(size), 0.0, 0.0) for size in more)),
                events=(first, *events, *range(first + 1, first + len(more))),
                optional=frozenset(number + 1 for number in self.optional),
                _memo={},
            )
        end_bytes = at_the_end_bytes and sum(self.resident.values()) + at_the_end_bytes
        anchors = tuple((size, max(peak, end_bytes) + size_bytes) for size, peak in self.anchors)
        return replace(self._memo[key], anchors=anchors)  # type: ignore[no-any-return]

    def with_optional(self, numbers: frozenset[int]) -> "Curve":
        return replace(self, optional=numbers, _memo={}) if numbers else self

    def live_bytes(self, batch_size: int) -> int:
        """The peak of live tensors."""
        return max(self._traced_bytes(batch_size) + self._bend(batch_size), self.resident.weights)

    def needed_bytes(self, seen: Observation) -> int:
        """The tensors that real steps had at their peak, less the optional ones that they had room for."""
        size, live_bytes = seen.batch_size, self.live_bytes(seen.batch_size)
        if not self.optional or seen.tensor_bytes <= live_bytes:
            return seen.tensor_bytes
        if (key := ("optional", size)) not in self._memo:
            self._memo[key] = peak_live(self.requests(size)) - self._traced_bytes(size)
        return max(seen.tensor_bytes - int(self._memo[key]), live_bytes)

    def bytes_at(self, batch_size: int, allowed_bytes: int | None = None) -> int:
        """What the budget bounds. A caching allocator takes less when it is allowed less."""
        if not self.caching:
            return self.live_bytes(batch_size)
        bend = self._bend(batch_size)
        peaks = None if allowed_bytes is None else self._peaks(batch_size, allowed_bytes - bend)
        if peaks:
            return peaks.reserved_bytes + bend
        uncapped = self._replay(batch_size, None)
        assert uncapped
        return max(uncapped.reserved_bytes + bend, (allowed_bytes or 0) + 1)

    def allocated_at(self, batch_size: int, allowed_bytes: int) -> int:
        """What ``torch.cuda.max_memory_allocated()`` would show. If the size does not fit, what it needs."""
        peaks = self._peaks(batch_size, allowed_bytes) if self.caching and not self.anchors else None
        return peaks.allocated_bytes if peaks else self.live_bytes(batch_size)

    def fits(self, batch_size: int, allowed_bytes: int) -> bool:
        if self.live_bytes(batch_size) > allowed_bytes:
            return False
        cap_bytes = allowed_bytes - self._bend(batch_size)
        return not self.caching or self._replay(batch_size, cap_bytes) is not None

    def largest(self, allowed_bytes: int, up_to: int, checks_below: bool = True) -> int:
        """The largest size predicted to fit, below the first failure that we find; 0 if there is none."""
        low, high = 0, up_to + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.fits(middle, allowed_bytes) else (low, middle)
        if self.caching and checks_below:
            stride = max(low // (8 * _SIZES_CHECKED_BELOW), 1)
            sizes = range(max(low - stride * _SIZES_CHECKED_BELOW, 1), low, stride)
            for size in sizes:
                if not self.fits(size, allowed_bytes):
                    return self.largest(allowed_bytes, size - 1)
        return low

    def breakdown(self, batch_size: int, peak_bytes: int) -> Breakdown:
        """Share out a peak. What the trace does not explain (workspaces, allocator slack) is ``other``."""
        rest = max(peak_bytes - sum(self.resident.values()), 0)
        traced = self._traced_bytes(batch_size) - sum(self.resident.values())
        activations = min(max(traced, 0), rest)
        return replace(self.resident, activations=activations, other=rest - activations)

    def requests(self, batch_size: int) -> list[int]:
        """The events at one size, in the form that the allocator model replays."""
        sizes = self._sizes(batch_size)
        return [sizes[event] if event >= 0 else event for event in self.events]

    def needed_requests(self, batch_size: int) -> list[int]:
        """The same, with no bytes for the optional allocations."""
        if (key := ("needed",)) not in self._memo:
            self._memo[key] = without_optional([e + 1 if e >= 0 else e for e in self.events], self.optional)
        sizes = [0, *self._sizes(batch_size)]
        return [sizes[event] if event >= 0 else event for event in self._memo[key]]

    def largest_optional(self, batch_size: int) -> int:
        sizes = enumerate(event for event in self.requests(batch_size) if event >= 0)
        return max((size for number, size in sizes if number in self.optional), default=0)

    def _sizes(self, batch_size: int) -> list[int]:
        sizes = [fitting.value(polynomial, batch_size) for polynomial in self.polynomials]
        if self.uneven:
            after = min(max(bisect_left(self.traced_sizes, batch_size), 1), len(self.traced_sizes) - 1)
            low, high = self.traced_sizes[after - 1 : after + 1]
            share = (batch_size - low) / (high - low)
            for index, column in self.uneven:
                sizes[index] = column[after - 1] + share * (column[after] - column[after - 1])
        return [max(round(size), 0) for size in sizes]

    def _traced_bytes(self, batch_size: int) -> int:
        if (key := ("live", batch_size)) not in self._memo:
            self._memo[key] = peak_live(self.needed_requests(batch_size))
        return self._memo[key]  # type: ignore[no-any-return]

    def _peaks(self, batch_size: int, cap_bytes: int) -> _Peaks | None:
        """With the optional allocations, unless they would make the others fail."""
        needed = self._replay(batch_size, cap_bytes)
        return (needed and self.optional and self._replay(batch_size, cap_bytes, has_optional=True)) or needed

    def _replay(self, batch_size: int, cap_bytes: int | None, *, has_optional: bool = False) -> _Peaks | None:
        """None if the allocator runs out of memory under the cap."""
        if (key := ("replay", batch_size, cap_bytes, has_optional)) not in self._memo:
            events = self.requests(batch_size) if has_optional else self.needed_requests(batch_size)
            allocator = replay(events, cap_bytes, self.optional)
            self._memo[key] = allocator and _Peaks(allocator.peak_reserved, allocator.peak_allocated)
        return self._memo[key]  # type: ignore[no-any-return]

    def _bend(self, batch_size: int) -> int:
        return _interpolate(self._errors, batch_size)

    @cached_property
    def _errors(self) -> list[tuple[int, int]]:
        return [(size, peak - self._traced_bytes(size)) for size, peak in self.anchors]


def _order(events: Sequence[int]) -> list[int]:
    return [min(event, 0) for event in events]


def _origin(points: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """An error may be constant, proportional or in between. The line through the points tells which."""
    (x0, y0), (x1, y1) = points[0], points[-1]
    intercept = round(y0 - x0 * (y1 - y0) / (x1 - x0)) if x1 > x0 else 0
    return 0, sorted((0, intercept, y0))[1]


def _interpolate(points: Sequence[tuple[int, int]], size: int) -> int:
    """Piecewise linear from size 0 through the points, and straight on beyond the last."""
    if not points:
        return 0
    path = [(_origin(points) if size < points[0][0] else (0, 0)), *points]
    index = min(max(bisect_left(path, (size,)), 1), len(path) - 1)
    (x0, y0), (x1, y1) = path[index - 1], path[index]
    if size > x1:
        # Two close points give a noisy slope, so look back to one at a distance.
        x0, y0 = next(point for point in reversed(path) if point[0] <= 0.9 * x1)
    return round(y0 + (y1 - y0) * (size - x0) / (x1 - x0))
