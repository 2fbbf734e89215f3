"""A curve that also follows scratch memory, which sets in at some batch size and levels off at another."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpo_batch.memory.curve import Curve, Polynomial
from hpo_batch.records import Breakdown


@dataclass(frozen=True, kw_only=True)
class PiecewiseCurve(Curve):
    """An allocation that is no polynomial runs straight from one traced size to the next.

    Attributes:
        traced_sizes: In rising order.
        uneven: For each such allocation, its index among the polynomials and its bytes at those sizes.
    """

    traced_sizes: tuple[int, ...]
    uneven: tuple[tuple[int, tuple[int, ...]], ...]

    def _sizes(self, batch_size: int) -> list[int]:
        after = min(max(bisect_left(self.traced_sizes, batch_size), 1), len(self.traced_sizes) - 1)
        low, high = self.traced_sizes[after - 1 : after + 1]
        share = (batch_size - low) / (high - low)
        sizes = super()._sizes(batch_size)
        for index, column in self.uneven:
            sizes[index] = max(round(column[after - 1] + share * (column[after] - column[after - 1])), 0)
        return sizes


def fit_piecewise(traces: Mapping[int, Sequence[int]], *, caching: bool, resident: Breakdown) -> Curve:
    """A curve through every trace. Where they allocate in different orders, it is a plain, bent one."""
    sizes = tuple(sorted(traces))
    orders = {tuple(min(event, 0) for event in events) for events in traces.values()}
    if len(sizes) == 1 or len(orders) > 1:
        return Curve.fit(traces, caching=caching, resident=resident)
    columns: dict[tuple[int, ...], int] = {}
    events = tuple(
        columns.setdefault(column, len(columns)) if column[0] >= 0 else column[0]
        for column in zip(*(traces[size] for size in sizes), strict=True)
    )
    polynomials: list[Polynomial] = []
    uneven = []
    for index, column in enumerate(columns):
        alone = {size: [request] for size, request in zip(sizes, column, strict=True)}
        curve = Curve.fit(alone, caching=False, resident=Breakdown())
        polynomials += curve.polynomials
        if curve.anchors or not column[0]:  # a tensor has bytes at every size
            uneven.append((index, column))
    return PiecewiseCurve(
        caching=caching,
        resident=resident,
        polynomials=tuple(polynomials),
        events=events,
        traced_sizes=sizes,
        uneven=tuple(uneven),
    )
