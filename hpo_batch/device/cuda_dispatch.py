"""Make fake tensors take the paths that real ones take on a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpo_batch._torch.compat import inference_as_no_grad, kernels_replaced, run_composite
from hpo_batch._torch.fake import FakeTensor, foreach_on_fakes
from hpo_batch.patching import patched

# For each hidden unit and time step: the gates, and the values that cuDNN keeps for backward.
_RECURRENT = {"lstm": (4, 6), "gru": (3, 6), "rnn_tanh": (1, 2), "rnn_relu": (1, 2)}


@contextmanager
def like_real_tensors(device_type: str) -> Iterator[None]:
    """Mend the choices that torch makes otherwise for a fake tensor than for one on a GPU."""
    kernels: dict[str, Any] = {
        f"{kind}.{form}": partial(_recurrent, kind, form) for kind in _RECURRENT for form in ("input", "data")
    }
    kernels["linear"] = _linear
    with (
        # Backward on one thread frees its tensors in the same order every time.
        torch.autograd.set_multithreading_enabled(False),
        foreach_on_fakes(device_type),
        inference_as_no_grad(),
        # It compares the weights' addresses, and moves nothing that is flat already.
        patched(torch.nn.RNNBase, "flatten_parameters", _in_place),
        kernels_replaced("Meta", _SHAPE_RULES),
        kernels_replaced(f"Autograd{device_type.upper()}", kernels),
    ):
        yield


def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Where the bias cannot be fused, torch adds it in place, but not to a fake tensor."""
    if bias is None or tensor.layout is not torch.strided or tensor.ndim <= 2 or tensor.is_contiguous():
        return run_composite(torch.ops.aten.linear.default, tensor, weight, bias)
    return torch.matmul(tensor, weight.t()).add_(bias)


def _recurrent(kind: str, form: str, *args: Any) -> Any:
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
    gates, kept = _RECURRENT[kind]
    units = steps.shape[:-1].numel() * states[-1].shape[-1] * (1 + is_two_way)
    masks = layers - 1 if dropout and is_training else 0
    reserve = units * (kept * layers + masks) if is_training else 0
    sizes = (len(states), 1 + is_two_way, reserve, units * gates)
    output, *last = _CudnnRecurrent.apply(sizes, *inputs)
    return output.transpose(0, 1) if is_batch_first else output, *last


class _CudnnRecurrent(torch.autograd.Function):
    """Allocates as cuDNN's forward and backward do, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, sizes: Sequence[int], steps: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        ctx.state_count, directions, reserve, ctx.scratch = sizes
        dense = steps.contiguous()
        output = dense.new_empty(*steps.shape[:-1], others[0].shape[-1] * directions)
        last = [state.new_empty(state.shape) for state in others[: ctx.state_count]]
        workspace = dense.new_empty(ctx.scratch)
        ctx.save_for_backward(output, workspace.new_empty(reserve), steps, *others)
        return output, *last

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """One call gives the gradients of the inputs, and a second those of the weights, in one buffer."""
        _output, _reserve, steps, *others = ctx.saved_tensors
        states, weights = others[: ctx.state_count], others[ctx.state_count :]
        copies = steps.contiguous(), of_output.contiguous()
        of_inputs = [tensor.new_empty(tensor.shape) for tensor in (steps, *states)]
        steps.new_empty(ctx.scratch)
        del copies
        dense = steps.contiguous()
        lengths = [weight.numel() for weight in weights]
        of_weights = dense.new_empty(sum(lengths)).split(lengths)
        dense.new_empty(ctx.scratch)
        return None, *of_inputs, *(part.view_as(w) for part, w in zip(of_weights, weights, strict=True))


def _in_place(*_: object, **__: object) -> None:
    """An update that allocates nothing."""


def _gru_cell(_gates: Tensor, _state_gates: Tensor, state: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


def _gru_cell_backward(of_state: Tensor, _kept: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    size, width = of_state.shape
    gates = [of_state.new_empty(size, 3 * width) for _ in range(2)]
    biases = [of_state.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return *gates, of_state.new_empty(size, width), *biases


def _grouped_mm(left: Tensor, right: Tensor, offsets: Any = None, *_: object) -> Tensor:
    """Torch's own rule refuses float32, which a mixture of experts keeps also under autocast."""
    groups = [len(offsets if left.ndim == 2 else left)] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


# These run on a GPU, and would end a trace: torch does not know their results' shapes on fake tensors.
_SHAPE_RULES: dict[str, Any] = {
    "_fused_adagrad_": _in_place,
    "_fused_adagrad_.tensor_lr": _in_place,
    "_fused_sgd_": _in_place,
    "_fused_sgd_.tensor_lr": _in_place,
    "_grouped_mm": _grouped_mm,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "cudnn_grid_sampler": lambda image, grid: image.new_empty(*image.shape[:2], *grid.shape[1:3]),
    "cudnn_grid_sampler_backward": lambda *parts: tuple(part.new_empty(part.shape) for part in parts[:2]),
}
