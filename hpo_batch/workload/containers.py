"""Walk a batch of any make: tuples, dicts, dataclasses, packed sequences, graphs."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_DEEPEST = 12


def rebuild(container: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a container with each child changed. The object itself, if no child changes."""
    if isinstance(container, list | tuple):
        items = [change(item) for item in container]
        if all(new is old for new, old in zip(items, container, strict=True)):
            return container
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    children = children_of(container)
    changed = {key: new for key, old in children.items() if (new := change(old)) is not old}
    if not changed:
        return container
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return {**container, **changed}
    twin = copy.copy(container)
    for key, value in changed.items():
        if isinstance(twin, MutableMapping):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # also for frozen dataclasses
    return twin


def children_of(container: Any) -> Mapping[Any, Any]:
    """The parts of a container by key, index or attribute name; nothing for a leaf."""
    if isinstance(container, Mapping):
        return container
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    if callable(container) or isinstance(container, torch.Tensor | np.ndarray | ModuleType | enum.Enum):
        return {}
    if dataclasses.is_dataclass(container):
        return {field.name: getattr(container, field.name, None) for field in dataclasses.fields(container)}
    slots = getattr(container, "__slots__", ())
    return getattr(container, "__dict__", None) or {name: getattr(container, name, None) for name in slots}


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor], depth: int = 0) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if depth > _DEEPEST or isinstance(batch, str | bytes | int | float | None):
        return batch
    if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU, with their values
        indices = map_tensors((batch.sorted_indices, batch.unsorted_indices), change)
        return type(batch)(change(batch.data), batch.batch_sizes, *indices)
    return rebuild(batch, lambda child: map_tensors(child, change, depth + 1))


def tensors_of(batch: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    if depth > _DEEPEST or isinstance(batch, str | bytes | int | float | None):
        return []
    return [tensor for child in children_of(batch).values() for tensor in tensors_of(child, depth + 1)]


def copy_to(batch: Any, device: torch.device | str) -> Any:
    """A fresh copy on the device, in which a view takes only its own bytes and a tie stays a tie."""
    copies: dict[int, torch.Tensor] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(batch, copied)


def copy_sample(sample: Any, depth: int = 0) -> Any:
    """A copy on the host that shares nothing that can be changed, and holds no more than the sample."""
    if isinstance(sample, torch.Tensor):
        return sample.detach().to("cpu", copy=True).requires_grad_(sample.requires_grad)
    if depth > _DEEPEST or isinstance(sample, str | bytes | int | float | None):
        return sample
    if isinstance(sample, np.ndarray) or hasattr(sample, "getbands"):
        return sample.copy()
    if isinstance(sample, list) and sample and type(sample[0]) is type(sample[-1]) is int and len(sample) > 8:
        return copy.copy(sample)  # token ids
    twin = rebuild(sample, lambda child: copy_sample(child, depth + 1))
    return (
        copy.copy(sample)
        if twin is sample and (children_of(sample) or isinstance(sample, list | dict))
        else twin
    )


def shapes_of(batch: Any, path: str = "", depth: int = 0) -> dict[str, tuple[int, ...]]:
    """The size of every part: the shape of an array or image, the length of a text or list."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return {path: tuple(batch.shape)}
    if isinstance(batch, str | bytes):
        return {path: (len(batch),)}
    if depth > _DEEPEST or isinstance(batch, int | float | np.generic | None):
        return {}
    if hasattr(batch, "getbands"):  # a PIL image
        return {path: tuple(batch.size)}
    if isinstance(batch, list | tuple) and batch and all(type(item) in (int, float) for item in batch):
        return {path: (len(batch),)}
    shapes: dict[str, tuple[int, ...]] = {}
    if isinstance(batch, list | tuple) and len(batch) > 8:
        # A long list is one part: its length, then the largest of each kind of its items' sizes.
        shapes[path] = (len(batch),)
        for item in batch:
            for part, shape in shapes_of(item, f"{path}/*", depth + 1).items():
                shapes[part] = tuple(map(max, shape, shapes.get(part, shape)))
        return shapes
    for key, child in children_of(batch).items():
        shapes |= shapes_of(child, f"{path}/{key}", depth + 1)
    return shapes
