"""Torch's global switches. They are part of the environment's key, and travel with every job."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import backends

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]

logger = logging.getLogger(__name__)


def _attribute(owner: object, name: str) -> Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


_SWITCHES: dict[str, Switch] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default_device": (torch.get_default_device, torch.set_default_device),
    "deterministic": (_determinism, lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1])),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn": _attribute(backends.cudnn, "enabled"),
    "cudnn_benchmark": _attribute(backends.cudnn, "benchmark"),
    "cudnn_deterministic": _attribute(backends.cudnn, "deterministic"),
    "cudnn_tf32": _attribute(backends.cudnn, "allow_tf32"),
    "cudnn_precision": _attribute(backends.cudnn, "fp32_precision"),
    "cublas_precision": _attribute(backends.cuda.matmul, "fp32_precision"),
    "mkldnn": _attribute(backends.mkldnn, "enabled"),
    "attention_fast_path": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    "flash_attention": (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
    "efficient_attention": (backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
    "cudnn_attention": (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
    "math_attention": (backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
}


def read_flags() -> dict[str, Any]:
    return {name: value for name in _SWITCHES if (value := _read(name)) is not None}


def apply_flags(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if _read(name) != value:
            _SWITCHES[name][1](value)


def _read(name: str) -> Any:
    try:
        return _SWITCHES[name][0]()
    # The older precision switches refuse once the newer ones are set, and torch 2.8 lacks the newer ones.
    except (RuntimeError, AttributeError) as error:
        logger.debug("The switch %s cannot be read: %s", name, error)
        return None
