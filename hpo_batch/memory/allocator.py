"""A model of PyTorch's CUDA caching allocator: rounding, pools, splitting, release and retry."""

from bisect import bisect_left, insort
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from hpo_batch.units import MIB

_ROUNDING = 512
_LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_OWN_SEGMENT_FROM = 10 * MIB


class OverCap(Exception):
    """A request needs a new segment, and there is no room for one even after the cache is emptied."""


@dataclass(slots=True, eq=False)
class Block:
    address: int
    size: int
    small: bool
    free: bool = True
    before: "Block | None" = None
    after: "Block | None" = None


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Allocator:
    """One stream under the default settings."""

    def __init__(self, cap_bytes: int | None = None) -> None:
        self.cap_bytes = cap_bytes
        self.reserved = self.peak_reserved = self.next_address = 0
        self.allocated = self.peak_allocated = 0  # a block that was not split counts whole
        self.pools: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}

    def allocate(self, requested: int, *, is_optional: bool = False) -> Block:
        """An optional request, such as a workspace of cuDNN's, gets an empty block if there is no room."""
        if is_optional:
            try:
                return self.allocate(requested)
            except OverCap:
                requested = 0
        if not requested:
            return Block(0, 0, small=True)  # an empty tensor never reaches the allocator
        size = _round_up(requested, _ROUNDING)
        small = size <= _LARGEST_SMALL_REQUEST
        pool = self.pools[small]
        index = bisect_left(pool, (size,))
        block = pool.pop(index)[2] if index < len(pool) else self._new_segment(size, small)
        left = block.size - size
        if left >= _ROUNDING if small else left > _LARGEST_SMALL_REQUEST:
            rest = Block(block.address + size, left, small, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._offer(rest)
        block.free = False
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def release(self, block: Block) -> None:
        if not block.size:
            return
        block.free = True
        self.allocated -= block.size
        if block.before and block.before.free:
            self._withdraw(block.before)
            block = self._merge(block.before, block)
        if block.after and block.after.free:
            self._withdraw(block.after)
            block = self._merge(block, block.after)
        self._offer(block)

    def empty_cache(self) -> None:
        """Give back the segments that are wholly free. One with a live block in it stays."""
        for pool in self.pools.values():
            self.reserved -= sum(size for size, _, block in pool if not (block.before or block.after))
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]

    def _new_segment(self, size: int, small: bool) -> Block:
        if small:
            segment = _SMALL_SEGMENT
        else:
            segment = _LARGE_SEGMENT if size < _OWN_SEGMENT_FROM else _round_up(size, _SMALL_SEGMENT)
        if self.cap_bytes is not None and self.reserved + segment > self.cap_bytes:
            self.empty_cache()
            if self.reserved + segment > self.cap_bytes:
                raise OverCap
        self.reserved += segment
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self.next_address += segment
        return Block(self.next_address - segment, segment, small)

    def _offer(self, block: Block) -> None:
        insort(self.pools[block.small], (block.size, block.address, block))

    def _withdraw(self, block: Block) -> None:
        pool = self.pools[block.small]
        del pool[bisect_left(pool, (block.size, block.address))]

    @staticmethod
    def _merge(first: Block, second: Block) -> Block:
        first.size += second.size
        first.after = second.after
        if second.after:
            second.after.before = first
        return first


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
    blocks: list[Block] = []
    try:
        for event in events:
            if event < 0:
                allocator.release(blocks[~event])
            else:
                blocks.append(allocator.allocate(event, is_optional=len(blocks) in optional))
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
