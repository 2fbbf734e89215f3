"""Predict the budget under which a refused batch would pass. No real step may exceed the present one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hpo_batch.memory import evidence
from hpo_batch.memory.allocator import peak_live, replay
from hpo_batch.memory.epochs import fits_epochs
from hpo_batch.probe.task_search import TaskSearch
from hpo_batch.probe.validation import Validation
from hpo_batch.records import Observation
from hpo_batch.units import unit_for

# A trace misses a few percent of what some kernels take. Real steps at the very size miss nothing.
_HEADROOM, _HEADROOM_IF_MEASURED = 1.05, 1.005
_RISE = 1.02
_FAR_BEYOND = 8


@dataclass(frozen=True)
class Need:
    """What the steps of one task need at one size.

    Attributes:
        least_bytes: No less will do.
        passes: Whether they are predicted to pass when they are allowed so many bytes, and no fewer.
        seen: The real steps of this task.
    """

    size: int
    least_bytes: int
    passes: Callable[[int], bool]
    seen: Sequence[Observation]
    caching: bool

    def is_met_by(self, allowed_bytes: int) -> bool:
        is_measured = any(seen.batch_size == self.size and seen.tensor_bytes for seen in self.seen)
        lower_bytes = int(allowed_bytes / (_HEADROOM_IF_MEASURED if is_measured else _HEADROOM))
        # A failure may rule out more than its own budget, as an OOM in training does.
        is_open = self.size < evidence.first_ruled_out(self.seen, allowed_bytes, caching=self.caching)
        # More room is not always safer under a caching allocator, so both are replayed.
        return (
            is_open
            and self.least_bytes <= lower_bytes
            and all(map(self.passes, (lower_bytes, allowed_bytes)))
        )


def need_of_training(search: TaskSearch, size: int) -> Need | None:
    """None if neither a trace nor a real step shows what it needs, or if the step raises at this size."""
    executor, task, caching = search.executor, search.task, search.probe.device.caching
    if executor.raises(task, size):
        return None
    trace = executor.trace(task, executor.base_size if executor.base(task).error else size)
    seen = [*search.log.stored, *search.log.observations]
    untraced_bytes = max(search.untraced_bytes(size), 0)
    steps = None if trace.error else search.traced_steps(size)

    def passes(allowed_bytes: int) -> bool:
        cap_bytes = allowed_bytes - untraced_bytes
        if steps:
            return fits_epochs(steps, size, caps=[cap_bytes])
        return not caching or replay(trace.events, cap_bytes, trace.optional) is not None

    least_bytes = peak_live(trace.needed_events) + untraced_bytes
    has_failed = size >= evidence.first_ruled_out(seen, search.allowed_bytes, caching=caching)
    is_unforeseen = has_failed and least_bytes <= search.allowed_bytes and passes(search.allowed_bytes)
    if trace.error or is_unforeseen:
        lasting = search.log.resident or trace.resident
        if not (scaled_bytes := _scaled_up(seen, size, lasting.weights + lasting.optimizer)):
            return None
        least_bytes = scaled_bytes
    return Need(size, least_bytes, passes, seen, caching)


def need_of_validation(
    validation: Validation, size: int, training: TaskSearch, training_size: int
) -> Need | None:
    """Beside training at `training_size`. None if neither a trace nor a real step shows what it needs."""
    executor, search = training.executor, validation.search_for(training, training_size)
    trace, caching = executor.trace(validation.task, size), training.probe.device.caching
    seen = [*search.log.stored, *search.log.observations]
    # On the CPU its steps run alone, under the budget less what training leaves alive.
    beside_bytes = training.allowed_bytes - search.allowed_bytes
    least_bytes = search.curve(size).corrected(seen).live_bytes(size)
    if trace.error and not (least_bytes := _scaled_up(seen, size, 0)):
        return None
    steps, own_steps = training.traced_steps(training_size), executor.traced_steps(validation.task, size)
    untraced_bytes = max(least_bytes - peak_live(trace.events) - search.leftover_bytes, 0)
    untraced_bytes += max(training.untraced_bytes(training_size), 0)

    def passes(allowed_bytes: int) -> bool:
        if not (steps and own_steps):
            return not caching or search.curve(size).fits(size, allowed_bytes)
        caps = [allowed_bytes - untraced_bytes]
        return fits_epochs(
            steps, training_size, own_steps, size, caps=caps, empties_cache=validation.empties_cache
        )

    return Need(size, least_bytes + beside_bytes, passes, seen, caching)


def smallest_budget(needs: Sequence[Need], now_bytes: int, allowed_of: Callable[[int], int]) -> int | None:
    """The first round budget above the present one that meets every need. None if there is none.

    Args:
        allowed_of: From a budget to what it leaves for the steps.
    """
    budget_bytes = _rounded_up(max(now_bytes + 1, *(need.least_bytes for need in needs)))
    most_bytes = budget_bytes * _FAR_BEYOND + 2**28  # a cache's first segments can dwarf a small model
    while (allowed_bytes := allowed_of(budget_bytes)) < most_bytes:
        if all(need.is_met_by(allowed_bytes) for need in needs):
            return budget_bytes
        budget_bytes = _rounded_up(budget_bytes * _RISE)
    return None


def budget_in_words(budget_bytes: int) -> str:
    """With three digits, which `parse_budget` reads as the same bytes.

    >>> budget_in_words(_rounded_up(27.31 * 2**20)), budget_in_words(_rounded_up(1.101 * 2**30))
    ('27.4 MiB', '1.11 GiB')
    """
    name, unit_bytes = unit_for(budget_bytes)
    return f"{round(budget_bytes / unit_bytes, 2):g} {name}"


def _rounded_up(size_bytes: float) -> int:
    unit_bytes = unit_for(size_bytes)[1]
    scale = 100 if size_bytes < 10 * unit_bytes else 10 if size_bytes < 100 * unit_bytes else 1
    return int(math.ceil(size_bytes / unit_bytes * scale) / scale * unit_bytes)


def _scaled_up(seen: Sequence[Observation], size: int, lasting_bytes: int) -> int:
    """The peak of the largest steps that ran to their end, with all but what lasts grown in proportion."""
    ran = max((each for each in seen if each.tensor_bytes), key=lambda each: each.batch_size, default=None)
    if ran is None:
        return 0
    return int(lasting_bytes + max(ran.peak_bytes - lasting_bytes, 0) * max(size / ran.batch_size, 1))
