"""A CUDA GPU. Its budget bounds what the caching allocator reserves."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from hpo_batch._torch.compat import adopt_allocator_settings, allocator_settings, clear_cublas_workspaces
from hpo_batch._torch.cuda import has_context
from hpo_batch.device import context, mps
from hpo_batch.device.base import Device, Run, common_settings
from hpo_batch.device.cuda_dispatch import like_real_tensors
from hpo_batch.device.cuda_kernels import CudaKernels, has_fixed_segments
from hpo_batch.device.failures import classify, headline, refused_bytes
from hpo_batch.device.host import host_memory
from hpo_batch.device.nvml import read_gpu
from hpo_batch.device.trace_target import KernelMemory
from hpo_batch.device.unused_gpu import find_unused_gpu, require_kernels
from hpo_batch.errors import DeviceBusy, UsageError
from hpo_batch.records import Environment, Failure, Reading
from hpo_batch.units import GIB, MIB, format_bytes

# Budgets are whole multiples of this, so that a few MiB more or less free do not turn a hit into a miss.
_BUDGET_STEP = 64 * MIB
# NVML's total includes the driver's reserve. One this much larger is of a MIG slice's whole GPU.
_SAME_MEMORY = 1.25
# A segment can be this much larger than the request that the message shows, which is rounded too.
_SEGMENT_SLACK = 32 * MIB

# For each GPU on which a trial is held to its reservation, the fraction that the user had set.
_users_fractions: dict[int, float] = {}
# Reading or setting a GPU's fraction then makes it the current device, with a context.
_FRACTION_SETS_DEVICE = torch.__version__ < "2.10"


class Cuda(Device):
    has_cache = True

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}"
        self.caching = has_fixed_segments()
        self._allocator_settings = allocator_settings()
        self._others_bytes = self._others_tensor_bytes = 0

    @property
    def worker_bytes(self) -> int:
        return context.allowed_bytes(self._uuid, self._kernels.capability)

    def outside_bytes(self) -> int | None:
        return context.outside_bytes(self._uuid, self.index)

    def identity(self) -> str:
        return self._uuid.replace("/", "-")

    def environment(self) -> Environment:
        settings = common_settings() | {
            "cuda": str(torch.version.cuda),
            "cudnn_version": str(torch.backends.cudnn.version()),
            "allocator": self._allocator_settings,
            "cublas_workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""),
        }
        if torch.version.hip:  # where "cuda" is None, whatever the version
            settings["hip"] = torch.version.hip
        # Neither changes what a GPU needs, and both differ between nodes that should share rows.
        del settings["threads"], settings["default_device"]
        name, capacity_bytes = self._properties().name, self.capacity_bytes()
        return Environment(kind="cuda", device=name, capacity_bytes=capacity_bytes, settings=settings)

    def capacity_bytes(self) -> int:
        return int(self._properties().total_memory)

    def free_bytes(self) -> int:
        capacity_bytes = self.capacity_bytes()
        if self._is_integrated():
            return min(host_memory()[1], capacity_bytes)
        gpu = read_gpu(self._uuid)
        if gpu and gpu.free_bytes is not None and (gpu.total_bytes or 0) < capacity_bytes * _SAME_MEMORY:
            return min(gpu.free_bytes, capacity_bytes)
        try:
            return int(torch.cuda.mem_get_info(self.index)[0])  # the last resort, since it makes a context
        except RuntimeError as error:
            if classify(error) in (Failure.OUT_OF_MEMORY, Failure.BUSY):
                return 0
            raise

    def default_budget(self, room_bytes: int) -> int:
        # To fill memory that the host shares would exhaust the host.
        return _rounded(room_bytes // 2 if self._is_integrated() else room_bytes)

    def usable_budget(self, budget_bytes: int, room_bytes: int) -> int:
        if budget_bytes > self.capacity_bytes():
            raise UsageError(
                f"The budget of {format_bytes(budget_bytes)} is more than the {self._properties().name} has "
                f"({format_bytes(self.capacity_bytes())}). Lower it, or use hb.estimate() for a larger GPU."
            )
        return min(budget_bytes, _rounded(room_bytes))  # the driver and the contexts take some

    def bytes_under_own_cap(self) -> float:
        cap_bytes = mps.client_limit_bytes(self.index, self._uuid) - self.worker_bytes
        if (fraction := _users_fractions.get(self.index, self._fraction())) < 1:
            cap_bytes = min(cap_bytes, int(fraction * self.capacity_bytes()))
        return cap_bytes - torch.cuda.memory_reserved(self.index)

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.index)

    def is_crowded(self, room_bytes: int) -> bool:
        capacity_bytes = self.capacity_bytes()
        if self._is_integrated():
            return room_bytes < capacity_bytes // 8
        return capacity_bytes - room_bytes > max(GIB, capacity_bytes // 10)

    def has_context(self) -> bool:
        return has_context(self.index)

    def resident_bytes(self) -> int:
        return self.worker_bytes + torch.cuda.memory_reserved(self.index) if self.has_context() else 0

    def allocation_count(self) -> int:
        stats = torch.cuda.memory_stats_as_nested_dict(self.index)
        return int(stats["allocation"]["all"]["allocated"]) if stats else 0

    def set_cap(self, size_bytes: int) -> None:
        users_fraction = _users_fractions.setdefault(self.index, self._fraction())
        self._set_fraction(min(size_bytes / self.capacity_bytes(), users_fraction))

    def lift_cap(self) -> None:
        if self.index in _users_fractions:
            self._set_fraction(_users_fractions.pop(self.index))

    def as_current(self) -> AbstractContextManager[object]:
        # An optimizer's step makes a context on the current device, wherever its parameters are.
        return torch.cuda.device(self.index)

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return str(storage.device) == self.name and storage.resizable()

    def may_move_shared_tensors(self) -> bool:
        threads = [thread for thread in threading.enumerate() if not thread.daemon]
        if threads != [threading.current_thread()]:
            return False
        if torch.cuda.get_allocator_backend() != "native":  # it cannot say whether there is a CUDA graph
            return False
        # A CUDA graph, which has a private pool, holds addresses.
        segments = torch.cuda.memory_snapshot() if torch.cuda.memory_reserved(self.index) else []
        return not any(any(segment["segment_pool_id"]) for segment in segments)

    def release_cache(self) -> None:
        if torch.cuda.memory_reserved(self.index):
            with self.as_current():  # else a new thread may make a context on the first GPU
                torch.cuda.empty_cache()

    def release_workspaces(self) -> None:
        if torch.cuda.memory_reserved(self.index) and self.may_move_shared_tensors():
            clear_cublas_workspaces()
        self.release_cache()

    def stranded_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self._in_use():
            context.note_use(self._uuid, self.index, runs_kernels=False)
            # Before Ampere, autocast finds this out once with a tensor, which only a first trace would show.
            torch.cuda.is_bf16_supported()
            with like_real_tensors(torch.device(self.name).type):
                yield

    def kernel_memory(
        self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory
    ) -> None:
        self._kernels.record(op, args, results, memory)

    @contextmanager
    def enforce(self, allowed_bytes: int, *, own_process: bool) -> Iterator[None]:
        with self._in_use(), ExitStack() as stack:
            context.note_use(self._uuid, self.index, runs_kernels=True)
            self.release_cache()
            self._others_bytes = torch.cuda.memory_reserved(self.index)
            self._others_tensor_bytes = self._tensor_bytes("current")
            if own_process:
                adopt_allocator_settings(self._allocator_settings)
            else:
                stack.callback(self._set_fraction, self._fraction())
                stack.callback(self.release_workspaces)
            cap_bytes = self._others_bytes + allowed_bytes
            # Torch rounds the product down.
            self._set_fraction(min((cap_bytes + 0.5) / self.capacity_bytes(), 1.0))
            try:
                yield
            except Exception as error:
                self._raise_if_not_ours(error, cap_bytes)
                raise

    @contextmanager
    def measure(self, run: Run, reading: Reading) -> Iterator[Callable[[], None]]:
        tensor_peaks: list[int] = []

        def read() -> None:
            # In the caller's process, tensors can also fill gaps in segments that were there before.
            tensor_peaks.append(self._tensor_bytes("peak") - self._others_tensor_bytes)
            reserved_bytes = torch.cuda.max_memory_reserved(self.index) - self._others_bytes
            reading.peak_bytes = max(reading.peak_bytes, reserved_bytes, tensor_peaks[-1])

        def end_step() -> None:
            torch.cuda.synchronize(self.index)  # errors are asynchronous
            read()
            if len(tensor_peaks) == 1:
                torch.cuda.reset_peak_memory_stats(self.index)

        torch.cuda.reset_peak_memory_stats(self.index)
        try:
            yield end_step
        finally:
            read()
        if not reading.peak_bytes:
            raise UsageError(f"The step allocated nothing on {self.name}. Does it move its model elsewhere?")
        # The first step tries out cuDNN's plans in whatever room there is, so its tensors mislead.
        reading.tensor_bytes = max(reading.tensor_bytes, tensor_peaks[-1], 1)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Make the context, which fake tensors need too. Failing to says nothing about the model."""
        if self.index >= torch.cuda.device_count() or self._read_uuid() != self._uuid:
            raise UsageError(
                f"{self.name} is another GPU in a new process. CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER "
                "was changed after CUDA had started: set it before torch is imported."
            )
        require_kernels(self._properties().name, self._kernels.capability)
        with ExitStack() as stack:
            try:
                stack.enter_context(torch.cuda.device(self.index))
                torch.cuda.synchronize(self.index)
            except RuntimeError as error:
                if classify(error) not in (Failure.OUT_OF_MEMORY, Failure.BUSY):
                    raise
                message = f"{self.name} is busy: no worker can start on it."
                if (gpu := read_gpu(self._uuid)) and gpu.exclusive:
                    message += ' It admits one process at a time: pass isolation="inline".'
                raise DeviceBusy(f"{message} ({headline(error)})") from error
            yield

    def _raise_if_not_ours(self, error: Exception, cap_bytes: int) -> None:
        """Only a refusal by our own cap, or with all of our budget at hand, is a fact about the model."""
        kind = classify(error)
        if kind is Failure.HOST_MEMORY:
            raise DeviceBusy("The host, not the GPU, ran out of memory.") from error
        if kind is Failure.BUSY:
            raise DeviceBusy(f"{self.name} is in use.") from error
        if kind not in (Failure.OUT_OF_MEMORY, Failure.AMBIGUOUS):
            return
        reserved_bytes = torch.cuda.memory_reserved(self.index)
        is_short = self.free_bytes() + reserved_bytes < cap_bytes
        if wanted_bytes := refused_bytes(error):
            most_bytes = torch.cuda.max_memory_reserved(self.index) + wanted_bytes + _SEGMENT_SLACK
            # A neighbour may have left since.
            is_short = (is_short and reserved_bytes + wanted_bytes <= cap_bytes) or most_bytes < cap_bytes
        if is_short:
            message = (
                f"{self.name} is busy: it was full when the probe held only {format_bytes(reserved_bytes)}."
            )
            if mps.is_in_use():
                message += (
                    f" If the MPS daemon limits each client's memory, set {mps.LIMIT_VARIABLE} to that."
                )
            raise DeviceBusy(message) from error

    def _tensor_bytes(self, when: str) -> int:
        """As requested, which is what a trace shows. Only the native allocator counts that."""
        stats = torch.cuda.memory_stats(self.index)
        return int(stats.get(f"requested_bytes.all.{when}") or stats.get(f"allocated_bytes.all.{when}", 0))

    @cached_property
    def _kernels(self) -> CudaKernels:
        return CudaKernels.of_device(self.index)

    @cached_property
    def _uuid(self) -> str:
        """Read by the caller, and carried to the worker."""
        return self._read_uuid()

    def _read_uuid(self) -> str:
        # For a MIG slice, some drivers give the whole GPU's.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[self.index :][:1]
        is_slice = visible and visible[0].startswith("MIG-")
        return visible[0] if is_slice else str(self._properties().uuid)

    def _fraction(self) -> float:
        if _FRACTION_SETS_DEVICE and not self.has_context():
            return 1.0
        with torch.cuda.device(self.index if _FRACTION_SETS_DEVICE else -1):
            return min(float(torch.cuda.get_per_process_memory_fraction(self.index)), 1.0)

    def _set_fraction(self, fraction: float) -> None:
        with torch.cuda.device(self.index if _FRACTION_SETS_DEVICE else -1):
            torch.cuda.set_per_process_memory_fraction(fraction, self.index)

    def _is_integrated(self) -> bool:
        return bool(getattr(self._properties(), "is_integrated", False))

    def _properties(self) -> Any:
        try:
            return torch.cuda.get_device_properties(self.index)
        except RuntimeError as error:
            # torch counts GPUs through NVML, so it counts those of a driver that it cannot use.
            if not torch.cuda.is_available() and (unused := find_unused_gpu()):
                raise UsageError(f"{self.name} is not available. {unused.found} {unused.fix}") from error
            raise


def _rounded(room_bytes: int) -> int:
    return max(room_bytes, 0) // _BUDGET_STEP * _BUDGET_STEP
