"""How many of a model's blocks must be checkpointed for a batch to fit."""

from collections.abc import Callable
from dataclasses import replace

from hpo_batch.memory.model import AIM, NEAR
from hpo_batch.probe.actions import Action, RunTrace
from hpo_batch.probe.bracket import SearchResult
from hpo_batch.probe.series import Series, first_traces
from hpo_batch.records import Task


def with_all_blocks(plain: Series, size: int) -> Series | RunTrace | None:
    """None if the model has no blocks, or if its step cannot take checkpointing."""
    if not (count := plain.traces.base.block_count):
        return None
    series = _with_blocks(plain, count)
    if action := first_traces(plain.evidence, series.task, size):
        return action
    return None if series.traces.base.error and not plain.traces.base.error else series


def fewest_blocks(
    full: Series, size: int, confirm: Callable[[Series], SearchResult | Action]
) -> tuple[Series, SearchResult] | Action | None:
    """The series with the fewest blocks in which real steps pass at this size, and that pass.

    Traces choose the number to run. Where the step cannot be traced, real steps do.

    Args:
        full: The series with all blocks checkpointed.
    """
    total, is_traced = full.task.checkpointed_blocks, not full.traces.base.error

    def run(count: int) -> SearchResult | Action:
        series = _with_blocks(full, count)
        return series.first_traces(size) or confirm(series)

    def share(count: int) -> float | Action:
        """Of the budget. Real steps show only on which side of 1 it lies."""
        if is_traced:
            return _predicted_share(_with_blocks(full, count), size)
        found = run(count)
        return found if isinstance(found, Action) else 0.0 if found.max_batch else 2.0

    if isinstance(least := share(total), Action):
        return least
    if least > NEAR / AIM and (full.traces.base.exact or not is_traced):
        return None
    plain_share = _with_blocks(full, 0).curve.bytes_at(size) / full.allowed_bytes if is_traced else 2.0
    too_few, enough = (max(full.request.fewest_blocks - 1, 0), max(plain_share, NEAR)), (total, least)
    while enough[1] <= 1 and enough[0] - too_few[0] > 1:
        # Each block saves about as much as the one before.
        guess = too_few[0] + (enough[0] - too_few[0]) * (too_few[1] - 1) / (too_few[1] - enough[1])
        count = min(max(round(guess), too_few[0] + 1), enough[0] - 1)
        if isinstance(found := share(count), Action):
            return found
        if found <= 1:  # later blocks often save little, so lean further towards fewer
            too_few, enough = (too_few[0], (too_few[1] + 1) / 2), (count, found)
        else:
            too_few = count, found
    # If the trace has missed something, ever more blocks are added.
    for count in sorted({min(enough[0] + 2**power - 1, total) for power in range(total.bit_length() + 1)}):
        if isinstance(result := run(count), Action):
            return result
        if result.max_batch:
            return _with_blocks(full, count), result
    return None


def would_fit(plain: Series) -> bool | RunTrace:
    """For a refusal's advice: whether the batch that was refused is predicted to fit with checkpointing."""
    request, base = plain.request, plain.traces.base
    if (
        not (request.sizes and base.block_count)
        or request.is_yes_or_no
        or base.error
        or plain.evidence.short_data
    ):
        return False
    size, kept_bytes = request.sizes[-1], base.resident.weights + base.resident.optimizer
    need_bytes = plain.curve.live_bytes(size)
    # One block's activations remain, so a batch that is far too large is not worth the traces.
    least_bytes = kept_bytes + (need_bytes - kept_bytes) / base.block_count
    if (
        request.is_for_sampler
        or plain.curve.fits(size, plain.allowed_bytes)
        or least_bytes > plain.allowed_bytes
    ):
        return False
    series = with_all_blocks(plain, size)
    if not isinstance(series, Series):
        return series or False
    share = _predicted_share(series, size)
    return share if isinstance(share, RunTrace) else share <= 1


def _with_blocks(series: Series, count: int) -> Series:
    return replace(series, task=Task(checkpointed_blocks=count))


def _predicted_share(series: Series, size: int) -> float | RunTrace:
    """Of the bytes that a search aims at. It is over 1 too if whole epochs are predicted to fail."""
    found = series.forecast(size)
    if isinstance(found, RunTrace):
        return found
    return found.share / AIM if found.share <= AIM and not found.fragments else max(found.share / AIM, NEAR)
