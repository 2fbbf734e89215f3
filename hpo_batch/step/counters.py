"""Find the counters that a step keeps, learn at which counts it will do something else, and advance them.

A counter is replaced by an `int` that notes what it is compared with. `step >= 100` notes update 100, and
`step % 25` every 25th.
"""

import inspect
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from hpo_batch.user_code import reachable

# Their schedules, scalers and progress meters count every step, and change no shape.
_FRAMEWORKS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "hpo_batch")
_MOST_VALUES = 64
# So many steps in a row are run where a step counts, so a shorter period needs no jump.
LONGEST_SHORT_PERIOD = 16


class Place(NamedTuple):
    """Where a number is kept: under a key of a dict or a list, or in a closure's cell."""

    holder: Any
    key: Any = None

    def get(self) -> Any:
        try:
            return self.holder.cell_contents if type(self.holder) is CellType else self.holder[self.key]
        except (LookupError, ValueError):
            return None

    def set(self, value: int) -> None:
        if type(self.holder) is CellType:
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


class Counts(NamedTuple):
    """The integers near a step's code at one moment, and the counts that we can only read.

    It holds no container of the user's, since that would keep the tensors in it alive.
    """

    numbers: dict[object, int]
    iterators: list[str]
    lengths: list[int]

    def differ_from(self, earlier: "Counts") -> bool:
        return (*self.numbers.values(), *self[1:]) != (*earlier.numbers.values(), *earlier[1:])

    def risen_since(self, earlier: "Counts") -> dict[object, int]:
        """Each with the amount by which it has risen."""
        changes = ((key, value - earlier.numbers.get(key, value)) for key, value in self.numbers.items())
        return {key: change for key, change in changes if change > 0}


def counts_near(roots: list[Any], optimizers: list[Optimizer]) -> tuple[Counts, dict[object, Place]]:
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    near = reachable(*roots, *optimizers, *states[:1])
    found = (place for item in (*near, *states) for place in _places_in(item))
    places: dict[object, Place] = {(id(p.holder), p.key): p for p in found if type(p.get()) in (int, Count)}
    counts = Counts(
        {key: int(place.get()) for key, place in places.items()},
        [repr(item) for item in near if isinstance(item, itertools.count)],
        [len(item) for item in near if isinstance(item, list | dict | deque)],
    )
    return counts, places


class Clock:
    """Counts updates or epochs, and collects the times at which a counter reaches a number of interest."""

    def __init__(self, end: int) -> None:
        self.now, self._end = 0, end
        self._thresholds: set[int] = set()
        self._periods: dict[int, int] = {}  # each with the time at which it is due
        self._seen_periods = set(range(LONGEST_SHORT_PERIOD + 1))
        self._counters: list[tuple[Place, int]] = []
        self._tensors: list[torch.Tensor] = []
        self._skipped = 0
        self._has_counts = True
        self.jumps: list[int] = []

    def repeat(self, jumps: tuple[int, ...]) -> None:
        """Make another run's jumps, and leave the counters plain integers, as `torch.compile` needs them."""
        self._thresholds, self._has_counts = set(jumps), False

    def watch(self, place: Place, stride: int) -> None:
        """`stride` is what one update adds."""
        self._counters.append((place, stride))
        if self._has_counts:
            place.set(Count(place.get(), self, stride))

    def watch_tensors(self, optimizer: Optimizer) -> None:
        """A step count that is a tensor notes nothing, so each of the optimizer's integers is tried."""
        steps = [state.get("step") for state in optimizer.state.values() if isinstance(state, dict)]
        tensors = [step for step in steps if isinstance(step, torch.Tensor) and not step.ndim]
        code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
        if tensors and code and not type(optimizer).step.__module__.startswith("torch."):
            self._tensors += tensors
            settings = (*vars(optimizer).values(), *optimizer.param_groups[0].values(), *code.co_consts)
            self._thresholds |= {value for value in settings if type(value) is int and value > self.now + 1}

    def note(self, distance: float, stride: int, period: int = 0) -> None:
        """A counter is so far from a number of interest."""
        if 0 <= distance < math.inf:
            time = self.now + math.ceil(distance / stride)
            if period:
                self._periods[period] = time
            else:
                self._thresholds.add(time)

    def next_time(self) -> int | None:
        periods = (time for period, time in self._periods.items() if period not in self._seen_periods)
        return min(
            (time for time in (*self._thresholds, *periods) if self.now <= time < self._end), default=None
        )

    def advance_to(self, time: int) -> None:
        """To shortly before that time, since a step may compare before it counts, or after."""
        if time in self._thresholds:  # past it, a periodic step may do something new
            self._seen_periods = set()
        else:
            self._seen_periods |= {period for period, due in self._periods.items() if due == time}
        self._thresholds.discard(time)
        self.jumps.append(time)
        self._skip(max(time - 2 - self.now, 0))

    def advance_epoch(self) -> bool:
        """To the next epoch at or beside a number of interest. False if there is none."""
        first_periods = (time for period, time in self._periods.items() if self.now <= period)
        times = {time + offset for time in (*self._thresholds, *first_periods) for offset in (-1, 0, 1)}
        before, self.now = (
            self.now,
            min((time for time in times if self.now < time < self._end), default=self.now),
        )
        return self.now > before

    def stop(self) -> None:
        """A class or a module may hold a counter, and outlast these steps."""
        self._skip(-self._skipped)
        for place, _ in self._counters:
            if type(value := place.get()) is Count:
                place.set(int(value))
        self._counters, self._tensors = [], []

    def _skip(self, updates: int) -> None:
        self.now, self._skipped = self.now + updates, self._skipped + updates
        for place, stride in self._counters:
            # One that is no longer a `Count` has wrapped around, as a queue's position does.
            if type(value := place.get()) is (Count if self._has_counts else int):
                place.set(value + updates * stride)
        for tensor in self._tensors if updates else ():
            tensor.add_(updates)


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Count", other: Any) -> Any:
        if type(other) in (int, float):
            self.clock.note(other - int(self), self.stride)
        return compare(int(self), int(other) if type(other) is Count else other)

    return method


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Count", other: Any) -> Any:
        if type(other) is int and other > 0:
            self.clock.note(-int(self) % other, self.stride, period=other)
        return divide(int(self), other)

    return method


def _shifting(shift: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Count", other: Any) -> Any:
        value = shift(int(self), int(other) if type(other) is Count else other)
        return Count(value, self.clock, self.stride) if type(value) is int else value

    return method


class Count(int):
    """A counter's value. It stays one when something is added to it, and is saved as a plain `int`."""

    clock: Clock
    stride: int

    def __new__(cls, value: int, clock: Clock, stride: int = 1) -> "Count":
        count = super().__new__(cls, value)
        count.clock, count.stride = clock, stride
        return count

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    __hash__ = int.__hash__
    __lt__, __le__, __gt__, __ge__ = map(_comparing, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparing, (operator.eq, operator.ne))
    __truediv__ = _comparing(operator.truediv)  # a ramp ends where the ratio reaches 1
    __mod__, __floordiv__ = map(_dividing, (operator.mod, operator.floordiv))
    __add__ = __radd__ = _shifting(operator.add)
    __sub__ = _shifting(operator.sub)


def _places_in(item: Any) -> Iterator[Place]:
    if isinstance(item, FunctionType):
        yield from (
            Place(item.__globals__, name) for name in item.__code__.co_names if name in item.__globals__
        )
        yield from map(Place, item.__closure__ or ())
    elif isinstance(item, list | dict):
        entries = itertools.islice(item.items() if isinstance(item, dict) else enumerate(item), _MOST_VALUES)
        yield from (Place(item, key) for key, value in entries if isinstance(value, int))
    elif isinstance(item, nn.Module | Optimizer) or type(item).__module__.split(".")[0] not in _FRAMEWORKS:
        attributes = getattr(item, "__dict__", None)
        named = attributes.items() if type(attributes) is dict else ()
        yield from (Place(attributes, name) for name, value in named if isinstance(value, int))
