"""Answers for a step that asks a fake for a value: scalars are 1 or False, and masks are all true."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpo_batch._torch.compat import read_scalar, unique

aten = torch.ops.aten
CountTrue = Callable[[torch.Tensor], int]


class NoGuess(Exception):
    """The shape of an operation's result depends on values, and there is no rule for it."""


def guess(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], count_true: CountTrue = torch.Tensor.numel
) -> Any:
    """Call it under the fake mode. Raises `NoGuess` for an operation that has no rule."""
    tensor, packet = args[0], op.overloadpacket
    if op is read_scalar:
        return False if tensor.dtype is torch.bool else 1.0 if tensor.is_floating_point() else 1
    if packet in (aten.equal, aten.allclose, aten.is_nonzero):
        return False
    if packet is aten.nonzero:
        return tensor.new_empty((tensor.numel(), tensor.ndim), dtype=torch.int64)
    if packet is aten.masked_select:
        repeats = torch.broadcast_shapes(tensor.shape, args[1].shape).numel() // max(args[1].numel(), 1)
        return tensor.new_empty(repeats * count_true(args[1]))
    if op is aten.index.Tensor:
        return op(tensor, [axis for index in args[1] for axis in _as_positions(index, count_true)])
    if op is unique:
        positions = [tensor.new_empty(shape, dtype=torch.int64) for shape in (tensor.shape, tensor.numel())]
        return tensor.new_empty(tensor.numel()), *positions
    if packet is aten.bincount:
        return tensor.new_empty(
            max(kwargs.get("minlength", args[2] if len(args) > 2 else 0), 1), dtype=torch.int64
        )
    if op.namespace == "torchvision" and op.__name__.startswith("nms."):  # no box is suppressed
        return tensor.new_empty(len(tensor), dtype=torch.int64)
    raise NoGuess(f"the shape of {op}'s result depends on values")


def guess_of_draw(op: Any, args: Sequence[Any]) -> float:
    """1 as for any scalar, unless that lies beyond the range of the draw, which may be used as an index."""
    if op.overloadpacket is aten.randint:
        return int(min([bound for bound in args if isinstance(bound, int)][-1] - 1, 1))
    high = args[2] if op.overloadpacket is aten.uniform_ and len(args) > 2 else 1.0
    return min(math.nextafter(high, -math.inf), 1.0) if op.overloadpacket is aten.uniform_ else 1.0


def _as_positions(index: torch.Tensor | None, count_true: CountTrue) -> list[torch.Tensor | None]:
    if index is None or index.dtype not in (torch.bool, torch.uint8):
        return [index]
    return [index.new_empty(count_true(index), dtype=torch.int64) for _ in range(index.ndim)]
