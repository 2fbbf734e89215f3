"""Remember the shapes of an operation's results, so that a repeat skips the fake mode, which is slow.

Layers, steps and an optimizer's parameters repeat, so most operations of a trace are repeats.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hpo_batch._torch_compat import FakeTensor, device_of, fake_view, is_plain_fake, storage_id

_SCALARS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_CHANGES_SHAPES = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Unusual(Exception):
    """An argument that shapes alone do not describe: a real or sparse tensor, a constant, a generator."""


class _Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # from the viewed input's, if there is one
    viewed: int | None  # which input's storage it shares
    storage_bytes: int


@dataclass(frozen=True)
class Shortcut:
    """Each part is the index of an input that is returned as it is, a layout, or None."""

    parts: tuple[int | _Layout | None, ...]
    container: type | None

    def results(self, inputs: list[FakeTensor], mode: Any) -> Any:
        made = [_make(part, inputs, mode) for part in self.parts]
        return self.container(made) if self.container else made[0]


def key_of(value: Any, inputs: list[FakeTensor]) -> object:
    """All that decides the results' shapes. The tensors are gathered in `inputs`."""
    kind = type(value)
    if kind is FakeTensor and is_plain_fake(value):
        inputs.append(value)
        return value.dtype, device_of(value), value.shape, value.stride()
    if kind is list or kind is tuple:
        return tuple([key_of(item, inputs) for item in value])
    if kind in _SCALARS:
        return kind, value
    raise Unusual


def shortcut_for(op: Any, kwargs: dict[str, Any], inputs: list[FakeTensor], result: Any) -> Shortcut | None:
    """None for an operation that changes its inputs' shapes, or whose results are not plain."""
    has_absolute_offset = "as_strided" in op.__name__
    has_out = any(isinstance(value, torch.Tensor) for value in kwargs.values()) and "out" in op.__name__
    if has_absolute_offset or has_out or _CHANGES_SHAPES.intersection(op.tags) or "resize" in op.__name__:
        return None
    container = type(result) if type(result) in (list, tuple) else None
    storages = [storage_id(tensor.untyped_storage()) for tensor in inputs]
    parts: list[int | _Layout | None] = []
    for value in result if container else [result]:
        if value is None or any(value is tensor for tensor in inputs):
            parts.append(next((index for index, tensor in enumerate(inputs) if value is tensor), None))
            continue
        if type(value) is not FakeTensor or not is_plain_fake(value):
            return None
        storage = value.untyped_storage()
        viewed = storages.index(storage_id(storage)) if storage_id(storage) in storages else None
        if viewed is not None and value.dtype is not inputs[viewed].dtype:
            return None
        offset = int(value.storage_offset() - (0 if viewed is None else inputs[viewed].storage_offset()))
        shape = tuple(value.shape)
        parts.append(
            _Layout(value.dtype, device_of(value), shape, value.stride(), offset, viewed, storage.nbytes())
        )
    return Shortcut(tuple(parts), container)


def _make(part: int | _Layout | None, inputs: list[FakeTensor], mode: Any) -> torch.Tensor | None:
    if not isinstance(part, _Layout):
        return None if part is None else inputs[part]
    if part.viewed is None:
        storage, offset = torch.UntypedStorage(part.storage_bytes, device="meta"), part.offset
    else:
        storage, offset = (
            inputs[part.viewed].untyped_storage(),
            int(inputs[part.viewed].storage_offset()) + part.offset,
        )
    return fake_view(mode, part.device, part.dtype, storage, offset, part.shape, part.stride)
