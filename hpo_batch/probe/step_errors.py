"""What an error in a step means: a passing fault, a bug in the workload, or a limit on the batch size.

Only a limit may lower an answer and reach the store. A bug is raised as `WorkloadError`.
"""

from collections.abc import Sequence
from dataclasses import replace

from hpo_batch.errors import WorkerLost, WorkloadError
from hpo_batch.probe.actions import Action, RunAttempt, RunTrace
from hpo_batch.probe.bracket import SearchResult
from hpo_batch.probe.evidence import Evidence, OwnObservation
from hpo_batch.probe.series import Series
from hpo_batch.probe.traces import Traces
from hpo_batch.records import Failure, Observation

# What steps ask of a batch size: pairs for Mixup, triplets, groups for a norm, tiles for a kernel.
_LIKELY_MULTIPLES = (2, 3, 4, 8, 16)
# Where no trace meets the error, real steps look for pairs alone: whether each size should raise.
_PATTERN_OF_PAIRS = {2: False, 3: True, 4: False}


def attempt_to_repeat(evidence: Evidence) -> RunAttempt | None:
    """A first failure may be a full disk, a lost connection or a host that killed the worker."""
    lost = [seen for seen in evidence.own if seen.is_lost][:1]
    if lost and lost[0].attempt.failure is Failure.WORKER_LOST and not lost[0].is_repeated:
        return lost[0].action
    keys_with_errors = set()
    for seen in evidence.own:
        if seen.may_be_a_bug:
            is_first = seen.key not in keys_with_errors and seen.outcome == "kernel" and not seen.is_foreseen
            if (is_first or seen.attempt.failure is Failure.OS_ERROR) and not seen.is_repeated:
                return seen.action
            keys_with_errors.add(seen.key)
    return None


def required_multiple(series: Series) -> int | Action:
    """The number whose multiples alone the step takes, as its errors show; or the action that will tell."""
    if series.multiple > 1:
        return series.multiple
    multiple, size, is_traced = _multiple(series.traces, series.own)
    if not size or series.evidence.within_data(size, series.task) < size:
        return multiple
    return (
        RunTrace(series.task, size) if is_traced or size not in series.traces else series.attempt_at(size, 1)
    )


def first_size_to_raise(series: Series, size: int, multiple: int) -> int | RunTrace | None:
    """Bisect by traces for where the errors begin, if the trace at `size` raises."""
    traces = series.traces
    if size % multiple or not traces.raises(size):
        return None
    traced = [each for each in traces.by_size if traces.base_size < each <= size and each % multiple == 0]
    high = min(filter(traces.raises, traced), default=size)
    low = max((each for each in traced if each < high), default=traces.base_size)
    middle = (low + high) // 2 // multiple * multiple
    return RunTrace(series.task, middle) if low < middle < high else high


def halves_to_run(series: Series, found: SearchResult) -> RunAttempt | None:
    """An error that no trace foresaw may come from one sample's values, which only a large batch holds."""
    failure = found.first_failure
    if not isinstance(failure, OwnObservation) or failure.halves or not _is_doubted(failure, series.own):
        return None
    if found.max_batch < 2 or found.multiple > 1 or series.task.mode == "split":
        return None
    return replace(series.attempt_at(failure.batch_size, 1), halves=True, need_bytes=0)


def raise_if_the_size_is_not_to_blame(own: Sequence[OwnObservation]) -> None:
    if message := _bug_at_any_size(own):
        raise WorkloadError(message)


def raise_if_the_smallest_size_fails(series: Series, found: SearchResult) -> None:
    """An error at the base size is a bug and no limit. One at a single sample may be BatchNorm's."""
    by_size = {seen.batch_size: seen for seen in series.own if seen.batch_size % found.multiple == 0}
    base_size = max(series.traces.base_size, found.multiple)
    smallest = by_size.get(base_size) or by_size.get(1)
    is_plain_error = smallest and smallest.outcome == "kernel" and not smallest.is_lost
    if found.max_batch >= (base_size if is_plain_error else 1):
        return
    if smallest and smallest.may_be_a_bug:
        raise WorkloadError(
            f"The workload raised at batch {smallest.batch_size}:\n{smallest.attempt.traceback}"
        )
    for seen in (smallest, found.first_failure):
        if isinstance(seen, OwnObservation) and seen.is_lost:
            raise WorkerLost(f"At batch {seen.batch_size}: {seen.message}")


def rows_to_share(evidence: Evidence) -> tuple[Observation, ...]:
    """This call's observations that are facts about the model, and its errors in doubt as hints."""
    rows = []
    for seen in evidence.own:
        own = [other for other in evidence.own if other.key == seen.key]
        if not seen.is_lost and (not seen.may_be_a_bug or _is_a_limit(seen, own, evidence)):
            rows.append(replace(seen.row(), exact=seen.exact and not _is_doubted(seen, own)))
    return (*rows, *(evidence.row_of(timing) for timing in evidence.timings if timing.is_alone))


def _is_a_limit(error: OwnObservation, own: Sequence[OwnObservation], evidence: Evidence) -> bool:
    """An error counts only above a size that ran, and at a size that the step takes."""
    traces, size = evidence.traces[error.task], error.batch_size
    stored = [row for row in evidence.stored.observations if row.key == error.key and row.exact]
    has_run_below = any(seen.tensor_bytes and seen.batch_size < size for seen in (*own, *stored))
    is_taken = size > traces.base_size and size % _multiple(traces, own)[0] == 0
    return has_run_below and is_taken and not _bug_at_any_size(own)


def _is_doubted(seen: OwnObservation, own: Sequence[OwnObservation]) -> bool:
    has_passing_halves = any(other.halves and other.halves.failure is None for other in own)
    return seen.may_be_a_bug and not (seen.is_foreseen or has_passing_halves)


def _bug_at_any_size(own: Sequence[OwnObservation]) -> str:
    for seen in own:
        if seen.attempt.failure is Failure.OS_ERROR and seen.is_repeated:
            return f"The workload raised twice at batch {seen.batch_size}:\n{seen.attempt.traceback}"
        # A half of the batch that failed is smaller than a batch that ran.
        if seen.halves and seen.halves.failure in (Failure.OTHER, Failure.AMBIGUOUS, Failure.STICKY):
            return (
                f"The workload raised on a sample among the first {seen.batch_size}, whatever the batch "
                f"size. Look for a bad label or value.\n{seen.halves.traceback}"
            )
    return ""


def _multiple(traces: Traces, own: Sequence[OwnObservation]) -> tuple[int, int, bool]:
    """The multiple as far as it is known, the next size to try or 0, and whether a trace will do for that."""
    errors = [seen for seen in own if seen.may_be_a_bug and seen.batch_size > 1]
    traced = [seen.batch_size for seen in errors if seen.is_foreseen]
    traced += [size for size in traces.by_size if size > 1 and traces.raises(size)]
    if traced:
        return *_multiple_in_traces(traces, next(size for size in traces.by_size if size in traced)), True
    if any(seen.batch_size % 2 for seen in errors):
        raises = {seen.batch_size: seen.may_be_a_bug for seen in own}
        for size, should_raise in _PATTERN_OF_PAIRS.items():
            if raises.get(size) != should_raise:
                return 1, 0 if size in raises else size, False
        return 2, 0, False
    return 1, 0, False


def _multiple_in_traces(traces: Traces, failed_size: int) -> tuple[int, int]:
    kind = traces[failed_size].error.partition(":")[0]
    for multiple in (each for each in _LIKELY_MULTIPLES if failed_size % each):
        above = max(failed_size - failed_size % multiple + multiple, 2 * multiple)
        for size, should_raise in ((multiple, False), (multiple + 1, True), (above, False)):
            if size not in traces:
                return 1, size
            if (traces[size].error.partition(":")[0] == kind) != should_raise:
                break
        else:
            return multiple, 0
    return 1, 0
