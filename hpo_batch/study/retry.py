"""Queue a trial's point again, as a new trial."""

from collections.abc import Mapping
from typing import Literal

from optuna.distributions import CategoricalDistribution
from optuna.samplers import BruteForceSampler
from optuna.trial import FrozenTrial, Trial, TrialState

from hpo_batch.study import internals
from hpo_batch.study.attrs import RETRY_OF
from hpo_batch.study.internals import RunningTrial

_COUNTS = "hpo_batch:retries"
_DERIVED = "hpo_batch:derived"
_QUEUED = "hpo_batch:queued_again"
_CHOICES = "hpo_batch:choices"
_SIZE_TO_LOWER = "hpo_batch:size_to_lower"

# A storage copies enqueued values or passes them through JSON, and only these are sure to come back equal.
_PLAIN_TYPES = (type(None), bool, int, float, str)


def note_derived(trial: RunningTrial, name: str, wanted: int) -> None:
    """The value of a batch size's parameter is ours, lowered from `wanted`. A retry derives it anew."""
    trial.set_system_attr(_DERIVED, {**derived_sizes(trial), name: wanted})


def derived_sizes(trial: RunningTrial) -> Mapping[str, int]:
    """What was asked for under each such name, by this trial or the one that it retries."""
    return dict(trial.system_attrs.get(_DERIVED, {}))


def queue_again(
    live: Trial, cause: Literal["late_oom", "device_busy", "interrupted"], most: int, size_to_lower: int = 0
) -> bool:
    """Queue it, unless its point has been queued for this cause `most` times, or has its result.

    Nor is a retry queued again that was meant to be smaller, was not, and ran out of memory in the same way.
    """
    trial, state = RunningTrial.of_live(live), internals.state_of(live)
    if state == TrialState.COMPLETE or 0 < trial.system_attrs.get(_SIZE_TO_LOWER, 0) <= size_to_lower:
        return False
    counts = trial.system_attrs.get(_COUNTS, {})
    # BruteForce raises when a second trial goes on from where an earlier one ended.
    if counts.get(cause, 0) >= most or internals.is_or_wraps(trial.study.sampler, BruteForceSampler):
        return False
    derived = derived_sizes(trial)
    choices = {**kept_choices(trial.frozen), **_positions_of_other_choices(trial.frozen)}
    choices = {name: position for name, position in choices.items() if name not in derived}
    params = trial.enqueued_params | trial.frozen.params
    theirs = {
        key: value for key, value in trial.frozen.user_attrs.items() if not key.startswith("hpo_batch:")
    }
    trial.enqueue_again(
        {name: value for name, value in params.items() if name not in derived and name not in choices},
        theirs | {RETRY_OF: trial.frozen.number},
        {
            _COUNTS: counts | {cause: counts.get(cause, 0) + 1},
            _DERIVED: derived,
            _CHOICES: choices,
            _SIZE_TO_LOWER: size_to_lower,
        },
    )
    if not state.is_finished():
        trial.set_system_attr(_QUEUED, True)
    return True


def kept_choices(trial: FrozenTrial) -> Mapping[str, int]:
    """The positions of a retry's choices that cannot be enqueued. `InformedSampler` hands them out."""
    return dict(trial.system_attrs.get(_CHOICES, {}))


def _positions_of_other_choices(trial: FrozenTrial) -> dict[str, int]:
    return {
        name: int(among.to_internal_repr(trial.params[name]))
        for name, among in trial.distributions.items()
        if isinstance(among, CategoricalDistribution) and type(trial.params[name]) not in _PLAIN_TYPES
    }


def is_queued_again(trial: RunningTrial) -> bool:
    return bool(trial.system_attrs.get(_QUEUED))
