"""The one rule for which batch sizes a model's observations allow. The probe and every query use it."""

import math
from collections.abc import Iterable, Sequence

from hpo_batch.memory.curve import Curve
from hpo_batch.records import Mode, Observation

# A size that ran out of memory in training had passed its probe, as one sample less would. So step well back.
_SHARE_KEPT_AFTER_LATE_OOM = 0.8
# Quick steps leave out the last batch, turns with validation, autotuning and compiling. This covers them all.
QUICK_STEPS_FACTOR = 3


def bears_on(seen: Observation, mode: Mode, variant: str = "") -> bool:
    """Whether an observation says something about steps of this mode and variant.

    Where a micro-batch ran out of memory in training, a whole batch of that size will too.
    """
    is_late_micro_batch = (seen.mode, seen.outcome) == ("split", "late_oom")
    return (seen.mode, seen.variant) == (mode, variant) or (
        is_late_micro_batch and (mode, variant) == ("train", "")
    )


def has_passed(seen: Observation, allowed_bytes: int) -> bool:
    """Whether all of its steps ran, and within these bytes."""
    return (
        seen.tensor_bytes > 0
        and seen.peak_bytes * (QUICK_STEPS_FACTOR if seen.is_quick else 1) <= allowed_bytes
    )


def first_unsafe(seen: Observation, allowed_bytes: int, *, caching: bool) -> float:
    """The smallest batch size that an observation rules out under a budget; infinity if none.

    Args:
        caching: Whether the device has a caching allocator. One that had more room took more than it
            needs, so its peak proves no failure under a smaller budget.
    """
    if seen.outcome == "kernel":  # more memory does not lift a kernel's limit
        return seen.batch_size
    if seen.outcome == "late_oom":
        return first_unsafe_after_late_oom(seen.batch_size, seen.allowed_bytes, allowed_bytes)
    if has_passed(seen, allowed_bytes):
        return math.inf
    is_over = not caching and seen.peak_bytes > allowed_bytes
    is_oom = seen.outcome == "oom" and seen.allowed_bytes >= allowed_bytes
    return seen.batch_size if is_over or is_oom else math.inf


def first_unsafe_after_late_oom(failed_size: int, its_allowed_bytes: int, allowed_bytes: int) -> int:
    """The smallest size that is refused after an OOM in training. A larger budget raises it in proportion.

    >>> [first_unsafe_after_late_oom(100, 10, allowed_bytes) for allowed_bytes in (5, 10, 20)]
    [81, 81, 161]
    """
    growth = max(allowed_bytes / max(its_allowed_bytes, 1), 1)
    return int(failed_size * _SHARE_KEPT_AFTER_LATE_OOM * growth) + 1


def first_ruled_out(observations: Iterable[Observation], allowed_bytes: int, *, caching: bool) -> float:
    """The smallest batch size that any of the observations rules out; infinity if none."""
    sizes = (first_unsafe(seen, allowed_bytes, caching=caching) for seen in observations)
    return min(sizes, default=math.inf)


def pass_for(
    size: int, observations: Sequence[Observation], allowed_bytes: int, curve: Curve | None
) -> Observation | None:
    """The observation that shows a batch size to be safe under a budget, if there is one.

    That is a pass at this size or the nearest above it, with no failure at or below either. A larger pass
    counts only if the allocator model passes both sizes, since fitting is not monotone, and never for a
    single sample, which takes other paths.

    Args:
        curve: Corrected by the observations. Without one, only a pass at this very size counts.
    """
    caching = bool(curve and curve.caching)
    if size >= first_ruled_out(observations, allowed_bytes, caching=caching):
        return None
    # A size that failed late had passed its steps, so the passes above it still speak for smaller sizes.
    probed = [seen for seen in observations if seen.outcome != "late_oom"]
    first_failure = first_ruled_out(probed, allowed_bytes, caching=caching)
    passes = [seen for seen in probed if has_passed(seen, allowed_bytes)]
    candidates = [seen for seen in passes if size <= seen.batch_size < first_failure]
    nearest = min(candidates, key=lambda seen: (seen.batch_size, -seen.peak_bytes), default=None)
    if nearest is None or nearest.batch_size == size:
        return nearest
    if curve and size > 1 and all(curve.fits(n, allowed_bytes) for n in (size, nearest.batch_size)):
        return nearest
    return None
