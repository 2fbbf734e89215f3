"""A fake of what `torch.cuda` and NVML reply. It is written from their documentation, and is no recording.

Steps really run, on CPU tensors. Each storage is booked with the allocator model, which throws as torch
does. Every process that has a context writes what it holds to a folder, from which NVML's reply is summed.
"""

import os
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpo_batch.device import cuda
from hpo_batch.memory.allocator import Allocator, OverCap
from hpo_batch.units import GIB, MIB

NO_ROOM_FOR_A_CONTEXT = "CUDA error: out of memory"
IN_USE = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
UUID = "0a1b2c3d-0000-1111-2222-333344445555"


def out_of_memory_message(size_bytes):
    size = f"{size_bytes / GIB:.2f} GiB" if size_bytes > GIB else f"{size_bytes / MIB:.2f} MiB"
    return f"CUDA out of memory. Tried to allocate {size}."


@dataclass
class FakeGpu:
    folder: Path
    capacity_bytes: int = 8 * GIB
    context_bytes: int = 400 * MIB
    model: str = "Fake GPU"
    nvml_names: dict | None = None  # NVML's UUIDs, each with its multiple of the capacity; None is no NVML
    integrated: bool = False
    exclusive: bool = False
    spills: bool = False  # it never throws, whatever the cap
    uuid: str = UUID

    def install(self, patch):
        """Answer for `torch.cuda` and `pynvml` in this process."""
        self.process = process = _Process(self)
        properties = SimpleNamespace(
            name=self.model,
            total_memory=self.capacity_bytes,
            uuid=self.uuid,
            major=8,
            minor=0,
            multi_processor_count=108,
            is_integrated=self.integrated,
        )
        replies = {
            "get_device_properties": lambda index: properties,
            "device_count": lambda: 1,
            "is_available": lambda: False,  # or a CUDA build's optimizers would call the absent driver
            "device": lambda index: process.watching(),
            "synchronize": lambda index: process.start(),
            "mem_get_info": lambda index: process.start() or (self.free_bytes(), self.capacity_bytes),
            "empty_cache": process.empty_cache,
            "memory_reserved": lambda index: process.allocator.reserved,
            "max_memory_reserved": lambda index: process.allocator.peak_reserved,
            "memory_allocated": lambda index: process.live_bytes,
            "memory_stats": lambda index: {
                "requested_bytes.all.current": process.live_bytes,
                "requested_bytes.all.peak": process.peak_bytes,
            },
            "reset_peak_memory_stats": lambda index: process.reset_peaks(),
            "get_per_process_memory_fraction": lambda index: process.fraction,
            "set_per_process_memory_fraction": lambda share, index: process.set_fraction(share),
        }
        for name, reply in replies.items():
            patch(torch.cuda, name, reply)
        patch(cuda, "clear_cublas_workspaces", process.workspaces.clear)
        for name, reply in self._nvml().items():
            patch(pynvml, name, reply)

    def free_bytes(self):
        return max(self.capacity_bytes - sum(self.holdings().values()), 0)

    def holdings(self):
        """Bytes by holder: a neighbour's name, or the id of a live process."""
        files = [path for path in self.folder.iterdir() if not path.suffix]
        return {
            path.name: int(path.read_text())
            for path in files
            if not path.name.isdigit() or psutil.pid_exists(int(path.name))
        }

    def hold(self, holder, size_bytes):
        draft = self.folder / f"{holder}.draft"
        draft.write_text(str(size_bytes))
        draft.replace(self.folder / str(holder))

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "process"}

    def __setstate__(self, state):
        """A worker gets the fake with its first job."""
        vars(self).update(state)
        if not isinstance(getattr(torch.cuda.empty_cache, "__self__", None), _Process):
            self.install(setattr)

    def _nvml(self):
        def start():
            if self.nvml_names is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
            self.process.nvml_users += 1

        def stop():
            self.process.nvml_users -= 1

        def handle(uuid):
            if uuid not in self.nvml_names:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return uuid

        def memory(uuid):
            if self.integrated:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            total = self.capacity_bytes * self.nvml_names[uuid]
            return SimpleNamespace(total=total, free=total - self.capacity_bytes + self.free_bytes())

        return {
            "nvmlInit": start,
            "nvmlShutdown": stop,
            "nvmlDeviceGetHandleByUUID": handle,
            "nvmlDeviceGetMemoryInfo": memory,
            "nvmlDeviceGetComputeMode": lambda _: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS * self.exclusive,
        }


class FakeCuda(cuda.Cuda):
    """The real class, but for where its tensors live."""

    def __init__(self, gpu):
        super().__init__(0)
        self.gpu, self.name = gpu, "cpu"

    def resident(self, tensors):
        return [tensor for tensor in tensors if self.gpu_process().has(tensor)]

    def measure(self, run, reading):
        for tensor in run.before:  # `model.to("cpu")` copies nothing that the fake could see
            self.gpu_process().book(tensor.untyped_storage())
        super().measure(run, reading)

    @staticmethod
    def gpu_process():
        return torch.cuda.empty_cache.__self__


class _Process:
    """One process's context and allocator."""

    def __init__(self, gpu):
        self.gpu, self.allocator = gpu, Allocator()
        self.has_context, self.fraction = False, 1.0
        self.live_bytes = self.peak_bytes = self.nvml_users = self._published = 0
        self._storages, self.workspaces = {}, []

    def start(self):
        if not self.has_context:
            if self.gpu.exclusive and self.gpu.holdings():
                raise RuntimeError(IN_USE)
            if self.gpu.free_bytes() < self.gpu.context_bytes:
                raise RuntimeError(NO_ROOM_FOR_A_CONTEXT)
            self.has_context = True
            self._publish()

    def set_fraction(self, share):
        if not isinstance(share, float) or not 0 <= share <= 1:
            raise TypeError(f"Invalid fraction: {share!r}")
        self.fraction = share

    @contextmanager
    def watching(self):
        with _Booking(self):
            yield

    def has(self, tensor):
        return tensor.untyped_storage()._cdata in self._storages

    def book(self, storage):
        if storage._cdata in self._storages or storage.device.type != "cpu":
            return
        self.start()
        size = storage.nbytes()
        room = self.gpu.free_bytes() + self._published - self.gpu.context_bytes
        cap = min(int(self.fraction * self.gpu.capacity_bytes), room)
        self.allocator.cap_bytes = None if self.gpu.spills else cap
        try:
            block = self.allocator.allocate(size)
        except OverCap:
            raise torch.OutOfMemoryError(out_of_memory_message(size)) from None
        finally:
            self._publish()
        key = storage._cdata
        self._storages[key] = weakref.ref(storage, lambda _: self._release(key)), block, size
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def take_workspaces(self):
        while len(self.workspaces) < 2:
            self.workspaces.append(torch.UntypedStorage(8320 * 1024))
            self.book(self.workspaces[-1])

    def empty_cache(self):
        for key, (storage, _, size) in list(self._storages.items()):
            if size and not storage().nbytes():  # `resize_` passes no dispatcher
                self._release(key)
        self.allocator.empty_cache()
        self._publish()

    def reset_peaks(self):
        self.peak_bytes, self.allocator.peak_reserved = self.live_bytes, self.allocator.reserved

    def _release(self, key):
        _, block, size = self._storages.pop(key)
        self.allocator.release(block)
        self.live_bytes -= size

    def _publish(self):
        held = self.has_context * self.gpu.context_bytes + self.allocator.reserved
        if held != self._published:
            self._published = held
            self.gpu.hold(os.getpid(), held)


class _Booking(TorchDispatchMode):
    """Books copies, and what is computed from booked tensors. The data function's are the host's."""

    def __init__(self, process):
        super().__init__()
        self.process = process

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        results = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default or any(map(self.process.has, inputs)):
            for tensor in tree_leaves(results):
                if type(tensor) is torch.Tensor:
                    self.process.book(tensor.untyped_storage())
            if op is torch.ops.aten.addmm.default and type(results) is torch.Tensor:
                self.process.take_workspaces()
        return results
