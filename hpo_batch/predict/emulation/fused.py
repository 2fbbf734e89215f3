"""The fused kernels that torch picks on CUDA and not on the CPU."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpo_batch._torch.compat import (
    fused_gru_cell,
    fused_lstm_cell,
    kernels_replaced,
    log_softmax_kernel,
    run_composite,
    softmax_kernel,
)
from hpo_batch._torch.fake import FakeTensor
from hpo_batch.predict.emulation.attention import attention

aten = torch.ops.aten


def fused_kernels(capability: tuple[int, int]) -> AbstractContextManager[None]:
    kernels: dict[str, Any] = {
        "dropout": _dropout,
        "gru_cell": partial(_cell, aten.gru_cell.default),
        "lstm_cell": partial(_cell, aten.lstm_cell.default),
        "log_softmax.int": partial(_softmax, aten.log_softmax.int, log_softmax_kernel),
        "rms_norm": _rms_norm,
        "softmax.int": partial(_softmax, aten.softmax.int, softmax_kernel),
        "scaled_dot_product_attention": partial(attention, capability),
    }
    return kernels_replaced("AutogradCPU", kernels)


def _dropout(tensor: Tensor, share: float, is_training: bool) -> Any:
    """CUDA keeps a mask of one byte an element, where the CPU keeps one of floats."""
    if isinstance(tensor, FakeTensor) and is_training and 0 < share < 1 and tensor.numel():
        return torch.native_dropout(tensor, share, True)[0]
    return run_composite(aten.dropout.default, tensor, share, is_training)


def _cell(op: Any, step: Tensor, state: Any, weight: Tensor, state_weight: Tensor, *biases: Any) -> Any:
    if not isinstance(step, FakeTensor):
        return run_composite(op, step, state, weight, state_weight, *biases)
    gates = functional.linear(step, weight)
    if op is aten.gru_cell.default:
        return fused_gru_cell(gates, functional.linear(state, state_weight), state, *biases)[0]
    return fused_lstm_cell(gates, functional.linear(state[0], state_weight), state[1], *biases)[:2]


def _softmax(op: Any, kernel: Any, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """CUDA reads float16 and writes float32 in one kernel."""
    if isinstance(tensor, FakeTensor) and (tensor.dtype, dtype) == (torch.float16, torch.float32):
        return kernel(tensor, dim, True)
    return run_composite(op, tensor, dim, dtype)


def _rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    """The fused kernel keeps only its input and a number for each row, as a layer norm does."""
    if isinstance(tensor, FakeTensor) and (weight is None or weight.dtype is tensor.dtype):
        return torch.native_layer_norm(tensor, shape, weight, None, 0.0)[0]
    return run_composite(aten.rms_norm.default, tensor, shape, weight, eps)
