"""From what the user typed to a device."""

import os

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.cpu import Cpu
from hpo_batch.device.cuda import Cuda
from hpo_batch.errors import UsageError

_FIX = 'Pass device="cpu" to probe the CPU, or use hb.estimate() to predict for a GPU that is not here.'


def open_device(device: str | int | torch.device | None = None) -> Device:
    """The device named, else `$HPO_BATCH_DEVICE`, else the current GPU, else the CPU."""
    source = "device"
    if device is None:
        source, device = "HPO_BATCH_DEVICE", os.environ.get("HPO_BATCH_DEVICE") or None
    if device is None:
        return Cuda(_current_index()) if torch.cuda.is_available() else Cpu()
    given = f"{source}={device!r}"
    try:
        parsed = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        raise UsageError(f'{given} is not a device. Write "cpu", "cuda" or "cuda:1".') from None
    if parsed.type == "cpu":
        return Cpu()
    if parsed.type != "cuda":
        raise UsageError(f"{given} is not supported: only the CPU and CUDA GPUs are.")
    # Unlike `is_available`, this does not start CUDA, so a process that has made a prober can still fork.
    if not (count := torch.cuda.device_count()):
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA, so no GPU"
        raise UsageError(f"{given} is not available: {cause}. {_FIX}")
    index = _current_index() if parsed.index is None else parsed.index
    if index >= count:
        raise UsageError(f"{given} is not available: the visible GPUs are cuda:0 to cuda:{count - 1}.")
    return Cuda(index)


def _current_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
