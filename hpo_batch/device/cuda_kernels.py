"""What CUDA's kernels and libraries allocate and fake tensors do not show.

Scratch is recorded at every batch size, with no bytes where the kernel needs none, so that traces at
different sizes line up allocation by allocation. Buffers that stay a few kilobytes are left out.
A wrong rule costs an attempt, never safety.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpo_batch._torch_compat import allocator_settings, is_in_backward
from hpo_batch.device.trace_target import KernelMemory
from hpo_batch.units import KIB, MIB

aten = torch.ops.aten


@dataclass(frozen=True)
class CudaKernels:
    """The kernels of one model of GPU."""

    capability: tuple[int, int]
    multiprocessors: int
    cublas_workspace_bytes: int

    @classmethod
    def of_device(cls, index: int) -> "CudaKernels":
        """Those of a GPU that is present."""
        gpu = torch.cuda.get_device_properties(index)
        return cls.of_model((gpu.major, gpu.minor), gpu.multi_processor_count)

    @classmethod
    def of_model(cls, capability: tuple[int, int], multiprocessors: int) -> "CudaKernels":
        workspace_bytes = 32 * MIB if capability[0] in (9, 10, 12) else 8320 * KIB
        if pairs := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
            workspace_bytes = sum(int(kib) * KIB * int(count) for kib, count in pairs)
        return cls(capability, multiprocessors, workspace_bytes)

    def record(self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> None:
        if rule := _RULES.get(op.overloadpacket):
            rule(self, args, results, memory)


def has_fixed_segments() -> bool:
    """Whether the allocator is the one we model. The others give back free pages, so need about the sum."""
    settings = allocator_settings().replace(" ", "")
    return "expandable_segments:True" not in settings and "backend:cudaMallocAsync" not in settings


def _matrix_product(
    gpu: CudaKernels, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory
) -> None:
    """Forward and backward run on two threads, and cuBLAS takes a workspace for each at its first use."""
    memory.results(*results)
    memory.workspace("cuBLAS in backward" if is_in_backward() else "cuBLAS", gpu.cublas_workspace_bytes)


def _sum(gpu: CudaKernels, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> None:
    memory.results(*results)
    dims = args[1] if len(args) > 1 and args[1] else range(args[0].ndim)
    memory.scratch(_staging_bytes(gpu, args[0], {dim % args[0].ndim for dim in dims if args[0].ndim}))


def _staging_bytes(gpu: CudaKernels, tensor: Tensor, dims: set[int]) -> int:
    """Where blocks of threads share long columns, as in a bias's gradient, they stage their partial sums.

    This follows `setReduceConfig` in torch's `Reduce.cuh`. Rows that are summed need next to nothing.
    """
    strides = {dim: stride for dim, stride in enumerate(tensor.stride()) if tensor.shape[dim] > 1}
    summed, kept = [strides[d] for d in strides if d in dims], [strides[d] for d in strides if d not in dims]
    if not (summed and kept and tensor.numel()) or min(summed) < kept[-1]:
        return 0
    rows = math.prod(tensor.shape[dim] for dim in dims)
    columns = tensor.numel() // rows
    while rows * columns * tensor.itemsize > 2**31 and rows > 1:  # in parts that 32 bits can index
        rows = _parts(rows, 2)
    vector = math.gcd(4, columns, *summed) if kept[-1] == 1 else 1
    most_threads = 512 // vector
    widest = min(_power_of_two(columns // vector), most_threads)
    height = min(_power_of_two(rows), most_threads // min(widest, 32))
    width = min(widest, most_threads // height)
    rows_per_thread, blocks_across = _parts(rows, height), _parts(columns // vector, width)
    threads = _THREADS_PER_MULTIPROCESSOR.get(gpu.capability, 2048)
    resident_blocks = gpu.multiprocessors * (threads // (width * height))
    if rows_per_thread < 256 or blocks_across > resident_blocks:
        return 0
    wanted = _parts(resident_blocks, blocks_across)
    blocks_down = min(max(wanted, _parts(rows_per_thread, 256)), _parts(rows_per_thread, 16))
    sum_bytes = max(tensor.itemsize, 4) if tensor.is_floating_point() else 8
    return sum_bytes * columns * blocks_down * width * vector if blocks_down > 1 else 0


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1


_THREADS_PER_MULTIPROCESSOR = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536}

Rule = Callable[[CudaKernels, Sequence[Any], Sequence[Any], KernelMemory], None]

_RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        [aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot], _matrix_product
    ),
    **dict.fromkeys([aten.sum, aten.mean], _sum),
}
