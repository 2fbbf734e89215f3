"""NVIDIA's Multi-Process Service. This follows NVIDIA's guide, and has been tested against mocks only."""

import math
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hpo_batch._torch.cuda import has_context
from hpo_batch.errors import tolerating

LIMIT_VARIABLE = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
PATIENCE_S = 10.0
_LIMIT = re.compile(r"\s*(\S+?)\s*=\s*(\d+)\s*([KMGT]?)(?:I?B)?\s*", re.IGNORECASE)


def is_in_use() -> bool:
    """A client finds the control daemon through a folder, which is also how a container gets to it."""
    folder = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    is_configured = any(name.startswith("CUDA_MPS_") for name in os.environ)
    return os.name == "posix" and (is_configured or os.path.exists(folder / "control"))


def client_limit_bytes(index: int, uuid: str) -> float:
    """What one process may hold on a GPU, its context included. The variable reads like ``0=8G,1=512MB``."""
    for entry in os.environ.get(LIMIT_VARIABLE, "").strip("'\"").split(","):
        if limit := _LIMIT.fullmatch(entry):
            gpu, number, unit = limit.groups()
            if gpu == str(index) or (gpu.startswith("GPU-") and f"GPU-{uuid}".startswith(gpu)):
                return int(number) * int(1024 ** " KMGT".index(unit.upper() or " "))
    return math.inf


def ask_to_stop(pid: int, has_ended: Callable[[], object]) -> None:
    """Call this before a worker is killed. To kill a client whose kernels are running can hang the others."""
    if is_in_use() and not has_ended():
        with tolerating(OSError, doing="asking a worker to stop"):
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + PATIENCE_S
        while not has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)


@contextmanager
def stopping_when_asked() -> Iterator[None]:
    """In a worker's main thread. Whether it is asked to stop or ends by itself, its kernels finish first."""
    if not is_in_use():
        yield
        return

    def stop(*_: object) -> None:
        _finish_kernels()
        os._exit(1)

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        _finish_kernels()


def _finish_kernels() -> None:
    for index in filter(has_context, range(torch.cuda.device_count())):
        with tolerating(RuntimeError, doing="waiting for the GPU"):
            torch.cuda.synchronize(index)
