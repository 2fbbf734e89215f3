"""Turn the evidence into the answer. This is a pure function of the request, the evidence and the budget."""

from dataclasses import replace

from hpo_batch.decision import Decision
from hpo_batch.memory import safe_sizes
from hpo_batch.memory.allocator import PAGE_SLACK_BYTES
from hpo_batch.memory.curve import Curve
from hpo_batch.probe import messages
from hpo_batch.probe.checkpointing import would_fit
from hpo_batch.probe.choice import Choice, Training, choose
from hpo_batch.probe.evidence import Evidence
from hpo_batch.probe.request import Request
from hpo_batch.probe.series import sizes_accepted
from hpo_batch.probe.validation_series import ValidationSeries
from hpo_batch.records import Candidate, Limit, Observation, Task
from hpo_batch.scheduler.budget import DeviceBudget, with_headroom
from hpo_batch.units import round_budget_up

# Expandable segments are worth a word if they would give this much more.
_GAIN_WORTH_TELLING = 1.05
# A capped training gets the first of these shares of its peak under which whole epochs are predicted to pass.
_SHARES_UNDER_A_CAP = (1.2, 1.5, 2)
_LAST_BATCHES_REPLAYED = 4
# For the budget that a refusal names: a trace misses a few percent of what some kernels take.
_TRACE_ERROR = 1.05
_BUDGET_STEP = 1.02
_MOST_BUDGET_STEPS = 300


def decide(request: Request, evidence: Evidence, budget: DeviceBudget) -> Decision:
    """Call it once `next_action` has nothing left to ask for."""
    choice = choose(request, evidence, budget)
    assert isinstance(choice, Choice)
    decision = replace(_decision_of(choice), option=request.options().index(choice.request))
    if not all(timing.is_alone for timing in evidence.timings):
        decision = replace(decision, warnings=(*decision.warnings, messages.timed_beside_others(budget)))
    if decision.candidate:
        has_more = request.may_checkpoint and decision.checkpointed_blocks < evidence.base_trace.block_count
        return replace(decision, speeds=choice.speeds, may_checkpoint_more=has_more)
    return replace(decision, message=messages.sentences(decision.message, _on_checkpointing(request, choice)))


def _on_checkpointing(request: Request, refused: Choice) -> str:
    """What it would have done for a refused batch or, where it was allowed, why it did not do."""
    plain, count = refused.whole.series, refused.evidence.base_trace.block_count
    if not request.may_checkpoint:
        return messages.checkpointing_would_do(bool(request.remedies)) if would_fit(plain) is True else ""
    if refused.chosen and (refused.request.may_checkpoint or not refused.is_split_refused):
        return ""  # training fits, and the refusal has another cause
    traces = refused.evidence.traces.get(Task(checkpointed_blocks=count))
    error = traces.base.error if traces and not plain.traces.base.error else ""
    return messages.checkpointing_did_not_do(count, error)


def _decision_of(choice: Choice) -> Decision:
    request, evidence, budget = choice.request, choice.evidence, choice.whole.series.budget
    whole, chosen, sizes = choice.whole, choice.chosen, sizes_accepted(request, evidence)
    curve = _with_resident(whole)
    refusal = Decision(
        outcome="too_big",
        limit=_limit(whole, curve, sizes[-1]),
        asked_batch=sizes[-1],
        smallest_size=evidence.workload.multiple_of if request.split else sizes[0],
        need_bytes=_over(budget, curve.bytes_at(1 if request.split else sizes[0])),
        wanted_bytes=whole.found.peak_bytes
        if whole.size == sizes[-1]
        else _over(budget, curve.bytes_at(sizes[-1])),
        # That one size has failed does not make the limit 0.
        is_fact=not evidence.has_lost_a_worker and bool(whole.size or not request.is_yes_or_no),
        device=budget.device,
        environment=evidence.environment,
        description=evidence.base_trace.description,
    )
    if chosen is None:
        return replace(refusal, message=_why_training_is_refused(choice, refusal, curve))
    if not choice.fits_with_validation:
        need_bytes = _over(budget, chosen.validation.need_bytes(choice.least_eval_size))
        message = messages.validation_does_not_fit(
            choice.least_eval_size, need_bytes, budget, chosen.eval_size or 0, chosen.validation.growth
        )
        message = messages.sentences(message, _on_the_graph(chosen, choice.least_eval_size))
        return replace(refusal, need_bytes=need_bytes, wanted_bytes=need_bytes, message=message)
    shortfall = messages.shortfall(whole.found, curve, sizes[-1], refusal.wanted_bytes, budget)
    decision = _accept(refusal, chosen, shortfall)
    if split := choice.split_comparison:
        compared = evidence.comparisons[split]
        if choice.is_split_refused:
            message = messages.sentences(shortfall, messages.split_is_refused(compared))
            return replace(refusal, need_bytes=refusal.wanted_bytes, message=message)
        cause = messages.why_inexact(compared)
        message = messages.sentences(decision.message, cause and f"The split is not exact: {cause}.")
        decision = replace(decision, is_summed=compared.is_summed, inexact_split=cause, message=message)
    if choice.validation_comparison:
        size, wanted = chosen.candidate.eval_batch_size, choice.eval_size_unlowered
        if not (difference := choice.validation_difference):
            return replace(decision, lower_eval_size=size)
        if request.can_make_room_for_validation:
            return replace(decision, candidate=replace(chosen.candidate, eval_batch_size=0))
        need_bytes = _over(budget, chosen.validation.need_bytes(wanted))
        message = messages.validation_is_not_lowered(wanted, need_bytes, budget, size, difference)
        wanted_bytes = max(need_bytes, refusal.wanted_bytes)
        return replace(refusal, need_bytes=need_bytes, wanted_bytes=wanted_bytes, message=message)
    return decision


def _on_the_graph(chosen: Training, eval_size: int) -> str:
    validation = chosen.validation
    is_the_cause = validation.most_for_training < eval_size
    return messages.leaves_a_graph(validation.graph_bytes(eval_size)) if is_the_cause else ""


def _over(budget: DeviceBudget, need_bytes: int) -> int:
    """What has been refused needs more than is allowed, whatever the curve says."""
    return max(need_bytes, budget.allowed_bytes + 1)


def _with_resident(whole: Training) -> Curve:
    """The search trusts only what is sure to be resident. For a breakdown, the best guess serves."""
    measured = [seen.attempt.resident for seen in whole.series.own if seen.attempt.failure is None]
    return replace(
        whole.found.curve, resident=measured[-1] if measured else whole.series.traces.base.resident
    )


def _limit(whole: Training, curve: Curve, wanted: int) -> Limit:
    found, evidence, allowed_bytes = whole.found, whole.series.evidence, whole.series.allowed_bytes
    expandable = 0
    if curve.caching and found.bound == "memory":
        expandable = replace(curve, caching=False).largest(allowed_bytes - PAGE_SLACK_BYTES, wanted)
    return Limit(
        max_batch=found.max_batch,
        bound=found.bound,
        eval_batch=whole.eval_size,
        peak_bytes=found.peak_bytes,
        budget_bytes=allowed_bytes,
        breakdown=curve.breakdown(max(found.max_batch, 1), found.peak_bytes),
        signature=evidence.signature,
        attempts=evidence.attempts,
        message=found.first_failure.message if found.first_failure and found.bound == "kernel" else "",
        _expandable_batch=expandable if expandable > found.max_batch * _GAIN_WORTH_TELLING else 0,
    )


def _accept(refusal: Decision, chosen: Training, shortfall: str) -> Decision:
    found, request, budget = chosen.found, chosen.series.request, chosen.series.budget
    smallest = 1 if request.split else refusal.smallest_size
    decision = replace(
        refusal,
        outcome="fits",
        candidate=chosen.candidate,
        need_bytes=min(found.curve.bytes_at(smallest), found.peak_bytes)
        if smallest < chosen.size
        else found.peak_bytes,
        peak_bytes=chosen.peak_bytes,
        tensor_bytes=_tensor_bytes(chosen),
        workspace_bytes=_workspace_bytes(chosen),
        reserved_bytes=_bytes_to_reserve(chosen),
        lowers_validation=chosen.eval_size is not None and chosen.eval_size < chosen.validation.up_to,
        warnings=(*_training_warnings(chosen), *_validation_warnings(chosen)),
        late_oom=_late_oom(chosen),
    )
    is_whole = chosen.size == refusal.asked_batch or not request.sizes
    if is_whole and not chosen.candidate.checkpointed_blocks:
        return decision
    message = messages.sentences(
        shortfall,
        messages.trains_as(chosen.candidate, chosen.series.evidence),
        refusal.limit._expandable_segments_gain(),
        messages.allows_for(budget.excess),
    )
    if is_whole:
        return replace(decision, outcome="checkpointed", message=message)
    return replace(decision, outcome="split" if request.split else "shrunk", message=message)


def _tensor_bytes(chosen: Training) -> int:
    tensor_bytes = max(chosen.found.curve.live_bytes(chosen.size), chosen.series.epochs_end_bytes)
    if chosen.series.budget.has_cache:  # scratch memory follows no curve
        tensor_bytes = max(tensor_bytes, chosen.series.traces[chosen.size].peak_bytes)
    if chosen.eval_size and (validation := chosen.validation.model.validation):
        tensor_bytes += chosen.validation.graph_bytes(chosen.eval_size)
        return max(tensor_bytes, validation.live_bytes(chosen.eval_size), chosen.validation.epochs_end_bytes)
    return tensor_bytes


def _workspace_bytes(chosen: Training) -> int:
    eval_bytes = chosen.validation.curve.largest_optional(chosen.eval_size) if chosen.eval_size else 0
    return max(chosen.found.curve.largest_optional(chosen.size), eval_bytes)


def _bytes_to_reserve(chosen: Training) -> int:
    """Held to its probed peak, a loop can still run out of memory, since its cache fragments."""
    budget, candidate, peak_bytes = chosen.series.budget, chosen.candidate, chosen.peak_bytes
    passes = [chosen.found.best_pass, *(chosen.validation.passes if chosen.eval_size else ())]
    if budget.caps_training and any(seen and seen.is_quick for seen in passes):
        return with_headroom(peak_bytes, safe_sizes.QUICK_STEPS_FACTOR)
    if not (budget.caps_training and budget.caching):
        return with_headroom(peak_bytes) if budget.has_cache else peak_bytes
    model = chosen.validation.model if chosen.eval_size else chosen.series.model
    if chosen.eval_size and not model.validation_steps:
        eval_bytes = chosen.validation.curve_alone.bytes_at(chosen.eval_size)
        return with_headroom(peak_bytes, _SHARES_UNDER_A_CAP[-1]) + eval_bytes
    if not model.replays(candidate, budget.allowed_bytes):
        return with_headroom(peak_bytes, _SHARES_UNDER_A_CAP[-1])
    for share in _SHARES_UNDER_A_CAP:
        size_bytes, caps = (
            with_headroom(peak_bytes, share),
            [int(peak_bytes * share)] * _LAST_BATCHES_REPLAYED,
        )
        if size_bytes >= budget.allowed_bytes or not model.fragments(candidate, *caps):
            return size_bytes
    return budget.whole_bytes


def _late_oom(chosen: Training) -> Observation:
    passed = chosen.found.best_pass
    assert passed is not None
    return Observation(
        mode=passed.mode,
        variant=passed.variant,
        batch_size=chosen.size,
        digest=passed.digest,
        exact=passed.exact,
        outcome="late_oom",
        allowed_bytes=chosen.series.allowed_bytes,
        peak_bytes=chosen.found.peak_bytes,
        tensor_bytes=0,
    )


def _training_warnings(chosen: Training) -> tuple[str, ...]:
    workload = chosen.series.evidence.workload
    growth = messages.in_its_terms(chosen.series.growth, workload)
    return (
        (messages.growth_is_not_counted(growth, "data"),) if growth and workload.sample_count is None else ()
    )


def _validation_warnings(chosen: Training) -> tuple[str, ...]:
    if chosen.eval_size is None or (chosen.series.request.is_yes_or_no and not chosen.eval_size):
        return ()
    validation, allowed_bytes = chosen.validation, chosen.series.allowed_bytes
    if not chosen.eval_size:
        is_worth_telling = validation.growth or not validation.request.trainer_eval_size
        cause = messages.no_validation_fits(allowed_bytes, validation.growth)
        return (messages.sentences(cause, _on_the_graph(chosen, 1)),) if is_worth_telling else ()
    warnings = []
    if validation.growth and validation.evidence.workload.eval_sample_count is None:
        warnings.append(messages.growth_is_not_counted(validation.growth, "eval_data"))
    if _shares_segments_unevenly(chosen, chosen.eval_size):
        warnings.append(messages.may_fragment(chosen.size, chosen.eval_size, allowed_bytes))
    return tuple(warnings)


def _shares_segments_unevenly(chosen: Training, eval_size: int) -> bool:
    """Whether the two differ in shape and must share segments, which no short run makes quite safe."""
    training, validation = chosen.series, chosen.validation
    if not training.budget.caching or training.request.empties_cache or eval_size <= validation.side_by_side:
        return False
    shapes = {series.traces.base.description.sample_shapes for series in (training, validation)}
    is_larger = max(validation.curve_alone.requests(eval_size)) > max(training.curve.requests(chosen.size))
    return len(shapes) > 1 or eval_size > chosen.size or is_larger


def _why_training_is_refused(choice: Choice, refusal: Decision, curve: Curve) -> str:
    found, request, budget = choice.whole.found, choice.request, choice.whole.series.budget
    size, need_bytes = 1 if request.split else refusal.smallest_size, refusal.need_bytes
    if request.split and found.max_batch:
        size, need_bytes = refusal.asked_batch, refusal.wanted_bytes
        fix = messages.cannot_be_split(choice.evidence.base_trace.has_batch_norm, found.max_batch)
    elif found.max_batch:
        fix = messages.lower_or_split(found.max_batch, size, can_split=choice.evidence.workload.has_loss)
    elif found.bound == "kernel" or not request.sizes:
        fix = ""
    else:
        fix = messages.raise_the_budget(choice.smallest_candidate, _budget_that_would_do(choice), budget)
    if pile := choice.whole.series.large_pile:
        fix = messages.sentences(
            messages.in_its_terms(pile, choice.evidence.workload), messages.FIX_FOR_GROWTH
        )
    shortfall = messages.shortfall(found, curve, size, need_bytes, budget)
    return messages.sentences(shortfall, fix, messages.allows_for(budget.excess))


def _budget_that_would_do(choice: Choice) -> int | None:
    """For the smallest candidate. It is a prediction, since no real step may exceed the present budget."""
    whole, candidate, budget = choice.whole.series, choice.smallest_candidate, choice.whole.series.budget
    size, series = candidate.forward_size, replace(whole, task=candidate.task)
    if whole.traces.base.error or choice.evidence.short_data or series.traces.raises(size):
        return None
    model = ValidationSeries.beside(series, size).model if candidate.eval_batch_size else series.model
    seen = [*whole.facts, *whole.own]
    budget_bytes = max(budget.whole_bytes + 1, model.training.live_bytes(size))
    for _ in range(_MOST_BUDGET_STEPS):
        budget_bytes = round_budget_up(budget_bytes)
        allowed_bytes = budget.allowed_under(budget_bytes)
        # More room is not always safer under a caching allocator, so both caps are replayed.
        caps = int(allowed_bytes / _TRACE_ERROR), allowed_bytes
        is_open = size < safe_sizes.first_ruled_out(seen, allowed_bytes, caching=budget.caching)
        if is_open and model.fits(candidate, *caps) and whole.model.fits(Candidate(size), *caps):
            return budget_bytes
        budget_bytes = int(budget_bytes * _BUDGET_STEP)
    return None
