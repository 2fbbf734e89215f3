"""The fused kernels that torch picks on CUDA and not on the CPU: dropout and attention."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from hpo_batch.device.private import (
    FakeTensor,
    efficient_attention,
    flash_attention,
    kernels_replaced,
    math_attention,
    run_composite,
)
from hpo_batch.memory.catalogue import AMPERE

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256
_MASK_ALIGNMENT = 8


def fused_kernels(capability: tuple[int, int]) -> AbstractContextManager[None]:
    attention = partial(_attention, capability)
    return kernels_replaced("AutogradCPU", {"dropout": _dropout, "scaled_dot_product_attention": attention})


def _dropout(tensor: Tensor, share: float, is_training: bool) -> Any:
    """CUDA keeps a mask of one byte an element, where the CPU keeps one of floats."""
    if isinstance(tensor, FakeTensor) and is_training and 0 < share < 1 and tensor.numel():
        return torch.native_dropout(tensor, share, True)[0]
    return run_composite(aten.dropout.default, tensor, share, is_training)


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
