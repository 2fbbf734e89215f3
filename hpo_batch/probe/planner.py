"""Decide how a batch that is asked for can train: whole, smaller, in chunks, or not at all."""

import gc
import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from hpo_batch.device.locks import DeviceLock
from hpo_batch.errors import UsageError, warn
from hpo_batch.probe.advice import chunks_in_words, cure, shortfall
from hpo_batch.probe.executor import TraceMemo
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.probe import Inquiry
from hpo_batch.probe.prober import Prober, settings_of
from hpo_batch.probe.search import SearchResult
from hpo_batch.probe.session import find_eval_batch, find_within_data, inquire
from hpo_batch.records import Environment, Limit, Origin
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.workload.accumulation import chunk_size
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.loop import Task
from hpo_batch.workload.workload import Workload

_NOBODY = Origin()


@dataclass(frozen=True, kw_only=True)
class Decision:
    outcome: Literal["fits", "shrunk", "split", "too_big"]
    plan: Plan | None  # None exactly when too big
    limit: Limit
    need_bytes: int  # at the smallest size that would be accepted; over the budget exactly when too big
    wanted_bytes: int
    message: str
    is_fact: bool  # False if the bound came from a worker that crashed, hung or was killed
    seconds: float
    environment: Environment
    late_oom: ProbeReport | None = field(
        default=None, repr=False
    )  # what to store if the plan runs out of memory

    @property
    def constraint(self) -> float:
        return math.log(max(self.need_bytes, 1) / self.limit.budget_bytes)


def decide(
    prober: Prober | None,
    work: Workload,
    sizes: Sequence[int],
    *,
    split: bool = False,
    eval_size: int = 0,
    origin: Origin = _NOBODY,
    memo: TraceMemo | None = None,
) -> Decision:
    """Args:
    sizes: The acceptable batch sizes, ascending. The last is the one wanted.
    split: Whether the wanted size may be trained in chunks.
    eval_size: A validation batch to probe too, if it is larger than the wanted size.
    """
    settings, started = replace(settings_of(prober), memo=memo), time.perf_counter()
    if split and getattr(work, "step", None):
        raise UsageError('too_big="split" needs a workload with loss=, since a custom step= cannot be split.')
    ask = partial(_decide, work=work, sizes=sizes, split=split, eval_size=eval_size)
    decision = inquire(settings, work, origin, ask)
    return replace(decision, seconds=time.perf_counter() - started)


def forecast(prober: Prober | None, work: Workload, up_to: int) -> int:
    """The largest size up to `up_to` that is predicted to fit. No real step is run."""

    def ask(inquiry: Inquiry) -> int:
        # What a busy card refuses must not steer the sampler.
        return up_to if inquiry.allowance.is_squeezed else inquiry.forecast(up_to)

    try:
        return inquire(settings_of(prober), work, _NOBODY, ask)
    except ShortBatch:
        return up_to  # the check that follows says what is wrong


def record_late_oom(prober: Prober | None, decision: Decision, origin: Origin) -> bool:
    """Keep the store from giving this answer again, unless others on the device may be the cause."""
    settings = settings_of(prober)
    device = settings.device()
    release(prober)
    room_bytes = device.free_bytes()
    is_crowded_out = device.is_crowded(room_bytes) and room_bytes < decision.limit.budget_bytes
    if decision.late_oom is None or is_crowded_out:
        return False
    settings.ledger.save(replace(decision.late_oom, origin=origin))
    return True


def release(prober: Prober | None) -> None:
    """This thread's trial is over."""
    device = settings_of(prober).device()
    DeviceLock(device).release()
    device.release_cache()


def held_bytes(prober: Prober | None, expected_bytes: int | None = None) -> int:
    """Garbage is collected first, which is slow, unless no more than the expected bytes are held even so."""
    device = settings_of(prober).device()
    if expected_bytes is not None and (size_bytes := device.held_bytes()) <= expected_bytes:
        return size_bytes
    gc.collect()
    return device.held_bytes()


def _decide(inquiry: Inquiry, work: Workload, sizes: Sequence[int], split: bool, eval_size: int) -> Decision:
    wanted = sizes[-1]
    whole = find_within_data(inquiry, Task(), wanted, is_required=True)
    if whole.max_batch == wanted:
        chosen: SearchResult | None = whole
    elif split:
        chosen = _largest_chunk(inquiry, wanted, whole)
    else:
        chosen = _largest_acceptable(inquiry, sizes, whole)
        if chosen and chosen.max_batch > whole.max_batch:
            whole = replace(chosen, bound="memory")
    draft = Decision(
        outcome="fits",
        plan=None,
        limit=inquiry.limit(whole, find_eval_batch(inquiry, work, whole, max(wanted, eval_size))),
        need_bytes=0,
        wanted_bytes=whole.peak_bytes if whole.max_batch == wanted else _over(inquiry, whole, wanted),
        message="",
        is_fact=not inquiry.has_lost_a_worker(),
        seconds=0.0,
        environment=inquiry.environment,
    )
    if chosen is None:
        refusal = _refusal(draft, inquiry, work, whole, 1 if split else sizes[0], wanted if split else None)
        inquiry.refuse(refusal.limit, refusal.need_bytes)
        return refusal
    inquiry.accept(draft.limit, chosen.peak_bytes)
    return _acceptance(draft, inquiry, work, whole, chosen, sizes, split)


def _largest_acceptable(inquiry: Inquiry, sizes: Sequence[int], whole: SearchResult) -> SearchResult | None:
    count = bisect_right(sizes, whole.max_batch)
    if count and sizes[count - 1] == whole.max_batch:
        return whole
    # A search stops a little short of the limit, so the next acceptable size may fit too.
    count += count < len(sizes) - 1 and whole.curve.fits(sizes[count], inquiry.allowed_bytes)
    for index in reversed(range(count)):
        if (finding := inquiry.find(Task(), sizes[index])).max_batch == sizes[index]:
            return finding
    return None


def _largest_chunk(inquiry: Inquiry, wanted: int, whole: SearchResult) -> SearchResult | None:
    """A split holds the gradients and the whole batch throughout, so it is confirmed as a split."""
    task, most = Task("split", wanted), whole.max_batch
    fewest = 2 if inquiry.base.has_batch_norm else 1
    while most and (size := chunk_size(wanted, most, fewest)):
        finding = inquiry.find(task, size)
        if finding.max_batch == size:
            return finding
        most = finding.max_batch
    return None


def _over(inquiry: Inquiry, whole: SearchResult, size: int) -> int:
    return max(whole.curve.bytes_at(size), inquiry.allowed_bytes + 1)


def _refusal(
    draft: Decision,
    inquiry: Inquiry,
    work: Workload,
    whole: SearchResult,
    smallest: int,
    split_size: int | None,
) -> Decision:
    need_bytes = _over(inquiry, whole, smallest)
    if split_size and whole.max_batch:
        message = (
            f"{shortfall(whole, split_size, draft.wanted_bytes, inquiry.allowed_bytes)} It cannot be split: "
            "the whole batch and the gradients leave no room for a chunk"
            f"{' of the two that BatchNorm needs' * inquiry.base.has_batch_norm}. Use a smaller batch."
        )
    else:
        advice = cure(whole, smallest, can_split=work.loss is not None, need_bytes=need_bytes)
        message = f"{shortfall(whole, smallest, need_bytes, inquiry.allowed_bytes)} {advice}"
    return replace(draft, outcome="too_big", need_bytes=need_bytes, message=message)


def _acceptance(
    draft: Decision,
    inquiry: Inquiry,
    work: Workload,
    whole: SearchResult,
    chosen: SearchResult,
    sizes: Sequence[int],
    split: bool,
) -> Decision:
    assert chosen.witness is not None
    wanted, size = sizes[-1], chosen.max_batch
    batch_size = wanted if split else size
    plan = Plan(
        batch_size=batch_size,
        micro_batch_size=size,
        accumulation_steps=math.ceil(batch_size / size),
        limit=draft.limit,
        _work=work,
    )
    smallest = 1 if split else sizes[0]
    need_bytes = (
        chosen.peak_bytes if smallest == size else min(chosen.curve.bytes_at(smallest), chosen.peak_bytes)
    )
    late = replace(
        chosen.witness,
        batch_size=size,
        outcome="late_oom",
        allowed_bytes=inquiry.allowed_bytes,
        peak_bytes=chosen.peak_bytes,
        tensor_bytes=0,
        seconds=0.0,
        message="",
    )
    report = replace(inquiry.report(_NOBODY, None, 0.0), learned=Measurements(observations=(late,)))
    decision = replace(draft, plan=plan, need_bytes=need_bytes, late_oom=report)
    if size == wanted:
        return decision
    message = shortfall(whole, wanted, draft.wanted_bytes, inquiry.allowed_bytes)
    if not split:
        return replace(decision, outcome="shrunk", message=f"{message} It trains at {size}.")
    if chosen.witness.message:
        warn(f"Splitting a batch of {wanted} is not the same training: {chosen.witness.message}.")
    return replace(
        decision, outcome="split", message=f"{message} It trains as {chunks_in_words(wanted, size)}."
    )
