"""The attention kernel that torch picks on a GPU of some capability. Torch can say so only with the GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from hpo_batch._torch.compat import (
    cudnn_attention,
    efficient_attention,
    flash_attention,
    math_attention,
    run_composite,
)
from hpo_batch._torch.fake import FakeTensor
from hpo_batch.memory.gpus import AMPERE, VOLTA, has_large_shared_memory

Capability = tuple[int, int]

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256  # for flash attention and cuDNN
_ALIGNMENT = 8  # of a head's features and a mask's rows
_PREFER_CUDNN = (9, 10) if torch.__version__ >= "2.9" else ()  # major capabilities
# Before this version, a batch must have its own dimension and efficient attention has no grouped queries.
_IS_LENIENT = torch.__version__ >= "2.14"


def attention(
    capability: Capability,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    parts = [query, key, value]
    if not isinstance(query, FakeTensor):
        op = torch.ops.aten.scaled_dot_product_attention.default
        return run_composite(op, *parts, mask, dropout, is_causal, **options)
    if _IS_LENIENT and all(part.ndim == 3 for part in parts):
        query, key, value = (part.unsqueeze(0) for part in parts)
        return attention(capability, query, key, value, mask, dropout, is_causal, **options).squeeze(0)
    is_trained = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    # A learned bias that was permuted into a mask, as T5's is, rules the fused kernels out.
    has_dense_rows = all(part.stride(-1) == 1 for part in (*parts, mask) if part is not None)
    if has_dense_rows and all(part.ndim == 4 and len(part) == len(query) for part in parts):
        if not (dropout or (mask is not None and mask.requires_grad)) and _suits_cudnn(
            capability, query, value, is_trained
        ):
            return cudnn_attention(*parts, mask, is_trained, dropout, is_causal)[0]
        is_square = query.shape[2] == key.shape[2]
        if mask is None and (is_square or not is_causal) and _suits_flash(capability, query, value, dropout):
            features = query.shape[-1]
            if padding := -features % _ALIGNMENT:
                parts = [functional.pad(part, (0, padding)) for part in parts]
            return flash_attention(*parts, dropout, is_causal)[0][..., :features]
        if _suits_efficient(capability, query, value):
            mask = None if mask is None else _aligned(mask).expand(*query.shape[:-1], key.shape[2])
            return efficient_attention(*parts, mask, is_trained, dropout, is_causal)[0]
    return math_attention(*parts, mask, dropout, is_causal, **options)[0]


def _aligned(mask: Tensor) -> Tensor:
    if not any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return functional.pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]


def _suits_cudnn(capability: Capability, query: Tensor, value: Tensor, is_trained: bool) -> bool:
    widths = {query.shape[-1], value.shape[-1]}
    return (
        cuda.cudnn_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled()
        and capability[0] in _PREFER_CUDNN
        and query.dtype in _HALVES
        and value.shape[2] > 1
        and not any(width % _ALIGNMENT for width in widths)
        and (max(widths) <= (128 if is_trained else _WIDEST_HEAD) or widths == {_WIDEST_HEAD})
    )


def _suits_flash(capability: Capability, query: Tensor, value: Tensor, dropout: float) -> bool:
    width = query.shape[-1]
    # The backward of these widths needs more shared memory than the smaller chips have.
    is_demanding = query.requires_grad and width > 192 and (width <= 224 or dropout > 0)
    return (
        cuda.flash_sdp_enabled()
        and capability >= AMPERE
        and query.dtype in _HALVES
        and width == value.shape[-1] <= _WIDEST_HEAD
        and (has_large_shared_memory(capability) or not is_demanding)
    )


def _suits_efficient(capability: Capability, query: Tensor, value: Tensor) -> bool:
    if query.dtype in _HALVES:
        alignment = _ALIGNMENT if capability >= VOLTA else 1
    else:
        alignment = _ALIGNMENT // 2 if capability >= AMPERE else 1
    return (
        cuda.mem_efficient_sdp_enabled()
        and (
            query.dtype in (torch.float32, torch.float16) or (query.dtype in _HALVES and capability >= AMPERE)
        )
        and (_IS_LENIENT or query.shape[1] == value.shape[1])
        and not (query.shape[-1] % alignment or value.shape[-1] % alignment)
    )
