"""What the user's sampler learns from refused trials.

TPE counts every pruned trial against its region, even one that only a small or crowded GPU refused. GP reads
completed trials alone, and so proposes a refused point again and again. Neither hears of a proposal that was
redrawn. Both are shown a corrected history.

The wrapper that does so also hides the batch sizes that `suggest_batch` records, which no sampler chooses,
and gives a retry the choices that could not be enqueued.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import (
    BaseSampler,
    BruteForceSampler,
    CmaEsSampler,
    GPSampler,
    GridSampler,
    QMCSampler,
    RandomSampler,
    TPESampler,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hpo_batch.study import internals, retry
from hpo_batch.study.attrs import TrialReport
from hpo_batch.study.internals import RunningTrial

# A GPU counts as part of the study while it runs a trial, or ran one of the latest.
_LATEST_TRIALS = 20
_PRESUMED_DEAD_AFTER = timedelta(days=2)
# With fewer real values than this, made-up ones would be all that GP knows.
_FEWEST_COMPLETED = 3

_PROPOSAL = "hpo_batch:proposal"
_SET_ASIDE = "hpo_batch:set_aside"
_NOT_SAMPLED = "hpo_batch:not_sampled"

# The first four learn nothing from a parameter. CMA-ES stops working if the number of parameters changes, as
# it would in each process's first trial, which is sampled before we can wrap the sampler.
_SEE_ALL_PARAMS = (RandomSampler, GridSampler, BruteForceSampler, QMCSampler, CmaEsSampler)


class InformedSampler(BaseSampler):
    """A wrapper that forwards every hook to a sampler, and corrects the history that it samples from."""

    def __init__(self, sampler: BaseSampler) -> None:
        self._base_sampler = sampler

    def reseed_rng(self) -> None:
        self._base_sampler.reseed_rng()

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._base_sampler.before_trial(study, trial)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._base_sampler.infer_relative_search_space(study, trial)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        # Hidden here, since Optuna 4 infers the space in study.ask(), before guard can wrap the sampler.
        hidden = _hidden_params(RunningTrial.of_hook(study, trial).study) if search_space else set()
        search_space = {name: among for name, among in search_space.items() if name not in hidden}
        if is_gp(self):
            shown = internals.study_showing(study, partial(_history_for_gp, study, trial, search_space))
        else:
            shown = self._with_corrected_history(study, search_space)
        proposal = self._base_sampler.sample_relative(shown, trial, search_space)
        not_sampled = hidden.union(retry.kept_choices(trial))
        proposal = {name: value for name, value in proposal.items() if name not in not_sampled}
        if proposal and is_gp(self):  # a refusal may end the trial before the objective has asked for it all
            RunningTrial.of_hook(study, trial).set_system_attr(_PROPOSAL, proposal)
        return proposal

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        position = retry.kept_choices(trial).get(param_name, -1)
        if position in range(len(getattr(param_distribution, "choices", ()))):
            return param_distribution.to_external_repr(position)
        shown = self._with_corrected_history(study, {param_name: param_distribution})
        return self._base_sampler.sample_independent(shown, trial, param_name, param_distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        # A grid stops the study after its last cell, and would leave that cell's retry waiting.
        if not _is_retried_cell(RunningTrial.of_hook(study, trial)):
            self._base_sampler.after_trial(study, trial, state, values)

    def _with_corrected_history(self, study: Study, space: dict[str, BaseDistribution]) -> Study:
        is_tpe = internals.is_or_wraps(self, TPESampler)
        return internals.study_showing(study, partial(_history_for_tpe, space)) if is_tpe else study


def is_gp(sampler: BaseSampler) -> bool:
    return internals.is_or_wraps(sampler, GPSampler)


def _is_retried_cell(trial: RunningTrial) -> bool:
    return internals.is_or_wraps(trial.study.sampler, GridSampler) and retry.is_queued_again(trial)


def inform_sampler(trial: RunningTrial) -> None:
    """Wrap the study's sampler, if this trial or an earlier one would otherwise mislead it."""
    study = trial.study
    sampler = study.sampler
    if internals.is_or_wraps(sampler, InformedSampler):
        return
    trials = study.get_trials(deepcopy=False) if internals.is_or_wraps(sampler, TPESampler) else []
    if is_gp(sampler) or _is_retried_cell(trial) or _misleading_prunes(trials, _largest_budget(trials)):
        _wrap_sampler(study)


def prepare_sampler(trial: RunningTrial) -> None:
    """Wrap it before a trial's first suggestion: a new process starts with the user's sampler alone."""
    if retry.kept_choices(trial.frozen) or _hidden_params(trial.study):
        _wrap_sampler(trial.study)


def _hidden_params(study: Study) -> set[str]:
    if internals.is_or_wraps(study.sampler, *_SEE_ALL_PARAMS):
        return set()
    trials = study.get_trials(deepcopy=False)
    return {name for trial in trials for name in trial.system_attrs.get(_NOT_SAMPLED, [])}


def _wrap_sampler(study: Study) -> None:
    if not internals.is_or_wraps(study.sampler, InformedSampler):
        study.sampler = InformedSampler(study.sampler)


def hide_from_sampler(trial: RunningTrial, name: str) -> None:
    """Keep a parameter out of the sampler's model, which would credit it with what the request did."""
    trial.set_system_attr(_NOT_SAMPLED, sorted({*trial.system_attrs.get(_NOT_SAMPLED, []), name}))
    if not internals.is_or_wraps(trial.study.sampler, *_SEE_ALL_PARAMS):
        _wrap_sampler(trial.study)


def set_aside(trial: RunningTrial, params: dict[str, Any], need_bytes: int | None) -> None:
    """Keep a proposal that did not run: refused for needing so much, or (``None``) lowered."""
    if is_gp(trial.study.sampler) or (need_bytes and internals.is_or_wraps(trial.study.sampler, TPESampler)):
        earlier = trial.system_attrs.get(_SET_ASIDE, [])
        trial.set_system_attr(_SET_ASIDE, [*earlier, {"params": params, "need_bytes": need_bytes}])


def _largest_budget(trials: list[FrozenTrial]) -> int:
    budgets = [(trial, report.budget_bytes) for trial in trials if (report := TrialReport.of(trial))]
    long_ago = (datetime.now() - _PRESUMED_DEAD_AFTER).timestamp()
    under_way = [
        budget
        for trial, budget in budgets
        if trial.state == TrialState.RUNNING
        and trial.datetime_start
        and trial.datetime_start.timestamp() > long_ago
    ]
    return max([0, *under_way, *(budget for _, budget in budgets[-_LATEST_TRIALS:])])


def _misleading_prunes(trials: list[FrozenTrial], budget_bytes: int) -> set[int]:
    """The pruned trials that say nothing about what the study as a whole can train."""
    return {
        trial.number
        for trial in trials
        if trial.state == TrialState.PRUNED
        and (report := TrialReport.of(trial))
        and report.outcome in ("too_big", "late_oom")
        and (not report.is_fact or (report.is_refusal and 0 < report.need_bytes <= budget_bytes))
    }


def _history_for_tpe(space: dict[str, BaseDistribution], trials: list[FrozenTrial]) -> list[FrozenTrial]:
    budget_bytes, shown = _largest_budget(trials), []
    hidden = _misleading_prunes(trials, budget_bytes)
    for trial in trials:
        for params, need_bytes in _set_aside_by(trial):
            if need_bytes is not None and need_bytes > budget_bytes:
                refused = internals.edited(
                    trial, constraint=_overshoot(need_bytes, budget_bytes), params=params
                )
                refused.state, refused.intermediate_values = TrialState.PRUNED, {}
                # Optuna 4 looks each value's distribution up here, and the trial may not have asked for it.
                refused.distributions = trial.distributions | space
                shown.append(refused)
        if trial.number not in hidden:
            shown.append(trial)
    return shown


def _history_for_gp(
    study: Study, current: FrozenTrial, space: dict[str, BaseDistribution], trials: list[FrozenTrial]
) -> list[FrozenTrial]:
    """Refused points appear as completed with the worst values, and every point has the constraint."""
    budget_bytes = _largest_budget(trials)
    running = [trial for trial in trials if trial.state == TrialState.RUNNING]
    completed = _all_constrained([t for t in trials if t.state == TrialState.COMPLETE], budget_bytes)
    shown = [*completed, *(trial for trial in running if trial.number != current.number)]
    if len(completed) < _FEWEST_COMPLETED:
        return shown
    worst = [
        (max if direction == StudyDirection.MINIMIZE else min)(trial.values[index] for trial in completed)
        for index, direction in enumerate(study.directions)
    ]
    by_number = {trial.number: trial for trial in completed}
    for trial in trials:
        # Only a refusal in GP's random start-up leaves gaps, and what it did not reach did not matter.
        filler = RandomSampler(seed=trial.number)
        for known, need_bytes in _points_not_run(trial):
            params = {
                name: known[name] if name in known else filler.sample_independent(study, trial, name, among)
                for name, among in space.items()
            }
            if need_bytes is None and trial.number in by_number:
                shown.append(internals.edited(by_number[trial.number], params=params))
            elif need_bytes is not None and need_bytes > budget_bytes:
                overshoot = _overshoot(need_bytes, budget_bytes)
                shown.append(
                    internals.edited(completed[0], params=params, values=worst, constraint=overshoot)
                )
    return shown


def _set_aside_by(trial: FrozenTrial) -> list[tuple[dict[str, Any], int | None]]:
    return [(point["params"], point["need_bytes"]) for point in trial.system_attrs.get(_SET_ASIDE, [])]


def _overshoot(need_bytes: int, budget_bytes: int) -> float:
    return math.log(need_bytes / max(budget_bytes, 1))


def _points_not_run(trial: FrozenTrial) -> Iterator[tuple[dict[str, Any], int | None]]:
    kept = _set_aside_by(trial)
    yield from kept
    report = TrialReport.of(trial)
    if not kept and report and report.is_refusal and report.is_fact and trial.state == TrialState.PRUNED:
        yield trial.system_attrs.get(_PROPOSAL, {}) | trial.params, report.need_bytes


def _all_constrained(completed: list[FrozenTrial], budget_bytes: int) -> list[FrozenTrial]:
    """GP raises unless all completed trials have the same constraints; some may have run without us."""
    known = {
        trial.number: min(_overshoot(report.need_bytes, budget_bytes), 0.0)
        for trial in completed
        if (report := TrialReport.of(trial)) and report.need_bytes
    }
    typical = statistics.median(known.values()) if known else -1.0
    return [internals.edited(trial, constraint=known.get(trial.number, typical)) for trial in completed]
