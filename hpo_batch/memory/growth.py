"""Tensors that pile up over a validation epoch, such as logits for a metric."""

from collections.abc import Sequence
from itertools import pairwise

from hpo_batch.units import format_bytes

# The first has nothing before it, and the next two show whether anything piles up.
REPEATS_OF_A_VALIDATION_BATCH = 3


def growth_in(held_bytes: Sequence[int]) -> int:
    """What each step adds, given the bytes that were alive after each. The last steps had the same batch."""
    steps = pairwise(held_bytes[-REPEATS_OF_A_VALIDATION_BATCH:])
    return max(min((after - before for before, after in steps), default=0), 0)


def describe_growth(bytes_per_sample: float, sample_count: int | None) -> str:
    if sample_count is None:
        return f"Validation keeps {format_bytes(bytes_per_sample)} for each sample until its epoch ends."
    total = format_bytes(bytes_per_sample * sample_count)
    return f"Validation keeps {total} for its {sample_count:,} samples until its epoch ends."
