"""Walk a batch of any class: tuples, dicts, dataclasses, packed sequences, graphs.

`parts_of` reads a batch and `map_leaves` rebuilds one. Unlike torch's pytrees, they need no class registered.
"""

import copy
import enum
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

Shapes = dict[str, tuple[int, ...]]

_DEEPEST = 12
_LONGEST_RECORD = 8  # a longer list holds items of one kind, and not the fields of a sample
_SEQUENCES = (list, tuple, deque)
_SCALARS = (int, float, np.generic, type(None))
_LEAVES = (torch.Tensor, np.ndarray, str, bytes, *_SCALARS)
# A sample may refer to these, and they are no part of it.
_NOT_DATA = (type, ModuleType, enum.Enum, torch.nn.Module, Dataset)


def parts_of(batch: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The batch and everything in it, each with its path. The items of a long list share one path."""
    yield path, batch
    if _ends_the_walk(batch, parents):
        return
    is_long = _is_long_list(batch)
    for key, child in (*_items_of(batch).items(), *_attributes_of(batch).items()):
        yield from parts_of(child, f"{path}/{'*' if is_long else key}", (*parents, id(batch)))


def map_leaves(batch: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """The batch with each leaf changed. A leaf that it holds twice is changed once, so ties stay."""
    return _mapped(batch, change, is_leaf, {}, ())


def tensors_of(batch: Any) -> list[torch.Tensor]:
    return [part for _, part in parts_of(batch) if isinstance(part, torch.Tensor)]


def shapes_of(batch: Any, path: str = "") -> Shapes:
    """The size of every part. Of the parts that share a path, the longest of each axis."""
    shapes: Shapes = {}
    for name, part in parts_of(batch, path):
        if (shape := shape_of(part)) is not None:
            shapes[name] = tuple(map(max, shape, shapes.get(name, shape)))
    return shapes


def element_total(batch: Any) -> int:
    return sum(math.prod(shape) for _, part in parts_of(batch) if (shape := shape_of(part)) is not None)


def shape_of(part: Any) -> tuple[int, ...] | None:
    """The shape of an array or image, or the length of a text or list. None for what has no size itself."""
    if isinstance(part, torch.Tensor):
        if part.is_nested:
            return part.size(0), part.numel()
        if part.layout is not torch.strided:
            return *part.shape, len((part.coalesce() if part.is_sparse else part).values())
        return tuple(part.shape)
    if isinstance(part, str | bytes) or _is_numbers(part) or _is_long_list(part):
        return (len(part),)
    if isinstance(part, (*_SCALARS, *_SEQUENCES, *_NOT_DATA, Mapping)):
        return None
    if _is_array(part):
        return tuple(part.size) if hasattr(part, "getbands") else np.shape(part)  # PIL would decode
    return (len(part),) if isinstance(part, Sized) and not _attributes_of(part) else None


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    def changed(leaf: Any) -> Any:
        if not isinstance(leaf, PackedSequence):
            return change(leaf)
        indices = map_tensors((leaf.sorted_indices, leaf.unsorted_indices), change)
        return type(leaf)(change(leaf.data), leaf.batch_sizes, *indices)  # the sizes must stay on the CPU

    return map_leaves(batch, changed, lambda part: isinstance(part, torch.Tensor | PackedSequence))


def copy_to(batch: Any, device: torch.device | str) -> Any:
    """A fresh copy on the device, in which a view takes only its own bytes."""
    return map_tensors(batch, lambda t: t.detach().to(device, copy=True).requires_grad_(t.requires_grad))


def copy_sample(sample: Any, parents: tuple[int, ...] = ()) -> Any:
    """A copy on the host that shares nothing that can be changed, and holds no more than the sample."""
    if isinstance(sample, torch.Tensor):
        return sample.detach().to("cpu", copy=True).requires_grad_(sample.requires_grad)
    if isinstance(sample, np.ndarray) or hasattr(type(sample), "getbands"):
        return sample.copy()
    twin = sample
    if not _ends_the_walk(sample, parents):
        twin = _map_children(sample, lambda child: copy_sample(child, (*parents, id(sample))))
    is_mutable = isinstance(sample, list | MutableMapping) or _attributes_of(sample)
    return copy.copy(sample) if twin is sample and is_mutable else twin


def _mapped(
    part: Any,
    change: Callable[[Any], Any],
    is_leaf: Callable[[Any], bool],
    done: dict[int, tuple[Any, Any]],
    parents: tuple[int, ...],
) -> Any:
    """No closure, since one that calls itself is a cycle, which would keep a step's batch alive."""
    if is_leaf(part):
        if id(part) not in done:
            done[id(part)] = part, change(part)  # with the leaf, whose id must stay its own
        return done[id(part)][1]
    if _ends_the_walk(part, parents):
        return part
    return _map_children(part, lambda child: _mapped(child, change, is_leaf, done, (*parents, id(part))))


def _map_children(container: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a container with each child changed. The object itself, if no child changes."""
    items = {key: new for key, old in _items_of(container).items() if (new := change(old)) is not old}
    attributes = {k: new for k, old in _attributes_of(container).items() if (new := change(old)) is not old}
    if not (items or attributes):
        return container
    if isinstance(container, MappingProxyType):
        return {**container, **items}
    if isinstance(container, tuple):
        values = [items.get(index, old) for index, old in enumerate(container)]
        if not (hasattr(container, "_fields") or hasattr(container, "__dict__")):
            return type(container)(values)
        twin = tuple.__new__(type(container), values)  # a subclass may take any arguments
        getattr(twin, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return twin
    twin = copy.copy(container)
    for key, value in items.items():
        twin[key] = value
    for name, value in attributes.items():
        # A class may copy a part itself, and point it at the copy, as PyG's graphs do.
        own = vars(twin).get(name) if hasattr(twin, "__dict__") else None
        is_copied = own is not None and own is not vars(container).get(name)
        object.__setattr__(twin, name, change(own) if is_copied else value)  # also for frozen dataclasses
    return twin


def _items_of(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, MutableMapping | MappingProxyType):
        return container
    return dict(enumerate(container)) if isinstance(container, _SEQUENCES) else {}


def _attributes_of(container: Any) -> dict[str, Any]:
    if type(container) in (list, dict) or isinstance(container, (*_LEAVES, *_NOT_DATA, tuple)):
        return {}
    keeps_items_in_attributes = isinstance(container, MutableMapping) and not isinstance(container, dict)
    if keeps_items_in_attributes or inspect.isroutine(container) or _is_array(container):
        return {}
    slots = [
        name
        for kind in type(container).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(container, name)
    ]
    return {**getattr(container, "__dict__", {}), **{name: getattr(container, name) for name in slots}}


def _ends_the_walk(part: Any, parents: tuple[int, ...]) -> bool:
    return isinstance(part, _LEAVES) or _is_numbers(part) or id(part) in parents or len(parents) > _DEEPEST


def _is_long_list(part: Any) -> bool:
    return isinstance(part, _SEQUENCES) and len(part) > _LONGEST_RECORD


def _is_numbers(part: Any) -> bool:
    return isinstance(part, _SEQUENCES) and bool(part) and set(map(type, part)) <= {int, float}


def _is_array(part: Any) -> bool:
    """NumPy's, a table of pandas or Arrow, or a PIL image."""
    return hasattr(type(part), "__array__") or hasattr(type(part), "getbands")
