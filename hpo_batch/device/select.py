"""From what the user typed to a device."""

import os
import re
from functools import cache

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.cpu import Cpu
from hpo_batch.device.cuda import Cuda
from hpo_batch.device.unused_gpu import find_unused_gpu
from hpo_batch.errors import UsageError, warn
from hpo_batch.paths import unquoted

_FIX = 'Pass device="cpu" to probe the CPU, or use hb.estimate() to predict for a GPU that is not here.'
AUTO = "auto"
_CPU = re.compile(r"cpu(:\d+)?")
# torch.device is stricter, and keeps an index in 8 bits: it reads "cuda:256" as "cuda:0".
_GPU = re.compile(r"cuda|gpu|(?:(?:cuda|gpu) ?:? ?)?([0-9]{1,9})")


def named_device(device: str | int | torch.device | None) -> tuple[str | None, str]:
    """The name given, else `$HPO_BATCH_DEVICE`, in lower case with no quotes; and what errors call it."""
    if device is not None:
        return unquoted(str(device)).lower(), f"device={device!r}"
    text = os.environ.get("HPO_BATCH_DEVICE", "")
    return unquoted(text).lower() or None, f"HPO_BATCH_DEVICE={text!r}"


def open_device(device: str | int | torch.device | None = None) -> Device:
    """The device named, else `$HPO_BATCH_DEVICE`, else the current GPU, else the CPU."""
    name, given = named_device(device)
    if name is None:
        return Cuda(_current_index()) if torch.cuda.is_available() else cpu_for_want_of_a_gpu()
    if name == AUTO:
        return Cuda(_current_index()) if torch.cuda.device_count() else cpu_for_want_of_a_gpu()
    if _CPU.fullmatch(name):
        return Cpu()
    if not (gpu := _GPU.fullmatch(name)):
        try:
            torch.device(name)
        except (RuntimeError, ValueError):
            raise UsageError(f'{given} is not a device. Write one, like "cpu", "cuda:1" or "auto".') from None
        raise UsageError(f"{given} is not supported: only the CPU and CUDA GPUs are.")
    # Unlike `is_available`, this does not start CUDA, so a process that has made a prober can still fork.
    if not (count := torch.cuda.device_count()):
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA, so no GPU"
        fix = f"{unused.found} {unused.fix}" if (unused := find_unused_gpu()) else _FIX
        raise UsageError(f"{given} is not available: {cause}. {fix}")
    index = _current_index() if gpu[1] is None else int(gpu[1])
    if index >= count:
        raise UsageError(f"{given} is not available: the visible GPUs are cuda:0 to cuda:{count - 1}.")
    return Cuda(index)


def open_devices(device: str | int | torch.device | None) -> list[Device]:
    """Those that a trial may go to: every visible GPU for "auto", and else the one."""
    if named_device(device)[0] != AUTO:
        return [open_device(device)]
    if not torch.cuda.is_available():
        return [cpu_for_want_of_a_gpu()]
    return [Cuda(index) for index in range(torch.cuda.device_count())]


def cpu_for_want_of_a_gpu() -> Cpu:
    """The CPU where nobody asked for it, with a warning if this machine has a GPU."""
    if unused := find_unused_gpu():
        _warn_once(f'Probing the CPU. {unused.found} {unused.fix} Pass device="cpu" if the CPU is meant.')
    return Cpu()


_warn_once = cache(warn)  # the device is looked for at every call


def _current_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
