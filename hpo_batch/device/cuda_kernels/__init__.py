"""What CUDA's kernels and libraries allocate and fake tensors do not show.

A rule allocates in its kernel's order, since the order decides which segments the caching allocator cuts.
Scratch that depends on the batch size is recorded at every size, with no bytes where the kernel needs none,
so that traces line up allocation by allocation. Buffers that stay small are left out.
A wrong rule costs an attempt, never safety.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from hpo_batch._torch.compat import allocator_settings
from hpo_batch.device.cuda_kernels import (
    attention,
    fast_path,
    fourier,
    indexing,
    layers,
    recurrent,
    reductions,
)
from hpo_batch.device.cuda_kernels.call import KernelCall, Rule
from hpo_batch.device.storages import tensors_in
from hpo_batch.device.trace_target import KernelMemory
from hpo_batch.units import KIB, MIB

_RULES = {
    name: rule
    for module in (attention, fast_path, fourier, indexing, layers, recurrent, reductions)
    for name, rule in module.RULES.items()
}


@dataclass(frozen=True)
class CudaKernels:
    """The kernels of one model of GPU.

    Attributes:
        guesses_libraries: Whether to record what cuDNN likely takes for dropout, and cuFFT for transforms.
    """

    capability: tuple[int, int]
    multiprocessors: int
    guesses_libraries: bool = False

    @classmethod
    def of_device(cls, index: int) -> "CudaKernels":
        """The kernels of a GPU that is present."""
        gpu = torch.cuda.get_device_properties(index)
        return cls((gpu.major, gpu.minor), gpu.multi_processor_count)

    @cached_property
    def cublas_workspace_bytes(self) -> int:
        if pairs := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
            return sum(int(kib) * KIB * int(count) for kib, count in pairs)
        return 32 * MIB if self.capability[0] in (9, 10, 12) else 8320 * KIB

    def record(self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> None:
        """Tell `memory` what an operation allocates. The rules are for dense tensors on the GPU."""
        rule = _rule_for(op.__name__)
        if rule and op.namespace == "aten" and all(map(memory.counts, tensors_in([args[0], *results[:1]]))):
            rule(KernelCall(self, op, args, results, memory))


@cache
def _rule_for(overload: str) -> Rule | None:
    return _RULES.get(overload.partition(".")[0])


def has_fixed_segments() -> bool:
    """Whether the allocator is the one we model. The others give back free pages, so need about the sum."""
    settings = allocator_settings().replace(" ", "")
    return "expandable_segments:True" not in settings and "backend:cudaMallocAsync" not in settings
