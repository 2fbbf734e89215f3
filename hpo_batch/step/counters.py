"""Notice a step that counts or draws random numbers, and so may do something else at a later step."""

import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hpo_batch.rng import host_generators, states_of
from hpo_batch.step.training_loop import TrainingLoop
from hpo_batch.step.workload import functions_of
from hpo_batch.user_code import closure_of, reachable

# These packages' schedules, scalers and progress meters count every step, and change no shape.
_FRAMEWORKS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "hpo_batch")
_MOST_VALUES = 64


class VariationWatch:
    """Compares counters and generators between a loop's steps. Call `start` first, then `end_step`."""

    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self._generators: list[Any] = []
        self._states = states_of([])
        self._counts: list[object] = []
        self._steps = 0

    def start(self) -> None:
        self._generators = host_generators(*functions_of(self._loop.work), *self._loop.model.modules())
        self._states = states_of(self._generators)

    def end_step(self) -> None:
        self._steps += 1
        if self._steps in (2, 3):  # caches fill in the first
            work, optimizers = self._loop.work, self._loop.optimizers
            states = [next(iter(optimizer.state.values()), None) for optimizer in optimizers]
            near = reachable(work.loss, work.step, *self._loop.model.modules(), *optimizers, *states)
            self._counts.append([count for item in near for count in _counts_in(item)])

    def keeps_count(self) -> bool:
        """The user's own loop counts in local variables, which we cannot see."""
        return self._loop.work.train is not None or self._counts[:1] != self._counts[-1:]

    def draws_on_host(self) -> bool:
        """Whether a step drew from Python's or NumPy's generators."""
        return states_of(self._generators) != self._states


def _counts_in(item: Any) -> Iterator[object]:
    values: Any = ()
    if isinstance(item, itertools.count):
        yield repr(item)
    elif isinstance(item, list | dict | deque):
        yield len(item)
        values = itertools.islice(item.values() if isinstance(item, dict) else item, _MOST_VALUES)
    elif isinstance(item, FunctionType):
        values = [*map(item.__globals__.get, item.__code__.co_names), *closure_of(item).values()]
    elif isinstance(item, nn.Module | Optimizer) or type(item).__module__.split(".")[0] not in _FRAMEWORKS:
        values = list(getattr(item, "__dict__", {}).values())
    yield from (value for value in values if type(value) is int)
