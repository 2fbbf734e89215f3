"""Fill in the later steps of a trace that ran only the first, from a whole trace at another size.

An estimate traces several sizes, and this spares it two steps of three. No probe relies on it.
"""

from dataclasses import replace

from hpo_batch.trace.result import Trace
from hpo_batch.trace.varying_steps import is_steady


def first_step_tells_all(whole: Trace) -> bool:
    """Whether every allocation of its later steps has its like in the first."""
    if not is_steady(whole):
        return False
    kinds, count = _kinds(whole), sum(event >= 0 for event in whole.events[: whole.step_ends[0]])
    return set(kinds[count:]) <= set(kinds[:count])


def with_later_steps(first: Trace, whole: Trace) -> Trace | None:
    """None if the first step goes otherwise at its size, or allocations that were alike now differ."""
    end = whole.step_ends[0]
    order, its_order = ([min(event, 0) for event in found.events[:end]] for found in (first, whole))
    if not first.exact or first.step_ends != (end,) or order != its_order:
        return None
    kinds, sizes = _kinds(whole), [event for event in first.events[:end] if event >= 0]
    later_kinds, by_kind = kinds[len(sizes) :], dict(zip(kinds, sizes, strict=False))
    needed = set(later_kinds)
    if any(by_kind[kind] != size for kind, size in zip(kinds, sizes, strict=False) if kind in needed):
        return None
    later_sizes = map(by_kind.__getitem__, later_kinds)
    later = [next(later_sizes) if event >= 0 else event for event in whole.events[end:]]
    return replace(whole, digest="", events=first.events[:end] + later)


def _kinds(trace: Trace) -> list[tuple[int, int]]:
    return list(zip(trace.origins, (event for event in trace.events if event >= 0), strict=True))
