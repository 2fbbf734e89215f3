"""The target that a trace runs against when there is no GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hpo_batch.device.cpu import Cpu
from hpo_batch.device.cuda_dispatch import like_real_tensors
from hpo_batch.device.cuda_kernels import CudaKernels, has_fixed_segments
from hpo_batch.device.trace_target import KernelMemory, TraceTarget
from hpo_batch.memory.gpus import Gpu
from hpo_batch.predict.emulation.autocast import cuda_autocast_policy
from hpo_batch.predict.emulation.fused import fused_kernels
from hpo_batch.predict.emulation.redirect import cuda_means_cpu


class EmulatedGpu(TraceTarget):
    """Fake `cuda` tensors cannot run backward without a GPU, so fake CPU tensors make CUDA's choices.

    It changes torch for the whole process while it traces, so it belongs in a worker.
    """

    name = "cpu"

    def __init__(self, gpu: Gpu) -> None:
        self._kernels = CudaKernels(gpu.capability, gpu.multiprocessors, guesses_libraries=True)
        self.caching = has_fixed_segments()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            cuda_means_cpu(),
            cuda_autocast_policy(),
            fused_kernels(self._kernels.capability),
            like_real_tensors("cpu"),
        ):
            yield

    def kernel_memory(
        self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory
    ) -> None:
        self._kernels.record(op, args, results, memory)


class StandInCpu(Cpu):
    """Runs real steps that were written for a GPU, when fake tensors cannot follow them."""

    @contextmanager
    def enforce(self, allowed_bytes: int, *, own_process: bool) -> Iterator[None]:
        with super().enforce(allowed_bytes, own_process=own_process), cuda_means_cpu():
            yield
