"""What we use of Optuna beyond its public interface. tests/study/test_internals.py notices a change.

What only `hb.optimize` needs is in optimize/remote.py.
"""

import copy
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

from optuna import Study, Trial, create_trial
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.pruners import HyperbandPruner
from optuna.samplers import BaseSampler, PartialFixedSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState
from sqlalchemy import text

from hpo_batch.patching import patched

HAS_CONSTRAINTS = hasattr(Trial, "set_constraint")  # new in Optuna 5
CONSTRAINT = "memory"

_CONSTRAINT_ATTR = f"constraints:{CONSTRAINT}"
_ENQUEUED_ATTR = "fixed_params"
_GRID_CELL_ATTRS = ("grid_id", "search_space")
_UPDATE_PARAM = """
UPDATE trial_params SET param_value = :value, distribution_json = :distribution
WHERE trial_id = :trial AND param_name = :name
"""
_START_ONCE = """
CREATE TRIGGER IF NOT EXISTS hpo_batch_start_once BEFORE UPDATE OF datetime_start ON trials
WHEN NEW.state = 'RUNNING' AND OLD.state != 'WAITING' AND OLD.datetime_start IS NOT NULL
BEGIN SELECT RAISE(ABORT, 'Another worker has started this trial.'); END
"""


@dataclass(frozen=True)
class RunningTrial:
    """A running trial that can be written to. Optuna hands samplers and pruners a read-only one."""

    study: Study
    frozen: FrozenTrial

    @classmethod
    def of_live(cls, trial: Trial) -> "RunningTrial":
        return cls(trial.study, trial._cached_frozen_trial)

    @classmethod
    def of_hook(cls, study: Study, trial: FrozenTrial) -> "RunningTrial":
        """The trial that a sampler or pruner is asked about. Under Hyperband, ``study`` is one bracket."""
        return cls(getattr(study, "_study", study), trial)

    @property
    def key(self) -> tuple[BaseStorage, int]:
        return self.study._storage, self.frozen._trial_id

    @property
    def system_attrs(self) -> dict[str, Any]:
        return self.study._storage.get_trial_system_attrs(self.frozen._trial_id)

    @property
    def enqueued_params(self) -> dict[str, Any]:
        return dict(self.frozen.system_attrs.get(_ENQUEUED_ATTR, {}))

    @property
    def settled_params(self) -> dict[str, Any]:
        """The values that the objective has or will get, whatever a sampler proposes."""
        settled: dict[str, Any] = {}
        for sampler in samplers_in(self.study.sampler):
            if isinstance(sampler, PartialFixedSampler):
                settled = sampler._fixed_params | settled
        return settled | self.enqueued_params | self.frozen.params

    def set_system_attr(self, key: str, value: Any) -> None:
        self.study._storage.set_trial_system_attr(self.frozen._trial_id, key, value)

    def set_user_attr(self, key: str, value: Any) -> None:
        self.study._storage.set_trial_user_attr(self.frozen._trial_id, key, value)
        self.frozen.user_attrs[key] = value  # the live trial reads this dictionary, not the storage

    def set_param(self, name: str, value: Any, distribution: BaseDistribution) -> None:
        if name not in self.frozen.params:
            internal = distribution.to_internal_repr(value)
            self.study._storage.set_trial_param(self.frozen._trial_id, name, internal, distribution)
            self.frozen.params[name], self.frozen.distributions[name] = value, distribution

    def replace_param(self, name: str, value: Any, distribution: BaseDistribution) -> None:
        """Set a parameter that may have a value already. An SQL storage would silently keep the first."""
        if self.frozen.params.get(name, value) != value:
            row = {
                "trial": self.frozen._trial_id,
                "name": name,
                "value": distribution.to_internal_repr(value),
            }
            row["distribution"] = distribution_to_json(distribution)
            _where_stored(self.study._storage, _update_param, row)
            del self.frozen.params[name]
        self.set_param(name, value, distribution)

    def set_constraint(self, value: float) -> None:
        """Set the memory constraint. ``Trial.set_constraint`` keeps the value that a retry inherits."""
        if HAS_CONSTRAINTS:
            self.set_system_attr(_CONSTRAINT_ATTR, value)

    def enqueue_again(
        self, params: dict[str, Any], user_attrs: dict[str, Any], system_attrs: dict[str, Any]
    ) -> None:
        """Like ``enqueue_trial``, which would lose the cell that a grid's trial stands for."""
        attrs = {key: value for key, value in self.system_attrs.items() if key in _GRID_CELL_ATTRS}
        attrs |= {**system_attrs, _ENQUEUED_ATTR: params}
        start_each_trial_once(self.study)
        self.study.add_trial(
            create_trial(state=TrialState.WAITING, system_attrs=attrs, user_attrs=user_attrs)
        )


def _where_stored(storage: BaseStorage, function: Callable[..., None], *args: Any) -> None:
    """Call a function of the real storage. For a worker of `hb.optimize`, that is in the caller's process."""
    if call := getattr(storage, "call_with_real_storage", None):
        call(_where_stored, function, *args)
    else:
        function(getattr(storage, "_backend", storage), *args)


def _update_param(storage: BaseStorage, row: dict[str, Any]) -> None:
    if isinstance(storage, RDBStorage):
        with storage.engine.begin() as connection:
            connection.execute(text(_UPDATE_PARAM), row)


def start_each_trial_once(study: Study) -> None:
    """Keep two workers from taking the same waiting trial from SQLite, which ignores ``FOR UPDATE``.

    Optuna takes the trigger's error to mean that another worker was first. Since the trigger is in the
    database, it also holds for a worker that asks for a trial before it has run any of our code.
    """
    _where_stored(study._storage, _add_trigger)


def _add_trigger(storage: BaseStorage) -> None:
    if isinstance(storage, RDBStorage) and storage.engine.name == "sqlite":
        with storage.engine.begin() as connection:
            connection.exec_driver_sql(_START_ONCE)


def calling_at_trial_end(
    kind: type[BaseStorage], ended: Callable[[BaseStorage, int, TrialState], None]
) -> AbstractContextManager[None]:
    """Call a function whenever a storage of this kind is told that a trial has finished.

    Optuna's only hook is the sampler's, and the sampler is the user's. A patched instance would not pickle.
    """
    original = kind.set_trial_state_values

    def set_trial_state_values(
        storage: BaseStorage, trial_id: int, state: TrialState, *args: Any, **kwargs: Any
    ) -> bool:
        try:
            return original(storage, trial_id, state, *args, **kwargs)
        finally:
            if state.is_finished():
                ended(storage, trial_id, state)

    return patched(kind, "set_trial_state_values", set_trial_state_values)


def error_of(trial: RunningTrial) -> BaseException | None:
    """What the objective raised. Call it while the study is told, by ``optimize`` or in an ``except``."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
            "optuna.study._optimize",
            "_run_trial",
        ):
            is_its = getattr(frame.f_locals.get("trial"), "_trial_id", None) == trial.frozen._trial_id
            return frame.f_locals.get("func_err") if is_its else None
    return sys.exception()


def is_asked_by_ray_tune() -> bool:
    """A prune from its searcher's sampler would end the experiment. The trial's own check prunes instead."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("ray.tune.search.") for name in modules)


def state_of(trial: Trial) -> TrialState:
    return trial.study._storage.get_trial(trial._trial_id).state


def is_finished(trial: BaseTrial) -> bool:
    """Whether the study has been told its result, after which Optuna refuses every write to it."""
    return isinstance(trial, Trial) and state_of(trial).is_finished()


def study_system_attrs(study: Study) -> dict[str, Any]:
    return study._storage.get_study_system_attrs(study._study_id)


def set_study_system_attr(study: Study, key: str, value: Any) -> None:
    study._storage.set_study_system_attr(study._study_id, key, value)


def given_params(trial: BaseTrial) -> dict[str, Any]:
    """What was enqueued, fixed or suggested before now."""
    if isinstance(trial, Trial):
        return RunningTrial.of_live(trial).settled_params
    return dict(trial._params if isinstance(trial, FixedTrial) else trial.params)


def group_of(trial: Any) -> Any:
    """The process group of a ``TorchDistributedTrial``, whose package need not be installed. Else None."""
    return (
        trial._group
        if any(kind.__name__ == "TorchDistributedTrial" for kind in type(trial).__mro__)
        else None
    )


def own_trial(trial: Any) -> BaseTrial | None:
    """What this process may write to alone. Behind a ``TorchDistributedTrial`` only rank 0 has a trial."""
    return cast(BaseTrial | None, trial if group_of(trial) is None else trial._delegate)


def sample_now(trial: Trial) -> dict[str, Any]:
    """Run the sampler's ``sample_relative``, which otherwise waits for the first free suggestion."""
    return trial.relative_params


def contains(distribution: BaseDistribution, value: Any) -> bool:
    try:
        return distribution._contains(distribution.to_internal_repr(value))
    except ValueError:
        return False


def samplers_in(sampler: BaseSampler | None) -> Iterator[BaseSampler]:
    """A sampler and those that it wraps, outermost first."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "_base_sampler", None)


def is_or_wraps(sampler: BaseSampler, *kinds: type) -> bool:
    return any(isinstance(inner, kinds) for inner in samplers_in(sampler))


def constraint_of(trial: FrozenTrial) -> float | None:
    return trial.system_attrs.get(_CONSTRAINT_ATTR)


def edited(trial: FrozenTrial, *, constraint: float | None = None, **fields: Any) -> FrozenTrial:
    """A shallow copy with other fields. It keeps the storage's id, by which samplers look things up."""
    twin = copy.copy(trial)
    if constraint is not None:
        twin.system_attrs = {**trial.system_attrs, _CONSTRAINT_ATTR: constraint}
    for name, value in fields.items():
        setattr(twin, name, value)
    return twin


def study_showing(study: Study, edit: Callable[[list[FrozenTrial]], list[FrozenTrial]]) -> Study:
    """The study as TPE and GP read it, with an edited history. The storage is not touched."""
    return cast(Study, _EditedStudy(study, edit))


class _EditedStudy:
    def __init__(self, study: Study, edit: Callable[[list[FrozenTrial]], list[FrozenTrial]]) -> None:
        self._unedited, self._edit = study, edit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unedited, name)

    def _get_trials(
        self, deepcopy: bool = True, states: Container[TrialState] | None = None, use_cache: bool = False
    ) -> list[FrozenTrial]:
        trials = self._edit(self._unedited._get_trials(deepcopy=deepcopy, use_cache=use_cache))
        return [trial for trial in trials if states is None or trial.state in states]


class PassesForHyperband(HyperbandPruner):
    """A base for a pruner that wraps Hyperband, which Optuna recognizes only by ``isinstance``."""

    _base_pruner: Any

    def _get_bracket_id(self, study: Study, trial: FrozenTrial) -> int:
        return int(self._base_pruner._get_bracket_id(study, trial))

    def _create_bracket_study(self, study: Study, bracket_id: int) -> Study:
        return cast(Study, self._base_pruner._create_bracket_study(study, bracket_id))
