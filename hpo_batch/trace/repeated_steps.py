"""Spare a trace its third step, where the trace at the base size shows that to repeat the second.

The second step at this size gives the third's shapes and bytes, and the base trace the order of its frees.
The result is what all three steps would have given, with the same digest. The second step is always traced:
it is the first beside gradients and optimizer state, and may differ from the first only at a large size.
"""

from typing import Any, NamedTuple


class StepEntries(NamedTuple):
    """A trace's events, or the notes that it digests. In both, a negative integer is a free.

    Attributes:
        ends: For each step, the number of entries until its end.
    """

    entries: list[Any]
    ends: tuple[int, ...]


def completed(first_two: StepEntries, base: StepEntries) -> StepEntries | None:
    """Two steps, with the third. None unless they and the base show that it repeats the second.

    >>> base = StepEntries([5, ~0, 6, ~1, 6, ~2], (2, 4, 6))
    >>> completed(StepEntries([50, ~0, 60, ~1], (2, 4)), base).entries
    [50, -1, 60, -2, 60, -3]
    """
    if len(base.ends) != 3 or first_two.ends != base.ends[:2]:
        return None
    first_end, second_end = first_two.ends
    rest = base.entries[second_end:]
    is_repeated = _without_frees(rest) == _without_frees(base.entries[first_end:second_end])
    if not is_repeated or _frees(first_two.entries) != _frees(base.entries[:second_end]):
        return None
    second = iter(_without_frees(first_two.entries[first_end:]))
    return StepEntries(
        first_two.entries + [entry if _is_free(entry) else next(second) for entry in rest], base.ends
    )


def _frees(entries: list[Any]) -> list[int]:
    """Each in its place, with a zero for every other entry."""
    return [entry if _is_free(entry) else 0 for entry in entries]


def _without_frees(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if not _is_free(entry)]


def _is_free(entry: object) -> bool:
    return type(entry) is int and entry < 0
