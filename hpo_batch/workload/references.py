"""Find the objects that the user's functions, models and data sets refer to."""

from collections import deque
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_FARTHEST = 6
_LONGEST_CONTAINER = 64
_MOST_OBJECTS = 50_000
LEAVES = (str, bytes, int, float, ModuleType, type, torch.Tensor, np.ndarray, type(None))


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
    if isinstance(item, LEAVES):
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
