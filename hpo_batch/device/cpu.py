"""The CPU as a real back end. Its budget bounds the step's tensors."""

import gc
import math
import platform
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import psutil
import torch

from hpo_batch._torch.compat import TorchDispatchMode, cpu_allocations, storage_id, without_modes
from hpo_batch._torch.distributed import watching_resizes
from hpo_batch.device.base import Device, Run, common_settings
from hpo_batch.device.cpu_kernels import kernel_memory
from hpo_batch.device.failures import OverBudget, classify
from hpo_batch.device.host import host_memory
from hpo_batch.device.storages import storage_bytes, storages_of, tensors_in
from hpo_batch.device.trace_target import KernelMemory
from hpo_batch.errors import DeviceBusy, WorkerLost
from hpo_batch.patching import patched, patched_in_this_thread
from hpo_batch.records import Environment, Failure, Reading
from hpo_batch.units import GIB, MIB, format_bytes

# An attempt that is a little over its budget runs on: a whole measurement corrects the curve.
_STOP_AT = 1.25
_BUDGET_BITS = 5
# A worker may grow by this many budgets, and by the slack that libraries and their threads take.
_MOST_GROWTH = 3
_SLACK_BYTES = 2 * GIB
_SLACK_BYTES_PER_THREAD = 32 * MIB


class Cpu(Device):
    name = "cpu"
    caching = False
    scratch_in_signature = True
    has_cache = False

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

    def tracing(self) -> AbstractContextManager[object]:
        return _without_cuda()

    def kernel_memory(
        self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory
    ) -> None:
        kernel_memory(op, args, results, memory)

    @contextmanager
    def enforce(self, allowed_bytes: int, *, own_process: bool) -> Iterator[None]:
        free_bytes = self.free_bytes()
        slack_bytes = _SLACK_BYTES + _SLACK_BYTES_PER_THREAD * torch.get_num_threads()
        growth_bytes = min(_MOST_GROWTH * allowed_bytes, free_bytes) + slack_bytes
        ulimit_bytes = _bytes_under_ulimit()
        if own_process and growth_bytes < ulimit_bytes:
            _limit_growth(growth_bytes)
        try:
            with _without_cuda():
                yield
        except Exception as error:
            kind = classify(error)
            if kind is Failure.HOST_MEMORY and free_bytes < allowed_bytes:
                raise DeviceBusy(f"The host has only {format_bytes(free_bytes)} available.") from error
            if kind in (Failure.HOST_MEMORY, Failure.AMBIGUOUS) and ulimit_bytes < growth_bytes:
                left = format_bytes(ulimit_bytes)
                raise WorkerLost(f"The process's ulimit leaves it only {left}. Raise that limit.") from error
            raise

    @contextmanager
    def measure(self, run: Run, reading: Reading) -> Iterator[Callable[[], None]]:
        counter = _Counter(run)
        changes: list[int] = []
        try:
            with cpu_allocations() as changes, ExitStack() as first_step:
                # A dispatch mode slows a step and keeps the compiler out, so only the first has one.
                if not run.compiled:
                    first_step.enter_context(counter.outside_backward())
                yield first_step.close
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
        self._sizes: dict[int, int] = {}
        self.older_bytes = self._note(run.before)
        self._leaves = weakref.WeakValueDictionary({id(t): t for t in run.before if t.is_leaf})

    @contextmanager
    def outside_backward(self) -> Iterator[None]:
        """Under any dispatch mode, torch takes heavier formulas for some gradients (top-k's, gather's)."""

        def unwatched(differentiate: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                with without_modes():
                    gradients = differentiate(*args, **kwargs)
                    self._note(tensors_in([gradients, *(leaf.grad for leaf in self._leaves.values())]))
                return gradients

            return run

        with (
            patched(torch.autograd, "backward", unwatched(torch.autograd.backward)),
            patched(torch.autograd, "grad", unwatched(torch.autograd.grad)),
            watching_resizes(self._resized),
            self,
        ):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = list(tensors_in([args, *(kwargs or {}).values()]))
        self._leaves.update({id(t): t for t in inputs if t.requires_grad and t.is_leaf})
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
                size = self._sizes[key] = storage.nbytes()
                self.known[key] = weakref.ref(storage, partial(self._forget, key))
                self.live_bytes += size
                added += size
        return added

    def _resized(self, storage: torch.UntypedStorage) -> None:
        if (key := storage_id(storage)) in self._sizes:
            self.live_bytes += storage.nbytes() - self._sizes[key]
            self._sizes[key] = storage.nbytes()

    def _forget(self, key: int, _: object) -> None:
        del self.known[key]
        self.live_bytes -= self._sizes.pop(key)


def _without_cuda() -> AbstractContextManager[object]:
    """Where CUDA is available, an optimizer's step asks it about graph capture, which makes a context."""
    return patched_in_this_thread(torch.cuda, "is_available", lambda: False)


def _bytes_under_ulimit() -> float:
    """How much this process may still grow under `ulimit -d` and `ulimit -v`."""
    if sys.platform != "linux":
        return math.inf
    process = psutil.Process()
    used = {psutil.RLIMIT_DATA: process.memory_info().data, psutil.RLIMIT_AS: process.memory_info().vms}
    limits = {kind: process.rlimit(kind)[0] for kind in used}
    return min((limit - used[kind] for kind, limit in limits.items() if limit >= 0), default=math.inf)


def _limit_growth(extra_bytes: int) -> None:
    """Guard the host against one huge allocation, which the counter would see only afterwards."""
    if sys.platform == "linux":
        process = psutil.Process()
        hard = process.rlimit(psutil.RLIMIT_DATA)[1]
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + extra_bytes, hard))
