"""Runs the user's ``workload(trial)`` on a draft trial, so that what it draws binds no real one."""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FixedTrial
from torch import nn

from hpo_batch.errors import UsageError
from hpo_batch.probe.prober import Prober, checked_prober
from hpo_batch.rng import preserve_rng_state
from hpo_batch.step.workload import Workload
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.sizes import sizes_up_to
from hpo_batch.units import positive_int

Draw = Callable[[str, BaseDistribution], Any]
Verdict = TypeVar("Verdict")


class NotYetSuggested(Exception):
    """The workload needs a parameter that the objective has not asked for so far."""


class NoBatchSize(UsageError):
    """The workload is complete, and neither it nor the objective has suggested the batch size."""


class DraftTrial(FixedTrial):
    """A trial that writes nowhere. It answers from ``settled``, and else from ``draw``."""

    def __init__(self, trial: RunningTrial, settled: Mapping[str, Any], draw: Draw | None = None) -> None:
        super().__init__({}, trial.frozen.number)
        self.study = trial.study
        self.user_attrs.update(trial.frozen.user_attrs)
        self.params.update(settled)
        self.drawn: dict[str, Any] = {}
        self.draw = draw

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        value: float = self._answer(name, FloatDistribution(low, high, step=step, log=log))
        return value

    def suggest_int(self, name: str, low: int, high: int, *, step: int = 1, log: bool = False) -> int:
        return int(self._answer(name, IntDistribution(low, high, step=step, log=log)))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        return self._answer(name, CategoricalDistribution(choices))

    def _answer(self, name: str, distribution: Any) -> Any:
        if name not in self.params:
            if distribution.single():
                is_choice = isinstance(distribution, CategoricalDistribution)
                self.params[name] = distribution.choices[0] if is_choice else distribution.low
            elif self.draw is None:
                raise NotYetSuggested(name)
            else:
                self.params[name] = self.drawn[name] = self.draw(name, distribution)
        self.distributions.setdefault(name, distribution)
        return self.params[name]


@dataclass(frozen=True)
class WorkloadFn:
    """A ``workload(trial)`` function with its batch size and prober, as the sampler and pruner take them."""

    workload: Callable[[Any], Workload]
    batch_size: str | int
    given_prober: Prober | None

    def __post_init__(self) -> None:
        if isinstance(self.workload, Workload) or not callable(self.workload):
            raise UsageError(
                f"workload must be a function trial -> hb.Workload, not a {type(self.workload).__name__}."
            )
        if not isinstance(self.batch_size, str):
            positive_int(self.batch_size, "batch_size, unless it is a parameter's name,")
        checked_prober(self.given_prober)

    @property
    def prober(self) -> Prober:
        return checked_prober(self.given_prober)

    def use(self, trial: DraftTrial, judge: Callable[[Workload], Verdict]) -> Verdict:
        """Build the workload for ``judge``, then free its model: the objective is about to build its own."""
        work = self._build(trial)
        model = weakref.ref(work.model) if isinstance(work.model, nn.Module) else None
        verdict = judge(work)
        del work
        if model and model() is not None:  # in a reference cycle, say through a hook
            gc.collect()
        return verdict

    def _build(self, trial: DraftTrial) -> Workload:
        try:
            with preserve_rng_state():
                work = self.workload(trial)
        finally:
            trial.draw = None  # the workload's closures may keep the trial
        if not isinstance(work, Workload):
            raise UsageError(f"workload(trial) must return a hb.Workload, not a {type(work).__name__}.")
        return work

    def sizes(self, trial: DraftTrial) -> Sequence[int]:
        """The acceptable batch sizes. Only one that the draft drew may be lowered."""
        name = self.batch_size
        if not isinstance(name, str):
            return [int(name)]
        if name in trial.drawn:
            return sizes_up_to(trial.drawn[name], trial.distributions[name], name)
        if name not in trial.params:
            raise NoBatchSize(
                f"workload(trial) suggests {sorted(trial.distributions)}, but not the batch size {name!r}. "
                "Suggest it there, or pass batch_size= with its name or with a fixed number."
            )
        return [positive_int(trial.params[name], f"The batch size {name!r}")]


def to_pickled_state(attributes: Mapping[str, Any], wrapped: str) -> dict[str, Any]:
    """A sampler's or pruner's attributes, with its constructor's arguments in place of our own objects.

    Args:
        wrapped: The name of the attribute that holds the wrapped sampler or pruner.
    """
    state = dict(attributes)
    given = state.pop("_workload_fn")
    workload = cloudpickle.dumps(given.workload)  # it is often a lambda or a closure
    state["_arguments"] = (state.pop(wrapped), workload, given.batch_size, given.given_prober)
    return state


def from_pickled_state(state: Mapping[str, Any], wrapped: str) -> dict[str, Any]:
    """The attributes that :func:`to_pickled_state` was given."""
    attributes = dict(state)
    if "_recipe" in attributes:  # as 0.1.0 pickled them
        attributes["_arguments"] = (attributes[wrapped], *attributes.pop("_recipe"))
    attributes[wrapped], workload, batch_size, prober = attributes.pop("_arguments")
    return attributes | {"_workload_fn": WorkloadFn(cloudpickle.loads(workload), batch_size, prober)}
