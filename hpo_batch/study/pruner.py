"""The pruner for trials that do not fit in memory."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import optuna
from optuna import Study
from optuna.pruners import BasePruner, HyperbandPruner
from optuna.trial import FrozenTrial

from hpo_batch.errors import DeviceBusy, UsageError, warn
from hpo_batch.probe.prober import Prober
from hpo_batch.step.workload import Workload
from hpo_batch.study.attrs import TrialReport
from hpo_batch.study.internals import PassesForHyperband, RunningTrial
from hpo_batch.study.sampler import confirms_by
from hpo_batch.study.trial_probe import TrialProbes
from hpo_batch.study.workload_fn import (
    NoBatchSize,
    NotYetSuggested,
    WorkloadFn,
    from_pickled_state,
    to_pickled_state,
)

# Beside Optuna's own line for the trial, which gives no reason, and silenced with it.
_logger = optuna.logging.get_logger("optuna.hpo_batch")


class MemoryPruner(BasePruner):
    """A pruner wrapper that prunes a trial that does not fit, even before its first report.

    For a trial that fits, or whose parameters are still missing, the wrapped pruner answers. A trial is
    probed once, and not at all if ``check`` or a ``MemorySampler`` with the same arguments has judged it.

    Example:
        >>> import optuna, torch
        >>> import hpo_batch as hb
        >>> def workload(trial):
        ...     model = torch.nn.Linear(8, trial.suggest_int("width", 8, 64))
        ...     trial.suggest_int("batch_size", 2, 16)
        ...     data, loss = lambda size: torch.ones(size, 8), lambda model, x: model(x).mean()
        ...     return hb.Workload(model, data, loss=loss, optimizer=torch.optim.Adam)
        >>> study = optuna.create_study(pruner=hb.MemoryPruner(optuna.pruners.MedianPruner(), workload))

    Args:
        pruner: The pruner to wrap.
        workload: ``trial -> Workload``, as for :class:`MemorySampler`.
        batch_size: The name of the batch size's parameter, or a fixed size.
        prober: The store, device and budget. The default is ``Prober()``.
    """

    def __new__(cls, pruner: object = None, *args: Any, **kwargs: Any) -> "MemoryPruner":
        has_brackets = cls is MemoryPruner and isinstance(pruner, HyperbandPruner)
        return super().__new__(_MemoryHyperbandPruner if has_brackets else cls)

    def __init__(
        self,
        pruner: BasePruner,
        workload: Callable[[Any], Workload],
        batch_size: str | int = "batch_size",
        prober: Prober | None = None,
    ) -> None:
        if not isinstance(pruner, BasePruner):
            raise UsageError(f"pruner must be an Optuna pruner such as MedianPruner(), not {pruner!r}.")
        self._base_pruner = pruner
        self._workload_fn = WorkloadFn(workload, batch_size, prober)

    def __getstate__(self) -> dict[str, Any]:
        return to_pickled_state(vars(self), "_base_pruner")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(from_pickled_state(state, "_base_pruner"))

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        return self._is_too_big(RunningTrial.of_hook(study, trial)) or self._base_pruner.prune(study, trial)

    def _is_too_big(self, trial: RunningTrial) -> bool:
        report = TrialReport.so_far(trial)
        is_same_question = report.asker == "sampler" and confirms_by(trial.study.sampler, self._workload_fn)
        if report.asker in ("check", "pruner") or is_same_question or trial.frozen.state.is_finished():
            return report.is_refusal
        probes = TrialProbes(trial, self._workload_fn.prober, "pruner")
        is_training = bool(trial.frozen.intermediate_values)
        try:
            with nullcontext() if is_training else probes.noting_busy():
                refusal = probes.refusal(self._workload_fn, trial.frozen.params)
        except NotYetSuggested:
            return False
        except NoBatchSize as missing:
            if is_training:  # too late for the objective to be about to suggest it
                warn(f"MemoryPruner cannot judge this trial. {missing}")
                probes.save()
            return False
        except DeviceBusy:
            if not is_training:
                raise
            probes.save()  # no room to probe beside a trial is no reason to stop it, nor to wait again
            return False
        if refusal is not None:
            _logger.info(f"Trial {trial.frozen.number} does not fit: {refusal}")
        return refusal is not None


class _MemoryHyperbandPruner(MemoryPruner, PassesForHyperband):
    pass
