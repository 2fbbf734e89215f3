"""The buffers of cuDNN's recurrent layers, which it does not document.

The sizes were read off cuDNN 9.19 on an H100. `python -m benchmarks.estimate_h100 layers` checks them.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpo_batch._torch.compat import run_composite
from hpo_batch._torch.fake import FakeTensor
from hpo_batch.device.cuda_kernels.call import KernelCall, Rule
from hpo_batch.units import MIB


class _Cell(NamedTuple):
    gates: int
    kept: int  # the values of each unit and time step that backward needs
    scratch_states: int  # the copies of a state that each layer works with
    small_size: int  # up to this hidden size, torch asks for the kernel that keeps its weights in registers


_CELLS = {
    "lstm": _Cell(gates=4, kept=5, scratch_states=10, small_size=192),
    "gru": _Cell(gates=3, kept=6, scratch_states=5, small_size=192),
    "rnn_tanh": _Cell(gates=1, kept=1, scratch_states=3, small_size=384),
    "rnn_relu": _Cell(gates=1, kept=1, scratch_states=3, small_size=384),
}
KINDS = tuple(_CELLS)
_STREAM_BYTES = 8 * MIB  # each layer and direction has a stream, with a workspace for its matrix products
_GENERATOR_BYTES = 2048 * 24  # dropout keeps a random generator for each thread of a multiprocessor


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer:
    """One call of an LSTM, GRU or RNN.

    Attributes:
        rows: The time steps of all sequences together.
        is_plain: The sequences are not packed, and there is no projection.
    """

    kind: str
    dtype: torch.dtype
    rows: int
    batch_size: int
    input_size: int
    hidden_size: int
    layers: int
    directions: int
    weight_bytes: int
    has_dropout: bool
    is_plain: bool = True

    def reserve_bytes(self) -> int:
        """What forward keeps for backward: each layer's gates and, between layers, outputs and a bit mask."""
        units, inner = self.rows * self.hidden_size * self.directions, self.layers - 1
        mask_bytes = units * inner // 8 if self.has_dropout else 0
        return units * (_CELLS[self.kind].kept * self.layers + inner) * self.dtype.itemsize + mask_bytes

    def workspace_bytes(self, *, is_training: bool) -> int:
        """Layers take turns with the buffers that span all time steps. Both passes get the larger size."""
        cell, hidden, is_two_way = _CELLS[self.kind], self.hidden_size, self.directions == 2
        has_small_kernel = self.is_plain and self.dtype in (torch.float32, torch.float16)
        is_small, is_stacked = has_small_kernel and hidden <= cell.small_size, self.layers > 1
        # Forward holds the input, the gates and the output. Two directions are also reversed and joined.
        forward = self.input_size + hidden * self.directions * (cell.gates + (3 if is_two_way else 1))
        forward += 4 * cell.gates * hidden if is_small else 0
        forward += hidden if is_training and self.has_dropout and is_stacked and not is_two_way else 0
        # Backward holds the gradients of a layer's input and output, and transposed copies for the weights'.
        backward = self.directions * (self.input_size + 2 * max(self.input_size, hidden))
        backward += hidden * (6 + 2 * is_stacked if is_two_way else 2)
        backward += hidden * (14 if cell.gates > 1 else 10) if is_small else 0
        streams = self.layers * self.directions
        states = streams * self.batch_size * hidden * (cell.scratch_states + 2 * is_two_way)
        elements = self.rows * max(forward, backward if is_training else 0) + states
        return elements * self.dtype.itemsize + self.weight_bytes + streams * _STREAM_BYTES


class _Buffer(NamedTuple):
    elements: int  # of its fake tensor, and so part of the signature, which no version of cuDNN may change
    size_bytes: int
    needs_generators: bool = False


_allocating: ContextVar[_Buffer | None] = ContextVar("buffer", default=None)


def run_recurrent(kind: str, form: str, *args: Any) -> Any:
    """cuDNN's recurrent kernels have no fake backward, and their fake forward leaves the reserve out."""
    if not (isinstance(args[0], FakeTensor) and torch.backends.cudnn.enabled):
        return run_composite(getattr(getattr(torch.ops.aten, kind), form), *args)
    if form == "input":
        steps, hidden, weights, _, layers, dropout, is_training, is_two_way, is_batch_first = args
    else:
        steps, _, hidden, weights, _, layers, dropout, is_training, is_two_way = args
        is_batch_first = False
    states = list(hidden) if kind == "lstm" else [hidden]
    inputs = [steps.transpose(0, 1) if is_batch_first else steps, *states, *weights]
    if torch.is_autocast_enabled(steps.device.type):
        inputs = [tensor.to(torch.get_autocast_dtype(steps.device.type)) for tensor in inputs]
    layer = RecurrentLayer(
        kind=kind,
        dtype=inputs[0].dtype,
        rows=steps.shape[:-1].numel(),
        batch_size=states[0].shape[1],
        input_size=steps.shape[-1],
        hidden_size=states[-1].shape[-1],
        layers=layers,
        directions=1 + is_two_way,
        weight_bytes=sum(weight.numel() for weight in weights) * inputs[0].itemsize,
        has_dropout=bool(dropout and is_training),
        is_plain=form == "input" and states[0].shape == states[-1].shape,
    )
    # A module does not flatten weights of this type, so each call copies them, and keeps that for backward.
    copy_bytes = layer.weight_bytes if weights[0].dtype is torch.bfloat16 else 0
    output, *last = _CudnnRecurrent.apply((layer, is_training, copy_bytes), *inputs)
    return output.transpose(0, 1) if is_batch_first else output, *last


def _buffers(layer: RecurrentLayer, is_training: bool, copy_bytes: int) -> tuple[_Buffer, _Buffer]:
    """The workspace and the reserve."""
    units, gates = layer.rows * layer.hidden_size * layer.directions, _CELLS[layer.kind].gates
    kept = (6 if gates > 1 else 2) * layer.layers + (layer.layers - 1) * layer.has_dropout
    return (
        _Buffer(units * gates, layer.workspace_bytes(is_training=is_training), layer.has_dropout),
        _Buffer(units * kept * is_training, layer.reserve_bytes() * is_training + copy_bytes),
    )


class _CudnnRecurrent(torch.autograd.Function):
    """Allocates as cuDNN's forward and backward do, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, call: Sequence[Any], steps: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        layer, (ctx.workspace, reserve) = call[0], _buffers(*call)
        ctx.state_count = 2 if layer.kind == "lstm" else 1
        dense = steps.contiguous()
        output = dense.new_empty(*steps.shape[:-1], others[0].shape[-1] * layer.directions)
        last = [state.new_empty(state.shape) for state in others[: ctx.state_count]]
        workspace = _allocate(dense, ctx.workspace)
        ctx.save_for_backward(output, _allocate(workspace, reserve), steps, *others)
        return output, *last

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """One call gives the gradients of the inputs, and a second those of the weights, in one buffer."""
        _output, _reserve, steps, *others = ctx.saved_tensors
        states, weights = others[: ctx.state_count], others[ctx.state_count :]
        copies = steps.contiguous(), of_output.contiguous()
        of_inputs = [tensor.new_empty(tensor.shape) for tensor in (steps, *states)]
        _allocate(steps, ctx.workspace)
        del copies
        dense = steps.contiguous()
        lengths = [weight.numel() for weight in weights]
        of_weights = dense.new_empty(sum(lengths)).split(lengths)
        _allocate(dense, ctx.workspace)
        return None, *of_inputs, *(part.view_as(w) for part, w in zip(of_weights, weights, strict=True))


def _allocate(like: Tensor, buffer: _Buffer) -> Tensor:
    token = _allocating.set(buffer)
    try:
        return like.new_empty(buffer.elements)
    finally:
        _allocating.reset(token)


def _new_empty(call: KernelCall) -> None:
    if buffer := _allocating.get():
        if buffer.needs_generators and call.gpu.guesses_libraries:
            call.memory.workspace("cuDNN's dropout", call.gpu.multiprocessors * _GENERATOR_BYTES)
        call.memory.library_buffer(call.results[0], buffer.size_bytes)


RULES: dict[str, Rule] = {"new_empty": _new_empty}
