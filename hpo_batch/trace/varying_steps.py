"""Find the heaviest of steps that differ, as a counter or chance makes them.

Three steps would miss a penalty on every 16th, or the one batch in which LayerDrop drops nothing.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise

from hpo_batch.step.fixed_draws import Quantiles
from hpo_batch.step.training_loop import UPDATES
from hpo_batch.trace.result import StepBytes, Trace

_LONGEST_PERIOD = 16
# The extremes settle any comparison with a threshold. The eighths reach each of up to eight choices.
_FEW_QUANTILES = (1 - 2**-20, 2**-20, 4 / 8)
_MANY_QUANTILES = (*_FEW_QUANTILES, *(eighths / 8 for eighths in (2, 6, 1, 3, 5, 7)))


def heaviest_trace(plain: Trace, trace: Callable[[Quantiles], Trace]) -> Trace:
    """The plain trace or, if later steps or rare draws need more, the one whose steps include those."""
    quantiles = survey_quantiles(
        plain.batch_count, plain.keeps_count, plain.draws_on_host, plain.draws_in_torch
    )
    if plain.error or not quantiles:
        return plain
    survey = trace(quantiles)
    count = _steps_to_run(survey)
    if not count and survey.guessed == plain.guessed:  # else a later step depends on a value
        return plain
    if plain.keeps_count:  # a count that a class or a library holds is at another phase in each worker
        count = len(survey.step_ends if survey.is_cut_short else survey.quantiles)
    quantiles = survey.quantiles[: max(count, len(plain.step_ends))]
    heaviest = survey if quantiles == survey.quantiles else trace(quantiles)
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
        count = max(count, 1 + len(_FEW_QUANTILES) * survey.batch_count)
    return count


def survey_quantiles(
    batch_count: int, keeps_count: bool, draws_on_host: bool, draws_in_torch: bool
) -> Quantiles:
    """Each quantile meets each batch. The steps after those also try the generators that we cannot fix."""
    quantiles = _MANY_QUANTILES if draws_on_host else _FEW_QUANTILES if draws_in_torch else ()
    fixed = [*quantiles[:1], *(quantile for quantile in quantiles for _ in range(batch_count))]
    count = _LONGEST_PERIOD + 1 if keeps_count or draws_on_host else 0
    return (*fixed, *[None] * (count - len(fixed)))


def is_steady(trace: Trace) -> bool:
    """Whether it shows that no later step needs more than the second: the third repeats it, byte for byte."""
    if not (trace.exact and trace.repeats_a_step) or trace.quantiles or len(trace.step_ends) != UPDATES:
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
