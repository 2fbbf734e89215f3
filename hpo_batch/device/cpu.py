"""The CPU as a real back end. Its budget bounds the step's tensors."""

import gc
import platform
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import psutil
import torch

from hpo_batch._torch_compat import TorchDispatchMode, cpu_allocations
from hpo_batch.device.base import Device, Reading, Run, common_settings
from hpo_batch.device.cpu_kernels import kernel_memory
from hpo_batch.device.failures import Failure, OverBudget, classify
from hpo_batch.device.host import host_memory
from hpo_batch.device.storages import storage_bytes, storages_of, tensors_in
from hpo_batch.device.trace_target import KernelMemory
from hpo_batch.errors import DeviceBusy
from hpo_batch.records import Environment
from hpo_batch.units import GIB, MIB, format_bytes

# An attempt that is a little over its budget runs on: a whole measurement corrects the curve.
_STOP_AT = 1.25
_BUDGET_BITS = 5


class Cpu(Device):
    name = "cpu"
    caching = False
    scratch_in_signature = True
    worker_bytes = 0

    def identity(self) -> str:
        return "cpu"

    def environment(self) -> Environment:
        kernels = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        settings = common_settings() | {"kernels": kernels}
        return Environment(kind="cpu", device="cpu", capacity_bytes=0, settings=settings)

    def capacity_bytes(self) -> int:
        return host_memory()[0]

    def free_bytes(self) -> int:
        return host_memory()[1]

    def default_budget(self, room_bytes: int) -> int:
        # Coarse, so that the host's ebb and flow does not turn every hit into a miss.
        dropped = max((room_bytes // 2).bit_length() - _BUDGET_BITS, 0)
        return room_bytes // 2 >> dropped << dropped

    def held_bytes(self) -> int:
        tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
        return storage_bytes(tensor for tensor in tensors if tensor.is_cpu)

    def is_crowded(self, room_bytes: int) -> bool:
        return room_bytes < self.capacity_bytes() // 8

    def resident(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return []

    def release_cache(self) -> None:
        """The CPU allocator keeps no cache."""

    def kernel_memory(
        self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory
    ) -> None:
        kernel_memory(op, args, results, memory)

    @contextmanager
    def enforce(self, allowed_bytes: int, *, own_process: bool) -> Iterator[None]:
        free_bytes = self.free_bytes()
        if own_process:
            slack_bytes = 2 * GIB + 32 * MIB * torch.get_num_threads()
            _limit_growth(min(3 * allowed_bytes, free_bytes) + slack_bytes)
        try:
            yield
        except Exception as error:
            if classify(error) is Failure.HOST_MEMORY and free_bytes < allowed_bytes:
                raise DeviceBusy(f"The host has only {format_bytes(free_bytes)} available.") from error
            raise

    def measure(self, run: Run, reading: Reading) -> None:
        counter = _Counter(run)
        changes: list[int] = []
        try:
            with cpu_allocations() as changes:
                for index, step in enumerate(run.steps):
                    # A dispatch mode slows a step and keeps the compiler out, so only the first has one.
                    with counter if index == 0 and not run.compiled else nullcontext():
                        step()
        finally:
            reading.peak_bytes = counter.live_bytes
        reading.peak_bytes = reading.tensor_bytes = counter.older_bytes + max(accumulate(changes, initial=0))


class _Counter(TorchDispatchMode):
    """Finds the storages that the profiler cannot know of, and stops a step that is far over its budget."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.stop_bytes = run.allowed_bytes * _STOP_AT
        self.known: dict[int, object] = dict(storages_of(run.on_host))
        self.live_bytes = 0
        self.older_bytes = self._note(run.before)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = list(tensors_in([args, *(kwargs or {}).values()]))
        new_bytes = self._note(inputs)
        # What `torch.tensor` lifts was allocated under the profiler, unless NumPy owns it.
        if op is not torch.ops.aten.lift_fresh.default or not inputs[0].untyped_storage().resizable():
            self.older_bytes += new_bytes
        results = op(*args, **(kwargs or {}))
        self._note(tensors_in([results]))
        if self.live_bytes > self.stop_bytes:
            raise OverBudget
        return results

    def _note(self, tensors: Iterable[torch.Tensor]) -> int:
        added = 0
        for key, storage in storages_of(tensor for tensor in tensors if tensor.is_cpu).items():
            if key not in self.known:
                size = storage.nbytes()
                self.known[key] = weakref.ref(storage, self._forgetter(key, size))
                self.live_bytes += size
                added += size
        return added

    def _forgetter(self, key: int, size: int) -> Callable[[object], None]:
        def forget(_: object) -> None:
            del self.known[key]
            self.live_bytes -= size

        return forget


def _limit_growth(extra_bytes: int) -> None:
    """Guard the host against one huge allocation, which the counter would see only afterwards."""
    if sys.platform == "linux":
        import resource

        wanted = psutil.Process().memory_info().data + extra_bytes
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft < 0 else min(wanted, soft), hard))
