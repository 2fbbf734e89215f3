"""A GPU's memory from the driver, with no CUDA context and no `nvidia-smi`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import pynvml

from hpo_batch.errors import tolerating

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class GpuState:
    total_bytes: int | None  # None where the GPU has no memory of its own, or we may not ask
    free_bytes: int | None
    exclusive: bool  # it admits one process at a time


def read_gpu(uuid: str) -> GpuState | None:
    """Returns ``None`` where there is no NVML, or it does not know the GPU."""
    return _ask(uuid, _state)


def bytes_by_process(uuid: str) -> dict[int, int]:
    """By the host's process ids. It is empty where the driver does not tell, as under Windows and WSL."""
    processes = _ask(uuid, pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}


def _ask(uuid: str, question: Callable[[object], Answer]) -> Answer | None:
    """Look a GPU or a MIG slice up by UUID, since NVML's indices are not CUDA's. Torch gives no prefix."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        for prefix in ("",) if uuid.startswith(("GPU-", "MIG-")) else ("GPU-", "MIG-"):
            with tolerating(pynvml.NVMLError, doing="asking NVML"):
                return question(pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid))
        return None
    finally:
        with tolerating(pynvml.NVMLError, doing="asking NVML"):
            pynvml.nvmlShutdown()


def _state(handle: object) -> GpuState:
    total_bytes, free_bytes, exclusive = None, None, False
    with tolerating(pynvml.NVMLError, doing="asking NVML"):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total_bytes, free_bytes = int(memory.total), int(memory.free)
    with tolerating(pynvml.NVMLError, doing="asking NVML"):
        exclusive = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return GpuState(total_bytes, free_bytes, exclusive)
