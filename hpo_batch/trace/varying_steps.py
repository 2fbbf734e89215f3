"""Find the heaviest of steps that differ, as a counter or chance makes them.

Only a step that counts or draws is traced further, since more steps would slow every cache hit. Its draws
are fixed, since fair ones would need hundreds of steps to take every path.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

from hpo_batch.records import Survey
from hpo_batch.step.first_steps import ALL_STAGES, FEW_QUANTILES, UPDATES, survey_for
from hpo_batch.trace.result import IDLE_OPTIMIZER, StepBytes, Trace


def heaviest_trace(plain: Trace, trace: Callable[[Survey], Trace]) -> Trace:
    """The plain trace or, if later steps or rare draws need more, the one whose steps include those."""
    if plain.error:
        if plain.has_stages and plain.error.endswith(IDLE_OPTIMIZER):  # it may start at a later stage
            return min(plain, trace(Survey(stages=ALL_STAGES)), key=lambda found: bool(found.error))
        return plain
    early = _heaviest_early_steps(plain, trace)
    if early.error or not plain.has_stages:
        return early
    staged = trace(Survey(early.survey.quantiles, ALL_STAGES))
    count = _stages_to_run(early, staged)
    if staged.hides_a_stage or (count and count >= len(staged.stage_starts) and not staged.epoch_ends):
        return staged
    return trace(Survey(early.survey.quantiles, count)) if count else early


def _stages_to_run(early: Trace, staged: Trace) -> int:
    """Up to the last that sets a record. Zero if none needs more than the first steps do."""
    if not staged.stage_starts:
        return 0
    # A step that could not be traced to its end counts with what it had allocated by then.
    whole = replace(staged, step_ends=(*staged.step_ends, len(staged.events))) if staged.error else staged
    steps, first = whole.steps, staged.stage_starts[0]
    weights = _weights(steps, staged.batch_count)
    records, last = [max(measure) for measure in zip(*weights[1:first], strict=True)], 0
    for index, weight in enumerate(weights[first:], first):
        if index in staged.epoch_ends:  # the early trace has run one such end, after its last step
            is_record = steps[index].peak_bytes > max(
                early.peak_bytes, *(s.peak_bytes for s in steps[:index])
            )
        else:
            is_record = any(map(operator.gt, weight, records))
            records = list(map(max, weight, records))
        last = index if is_record else last
    return sum(start <= last for start in staged.stage_starts)


def _heaviest_early_steps(plain: Trace, trace: Callable[[Survey], Trace]) -> Trace:
    survey = survey_for(plain.batch_count, plain.keeps_count, plain.draws_on_host, plain.draws_in_torch)
    if not survey:
        return plain
    surveyed = trace(survey)
    count = _steps_to_run(surveyed)
    if not count and surveyed.guessed == plain.guessed:  # else a later step depends on a value
        return plain
    if plain.keeps_count:  # a count that a class or a library holds is at another phase in each worker
        count = len(surveyed.step_ends if surveyed.is_cut_short else survey.quantiles)
    needed = Survey(survey.quantiles[: max(count, len(plain.step_ends))])
    heaviest = surveyed if needed == survey else trace(needed)
    return plain if heaviest.is_cut_short else heaviest


def _steps_to_run(survey: Trace) -> int:
    """Up to the last that sets a record. Zero if all are alike."""
    if survey.error and not survey.is_cut_short:  # only a real step can show what the next one needs
        return len(survey.step_ends) + 1
    steps = survey.steps[1:]  # the first builds the optimizer's state
    weights = _weights(steps, survey.batch_count)
    count = 0
    if weights[survey.batch_count :] != weights[: -survey.batch_count]:
        count = max(2 + measure.index(max(measure)) for measure in zip(*weights, strict=True))
    if survey.draws_in_torch:  # it still reads values, so the trace cannot tell where a draw leads
        count = max(count, 1 + len(FEW_QUANTILES) * survey.batch_count)
    return count


def is_steady(trace: Trace) -> bool:
    """Whether it shows that no later step needs more than the second: the third repeats it, byte for byte."""
    if not (trace.exact and trace.repeats_a_step) or trace.survey or len(trace.step_ends) != UPDATES:
        return False
    sizes = [event for event in trace.events if event >= 0]
    changes = [event if event >= 0 else -sizes[~event] for event in trace.events]
    second, third = (changes[start:end] for start, end in pairwise(trace.step_ends))
    # Frees in a row are in the order of their allocations, which the first step may have made otherwise.
    return sum(second) <= 0 and _levels(second) == _levels(third)


def _levels(changes: list[int]) -> list[tuple[int, int]]:
    """Each allocation, with the bytes by which the step has grown by then."""
    return [
        (change, level) for change, level in zip(changes, accumulate(changes), strict=True) if change >= 0
    ]


def _weights(steps: list[StepBytes], batch_count: int) -> list[tuple[int, int]]:
    """What piles up without end is left out, since no number of steps would cover it."""
    growth = [after.kept_bytes - before.kept_bytes for before, after in pairwise(steps[::batch_count])][-3:]
    piles_up = len(growth) == 3 and min(growth) > 0
    return [(step.allocated_bytes, step.peak_bytes - (step.kept_bytes if piles_up else 0)) for step in steps]
