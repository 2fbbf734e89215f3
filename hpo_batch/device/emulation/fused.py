"""The fused kernels that torch picks on CUDA and not on the CPU."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from hpo_batch._torch_compat import (
    FakeTensor,
    efficient_attention,
    flash_attention,
    fused_gru_cell,
    fused_lstm_cell,
    kernels_replaced,
    math_attention,
    run_composite,
)
from hpo_batch.memory.gpus import AMPERE

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256
_MASK_ALIGNMENT = 8


def fused_kernels(capability: tuple[int, int]) -> AbstractContextManager[None]:
    kernels: dict[str, Any] = {
        "dropout": _dropout,
        "gru_cell": partial(_cell, aten.gru_cell.default),
        "lstm_cell": partial(_cell, aten.lstm_cell.default),
        "rms_norm": _rms_norm,
        "scaled_dot_product_attention": partial(_attention, capability),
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


def _rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    """The fused kernel keeps only its input and a number for each row, as a layer norm does."""
    if isinstance(tensor, FakeTensor) and (weight is None or weight.dtype is tensor.dtype):
        return torch.native_layer_norm(tensor, shape, weight, None, 0.0)[0]
    return run_composite(aten.rms_norm.default, tensor, shape, weight, eps)


def _attention(
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if not isinstance(query, FakeTensor):
        op = aten.scaled_dot_product_attention.default
        return run_composite(op, query, key, value, mask, dropout, is_causal, **options)
    parts = (query, key, value)
    is_regular = all(part.ndim == 4 and part.stride(-1) == 1 and len(part) == len(query) for part in parts)
    if is_regular and mask is None and _suits_flash(capability, query, value):
        return flash_attention(*parts, dropout, is_causal)[0]
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    if not (is_regular and _suits_efficient(capability, *parts)):
        return math_attention(*parts, mask, dropout, is_causal, **options)[0]
    if mask is not None:
        length = mask.shape[-1]
        if any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
            mask = functional.pad(mask, (0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT))[..., :length]
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    is_trained = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
    return efficient_attention(*parts, mask, is_trained, dropout, is_causal)[0]


def _suits_flash(capability: tuple[int, int], query: Tensor, value: Tensor) -> bool:
    has_small_heads = query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    return cuda.flash_sdp_enabled() and capability >= AMPERE and query.dtype in _HALVES and has_small_heads


def _suits_efficient(capability: tuple[int, int], query: Tensor, key: Tensor, value: Tensor) -> bool:
    alignment = 8 if query.dtype in _HALVES and capability >= (7, 0) else 4 if capability >= AMPERE else 1
    return (
        cuda.mem_efficient_sdp_enabled()
        and query.dtype in (torch.float32, *(_HALVES if capability >= AMPERE else _HALVES[:1]))
        and query.shape[1] == key.shape[1]
        and not any(part.shape[-1] % alignment for part in (query, key, value))
    )
