"""Queue a trial's point again, as a new trial."""

from collections.abc import Mapping
from typing import Literal

from optuna.samplers import BruteForceSampler

from hpo_batch.study import internals
from hpo_batch.study.attrs import RETRY_OF
from hpo_batch.study.internals import RunningTrial

_COUNTS = "hpo_batch:retries"
_DERIVED = "hpo_batch:derived"
_QUEUED = "hpo_batch:queued_again"


def note_derived(trial: RunningTrial, name: str, wanted: int) -> None:
    """The value of a batch size's parameter is ours, lowered from `wanted`. A retry derives it anew."""
    trial.set_system_attr(_DERIVED, {**derived_sizes(trial), name: wanted})


def derived_sizes(trial: RunningTrial) -> Mapping[str, int]:
    """What was asked for under each such name, by this trial or the one that it retries."""
    return dict(trial.system_attrs.get(_DERIVED, {}))


def queue_again(trial: RunningTrial, cause: Literal["late_oom", "device_busy"], most: int) -> bool:
    """Queue it, unless its point has been queued for this cause `most` times."""
    counts = trial.system_attrs.get(_COUNTS, {})
    # BruteForce raises when a second trial goes on from where an earlier one ended.
    if counts.get(cause, 0) >= most or internals.is_or_wraps(trial.study.sampler, BruteForceSampler):
        return False
    derived = derived_sizes(trial)
    params = trial.enqueued_params | trial.frozen.params
    theirs = {
        key: value for key, value in trial.frozen.user_attrs.items() if not key.startswith("hpo_batch:")
    }
    trial.enqueue_again(
        {name: value for name, value in params.items() if name not in derived},
        theirs | {RETRY_OF: trial.frozen.number},
        {_COUNTS: counts | {cause: counts.get(cause, 0) + 1}, _DERIVED: derived},
    )
    trial.set_system_attr(_QUEUED, True)
    return True


def is_queued_again(trial: RunningTrial) -> bool:
    return bool(trial.system_attrs.get(_QUEUED))
