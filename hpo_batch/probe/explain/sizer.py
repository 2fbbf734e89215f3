"""Predict one workload's limit, and its memory at one size, on the device here or a GPU of the catalogue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from hpo_batch import defaults
from hpo_batch.device.emulation.gpu import EmulatedGpu
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.formatting import short_device
from hpo_batch.memory.allocator import peak_live, replay
from hpo_batch.memory.epochs import fits_epochs, sizes_near
from hpo_batch.memory.gpus import Gpu
from hpo_batch.probe.estimate import Predictor, budget_on
from hpo_batch.probe.executor import Executor, TraceMemo, open_executor
from hpo_batch.probe.prober import Prober
from hpo_batch.probe.search import AIM
from hpo_batch.workload.tasks import Task
from hpo_batch.workload.workload import Workload


class Answer(NamedTuple):
    """The largest batch, and the bytes at the size that was asked about."""

    max_batch: int
    size_bytes: int
    fits: bool


class Sizer:
    """Traces a workload on one device, under one budget.

    Args:
        name: The device's, for people.
        capability: The GPU's; None for the CPU.
        caps: Given these, the limit is the one that a probe would reach, which replays epochs under each.
    """

    def __init__(
        self,
        executor: Executor,
        target: TraceTarget,
        name: str,
        allowed_bytes: int,
        batch_size: int,
        *,
        capability: tuple[int, int] | None,
        caps: Sequence[int] = (),
    ) -> None:
        self.executor, self.name, self.allowed_bytes = executor, name, allowed_bytes
        self.capability = capability
        self.up_to = max(executor.default_up_to, batch_size)
        self._caching, self._caps = target.caching, caps
        self._predictor = Predictor(executor, target, allowed_bytes, self.up_to)

    @property
    def caveats(self) -> list[str]:
        return self._predictor.caveats

    def size(self, task: Task, size: int) -> Answer:
        """A split's limit is that of its micro-batches."""
        up_to = task.loader_batch_size if task.mode == "split" else self.up_to
        self._predictor.up_to = up_to
        found = self._predictor.predict(task, at=size)
        if task.mode != "split":
            self.up_to = self._predictor.up_to  # it falls if the data runs out
        size_bytes = found.reserved_bytes(size, self.allowed_bytes)
        most = found.max_batch
        if self._caps and most < self._predictor.round_down(self._predictor.up_to):
            aimed = self._predictor.round_down(found.curve.largest(int(self.allowed_bytes * AIM), most))
            most = self._lowered_for_epochs(task, aimed or most)
        if size_bytes <= self.allowed_bytes:
            return Answer(max(most, size), size_bytes, True)
        return Answer(min(most, self._predictor.round_down(size - 1)), size_bytes, False)

    def fits(self, size: int) -> bool:
        """With no search for the limit. A step that raises here does not fit."""
        trace = self.executor.trace(Task(), size)
        if trace.error or self.live_bytes(size) > self.allowed_bytes:
            return False
        return not self._caching or replay(trace.needed_events, self.allowed_bytes) is not None

    def live_bytes(self, size: int) -> int:
        return peak_live(self.executor.trace(Task(), size).needed_events)

    def _lowered_for_epochs(self, task: Task, size: int) -> int:
        if not size or (steps := self.executor.traced_steps(task, size)) is None:
            return size
        nearby = filter(None, sizes_near(size, self.executor.work.multiple_of))
        return next((count for count in nearby if fits_epochs(steps, count, caps=self._caps)), size)


@contextmanager
def open_sizer(
    work: Workload,
    batch_size: int,
    gpu: Gpu | None,
    budget: float | str | None,
    memo: TraceMemo | None = None,
) -> Iterator[Sizer]:
    """On a GPU of the catalogue or, without one, on the device that a prober would take."""
    if gpu:
        target, allowed_bytes = EmulatedGpu(gpu), budget_on(gpu, budget, work)
        with open_executor(work, target, inline=False, timeout_s=defaults.TIMEOUT_S, memo=memo) as executor:
            yield Sizer(executor, target, gpu.name, allowed_bytes, batch_size, capability=gpu.capability)
        return
    with Prober(budget=budget)._open(work, memo) as probe:
        is_gpu = probe.environment.kind == "cuda"
        yield Sizer(
            probe.executor,
            probe.device,
            short_device(probe.environment.device) if is_gpu else "CPU",
            probe.budget.allowed_bytes,
            batch_size,
            capability=torch.cuda.get_device_capability(probe.device.name) if is_gpu else None,
            caps=probe.budget.caps(),
        )
