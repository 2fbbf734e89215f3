"""Remember the shapes of an operation's results, so that a repeat skips the fake mode, which is slow.

Layers, steps and an optimizer's parameters repeat, so most operations of a trace are repeats. What ATen's
operations return follows from their arguments and torch's flags alone, so that also serves later traces.
"""

import hashlib
import itertools
import math
import pickle
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from hpo_batch._torch.compat import check_all_true, storage_id, unscale_gradients
from hpo_batch._torch.fake import FakeTensor, device_of, fake_view, is_plain_fake, new_fake

aten = torch.ops.aten
_SCALARS = frozenset(
    [int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format]
)
_CHANGES_SHAPES = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_LIKE_POINTWISE = {
    *(aten.zeros_like, aten.ones_like, aten.empty_like, aten.zero_, aten.fill_),
    *(aten.hardswish, aten.hardswish_, aten.hardswish_backward, aten.hardsigmoid_backward),
    *(aten.hardtanh_, aten.hardtanh_backward, aten.leaky_relu_, aten.leaky_relu_backward),
}
# Shared shortcuts are sent to each probe's tracer, at about 300 bytes each.
_MOST_SHARED = 8000

# Pickled shortcuts by the digest of their keys, the oldest first.
SharedShortcuts = dict[bytes, bytes]

_shared: SharedShortcuts = {}
_sharing = threading.Lock()


class Unusual(Exception):
    """An argument that shapes alone do not describe: a real or sparse tensor, a generator."""


class _Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # from the viewed input's, if there is one
    viewed: int | None  # which input's storage it shares
    storage_bytes: int | None  # None for just what its shape and strides cover


@dataclass(frozen=True)
class Shortcut:
    """Each part is the index of an input that is returned as it is, a layout, or None."""

    parts: tuple[int | _Layout | None, ...]
    container: type | None

    def results(self, inputs: list[FakeTensor], mode: Any) -> Any:
        if self.container:
            return self.container([_make(part, inputs, mode) for part in self.parts])
        return _make(self.parts[0], inputs, mode)

    def shaped_like(self, tensor: torch.Tensor) -> "Shortcut":
        shape, stride = tuple(tensor.shape), tensor.stride()
        parts = (p._replace(shape=shape, stride=stride) if isinstance(p, _Layout) else p for p in self.parts)
        return Shortcut(tuple(parts), self.container)


class Traits(NamedTuple):
    """What holds for every call of an operation."""

    is_pointwise: bool
    ignores_floats: bool  # no result's shape depends on them, and an optimizer's change at every step
    has_shortcuts: bool
    updates_lists: bool  # as an optimizer does, in place


@cache
def traits_of(op: Any) -> Traits:
    name, is_aten = op.__name__, op.namespace == "aten"
    is_pointwise = is_aten and (torch.Tag.pointwise in op.tags or op.overloadpacket in _LIKE_POINTWISE)
    is_special = (
        op in (unscale_gradients, check_all_true)
        or "as_strided" in name  # its offset is absolute
        or "resize" in name
        or _CHANGES_SHAPES.intersection(op.tags)
    )
    is_foreach = is_aten and name.startswith("_foreach_")
    return Traits(is_pointwise, is_pointwise or is_foreach, not is_special, is_foreach and "_." in name)


def key_of(values: Any, inputs: list[FakeTensor], ignores_floats: bool) -> tuple[object, ...]:
    """All that decides the results' shapes. The tensors are gathered in `inputs`."""
    key: list[object] = []
    for value in values:
        kind = type(value)
        if kind is FakeTensor and is_plain_fake(value, or_constant=True):
            inputs.append(value)
            key.append((value.dtype, value.fake_device, value.shape, value.stride(), value.constant is None))
        elif kind is list or kind is tuple:
            key.append(key_of(value, inputs, ignores_floats))
        elif kind in _SCALARS:
            key.append(kind if kind is float and ignores_floats else (kind, value))
        else:
            raise Unusual
    return tuple(key)


class ShortcutFinder:
    """Looks up and makes the shortcuts of one trace.

    Args:
        setting: All else that decides a result, such as the device and torch's flags.

    Attributes:
        learned: The shortcuts that no earlier trace had.
    """

    def __init__(self, setting: object) -> None:
        self.learned: SharedShortcuts = {}
        self._setting = repr(setting)

    def recall(self, op: Any, key: object, inputs: list[FakeTensor]) -> Shortcut | None:
        if not _may_skip(op, inputs):
            return None
        if traits_of(op).updates_lists:
            return Shortcut((None,), None)
        if (model := _common_layout(op, inputs)) is not None:
            found = _shared.get(self._name(op, _without_lengths(key)))
            if found:
                return pickle.loads(found).shaped_like(model)  # type: ignore[no-any-return]
        found = _shared.get(self._name(op, key))
        return pickle.loads(found) if found else None

    def learn(
        self, op: Any, key: object, kwargs: dict[str, Any], inputs: list[FakeTensor], result: Any
    ) -> Shortcut | None:
        """None for an operation that changes its inputs' shapes, or whose results are not plain."""
        has_out = "out" in op.__name__ and any(isinstance(value, torch.Tensor) for value in kwargs.values())
        shortcut = _shortcut_for(inputs, result) if _may_skip(op, inputs) and not has_out else None
        if shortcut and op.namespace == "aten":  # the user may define another operation anew
            model = _common_layout(op, inputs)
            layouts = [part for part in shortcut.parts if isinstance(part, _Layout)]
            is_dense = all(part.viewed is None and part.storage_bytes is None for part in layouts)
            if model is not None and is_dense and shortcut.shaped_like(model) == shortcut:
                key = _without_lengths(key)
            name = self._name(op, key)
            self.learned[name] = _shared[name] = pickle.dumps(shortcut)
        return shortcut

    def _name(self, op: Any, key: object) -> bytes:
        # A step may set these for a part of itself.
        flags = torch.get_default_dtype(), torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
        return hashlib.sha256(f"{self._setting}{flags}{op}{key}".encode()).digest()


def share_shortcuts(shortcuts: SharedShortcuts) -> None:
    """Take in what a trace in another process has learned."""
    with _sharing:
        _shared.update(shortcuts)
        for name in list(itertools.islice(_shared.copy(), max(len(_shared) - _MOST_SHARED, 0))):
            del _shared[name]


def shared_shortcuts() -> SharedShortcuts:
    return _shared.copy()


def batch_norm_results(op: Any, args: Any) -> tuple[torch.Tensor, ...] | None:
    """Those of cuDNN's batch norm in training, for which the fake mode would run dozens of operations."""
    is_forward = op is aten.cudnn_batch_norm.default and args[5]
    if not (is_forward or op is aten.cudnn_batch_norm_backward.default):
        return None
    image, weight = args[0], args[1 if is_forward else 2]
    if 1 in image.shape or weight.dtype is not torch.float32:  # either leaves torch a choice
        return None
    results = torch.empty_like(image), torch.empty_like(weight), torch.empty_like(weight)
    return (*results, image.new_empty(0, dtype=torch.uint8)) if is_forward else results


def _may_skip(op: Any, inputs: list[FakeTensor]) -> bool:
    return traits_of(op).has_shortcuts and all(tensor.constant is None for tensor in inputs)


def _common_layout(op: Any, inputs: list[FakeTensor]) -> FakeTensor | None:
    """An input, if the operation is pointwise and all are contiguous and of one shape, as in an optimizer."""
    if not (inputs and traits_of(op).is_pointwise and inputs[0].numel()):
        return None
    shape = inputs[0].shape
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return inputs[0] if all(t.shape == shape and t.stride() == stride for t in inputs) else None


def _without_lengths(key: Any) -> object:
    """An axis of length 1 stays one, since it leaves a choice of strides."""
    if type(key) is not tuple:
        return key
    if len(key) == 5 and type(key[2]) is torch.Size:
        return *key[:2], [length == 1 for length in key[2]]
    return tuple(map(_without_lengths, key))


def _shortcut_for(inputs: list[FakeTensor], result: Any) -> Shortcut | None:
    container = type(result) if type(result) in (list, tuple) else None
    # Reversed, so that the first of several inputs wins.
    numbered = list(enumerate(inputs))[::-1]
    tensors = {id(tensor): index for index, tensor in numbered}
    storages = {storage_id(tensor.untyped_storage()): index for index, tensor in numbered}
    parts: list[int | _Layout | None] = []
    for value in result if container else [result]:
        if value is None or id(value) in tensors:
            parts.append(tensors.get(id(value)))
            continue
        if type(value) is not FakeTensor or not is_plain_fake(value):
            return None
        storage = value.untyped_storage()
        viewed = storages.get(storage_id(storage))
        if viewed is not None and value.dtype is not inputs[viewed].dtype:
            return None
        offset = int(value.storage_offset() - (0 if viewed is None else inputs[viewed].storage_offset()))
        shape, stride = tuple(value.shape), value.stride()
        covered = 1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
        is_covered = all(shape) and not offset and covered * value.element_size() == storage.nbytes()
        size = None if is_covered else storage.nbytes()
        parts.append(_Layout(value.dtype, device_of(value), shape, stride, offset, viewed, size))
    return Shortcut(tuple(parts), container)


def _make(part: int | _Layout | None, inputs: list[FakeTensor], mode: Any) -> torch.Tensor | None:
    if not isinstance(part, _Layout):
        return None if part is None else inputs[part]
    dtype, device, shape, stride, offset, viewed, storage_bytes = part
    if viewed is not None:
        storage, offset = inputs[viewed].untyped_storage(), int(inputs[viewed].storage_offset()) + offset
    elif storage_bytes is None:
        return new_fake(mode, device, dtype, shape, stride)
    else:
        storage = torch.UntypedStorage(storage_bytes, device="meta")
    return fake_view(mode, device, dtype, storage, offset, shape, stride)
