"""Complete a trace from the one at the base size, where that shows later steps to repeat an earlier one.

A step that neither counts nor draws does in its second and third turn what it did in its first, less the
making of optimizer state. So the first step at another size gives the shapes and bytes of the later ones,
and the base trace their order. The result is what all three steps would have given, with the same digest.
"""

import re
from itertools import pairwise
from typing import Any, NamedTuple

# SGD first updates its momentum in the second step. Such an operation allocates nothing.
_IN_PLACE_FOREACH = re.compile(r"\('_foreach_\w+_\.")


class Log(NamedTuple):
    """A trace's events, or the notes that it digests. In both, a negative integer is a free.

    Attributes:
        ends: The number of entries until the model is built, and until the end of each step.
    """

    entries: list[Any]
    ends: tuple[int, ...]


def completed(log: Log, base: Log) -> Log | None:
    """The log with the steps that it lacks. None unless each of them repeats its last step.

    >>> completed(Log([7, 50, 9, ~1], (1, 4)), Log([7, 2, 9, ~1, 2, ~3], (1, 4, 6))).entries
    [7, 50, 9, -2, 50, -4]
    """
    count, rest = len(log.ends), base.entries[base.ends[-1] :]
    if count == len(base.ends) or log.ends != base.ends[:count] or not all(map(_is_free, rest)):
        return None
    pairs = list(zip(base.entries, log.entries, strict=False))
    if any(at_base != here and (_is_free(at_base) or _is_free(here)) for at_base, here in pairs):
        return None
    last = [pair for pair in pairs[log.ends[-2] :] if not _is_free(pair[0])]
    entries = list(log.entries)
    for start, end in pairwise(base.ends[count - 1 :]):
        if (step := _at_this_size(base.entries[start:end], last)) is None:
            return None
        entries += step
    return Log(entries + rest, base.ends)


def _at_this_size(step: list[Any], earlier: list[tuple[Any, Any]]) -> list[Any] | None:
    """A step of the base trace, given an earlier step's entries at the base size and at this one.

    It may leave out those of the earlier step's entries that are the same at both sizes, and no others.
    """
    remaining, entries = iter(earlier), []
    for entry in step:
        if _is_free(entry) or (_updates_in_place(entry) and all(entry != each for each, _ in earlier)):
            entries.append(entry)
            continue
        for at_base, here in remaining:
            if at_base == entry:
                entries.append(here)
                break
            if at_base != here:
                return None
        else:
            return None
    return entries if all(at_base == here for at_base, here in remaining) else None


def _is_free(entry: object) -> bool:
    return type(entry) is int and entry < 0


def _updates_in_place(entry: object) -> bool:
    return type(entry) is str and bool(_IN_PLACE_FOREACH.match(entry))
