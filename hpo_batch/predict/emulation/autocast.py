"""Make the CPU's autocast follow CUDA's policy. The two keep different operations in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from hpo_batch._torch.compat import kernels_replaced, operations_with_kernel
from hpo_batch.device.storages import tensors_in

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# Torch tells which operations have a rule, but not which rule. All that are not named here run in float32.
_LOWERED = {
    *("_convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "convolution", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cudnn_convolution"),
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "matmul", "mm", "mv", "linear", "einsum"),
    *("chain_matmul", "linalg_multi_dot", "linalg_vecdot", "cudnn_convolution_transpose"),
    *("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention"),
}
# The linear layers inside these lower them, and cast a weight once for all time steps.
_CELLS = {"gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell"}
_FLOAT32_RESULT = {"cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "prod", "sum"}
_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
}


def cuda_autocast_policy() -> AbstractContextManager[None]:
    on_cpu, on_cuda = operations_with_kernel("AutocastCPU"), operations_with_kernel("AutocastCUDA")
    kernels: dict[str, Any] = dict.fromkeys(on_cpu - on_cuda)
    for name in on_cuda - _CELLS:
        family, _, overload = name.partition(".")
        if family in _LOWERED and name in on_cpu:
            continue  # the CPU's kernel does the same, and caches the weights that it casts
        op = getattr(getattr(torch.ops.aten, family), overload or "default")
        kernels[name] = partial(_run, _rule_for(family), op)
    return kernels_replaced("AutocastCPU", kernels)


def _rule_for(family: str) -> Rule:
    if family in _LOWERED:
        return lambda op, args, kwargs: _cast(torch.get_autocast_dtype("cpu"), op, args, kwargs)
    if family in _FLOAT32_RESULT:
        return _with_float32_result
    if family in ("softmax", "log_softmax"):
        return _softmax
    return _widest if family in _WIDEST else partial(_cast, torch.float32)


def _run(rule: Rule, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    torch.set_autocast_enabled("cpu", False)
    try:
        return rule(op, args, kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _is_eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def _cast(dtype: torch.dtype, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        return value.to(dtype) if isinstance(value, torch.Tensor) and _is_eligible(value) else value

    return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def _widest(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_wide = any(tensor.dtype is torch.float32 for tensor in tensors_in(args))
    return _cast(torch.float32 if is_wide else torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _with_float32_result(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_eligible(args[0]) and kwargs.get("dtype") is None:
        kwargs = kwargs | {"dtype": torch.float32}
    return op(*args, **kwargs)


def _softmax(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, dim, dtype = args[0], args[1], args[2] if len(args) > 2 else None
    return op(tensor, dim, torch.float32 if dtype is None and _is_eligible(tensor) else dtype)
