"""How a batch is divided for gradient accumulation."""

import math


def chunk_size(batch_size: int, most: int, fewest: int = 1) -> int | None:
    """The chunk size: a divisor if one is at least half of `most`. None if a chunk would be under `fewest`.

    >>> chunk_size(128, 96), chunk_size(127, 50), chunk_size(5, 2, fewest=2)
    (64, 43, None)
    """
    for size in range(most, max(math.ceil(most / 2), fewest) - 1, -1):
        if batch_size % size == 0:
            return size
    sizes = chunk_sizes(batch_size, most) if most else [0]
    return sizes[0] if sizes[-1] >= fewest else None


def chunk_sizes(batch_size: int, most: int) -> list[int]:
    """As few chunks as will do, as equal as can be, the larger first."""
    count = math.ceil(batch_size / most)
    return [batch_size // count + (index < batch_size % count) for index in range(count)]


def describe_split(batch_size: int, micro_batch_size: int) -> str:
    """
    >>> describe_split(128, 64), describe_split(127, 43)
    ('2 x 64', '3 micro-batches of at most 43')
    """
    count = math.ceil(batch_size / micro_batch_size)
    if batch_size % micro_batch_size:
        return f"{count} micro-batches of at most {micro_batch_size}"
    return f"{count} x {micro_batch_size}"
