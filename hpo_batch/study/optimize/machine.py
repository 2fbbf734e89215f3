"""How many workers a machine can feed, and what each of them gets."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from hpo_batch.device.host import host_memory
from hpo_batch.device.select import AUTO, named_device, open_device
from hpo_batch.units import GIB

# A worker and its probe each load CUDA's libraries. On the CPU, the scheduler counts the trials' tensors.
_HOST_BYTES_FOR_A_GPU_WORKER, _HOST_BYTES_FOR_A_CPU_WORKER = 3 * GIB, GIB
# Each takes the GPU's memory for a context, and few models gain from more.
_MOST_WORKERS_FOR_A_GPU = 8
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Machine:
    workers: int
    gpus: list[int]
    cores: int
    most_threads: int  # the caller's own setting

    @classmethod
    def find(cls, workers: int | None, n_trials: int | None, gpus_with_data: list[int]) -> "Machine":
        gpus, cores = gpus_with_data or _gpus(), _cores()
        if workers is None:
            each_bytes = _HOST_BYTES_FOR_A_GPU_WORKER if gpus else _HOST_BYTES_FOR_A_CPU_WORKER
            workers = min(max(cores, len(gpus)), host_memory()[1] // each_bytes)
            workers = min(workers, _MOST_WORKERS_FOR_A_GPU * len(gpus) or workers)
        return cls(max(min(workers, n_trials or workers), 1), gpus, cores, torch.get_num_threads())

    @property
    def workers_before_a_check(self) -> int:
        return min(self.workers, len(self.gpus) or self.workers)

    def threads_for(self, at_once: int) -> int:
        return max(min(self.cores // at_once, self.most_threads), 1)

    def gpus_for(self, worker: int) -> list[int]:
        first = worker % max(len(self.gpus), 1)
        return self.gpus[first:] + self.gpus[:first]


def _gpus() -> list[int]:
    """The visible ones, unless `$HPO_BATCH_DEVICE` names a device. This does not start CUDA."""
    if named_device(None)[0] in (None, AUTO):
        return list(range(torch.cuda.device_count()))
    device = torch.device(open_device().name)
    return [device.index] if device.type == "cuda" else []


def _cores() -> int:
    """Those that a Slurm job or a container may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or the quota is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores
