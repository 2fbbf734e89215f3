"""A model of PyTorch's CUDA caching allocator: rounding, pools, splitting, release and retry."""

from bisect import bisect_left, insort
from collections.abc import Collection, Container, Iterable, Sequence
from itertools import count

from hpo_batch.units import MIB

# Expandable segments, which are not modelled, map memory in pages and so take this much more.
PAGE_SLACK_BYTES = 44 * MIB
_ROUNDING = 512
_LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_OWN_SEGMENT_FROM = 10 * MIB
# A pool holds each free block as one integer, its size above its address, which sorts faster than a pair.
_ADDRESS_BITS = 96
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1

# The address and the size of each live block, by the number of its request.
Blocks = dict[int, tuple[int, int]]


class OverCap(Exception):
    """A request needs a new segment, and there is no room for one even after the cache is emptied."""


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Allocator:
    """One stream under the default settings."""

    def __init__(self, cap_bytes: int | None = None) -> None:
        self.cap_bytes = cap_bytes
        self.reserved = self.peak_reserved = self.next_address = 0
        self.allocated = self.peak_allocated = 0  # a block that was not split counts whole
        self.refused: set[int] = set()  # the numbers of optional requests
        self._pools: tuple[list[int], list[int]] = [], []  # small and large
        self._segments: set[int] = set()  # each as a pool would hold it
        self._free_from: dict[int, int] = {}  # the size of the free block that starts at an address
        self._free_until: dict[int, int] = {}  # and of the one that ends there

    def run(
        self, events: Iterable[int], blocks: Blocks, number: int = 0, optional: Container[int] = ()
    ) -> None:
        """Serve events as :func:`replay` describes them, whose first request has this number.

        A probe replays a million events, so this is one loop that calls no function of ours for most of them.
        """
        pools, free_from, free_until = self._pools, self._free_from, self._free_until
        allocated, peak = self.allocated, self.peak_allocated
        for event in events:
            if event > 0:
                size = (event + _ROUNDING - 1) & -_ROUNDING
                is_large = size > _LARGEST_SMALL_REQUEST
                pool = pools[is_large]
                if (index := bisect_left(pool, size << _ADDRESS_BITS)) < len(pool):
                    address = pool.pop(index) & _ADDRESS_MASK
                    whole = free_from.pop(address)
                    del free_until[address + whole]
                elif segment := self._new_segment(size):
                    address, whole = segment
                elif number in optional:
                    self.refused.add(number)
                    number += 1
                    continue
                else:
                    self.allocated, self.peak_allocated = allocated, peak
                    raise OverCap
                if (left := whole - size) > (_LARGEST_SMALL_REQUEST if is_large else 0):
                    insort(pool, left << _ADDRESS_BITS | address + size)
                    free_from[address + size] = free_until[address + whole] = left
                else:
                    size = whole
                blocks[number] = address, size
                allocated += size
                if allocated > peak:
                    peak = allocated
            elif event < 0:
                if block := blocks.pop(~event, None):  # an empty tensor never reaches the allocator
                    address, size = block
                    allocated -= size
                    pool, end = pools[size > _LARGEST_SMALL_REQUEST], address + size
                    if before := free_until.pop(address, 0):
                        address -= before
                        del pool[bisect_left(pool, before << _ADDRESS_BITS | address)]
                    if after := free_from.pop(end, 0):
                        del pool[bisect_left(pool, after << _ADDRESS_BITS | end)]
                    free_from[address] = free_until[end + after] = size = before + size + after
                    insort(pool, size << _ADDRESS_BITS | address)
                continue
            number += 1
        self.allocated, self.peak_allocated = allocated, peak

    def empty_cache(self) -> None:
        """Give back the segments that are wholly free. One with a live block in it stays."""
        for pool in self._pools:
            unused = self._segments.intersection(pool)
            pool[:] = [block for block in pool if block not in unused]
            self._segments -= unused
            for address in (segment & _ADDRESS_MASK for segment in unused):
                self.reserved -= self._free_until.pop(address + self._free_from.pop(address))

    def _new_segment(self, size: int) -> tuple[int, int] | None:
        """Its address and size. None if there is no room, even after the cache is emptied."""
        if size <= _LARGEST_SMALL_REQUEST:
            size = _SMALL_SEGMENT
        else:
            size = _LARGE_SEGMENT if size < _OWN_SEGMENT_FROM else _round_up(size, _SMALL_SEGMENT)
        if self.cap_bytes is not None and self.reserved + size > self.cap_bytes:
            self.empty_cache()
            if self.reserved + size > self.cap_bytes:
                return None
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        address = self.next_address
        self.next_address += size + _ROUNDING  # the gap keeps the blocks of two segments from merging
        self._segments.add(size << _ADDRESS_BITS | address)
        return address, size


def replay(
    events: Iterable[int], cap_bytes: int | None = None, optional: Container[int] = ()
) -> Allocator | None:
    """The allocator after the events, or ``None`` if it runs out of memory under the cap.

    An event is a request for that many bytes or, as ``~k``, the release of request number ``k``.
    The requests whose numbers are `optional` may be refused, and the rest go on.

    >>> replay([3 * MIB, ~0, 5 * MIB]).peak_reserved // MIB
    20
    """
    allocator = Allocator(cap_bytes)
    try:
        allocator.run(events, {}, optional=optional)
    except OverCap:
        return None
    return allocator


def without_optional(events: list[int], optional: Collection[int]) -> list[int]:
    """The events, with no bytes for the requests of these numbers."""
    if not optional:
        return events
    numbers = count()
    return [0 if event >= 0 and next(numbers) in optional else event for event in events]


def peak_live(events: Iterable[int]) -> int:
    """The most bytes that are requested and not yet released."""
    sizes: list[int] = []
    live = peak = 0
    for event in events:
        if event >= 0:
            sizes.append(event)
            live += event
            if live > peak:
                peak = live
        else:
            live -= sizes[~event]
    return peak


def live_after(events: Sequence[int]) -> int:
    """The bytes that are still requested at the end."""
    sizes = [event for event in events if event >= 0]
    return sum(sizes) - sum(sizes[~event] for event in events if event < 0)
