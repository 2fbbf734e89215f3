"""Judges a trial at the values that it has, for those who may prune it but not change it."""

from collections.abc import Mapping
from typing import Any

from hpo_batch.device.failures import is_out_of_memory
from hpo_batch.errors import Error
from hpo_batch.study.trial_probe import TrialProbes
from hpo_batch.study.workload_fn import DraftTrial, WorkloadFn


def refusal_of(recipe: WorkloadFn, probes: TrialProbes, params: Mapping[str, Any]) -> str | None:
    """Why the trial cannot train, or ``None`` if it can. Raises ``NotYetSuggested`` if that is still open."""
    trial = DraftTrial(probes.trial, params)
    try:
        with probes.timed():
            answer = recipe.use(trial, lambda work: probes.ask(work, recipe.sizes(trial), trial.params)[0])
    except Exception as error:
        if not (message := out_of_memory_while_building(error)):
            raise
        probes.save(outcome="too_big", message=message, is_fact=False)
        return message
    probes.conclude(answer)
    return None if answer.size else answer.decision.message


def out_of_memory_while_building(error: Exception) -> str:
    """The refusal, or nothing if the error is of another kind."""
    if isinstance(error, Error) or not is_out_of_memory(error):
        return ""
    return f"workload(trial) ran out of memory while it built the model: {error}"
