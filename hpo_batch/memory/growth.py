"""Tensors that pile up over an epoch, such as logits for a metric."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from hpo_batch.units import KIB, format_bytes

# The first has nothing before it, and the next two show whether anything piles up.
REPEATS_OF_A_VALIDATION_BATCH = 3
# What a whole epoch of training keeps is left to the margin if it is less than this.
LEAST_PILE_BYTES = 64 * KIB


class PileCopies(NamedTuple):
    """How many times over a loop holds its pile besides, as `torch.cat` makes it do."""

    in_each_step: float = 0.0
    at_the_end: float = 0.0


def growth_in(held_bytes: Sequence[int]) -> int:
    """What each step adds, given the bytes that were alive after each of several steps.

    A loop may hold more between its updates, so the lowest points of the three thirds are compared.
    """
    if not (third := len(held_bytes) // 3):
        return 0
    last = held_bytes[-3 * third :]
    floors = [min(last[start : start + third]) for start in range(0, len(last), third)]
    return max(min(after - before for before, after in pairwise(floors)), 0) // third


def describe_growth(phase: str, bytes_per_sample: float, sample_count: int | None, copies: float = 0) -> str:
    """`phase` is "Training" or "Validation"."""
    if sample_count is None:
        return f"{phase} keeps {format_bytes(bytes_per_sample)} for each sample until its epoch ends."
    copied = (
        f", and a copy of that takes {format_bytes(bytes_per_sample * sample_count * copies)}"
        if copies >= 1 / 2
        else ""
    )
    total = format_bytes(bytes_per_sample * sample_count)
    return f"{phase} keeps {total} for its {sample_count:,} samples until its epoch ends{copied}."
