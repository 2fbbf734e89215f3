"""The largest safe size of one series or, while that is open, the action that will show more.

Where the step cannot be traced, the search starts from a small size, and two measurements give the slope.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

from hpo_batch.memory import safe_sizes
from hpo_batch.memory.epochs import short_size, sizes_near
from hpo_batch.probe import step_errors
from hpo_batch.probe.actions import Action, RunAttempt, RunTrace
from hpo_batch.probe.bracket import Bracket, SearchResult
from hpo_batch.probe.series import Series
from hpo_batch.probe.traces import MOST_TRACES_IN_A_CURVE
from hpo_batch.probe.validation_series import ValidationSeries
from hpo_batch.records import Observation

# With no trace, a ceiling above the second of these could exhaust the host. The search starts at the first.
_FIRST_SIZE_WITHOUT_A_TRACE = 8
_LARGEST_BLIND_ATTEMPT = 256
# Real steps that need less than this share of what a hint says have lighter data, and may fit a larger size.
_SAME_NEED = 0.95
# Each trace moves the prediction a little. A traced size this near to the predicted one is run in its place.
_SAME_SIZE = 0.01
# Scratch memory below this share of the budget seldom decides whether an attempt's last batch fits.
_LARGE_SCRATCH = 0.03
# What the allocator model leaves of a step up must still be worth an attempt.
_LEAST_GAIN = 1.03
# Where the allocator model fails a pair of sizes, validation is lowered by these shares. Training is lowered
# only if none of the first three passes: a validation batch of half the size costs little time.
_EVAL_SHARES_BEFORE_TRAINING = (1, 3 / 4, 1 / 2)
_EVAL_SHARES = (*(parts / 16 for parts in range(16, 7, -1)), *(2.0**-power for power in range(2, 8)))
# A graph that validation leaves takes training's room, so validation gives way further: to this share.
_EVAL_SHARE_BESIDE_ITS_GRAPH = 1 / 4
# Two such steps reach half of the size, which is near enough.
_EVAL_SHARE_AFTER_FRAGMENTATION = 0.71


def largest_safe(series: Series, up_to: int) -> SearchResult | Action:
    """Raises `WorkloadError` if the evidence shows a bug and no limit."""
    found = _search(series, up_to, series.multiple, is_only=False)
    if isinstance(found, Action):
        return found
    step_errors.raise_if_the_smallest_size_fails(series, found)
    return step_errors.halves_to_run(series, found) or found


def confirm(series: Series, size: int) -> SearchResult | Action:
    """Whether this very size is safe: `max_batch` is the size or 0. No other size is run."""
    return _search(series, size, size, is_only=True)


def lowered_for_epochs(series: Series, size: int) -> int:
    """The size or one just below it that has passed with validation, or else passes the allocator model."""
    sizes = list(filter(None, sizes_near(size, series.multiple)))
    passed = (each for each in sizes if ValidationSeries.beside(series, each).has_passed)
    return next(chain(passed, (each for each in sizes if _passes_epochs(series, each))), size)


def predict(series: Series, up_to: int) -> int | RunTrace:
    """The size at which `largest_safe` will most likely end. It asks for traces alone."""
    traces, rows = series.traces, [*series.facts, *series.hints]
    if not (traces.base.exact or rows):
        return up_to if traces.base.resident.weights <= series.allowed_bytes else 0
    size = Bracket(series.curve, rows, allowed_bytes=series.allowed_bytes, up_to=up_to).predict()
    if rows or size <= traces.base_size or len(traces.by_size) >= MOST_TRACES_IN_A_CURVE:
        return size
    return (
        _trace_to_predict(series, _traced_nearby(series, size, range(1, up_to + 1)), series.multiple) or size
    )


def _search(series: Series, up_to: int, multiple: int, *, is_only: bool) -> SearchResult | Action:
    if not series.ends_its_epoch:
        return _bracket(series, [], up_to, multiple).result()
    action: Action | None
    if series.shares_its_signature and (action := _trace_at_rows(series, series.rows)):
        return action
    known = [*series.facts, *_ooms_among_hints(series), *series.own]
    known = [seen for seen in known if not series.is_too_large_for_quick_steps(seen)]
    bracket = _bracket(series, known, up_to, multiple)
    # A step may take only multiples of some number. The size that was asked for is run all the same.
    has_errors = any(seen.may_be_a_bug for seen in series.own)
    if not is_only and (has_errors or bracket.next_size(len(series.own)) not in (None, up_to)):
        required = step_errors.required_multiple(series)
        if isinstance(required, Action):
            return required
        bracket = _bracket(series, known, up_to, required)
    if action := _next_attempt(series, bracket, up_to, is_only):
        return action
    found = bracket.result()
    if action := _trace_at_rows(series, [found.best_pass, found.first_failure]):
        return action
    is_covered = _is_covered_by_its_pass(series, found)
    if is_covered is not False:
        return found if is_covered is True else is_covered
    # Only a pass at the size itself will do.
    known = [
        seen
        for seen in known
        if (seen.key == series.key and seen.batch_size <= found.max_batch)
        or seen.outcome == "late_oom"
        or not safe_sizes.has_passed(seen, series.allowed_bytes)
    ]
    bracket = _bracket(series, known, up_to, bracket.multiple)
    found = bracket.result()
    return (
        _next_attempt(series, bracket, up_to, is_only) or _trace_at_rows(series, [found.best_pass]) or found
    )


def _bracket(series: Series, known: Sequence[Observation], up_to: int, multiple: int) -> Bracket:
    # Before we have facts of our own, hints or another GPU's rows show what the trace misses.
    guide = series.facts or series.hints
    if not (guide or series.own or series.shares_its_signature):
        guide = [row for row in series.evidence.elsewhere.observations if row.key == series.key]
    # An error at a size that the step never takes says nothing about the sizes that it does.
    relevant = [
        seen
        for seen in known
        if seen.outcome != "kernel" or seen.batch_size % multiple == 0 or seen.batch_size == up_to
    ]
    return Bracket(
        series.curve.corrected(guide),
        relevant,
        allowed_bytes=series.allowed_bytes,
        up_to=up_to,
        multiple=multiple,
        fragments=series.fragments,
        lost_workers=sum(seen.is_lost and seen in relevant for seen in series.own),
    )


def _next_attempt(series: Series, bracket: Bracket, up_to: int, is_only: bool) -> Action | None:
    """The attempt that the bracket needs, or a trace that must come before it. None if the answer stands."""
    action = _action_at(series, bracket, bracket.next_size(len(series.own)), up_to, is_only)
    if not isinstance(action, RunAttempt):
        return action
    return _action_at(series, bracket, bracket.next_size(len(series.own), checks_below=True), up_to, is_only)


def _action_at(
    series: Series, bracket: Bracket, size: int | None, up_to: int, is_only: bool
) -> Action | None:
    multiple = series.multiple if is_only else bracket.multiple
    if size and (recording := series.recording()):
        return recording
    if size and not is_only:
        first = (each for each in _sizes_to_try_first(series, bracket, up_to) if each in bracket.open_sizes)
        size = next(first, None) or _lowered_for_epochs(series, bracket, size, up_to)
    if not size:
        return None
    # Another program's rows would lead attempts astray, so the nearest are checked before the first.
    probed = [] if series.own else [row for row in series.facts if row.outcome != "late_oom"]
    nearest = sorted(probed, key=partial(_distance, size))[:2]
    if action := _trace_at_rows(series, nearest) or _trace_to_predict(series, size, multiple):
        return action
    is_uneven = series.traces.curve.uneven_bytes > series.allowed_bytes * _LARGE_SCRATCH
    if size < up_to and is_uneven and (action := _trace_of_short_batch(series, size, multiple)):
        return action
    first_to_raise = None if is_only else step_errors.first_size_to_raise(series, size, multiple)
    if isinstance(first_to_raise, RunTrace):
        return first_to_raise
    around = [first_to_raise - multiple, first_to_raise] if first_to_raise else []
    size = next((each for each in around if each in bracket.open_sizes), size)
    return series.attempt_at(size, multiple) if size in series.traces else RunTrace(series.task, size)


def _distance(size: int, row: Observation) -> int:
    return abs(row.batch_size - size)


def _trace_at_rows(series: Series, rows: Iterable[Observation | None]) -> RunTrace | None:
    """A stored row counts only once a trace at its size gives its digest."""
    sizes = (row.batch_size for row in rows if row and row.outcome != "late_oom" and row in series.rows)
    return next((RunTrace(series.task, size) for size in sizes if size not in series.traces), None)


def _trace_to_predict(series: Series, size: int, multiple: int) -> RunTrace | None:
    """The curve may be wrong at this size (a quadratic loss, a chunked loop), or the step may raise."""
    missing = series.traces.size_to_tell_a_cubic(multiple) if size in series.traces else size
    return RunTrace(series.task, missing) if missing else None


def _trace_of_short_batch(series: Series, size: int, multiple: int) -> RunTrace | None:
    """Scratch memory follows no curve, and a replay of epochs needs it at the last batch's size too."""
    traces, candidate, short = series.traces, series.candidate(size), short_size(size, multiple)
    is_foreseen = short in traces or (len(traces.by_size) > 2 and traces.curve.is_linear)
    if is_foreseen or not traces.steps or len(traces.by_size) >= MOST_TRACES_IN_A_CURVE:
        return None
    return (
        RunTrace(series.task, short) if series.model.may_fragment(candidate, series.allowed_bytes) else None
    )


def _is_covered_by_its_pass(series: Series, found: SearchResult) -> bool | RunTrace:
    """Whether a pass at a larger size, or beside larger training, holds: a smaller size may need more."""
    passed, size, traces = found.best_pass, found.max_batch, series.traces
    if passed is None or (passed.batch_size, passed.key) == (size, series.key):
        return True
    if size not in traces:
        return RunTrace(series.task, size)
    smaller, larger = traces[size], traces[passed.batch_size]
    if smaller.error != larger.error or smaller.peak_bytes > larger.peak_bytes:
        return False
    if series.piles_up_more(size, than=passed.batch_size):
        return False
    if size < passed.batch_size and (action := _trace_of_short_batch(series, size, series.multiple)):
        return action
    return not series.fragments(size)


def _sizes_to_try_first(series: Series, bracket: Bracket, up_to: int) -> list[int]:
    if series.hints:
        hinted = _bracket(series, series.hints, up_to, bracket.multiple)
        size = hinted.next_size(checks_below=True)
        size = (size and _lowered_for_epochs(series, hinted, size, up_to)) or hinted.best
        return [size, *(row.batch_size for row in series.hints if row.batch_size == size + bracket.multiple)]
    if series.traces.base.error and up_to > _LARGEST_BLIND_ATTEMPT:
        return [max(_FIRST_SIZE_WITHOUT_A_TRACE // bracket.multiple, 1) * bracket.multiple]
    return []


def _ooms_among_hints(series: Series) -> list[Observation]:
    """Once real steps have needed as much as a hint says, its neighbours' OOMs are not run again."""
    is_confirmed = not series.traces.base.exact and any(
        seen.batch_size == hint.batch_size and seen.tensor_bytes >= hint.tensor_bytes * _SAME_NEED > 0
        for seen in series.own
        for hint in series.hints
    )
    passed = max((seen.batch_size for seen in series.own if seen.outcome == "fits"), default=0)
    return [row for row in series.hints if is_confirmed and row.outcome == "oom" and row.batch_size > passed]


def _lowered_for_epochs(series: Series, bracket: Bracket, size: int, up_to: int) -> int | None:
    """The size or one below it at which the allocator model passes whole epochs. None if none is open."""
    if isinstance(series, ValidationSeries):
        sizes = _eval_sizes_near(series, bracket, size, up_to)
    elif size == up_to:
        return size  # only a measurement may refuse the size that was asked for
    else:
        sizes = sizes_near(size, bracket.multiple)
    sizes = [_traced_nearby(series, each, bracket.open_sizes) for each in sizes if each > bracket.best]
    sizes = [each for each in sizes if each >= min(size, bracket.best * _LEAST_GAIN)]
    passing = (each for each in dict.fromkeys(sizes) if _passes_epochs(series, each))
    is_hopeless = isinstance(series, ValidationSeries) and series.wants_lower_training
    return next(passing, None if bracket.best or is_hopeless or not sizes else sizes[0])


def _traced_nearby(series: Series, size: int, among: range) -> int:
    near = [each for each in series.traces.by_size if abs(each - size) <= size * _SAME_SIZE and each in among]
    return size if size == among[-1] else min(near, key=lambda each: abs(each - size), default=size)


def _passes_epochs(series: Series, size: int) -> bool:
    """A training size also needs some validation size that the allocator model passes beside it."""
    if series.fragments(size):
        return False
    if isinstance(series, ValidationSeries) or not series.evidence.workload.has_validation:
        return True
    validation = ValidationSeries.beside(series, size)
    if not (series.budget.caching or validation.leaves_a_graph) or not validation.fits_alone:
        return True
    if validation.tries_given_size and not validation.fragments(validation.up_to):
        return True
    if validation.leaves_a_graph:
        alone = validation.curve.largest(validation.allowed_bytes, validation.up_to, checks_below=False)
        if (largest := math.ceil(alone * _EVAL_SHARE_BESIDE_ITS_GRAPH)) > validation.ceiling:
            return False
    else:
        largest = validation.curve.largest(validation.allowed_bytes, validation.ceiling)
    eval_sizes = dict.fromkeys(max(round(largest * share), 1) for share in _EVAL_SHARES_BEFORE_TRAINING)
    return not all(map(validation.fragments, eval_sizes))


def _eval_sizes_near(series: ValidationSeries, bracket: Bracket, size: int, up_to: int) -> list[int]:
    fragmented, shares = series.fragmented_sizes, _EVAL_SHARES
    # Where the tensors fit and the cache did not, a size nearby is mere chance, and not worth attempts.
    if fragmented:
        half = math.ceil(min(up_to, series.training_size) / 2)
        if bracket.best >= half:
            return []
        if series.wants_lower_training:
            is_in_vain = series.is_replayed_wrongly or (len(fragmented) > 1 and min(fragmented) <= half)
            shares = () if is_in_vain else tuple(share for share in shares if share >= 1 / 2)
        is_explained = series.traces.curve.step_ends and not series.is_replayed_wrongly
        if not (bracket.best or is_explained):
            lower = math.ceil(min(fragmented) * _EVAL_SHARE_AFTER_FRAGMENTATION)
            size = min(size, max(lower, half) if min(fragmented) > half else lower)
    return [math.ceil(round(size * share) / bracket.multiple) * bracket.multiple for share in shares]
