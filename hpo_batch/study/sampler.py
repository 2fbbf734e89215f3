"""A sampler that hands the objective only what fits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from optuna import Study, Trial, TrialPruned
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler
from optuna.trial import FrozenTrial, TrialState

from hpo_batch.errors import UsageError
from hpo_batch.probe.prober import Prober
from hpo_batch.step.workload import Workload
from hpo_batch.study import internals
from hpo_batch.study.attrs import TrialReport
from hpo_batch.study.history import InformedSampler
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.resample import Resampler
from hpo_batch.study.trial_probe import TrialProbes
from hpo_batch.study.workload_fn import NotYetSuggested, WorkloadFn, from_pickled_state, to_pickled_state


class MemorySampler(InformedSampler):
    """A sampler wrapper that redraws a model that does not fit, and lowers a batch size that does not.

    The first suggestion of a trial settles all of the workload's parameters, so the objective may ask in any
    order. Enqueued values are kept. When the redraws run out, that suggestion raises ``TrialPruned``. Under
    ``GridSampler`` and ``BruteForceSampler``, which must visit each point once, it only prunes.

    Example:
        >>> import optuna, torch
        >>> import hpo_batch as hb
        >>> def workload(trial):
        ...     model = torch.nn.Linear(8, trial.suggest_int("width", 8, 64))
        ...     trial.suggest_int("batch_size", 2, 16)
        ...     data, loss = lambda size: torch.ones(size, 8), lambda model, x: model(x).mean()
        ...     return hb.Workload(model, data, loss=loss, optimizer=torch.optim.Adam)
        >>> study = optuna.create_study(sampler=hb.MemorySampler(optuna.samplers.TPESampler(), workload))

    Args:
        sampler: The sampler to wrap.
        workload: ``trial -> Workload``. It suggests whatever shapes the step, and the batch size if that is
            tuned, with the same names and ranges as the objective.
        batch_size: The name of the batch size's parameter, or a fixed size.
        prober: The store, device and budget. The default is ``Prober()``.
    """

    def __init__(
        self,
        sampler: BaseSampler,
        workload: Callable[[Any], Workload],
        batch_size: str | int = "batch_size",
        prober: Prober | None = None,
    ) -> None:
        if not isinstance(sampler, BaseSampler):
            raise UsageError(f"sampler must be an Optuna sampler such as TPESampler(), not {sampler!r}.")
        super().__init__(sampler)
        self._workload_fn = WorkloadFn(workload, batch_size, prober)
        self._only_prunes = internals.is_or_wraps(sampler, GridSampler, BruteForceSampler)
        self._confirmed: dict[tuple[str, int], dict[str, Any]] = {}  # by study and running trial

    def __getstate__(self) -> dict[str, Any]:
        return to_pickled_state(vars(self), "_base_sampler")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(from_pickled_state(state, "_base_sampler"))

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        propose = partial(super().sample_relative, study, trial, search_space)
        if self._only_prunes:
            self._prune_if_too_big(RunningTrial.of_hook(study, trial))
            return propose()
        probes = TrialProbes(RunningTrial.of_hook(study, trial), self._workload_fn.prober, "sampler")
        draw = partial(super().sample_independent, study, trial)
        with probes.noting_busy():
            chosen = Resampler(self._workload_fn, probes, search_space, propose, draw).first_that_fits()
        confirmed = self._confirmed[study.study_name, trial.number] = chosen.trial.drawn
        return {name: confirmed.get(name, value) for name, value in chosen.joint.items()}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        confirmed = self._confirmed.get((study.study_name, trial.number), {})
        if param_name in confirmed:
            if not internals.contains(param_distribution, confirmed[param_name]):
                raise UsageError(
                    f"workload(trial) was confirmed with {param_name}={confirmed[param_name]!r}, but the "
                    f"objective asks for {param_distribution}. Suggest it from the same range in both."
                )
            return confirmed[param_name]
        value = super().sample_independent(study, trial, param_name, param_distribution)
        if self._only_prunes:
            self._prune_if_too_big(
                RunningTrial.of_hook(study, trial), (param_name, value, param_distribution)
            )
        return value

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._confirmed.pop((study.study_name, trial.number), None)
        self._workload_fn.prober._release()
        super().after_trial(study, trial, state, values)

    def _prune_if_too_big(self, trial: RunningTrial, *pending: tuple[str, Any, BaseDistribution]) -> None:
        """Judge the trial once its last value is known: BruteForce must be asked in the objective's order."""
        if TrialReport.so_far(trial).outcome:
            return
        probes = TrialProbes(trial, self._workload_fn.prober, "sampler")
        params = trial.settled_params | {name: value for name, value, _ in pending}
        try:
            with probes.noting_busy():
                refusal = probes.refusal(self._workload_fn, params)
        except NotYetSuggested:
            return
        except TrialPruned as unwanted:
            refusal = str(unwanted)
        if refusal is not None and not internals.is_asked_by_ray_tune():
            for param in pending:
                trial.set_param(*param)  # or the sampler would not see the point as visited
            raise TrialPruned(refusal)


def confirms_by(sampler: BaseSampler, workload_fn: WorkloadFn) -> bool:
    samplers = internals.samplers_in(sampler)
    return any(isinstance(inner, MemorySampler) and inner._workload_fn == workload_fn for inner in samplers)


def consult_sampler(trial: Trial) -> None:
    """Show a ``MemorySampler`` an enqueued or retried trial, whose suggestions might never reach it."""
    if internals.is_or_wraps(trial.study.sampler, MemorySampler) and internals.given_params(trial):
        internals.sample_now(trial)
