"""Why torch cannot use a GPU that the machine has."""

import os
import re
from dataclasses import dataclass

import pynvml
import torch

from hpo_batch.errors import UsageError, tolerating

_AMD_DRIVER = "/dev/kfd"
_FOR_OLD_GPUS = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
_NOT_SUPPORTED = "Only CUDA and ROCm GPUs can be probed, and a size for the CPU says nothing about this one."


@dataclass(frozen=True)
class UnusedGpu:
    found: str
    fix: str


def find_unused_gpu() -> UnusedGpu | None:
    """A GPU that this machine has and ``torch.cuda`` cannot use. It makes no CUDA context."""
    if torch.backends.mps.is_available():
        return UnusedGpu("This machine has an Apple GPU (MPS).", _NOT_SUPPORTED)
    if torch.xpu.is_available():
        return UnusedGpu("This machine has an Intel GPU (XPU).", _NOT_SUPPORTED)
    if nvidia := _nvidia():
        return nvidia
    if os.path.exists(_AMD_DRIVER):
        return _unused("an AMD GPU", "ROCm", torch.version.hip, "HIP_VISIBLE_DEVICES")
    return None


def require_kernels(name: str, capability: tuple[int, int]) -> None:
    """Torch sees a GPU that is older than all its kernels, and fails at the first one that it launches."""
    built_for = [
        divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if built_for and capability < min(built_for):
        raise UsageError(
            f"torch {torch.__version__} has no kernels for the {name}, whose compute capability is "
            f"{capability[0]}.{capability[1]}. Its build for CUDA 12.6 has those from 5.0 on: {_FOR_OLD_GPUS}"
        )


def _nvidia() -> UnusedGpu | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # A cluster's CPU nodes often have the library and no driver.
        if error.value in (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, pynvml.NVML_ERROR_NO_PERMISSION):
            fix = "Check nvidia-smi. A driver that was just updated needs a reboot."
            return UnusedGpu(f"This machine has NVIDIA's driver, which does not answer: {error}.", fix)
        return None
    name, driver, newest = "an NVIDIA GPU", "", 0
    try:
        with tolerating(pynvml.NVMLError, doing="asking NVML"):
            if not pynvml.nvmlDeviceGetCount():
                return None
            driver = pynvml.nvmlSystemGetDriverVersion()
            newest = pynvml.nvmlSystemGetCudaDriverVersion_v2()  # 12040 is CUDA 12.4
        with tolerating(pynvml.NVMLError, doing="asking NVML"):
            name = f"a GPU ({pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))})"
    finally:
        with tolerating(pynvml.NVMLError, doing="asking NVML"):
            pynvml.nvmlShutdown()
    major, minor = newest // 1000, newest % 1000 // 10
    # A driver runs every build of its own major version.
    if torch.version.cuda and 0 < major < int(torch.version.cuda.partition(".")[0]):
        return UnusedGpu(
            f"This machine has {name}, but its driver {driver} is too old: it runs CUDA {major}.{minor}, "
            f"and torch {torch.__version__} is built for CUDA {torch.version.cuda}.",
            f"Install a build of torch for CUDA {major}, or update the driver. A P100 or a GTX 10 card "
            "needs torch's cu126 build with any driver.",
        )
    return _unused(
        f"{name} with driver {driver}" if driver else name, "CUDA", torch.version.cuda, "CUDA_VISIBLE_DEVICES"
    )


def _unused(name: str, platform: str, built_for: str | None, variable: str) -> UnusedGpu:
    has = f"This machine has {name}, but"
    if not built_for:
        found = f"{has} torch {torch.__version__} is built without {platform}."
        return UnusedGpu(found, f"Install a {platform} build of torch.")
    if (visible := os.environ.get(variable)) is not None:
        found = f"{has} torch sees none with {variable}={visible!r}."
        return UnusedGpu(found, f"Set or unset {variable}, or ask the scheduler for a GPU.")
    found = f"{has} torch {torch.__version__}, built for {platform} {built_for}, cannot use it."
    return UnusedGpu(found, 'See why with python -c "import torch; torch.cuda.init()".')
