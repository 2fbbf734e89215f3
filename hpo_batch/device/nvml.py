"""A GPU's free memory from the driver, with no CUDA context and no `nvidia-smi`."""

from dataclasses import dataclass

import pynvml

from hpo_batch.errors import tolerating


@dataclass(frozen=True)
class GpuState:
    total_bytes: int | None  # None where the GPU has no memory of its own, or we may not ask
    free_bytes: int | None
    exclusive: bool  # it admits one process at a time


def read_gpu(uuid: str) -> GpuState | None:
    """Look a GPU or a MIG slice up by UUID, since NVML's indices are not CUDA's. Torch gives no prefix.

    Returns ``None`` where there is no NVML, or it does not know the GPU.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        for prefix in ("",) if uuid.startswith(("GPU-", "MIG-")) else ("GPU-", "MIG-"):
            with tolerating(pynvml.NVMLError, doing="asking NVML"):
                return _state(pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid))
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
