"""A worker's study, whose storage, sampler and pruner are the caller's.

Our own wrappers around the sampler and the pruner run in the worker, since they probe and reserve. This file
uses Optuna beyond its public interface, and tests/optimize/test_study.py notices a change.
"""

import copy
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from optuna import Study, Trial
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner, _filter_study
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.study._optimize import _run_trial
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.pool import SingletonThreadPool

from hpo_batch.errors import UsageError
from hpo_batch.study import internals
from hpo_batch.study.history import InformedSampler
from hpo_batch.study.optimize.channel import caller
from hpo_batch.study.pruner import MemoryPruner

run_trial = _run_trial  # asks, keeps the heartbeat, calls the objective, tells and logs


def twins_of(study: Study) -> dict[str | int, object]:
    return {"study": study, "storage": study._storage}


def begin(study: Study) -> None:
    if study._thread_local.in_optimize_loop:
        raise UsageError("hb.optimize cannot be called from an objective or a callback of the same study.")
    storage = getattr(study._storage, "_backend", study._storage)
    if isinstance(storage, RDBStorage) and isinstance(storage.engine.pool, SingletonThreadPool):
        raise UsageError(
            "An SQLite database in memory belongs to one thread, so hb.optimize cannot use it. "
            "Leave out storage= to keep the study in memory, or name a file."
        )
    study._stop_flag = False


@contextmanager
def optimizing(study: Study) -> Iterator[None]:
    """For a thread that runs trials or callbacks, so that it may call ``study.stop()``."""
    study._thread_local.in_optimize_loop = True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False
        study._storage.remove_session()


def is_stopped(study: Study) -> bool:
    return bool(study._stop_flag)


def stored_trial(study: Study, trial_id: int) -> FrozenTrial:
    return copy.deepcopy(study._storage.get_trial(trial_id))


def live_trial(study: Study, trial: FrozenTrial) -> Trial:
    return Trial(study, trial._trial_id)


def must_wait_for_a_point(study: Study, running: Sequence[int]) -> bool:
    """Whether a sampler that visits each point once would now repeat one. It stops a study that has no more.

    Args:
        running: The ids of this call's running trials.
    """
    for sampler in internals.samplers_in(study.sampler):
        if not isinstance(sampler, GridSampler | BruteForceSampler):
            continue
        trials = study.get_trials(deepcopy=False)
        if any(trial.state == TrialState.WAITING for trial in trials):
            return False
        if isinstance(sampler, GridSampler):
            # It offers the cells of running trials once no other is left.
            taken = {t.system_attrs.get("grid_id") for t in trials if t._trial_id in running}
            unvisited = sampler._get_unvisited_grid_ids(study)
            if None in taken and len(unvisited) <= 2:
                return True  # Optuna 4 raises if an enqueued trial ends while one cell is left
            is_exhausted = taken.issuperset(unvisited)
            study._stop_flag |= is_exhausted and not running  # a running trial may yet be queued again
            return is_exhausted
        # It takes a running trial for a whole point, so each must have drawn its parameters.
        most = max((len(t.params) for t in trials if t.state == TrialState.COMPLETE), default=None)
        ours = [trial for trial in trials if trial._trial_id in running]
        if ours and (most is None or any(len(trial.params) < most for trial in ours)):
            return True
        if ours:
            sampler.after_trial(study, ours[-1], TrialState.PRUNED, None)
    return is_stopped(study)


@dataclass(frozen=True)
class Outline:
    """What a worker must know to make its study, before the user's code is loaded.

    Attributes:
        samplers: Optuna's own samplers within the user's, outermost first, each with the values it fixes.
    """

    name: str
    study_id: int
    directions: list[Any]
    samplers: list[tuple[type, dict[str, Any]]]

    @classmethod
    def of(cls, study: Study) -> "Outline":
        samplers = []
        for sampler in internals.samplers_in(study.sampler):
            kind = next(kind for kind in type(sampler).__mro__ if kind.__module__.startswith("optuna."))
            if kind is not BaseSampler:
                samplers.append((kind, getattr(sampler, "_fixed_params", {})))
        return cls(study.study_name, study._study_id, study.directions, samplers)


Wrapper = tuple[str, type, dict[str, Any]]  # "sampler" or "pruner", its class, and its attributes


def wrappers_of(study: Study) -> list[Wrapper]:
    """Ours, innermost first, and each without what it wraps."""
    found: list[Wrapper] = []
    for role in ("sampler", "pruner"):
        for wrapper in reversed(_layers(study, role)[:-1]):
            kind = MemoryPruner if isinstance(wrapper, internals.PassesForHyperband) else type(wrapper)
            found.append((role, kind, vars(wrapper) | {f"_base_{role}": None}))
    return found


def _layers(study: Study, role: str) -> list[Any]:
    layers = [getattr(study, role)]
    while isinstance(layers[-1], InformedSampler | MemoryPruner):
        layers.append(getattr(layers[-1], f"_base_{role}"))
    return layers


class RemoteStudy(Study):
    def __init__(self, outline: Outline) -> None:
        state = {"study_name": outline.name, "_study_id": outline.study_id, "_directions": outline.directions}
        self.__setstate__(state | {"_storage": _RemoteStorage(), "_stop_flag": False})
        self.sampler, self.pruner = _RemoteSampler(self, outline.samplers), _RemotePruner()

    def wrap(self, wrappers: list[Wrapper]) -> None:
        for role, kind, attributes in wrappers:
            wrapper: Any = object.__new__(kind)
            vars(wrapper).update(attributes | {f"_base_{role}": getattr(self, role)})
            setattr(self, role, wrapper)

    def start(self, trial_id: int) -> Trial:
        self._thread_local.cached_all_trials = None
        return Trial(self, trial_id)

    def stop(self) -> None:
        caller.call(_call_method, self, "stop", (), {})


def _call_method(owner: object, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda storage, *args, **kwargs: caller.call(_call_method, storage, name, args, kwargs)


_Forwarding: Any = type(
    "_Forwarding",
    (BaseStorage,),
    {name: _forwarding(name) for name in {*BaseStorage.__abstractmethods__, "get_trial_system_attrs"}},
)


class _RemoteStorage(_Forwarding):
    def __init__(self) -> None:
        self._trials: dict[int, list[FrozenTrial]] = {}  # by study

    def call_with_real_storage(self, function: Callable[..., None], *args: Any) -> None:
        caller.call(function, self, *args)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        """A finished trial never changes, so it is fetched once."""
        known = dict(enumerate(self._trials.get(study_id, [])))
        unfinished = [index for index, trial in known.items() if not trial.state.is_finished()]
        known |= caller.call(_changed_trials, self, study_id, unfinished, len(known))
        self._trials[study_id] = list(known.values())
        trials = [trial for trial in known.values() if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials


def _changed_trials(
    storage: BaseStorage, study_id: int, unfinished: list[int], known: int
) -> dict[int, FrozenTrial]:
    trials = storage.get_all_trials(study_id, deepcopy=False)
    return {index: trials[index] for index in (*unfinished, *range(known, len(trials)))}


class _RemoteSampler(BaseSampler):
    """The caller's ``ask`` and ``tell`` run the hooks before and after a trial."""

    def __init__(self, study: Study, samplers: list[tuple[type, dict[str, Any]]]) -> None:
        self._study, outer = study, self
        # Empty instances, so that `internals.is_or_wraps` knows which kind of sampler the caller has.
        for kind, fixed_params in samplers:
            inner: Any = object.__new__(kind)
            inner._fixed_params = fixed_params
            vars(outer)["_base_sampler"] = outer = inner

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Any:
        return self._ask("infer_relative_search_space", study, trial)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Any) -> Any:
        return self._ask("sample_relative", study, trial, search_space)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._ask("sample_independent", study, trial, param_name, param_distribution)

    def _ask(self, method: str, shown: Study, trial: FrozenTrial, *args: Any) -> Any:
        return caller.call(_sample, self._study, getattr(shown, "_edit", None), method, trial, args)


def _sample(study: Study, edit: Any, method: str, trial: FrozenTrial, args: tuple[Any, ...]) -> Any:
    shown = _filter_study(study, trial)
    shown = internals.study_showing(shown, edit) if edit else shown
    return getattr(_layers(study, "sampler")[-1], method)(shown, trial, *args)


class _RemotePruner(BasePruner):
    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        return bool(caller.call(_prune, study, trial))


def _prune(study: Study, trial: FrozenTrial) -> bool:
    return bool(_layers(study, "pruner")[-1].prune(study, trial))
