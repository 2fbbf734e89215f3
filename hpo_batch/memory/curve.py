"""A step's memory as a function of the batch size, fitted allocation by allocation."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

from hpo_batch.memory.allocator import peak_live, peak_reserved
from hpo_batch.records import Breakdown, Observation

_FORMAT = 1
# Fit is not monotone under a caching allocator, so this many sizes below an answer are replayed too.
_SIZES_CHECKED_BELOW = 16
# A byte for each set of three samples. Anything less is rounding, or a bend.
_LEAST_CUBIC = 1 / 6
# Reading a curve replays it at each anchor. This is hundreds of anchors for the largest models.
_MOST_EVENTS_REPLAYED = 10**8

Polynomial = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Every allocation of the traced steps as a polynomial in the batch size, and their order.

    Attributes:
        caching: Whether CUDA's caching allocator serves the requests. If not, the need is their sum.
        resident: Weights, gradients and optimizer state.
        polynomials: The distinct sizes, each as its coefficients from the constant up: three, or four.
        events: An index into ``polynomials`` allocates; ``~k`` frees allocation number ``k``.
        anchors: Batch sizes with their known peak of live bytes, through which the curve is bent.
    """

    caching: bool
    resident: Breakdown
    polynomials: tuple[Polynomial, ...]
    events: tuple[int, ...]
    anchors: tuple[tuple[int, int], ...] = ()

    @classmethod
    def fit(cls, traces: Mapping[int, Sequence[int]], *, caching: bool, resident: Breakdown) -> "Curve":
        """Fit the allocator events that were traced at each of several batch sizes.

        Traces that allocate in another order than the smallest (a chunked loop, say) become anchors.
        """
        smallest, *larger = sorted(traces)
        order = _order(traces[smallest])
        alike = [smallest, *(size for size in larger if _order(traces[size]) == order)]
        sizes = alike if len(alike) <= 4 else [*alike[:2], *alike[-2:]]
        if len(sizes) > 1:
            table: dict[tuple[int, ...], int] = {}
            events = tuple(
                table.setdefault(column, len(table)) if column[0] >= 0 else column[0]
                for column in zip(*(traces[size] for size in sizes), strict=True)
            )
            polynomials = tuple(_through(sizes, column) for column in table)
        else:
            fixed = sum(resident.values())
            slope = max(peak_live(traces[smallest]) - fixed, 1) / smallest
            polynomials, events = ((fixed, 0.0, 0.0), (0.0, slope, 0.0)), (0, 1)
        curve = cls(caching=caching, resident=resident, polynomials=polynomials, events=events)
        peaks = {size: peak_live(trace) for size, trace in traces.items()}
        is_exact = len(sizes) > 1 and all(curve.live_bytes(size) == peak for size, peak in peaks.items())
        return curve if is_exact else replace(curve, anchors=tuple(sorted(peaks.items())))

    def corrected(self, observations: Iterable[Observation]) -> "Curve":
        """This curve, bent through what real steps measured."""
        measured: dict[int, int] = {}
        for seen in observations:
            if seen.tensor_bytes:
                measured[seen.batch_size] = max(seen.tensor_bytes, measured.get(seen.batch_size, 0))
        if not measured:
            return self
        errors = [(size, peak - self.live_bytes(size)) for size, peak in sorted(measured.items())]
        anchors = {size: peak + _interpolate(errors, size) for size, peak in self.anchors} | measured
        return replace(self, anchors=tuple(sorted(anchors.items())))

    def holding(self, size_bytes: int) -> "Curve":
        """This curve, with so many more bytes alive from its start to its end."""
        if not size_bytes:
            return self
        return replace(
            self,
            polynomials=(*self.polynomials, (float(size_bytes), 0.0, 0.0)),
            events=(len(self.polynomials), *(event if event >= 0 else event - 1 for event in self.events)),
            anchors=tuple((size, peak + size_bytes) for size, peak in self.anchors),
        )

    def live_bytes(self, batch_size: int) -> int:
        """The peak of live tensors."""
        return max(peak_live(self.requests(batch_size)) + self._bend(batch_size), self.resident.weights)

    def bytes_at(self, batch_size: int, allowed_bytes: int | None = None) -> int:
        """What the budget bounds. A caching allocator takes less when it is allowed less."""
        if not self.caching:
            return self.live_bytes(batch_size)
        requests, bend = self.requests(batch_size), self._bend(batch_size)
        reserved = None if allowed_bytes is None else peak_reserved(requests, allowed_bytes - bend)
        if reserved is None:
            reserved = max(peak_reserved(requests) or 0, (allowed_bytes or 0) - bend + 1)
        return reserved + bend

    def fits(self, batch_size: int, allowed_bytes: int) -> bool:
        if self.live_bytes(batch_size) > allowed_bytes:
            return False
        cap_bytes = allowed_bytes - self._bend(batch_size)
        return not self.caching or peak_reserved(self.requests(batch_size), cap_bytes) is not None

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
        traced = peak_live(self.requests(batch_size)) - sum(self.resident.values())
        activations = min(max(traced, 0), rest)
        return replace(self.resident, activations=activations, other=rest - activations)

    def requests(self, batch_size: int) -> list[int]:
        """The events at one size, in the form that :func:`peak_reserved` replays."""
        sizes = self._sizes(batch_size)
        return [sizes[event] if event >= 0 else event for event in self.events]

    def to_json(self) -> str:
        document = {
            "format": _FORMAT,
            "caching": self.caching,
            "resident": dict(self.resident),
            "polynomials": self.polynomials,
            "events": self.events,
            "anchors": self.anchors,
        }
        return json.dumps(document, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Curve":
        """Read a stored curve. Raises ``ValueError`` if it is damaged or of another format."""
        try:
            document = json.loads(text)
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']!r}, and we read {_FORMAT}")
            curve = cls(
                caching=bool(document["caching"]),
                resident=Breakdown(**{part: int(size) for part, size in document["resident"].items()}),
                polynomials=tuple(tuple(map(float, polynomial)) for polynomial in document["polynomials"]),
                events=tuple(int(event) for event in document["events"]),
                anchors=tuple((int(size), int(peak)) for size, peak in document["anchors"]),
            )
            freed = [event for event in curve.events if event < 0]
            if len(freed) != len(set(freed)):
                raise ValueError("an allocation is freed twice")
            if any(first >= second for first, second in pairwise((0, *(size for size, _ in curve.anchors)))):
                raise ValueError("its anchors are not at rising batch sizes")
            if len(curve.anchors) * len(curve.events) > _MOST_EVENTS_REPLAYED:
                raise ValueError("it has too many anchors for its length")
            curve.live_bytes(2)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"not a memory curve: {error}") from error
        return curve

    def _sizes(self, batch_size: int) -> list[int]:
        return [max(round(_value(polynomial, batch_size)), 0) for polynomial in self.polynomials]

    def _bend(self, batch_size: int) -> int:
        return _interpolate(self._errors, batch_size)

    @cached_property
    def _errors(self) -> list[tuple[int, int]]:
        return [(size, peak - peak_live(self.requests(size))) for size, peak in self.anchors]


def _order(events: Sequence[int]) -> list[int]:
    return [min(event, 0) for event in events]


def _value(polynomial: Polynomial, size: int) -> float:
    constant, linear, quadratic, cubic = polynomial if len(polynomial) == 4 else (*polynomial, 0.0)
    return constant + size * (linear + size * (quadratic + size * cubic))


def _through(sizes: Sequence[int], values: Sequence[float]) -> Polynomial:
    """Newton's form through two to four points; a parabola that would turn down becomes a line."""
    if len(sizes) == 4:
        points = list(zip(sizes, values, strict=True))
        cubic = float(
            sum(Fraction(y) / math.prod(x - other for other in sizes if other != x) for x, y in points)
        )
        cubic = cubic if cubic >= _LEAST_CUBIC else 0.0
        del points[2]
        rest = _through([x for x, _ in points], [y - cubic * x**3 for x, y in points])
        return (*rest, cubic) if cubic else rest
    slope = (values[1] - values[0]) / (sizes[1] - sizes[0])
    curvature = 0.0
    if len(sizes) == 3:
        curvature = ((values[2] - values[1]) / (sizes[2] - sizes[1]) - slope) / (sizes[2] - sizes[0])
        if curvature < 0:
            slope, curvature = (values[2] - values[0]) / (sizes[2] - sizes[0]), 0.0
    constant = values[0] - slope * sizes[0] + curvature * sizes[0] * sizes[1]
    return constant, slope - curvature * (sizes[0] + sizes[1]), curvature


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
