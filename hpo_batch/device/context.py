"""What a process holds on a GPU outside torch's allocator: its CUDA context, and what libraries add to it.

A worker measures its own, and its caller leaves that much room from then on. The figure only ever rises,
since the next trial may load the same libraries again.
"""

import os
from collections.abc import Mapping

import torch

from hpo_batch.device.nvml import bytes_by_process
from hpo_batch.errors import tolerating
from hpo_batch.memory.gpus import likely_context_bytes
from hpo_batch.units import MIB

_ROUNDING = 32 * MIB
# Where NVML tells nothing of processes, a GPU that was unexpectedly full gets this much more for a context.
_UNSEEN_BYTES = 384 * MIB

_measured: dict[str, int] = {}  # by the GPU's UUID
_used: set[str] = set()
_unmeasured: dict[str, int] = {}  # the indices of the GPUs that have been used since `measure`


def allowed_bytes(uuid: str, capability: tuple[int, int]) -> int:
    return max(_measured.get(uuid, 0), likely_context_bytes(capability))


def note_use(uuid: str, index: int, *, runs_kernels: bool) -> None:
    """Only kernels make a context grow, so a process's later traces need no measurement."""
    if runs_kernels or uuid not in _used:
        _used.add(uuid)
        _unmeasured[uuid] = index


def measure(*, was_full: bool) -> dict[str, int]:
    """In a worker: the contexts that it has used since it last measured them, for :func:`adopt`."""
    found = {}
    while _unmeasured:
        uuid, index = _unmeasured.popitem()
        if size_bytes := outside_bytes(uuid, index):
            found[uuid] = -(-size_bytes // _ROUNDING) * _ROUNDING
        elif was_full:
            found[uuid] = likely_context_bytes(torch.cuda.get_device_capability(index)) + _UNSEEN_BYTES
    return found


def adopt(found: Mapping[str, int]) -> None:
    for uuid, size_bytes in found.items():
        _measured[uuid] = max(_measured.get(uuid, 0), size_bytes)


def outside_bytes(uuid: str, index: int) -> int | None:
    """For this process alone, which must have a context. None if NVML does not tell."""
    with tolerating(RuntimeError, doing="measuring the context"):  # it may be lost, or the GPU full
        used = bytes_by_process(uuid)
        if os.getpid() in used:
            return used[os.getpid()] - torch.cuda.memory_reserved(index)
        if used:
            return _outside_bytes_in_a_container(uuid, index)
    return None


def _outside_bytes_in_a_container(uuid: str, index: int) -> int | None:
    """NVML gives the host's process ids. Ours is the one that grows by what we allocate."""
    with torch.cuda.device(index):
        torch.cuda.empty_cache()
        before, reserved_bytes = bytes_by_process(uuid), torch.cuda.memory_reserved()
        # Processes that do this at the same moment most likely ask for different sizes.
        marker = torch.empty((22 + os.getpid() % 8 * 2) * MIB, dtype=torch.uint8, device="cuda")
        after, growth = bytes_by_process(uuid), torch.cuda.memory_reserved() - reserved_bytes
        del marker
        torch.cuda.empty_cache()
    grown = [size_bytes for pid, size_bytes in before.items() if after.get(pid) == size_bytes + growth]
    return grown[0] - reserved_bytes if growth and len(grown) == 1 else None
