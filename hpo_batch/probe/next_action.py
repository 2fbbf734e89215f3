"""What the worker should do next. This is a pure function of the request, the evidence and the budget."""

from hpo_batch.errors import InvalidWorkload
from hpo_batch.probe import search, step_errors
from hpo_batch.probe.actions import Action, RunTiming, RunTrace
from hpo_batch.probe.checkpointing import would_fit
from hpo_batch.probe.choice import Choice, choose
from hpo_batch.probe.evidence import Evidence
from hpo_batch.probe.request import Request
from hpo_batch.probe.series import Forecast, Series, first_traces
from hpo_batch.probe.validation_series import ValidationSeries
from hpo_batch.records import Task
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.speeds import next_size_to_time


def next_action(request: Request, evidence: Evidence, budget: DeviceBudget) -> Action | None:
    """None once `decide` has all that it needs. If no attempt was asked for by then, it is a cache hit.

    Raises:
        WorkloadError: The evidence shows a fault in the workload, whatever the size.
    """
    step_errors.raise_if_the_size_is_not_to_blame(evidence.own)
    found = step_errors.attempt_to_repeat(evidence) or choose(request, evidence, budget)
    action = (
        (_trace_for_advice(found) or _trace_of_checkpointing(found) or _timing(found))
        if isinstance(found, Choice)
        else found
    )
    if action and (short := evidence.short_data.get(action)):
        raise too_few_samples(short.sample_count)
    return action


def forecast(request: Request, evidence: Evidence, budget: DeviceBudget) -> int | RunTrace:
    """The largest size up to `request.up_to` that is predicted to fit, or a trace that must come first."""
    assert request.up_to
    if evidence.short_data:
        return request.up_to  # the check that follows says what is wrong
    series = Series(request, evidence, budget, Task())
    return first_traces(evidence, Task(), request.up_to) or search.predict(series, request.up_to)


def forecast_of_size(request: Request, evidence: Evidence, budget: DeviceBudget) -> Forecast | RunTrace:
    """For the one size that is asked for: the heavier of its training and its validation."""
    assert request.sizes
    series, size = Series(request, evidence, budget, Task()), request.sizes[-1]
    found = series.forecast(size)
    if isinstance(found, Forecast) and not found.error and evidence.workload.has_validation:
        beside = ValidationSeries.beside(series, size)
        training, found = found, beside.forecast(beside.up_to)
        if isinstance(found, Forecast):
            found = Forecast(
                max(training.share, found.share), training.fragments or found.fragments, found.error
            )
    if isinstance(found, RunTrace) and (short := evidence.short_data.get(found)):
        raise too_few_samples(short.sample_count)
    return found


def too_few_samples(sample_count: int) -> InvalidWorkload:
    return InvalidWorkload(
        f"data returns only {sample_count} samples when it is asked for more, so a larger batch cannot be "
        "run. Let it repeat its samples, or pass a Dataset."
    )


def _trace_for_advice(choice: Choice) -> RunTrace | None:
    """Where nothing fits, the refusal names a budget that would do for the smallest candidate."""
    if choice.whole.size or not choice.request.sizes or choice.evidence.short_data:
        return None
    smallest, evidence = choice.smallest_candidate, choice.evidence
    action = first_traces(evidence, smallest.task, smallest.forward_size)
    if not action and smallest.forward_size not in evidence.traces[smallest.task]:
        return RunTrace(smallest.task, smallest.forward_size)
    return action


def _trace_of_checkpointing(choice: Choice) -> RunTrace | None:
    """A refusal says whether checkpointing would have done."""
    found = not choice.is_accepted and would_fit(choice.whole.series)
    return found if isinstance(found, RunTrace) else None


def _timing(choice: Choice) -> RunTiming | RunTrace | None:
    if choice.sizes_to_time and choice.whole.found.multiple == 1 and 1 not in choice.whole.series.traces:
        return RunTrace(Task(), 1)
    seconds = {row.batch_size: row.step_seconds for row in choice.speeds}
    if not next_size_to_time(choice.sizes_to_time, seconds):
        return None
    return RunTiming(choice.sizes_to_time, tuple(seconds.items()), choice.whole.found.peak_bytes)
