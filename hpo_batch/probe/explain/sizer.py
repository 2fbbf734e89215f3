"""Predict one workload's limit, and its memory at one size, on the device here or a GPU of the catalogue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from hpo_batch import defaults
from hpo_batch.device.emulation.gpu import EmulatedGpu
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.formatting import short_device
from hpo_batch.memory.allocator import peak_live, replay
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import caps_for, fits_epochs, sizes_near
from hpo_batch.memory.gpus import CONTEXT_BYTES, Gpu
from hpo_batch.probe.decision import Request
from hpo_batch.probe.estimate import Predictor, budget_on
from hpo_batch.probe.executor import Executor, TraceMemo, open_executor
from hpo_batch.probe.prober import Prober, place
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
        caps: A limit is the one that a probe would reach, which replays epochs under each of these.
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
        caps: Sequence[int],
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
        if size_bytes <= self.allowed_bytes and not self._passes_an_epoch(task, size):
            size_bytes = self.allowed_bytes + 1
        most = found.max_batch
        if most < self._predictor.round_down(self._predictor.up_to):
            aimed = self._predictor.round_down(found.curve.largest(int(self.allowed_bytes * AIM), most))
            most = self._lowered_for_epochs(task, aimed or most, found.roomy)
        if size_bytes <= self.allowed_bytes:
            return Answer(max(most, size), size_bytes, True)
        return Answer(min(most, self._predictor.round_down(size - 1)), size_bytes, False)

    def fits(self, size: int) -> bool:
        """With no search for the limit. A step that raises here does not fit."""
        trace = self.executor.trace(Task(), size)
        if trace.error or peak_live(trace.needed_events) > self.allowed_bytes:
            return False
        is_served = not self._caching or replay(trace.needed_events, self.allowed_bytes) is not None
        return is_served and self._passes_an_epoch(Task(), size)

    def _passes_an_epoch(self, task: Task, size: int) -> bool:
        """As a real attempt runs it. The replay would insist on workspaces that cuDNN can do without."""
        steps = None if self.executor.base(task).optional else self.executor.traced_steps(task, size)
        return steps is None or fits_epochs(steps, size, caps=[self.allowed_bytes])

    def _lowered_for_epochs(self, task: Task, size: int, curve: Curve) -> int:
        if not size or (steps := self.executor.traced_steps(task, size)) is None:
            return size
        if len(curve.events) == len(steps.curve.events):
            steps = replace(steps, curve=curve)  # it was fitted near the limit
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
        caps = caps_for(allowed_bytes, defaults.MARGIN, CONTEXT_BYTES)
        with open_executor(work, target, inline=False, timeout_s=defaults.TIMEOUT_S, memo=memo) as executor:
            yield Sizer(
                executor, target, gpu.name, allowed_bytes, batch_size, capability=gpu.capability, caps=caps
            )
        return
    with Prober(budget=budget)._open(work, Request(), memo) as (executor, placement):
        here = place(executor, placement, Request())
        device = placement.device(here)
        environment = device.environment()
        is_gpu = environment.kind == "cuda"
        yield Sizer(
            executor,
            device,
            short_device(environment.device) if is_gpu else "CPU",
            here.allowed_bytes,
            batch_size,
            capability=torch.cuda.get_device_capability(device.name) if is_gpu else None,
            caps=here.caps(),
        )
