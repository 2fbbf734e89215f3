"""The private APIs of torch's CUDA state that we use. `tests/study/test_overruns.py` notices a change."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def has_context(index: int) -> bool:
    return torch.cuda.is_initialized() and bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


def wrap_memory_stats(read: Callable[..., Any], reset: Callable[..., Any]) -> None:
    """Every public way to a GPU's counters then calls one of these, with torch's function and the index."""
    for name, wrapper in (
        ("_cuda_memoryStats", read),
        ("_cuda_resetPeakMemoryStats", reset),
        ("_accelerator_getDeviceStats", read),  # these two are new in torch 2.9
        ("_accelerator_resetPeakStats", reset),
    ):
        if hasattr(torch._C, name):
            setattr(torch._C, name, partial(wrapper, getattr(torch._C, name)))
