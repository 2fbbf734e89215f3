"""Make fake tensors take the paths that real ones take on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpo_batch._torch.compat import inference_as_no_grad, kernels_replaced, run_composite
from hpo_batch._torch.fake import foreach_on_fakes
from hpo_batch.device.cuda_kernels.recurrent import KINDS, run_recurrent
from hpo_batch.patching import patched


@contextmanager
def like_real_tensors(device_type: str) -> Iterator[None]:
    """Mend the choices that torch makes otherwise for a fake tensor than for one on a GPU."""
    kernels: dict[str, Any] = {
        f"{kind}.{form}": partial(run_recurrent, kind, form) for kind in KINDS for form in ("input", "data")
    }
    kernels["linear"] = _linear
    with (
        # Backward on one thread frees its tensors in the same order every time.
        torch.autograd.set_multithreading_enabled(False),
        foreach_on_fakes(device_type),
        inference_as_no_grad(),
        # The real method compares the weights' addresses, and moves nothing that is flat already.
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


# Torch has no shape rule for these GPU operations, so they would end a trace.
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
