"""Run the user's code in the calling process, and leave no trace of it."""

import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_FARTHEST = 6
_LONGEST_CONTAINER = 64
_MOST_OBJECTS = 50_000
_LEAVES = (str, bytes, int, float, ModuleType, type, torch.Tensor, np.ndarray, type(None))


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def host_generators(*roots: object) -> list[Any]:
    """Python's and NumPy's global generators, and those that the roots can reach."""
    kinds = random.Random | np.random.RandomState | np.random.Generator
    own = [item for item in reachable(*roots) if isinstance(item, kinds)]
    return [random, np.random, *(item for item in own if not isinstance(item, random.SystemRandom))]


def states_of(generators: list[Any]) -> bytes:
    """In a form that compares."""
    states = [_accessors(generator)[0]() for generator in generators]
    return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])


@contextmanager
def generators_kept(*roots: object) -> Iterator[None]:
    """Put the global generators back as they were, and those that the roots can reach."""
    cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    own = [item for item in reachable(*roots) if isinstance(item, torch.Generator)]
    with ExitStack() as stack:
        for generator in (torch.default_generator, *cards, *own, *host_generators(*roots)):
            read, write = _accessors(generator)
            stack.callback(write, read())
        yield


@contextmanager
def state_kept(*roots: object) -> Iterator[None]:
    """Also put back the attributes of data sets and transforms, and what is in their lists and dicts."""
    owners = [getattr(root, "__self__", root) for root in roots]
    with generators_kept(*roots), ExitStack() as stack:
        for item in reachable(*roots):
            is_stateful = (
                isinstance(item, Dataset) or callable(item) or any(item is owner for owner in owners)
            )
            if (
                is_stateful
                and not isinstance(item, _LEAVES)
                and type(getattr(item, "__dict__", None)) is dict
            ):
                for container in (vars(item), *vars(item).values()):
                    if type(container) in (list, dict):
                        stack.callback(_refill, container, container.copy())
        yield


def reachable(*roots: object) -> list[Any]:
    """What lies a few steps from the roots: attributes, items, closures and the globals that code names."""
    found = {id(root): root for root in roots}
    waiting = deque((root, 0) for root in roots)
    while waiting and len(found) < _MOST_OBJECTS:
        item, distance = waiting.popleft()
        for near in _neighbours(item) if distance < _FARTHEST else ():
            if id(near) not in found:
                found[id(near)] = near
                waiting.append((near, 0 if isinstance(near, Dataset) else distance + 1))  # wrappers nest deep
    return list(found.values())


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def _neighbours(item: Any) -> list[Any]:
    if isinstance(item, _LEAVES):
        return []
    if isinstance(item, list | tuple | dict):
        values = item.values() if isinstance(item, dict) else item
        is_followed = len(item) <= _LONGEST_CONTAINER or isinstance(next(iter(values)), Dataset)
        return list(values) if is_followed else []
    if isinstance(item, FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*named, *(item.__defaults__ or ()), *closure_of(item).values()]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    calls = ("forward",) if isinstance(item, torch.nn.Module) else ("__getitem__", "__iter__", "__call__")
    methods = [getattr(type(item), name, None) for name in calls]
    return [*getattr(item, "__dict__", {}).values(), *(m for m in methods if isinstance(m, FunctionType))]


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(generator, np.random.Generator):
        return partial(getattr, generator.bit_generator, "state"), partial(
            setattr, generator.bit_generator, "state"
        )
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    is_torch = isinstance(generator, torch.Generator)
    return generator.get_state if is_torch else partial(
        generator.get_state, legacy=False
    ), generator.set_state


def _refill(container: list[Any] | dict[Any, Any], saved: Any) -> None:
    """Write only what changed, since another thread may be reading."""
    if isinstance(container, list):
        if len(container) != len(saved) or not all(map(operator.is_, container, saved)):
            container[:] = saved
        return
    container.update(saved)
    for key in container.keys() - saved.keys():
        del container[key]
