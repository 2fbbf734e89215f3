"""Say why a request is refused, and what would make it pass."""

from collections.abc import Sequence

from hpo_batch.probe import messages
from hpo_batch.probe.decision import Decision, Request
from hpo_batch.probe.probe import Probe
from hpo_batch.probe.search import SearchResult
from hpo_batch.probe.validation import Validation


def for_training(
    probe: Probe, request: Request, sizes: Sequence[int], decision: Decision, found: SearchResult
) -> str:
    """None of the acceptable `sizes` can train. `found` is the limit for whole batches."""
    allowed_bytes = probe.budget.allowed_bytes
    if request.split and found.max_batch:
        shortfall = messages.shortfall(found, sizes[-1], decision.wanted_bytes, allowed_bytes)
        fix = messages.cannot_be_split(probe.base_trace.has_batch_norm)
    else:
        smallest = 1 if request.split else sizes[0]
        shortfall = messages.shortfall(found, smallest, decision.need_bytes, allowed_bytes)
        can_split = probe.executor.work.loss is not None
        fix = messages.fix(found, smallest, can_split=can_split, need_bytes=decision.need_bytes)
    return messages.sentences(shortfall, fix, decision.limit._expandable_segments_gain())


def for_validation(probe: Probe, validation: Validation, size: int, need_bytes: int, fitting: int) -> str:
    """Training fits, and validation at `size` does not."""
    return messages.validation_shortfall(
        size, need_bytes, probe.budget.allowed_bytes, fitting, validation.growth_in_words()
    )
