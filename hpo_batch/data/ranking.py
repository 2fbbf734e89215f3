"""Rank samples, or whole batches, by weight in one pass, keeping few of them."""

import heapq
import math
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from hpo_batch.data.containers import Shapes, copy_sample, element_total, shapes_of
from hpo_batch.units import MIB

_TIER_WIDTH = 1.03  # a tier overstates its samples by at most 3%
_MOST_TIERS = 128
_MOST_PARTS_RANKED = 3
_MOST_PEERS = 1024
_MOST_PEER_BYTES = 32 * MIB
_RUNNERS_UP = 3
_MOST_BATCHES = 6  # each costs a step in every trace and attempt


@dataclass(eq=False)
class Tier:
    """Samples of about one size. The heaviest stands for all of them."""

    shapes: Shapes
    sample: Any
    count: int = 1
    # Others of just its shapes. Real steps use them, so that routing and masks see varied values.
    peers: list[Any] = field(default_factory=list)


class Ranking:
    """The heaviest samples so far, the longest of each axis, and the lightest."""

    def __init__(self) -> None:
        self.seen = 0
        self.is_uniform = True
        self._tiers: dict[tuple[Any, ...], Tier] = {}
        self._lightest: Tier | None = None
        # Padding follows the longest of each axis, and each may lie in another sample.
        self._longest: dict[tuple[str, int], Tier] = {}
        self._shortest: dict[tuple[str, int], int] = {}
        self._peer_count = self._peer_bytes = 0

    def add(self, sample: Any, shapes: Shapes) -> None:
        self.seen += 1
        key = _tier_key(shapes)
        tier = self._tiers.get(key)
        if tier and tier.shapes == shapes:
            tier.count += 1
            self._keep_peer(tier, sample)
            return
        entry = Tier(shapes, copy_sample(sample))
        self.is_uniform = self.seen == 1
        if self._lightest is None or element_count(shapes) < element_count(self._lightest.shapes):
            self._lightest = entry
        for part, shape in shapes.items():
            for axis, length in enumerate(shape):
                record = self._longest.get((part, axis))
                if record is None or length > record.shapes[part][axis]:
                    self._longest[part, axis] = entry
                self._shortest[part, axis] = min(length, self._shortest.get((part, axis), length))
        if tier is None or element_count(shapes) > element_count(tier.shapes):
            self._tiers[key] = entry
        if tier:
            self._tiers[key].count = tier.count + 1
        if len(self._tiers) > 2 * _MOST_TIERS * (1 + _MOST_PARTS_RANKED):
            self._tiers = {_tier_key(kept.shapes): kept for ranked in self._rankings() for kept in ranked}

    def orders(self, scale: float) -> list[list[Tier]]:
        """The ways to fill a batch: heaviest first, in all and by each part that varies.

        Which part costs the model most is unknown. Each order starts with one sample for the longest of each
        axis. `scale` makes up for samples that were not seen.
        """
        records = self.records()
        taken = Counter(_tier_key(record.shapes) for record in records)
        orders = []
        for ranked in self._rankings():
            rest = [replace(t, count=math.ceil(t.count * scale) - taken[_tier_key(t.shapes)]) for t in ranked]
            orders.append(
                [*(replace(r, count=1, peers=[]) for r in records), *(t for t in rest if t.count > 0)]
            )
        return orders

    def orders_with_replacement(self) -> list[list[Tier]]:
        """Any one of the samples that lead the orders may fill a batch."""
        return [[replace(record, count=sys.maxsize, peers=[])] for record in self.records()]

    def whole(self) -> list[Tier]:
        """Every sample that was seen, heaviest first. The last tier stands for those that were not kept."""
        *heavier, last = self.orders(scale=1)[0]
        return [*heavier, replace(last, count=self.seen - sum(tier.count for tier in heavier))]

    def records(self) -> list[Tier]:
        longest = dict.fromkeys(self._longest[axis] for axis in self._varying_axes())
        return sorted(longest, key=lambda tier: element_count(tier.shapes), reverse=True)

    def lightest(self) -> Tier | None:
        return None if self.is_uniform else self._lightest

    def _varying_axes(self) -> list[tuple[str, int]]:
        longest = self._longest.items()
        return [
            (part, axis) for (part, axis), t in longest if t.shapes[part][axis] > self._shortest[part, axis]
        ]

    def _rankings(self) -> list[list[Tier]]:
        tiers = sorted(
            self._tiers.values(), key=lambda t: (element_count(t.shapes), [*t.shapes.values()]), reverse=True
        )
        rankings = [tiers[:_MOST_TIERS]]
        for part in dict.fromkeys(part for part, _ in self._varying_axes()):
            ranked = sorted(tiers, key=lambda tier: math.prod(tier.shapes.get(part, (0,))), reverse=True)
            if ranked[:_MOST_TIERS] not in rankings and len(rankings) <= _MOST_PARTS_RANKED:
                rankings.append(ranked[:_MOST_TIERS])
        return rankings

    def _keep_peer(self, tier: Tier, sample: Any) -> None:
        if self._peer_count < _MOST_PEERS and self._peer_bytes < _MOST_PEER_BYTES:
            tier.peers.append(copy_sample(sample))
            self._peer_count += 1
            self._peer_bytes += 4 * element_count(tier.shapes)


class HeaviestBatches:
    """The batches that hold a record: which measure costs the model most is unknown."""

    def __init__(self) -> None:
        self.seen = 0  # samples
        self._per_sample: set[int] = set()
        self._heaviest_totals: list[int] = []
        self._records: dict[object, tuple[tuple[int, ...], Any]] = {}

    @property
    def is_uniform(self) -> bool:
        return len(self._per_sample) <= 1

    @property
    def has_outlier(self) -> bool:
        """Whether the heaviest batch stands alone, as it does where chance has not shown its worst."""
        return self._heaviest_totals[0] > self._heaviest_totals[-1] * _TIER_WIDTH

    def add(self, item: Any, length: int, batch: Any) -> None:
        """`item` is kept if `batch`, of `length` samples, sets a record."""
        self.seen += length
        shapes, total = shapes_of(batch), element_total(batch)
        self._per_sample.add(total // length)
        self._heaviest_totals = heapq.nlargest(_RUNNERS_UP + 1, [*self._heaviest_totals, total])
        # Attention grows with the square of a sample's size.
        measures: dict[object, int] = {"total": total, "squares": total**2 // length, "samples": length}
        measures |= {part: math.prod(shape) for part, shape in shapes.items()}
        measures |= {(part, axis): n for part, shape in shapes.items() for axis, n in enumerate(shape)}
        for name, value in measures.items():
            score = value, total, length
            if name not in self._records or score > self._records[name][0]:
                self._records[name] = score, item

    def batches(self) -> list[Any]:
        return list({id(item): item for _, item in self._records.values()}.values())[:_MOST_BATCHES]


def element_count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _tier_key(shapes: Shapes) -> tuple[Any, ...]:
    return tuple(
        (part, int(math.log1p(math.prod(shape)) / math.log(_TIER_WIDTH))) for part, shape in shapes.items()
    )
