"""How much to reserve for a training. Held to its probed peak, a loop can still run out of memory."""

from hpo_batch.memory.epochs import fits_epochs
from hpo_batch.probe.task_search import TaskSearch
from hpo_batch.probe.validation import Validation
from hpo_batch.units import MIB

# Over the peak. Whatever the order of its steps, a loop needs less than twice that.
_SHARES = (1.2, 1.5, 2)
_SLACK_BYTES = 64 * MIB
# One for each size of the short last batch that the allocator model replays.
_REPLAYS = 4


def least_bytes(peak_bytes: int) -> int:
    return int(peak_bytes * _SHARES[0]) + _SLACK_BYTES


def bytes_under_a_cap(
    search: TaskSearch, size: int, validation: Validation | None, eval_size: int, peak_bytes: int
) -> int:
    """The least cap under which the allocator model passes whole epochs; a roomy one if it cannot tell."""
    caps = [int(peak_bytes * share) + _SLACK_BYTES for share in _SHARES]
    training, turns, empties_cache = search.traced_steps(size), None, False
    if validation and eval_size:
        turns, empties_cache = (
            search.executor.traced_steps(validation.task, eval_size),
            validation.empties_cache,
        )
        if turns is None:
            return caps[-1] + validation.curve().bytes_at(eval_size)
    if training is None:
        return caps[-1 if search.probe.device.caching else 0]
    untraced_bytes = max(search.untraced_bytes(size), 0)
    for cap in caps:
        replayed = [cap - _SLACK_BYTES - untraced_bytes] * _REPLAYS
        if cap >= search.allowed_bytes or fits_epochs(
            training, size, turns, eval_size, caps=replayed, empties_cache=empties_cache
        ):
            return cap
    return search.probe.budget.whole_bytes
