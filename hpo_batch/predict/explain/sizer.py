"""Predict one workload's limit, and its memory at one size, on the device here or a GPU of the catalogue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from hpo_batch import defaults
from hpo_batch.formatting import short_device
from hpo_batch.memory.gpus import Gpu
from hpo_batch.predict.emulation.gpu import EmulatedGpu
from hpo_batch.predict.estimate import budget_on, caps_on_any_gpu
from hpo_batch.predict.labels import LabellingRecorder
from hpo_batch.predict.predictor import Predictor
from hpo_batch.probe.prober import Prober
from hpo_batch.probe.request import Request
from hpo_batch.probe.worker import TraceMemo, Worker, open_worker
from hpo_batch.records import Candidate, Task
from hpo_batch.step.workload import Workload
from hpo_batch.trace.result import Trace


class SizeEstimate(NamedTuple):
    """The largest batch, and the bytes at the size that was asked about."""

    max_batch: int
    size_bytes: int
    fits: bool


class Sizer(Predictor):
    """Predicts on one device.

    Args:
        name: The device's, for people.
        capability: The GPU's; None for the CPU.
    """

    def __init__(
        self,
        worker: Worker,
        caps: Sequence[int],
        batch_size: int,
        name: str,
        capability: tuple[int, int] | None,
    ) -> None:
        super().__init__(worker, caps, max(worker.info.default_up_to, batch_size))
        self.name, self.capability = name, capability

    def labelled_trace(self, size: int) -> Trace:
        """Training's trace, with the module and the operation behind each allocation."""
        return self.worker.labelled_trace(Task(), size, LabellingRecorder)

    def size(self, task: Task, size: int) -> SizeEstimate:
        """A split's limit is that of its micro-batches."""
        most, memory = self.predict(task, at=size)
        need_bytes, multiple = memory.need(Candidate(size), self.allowed_bytes), self.worker.info.multiple_of
        if memory.fits(Candidate(size), self.allowed_bytes):
            return SizeEstimate(max(most, size), need_bytes, True)
        return SizeEstimate(
            min(most, (size - 1) // multiple * multiple), max(need_bytes, self.allowed_bytes + 1), False
        )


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
        caps = caps_on_any_gpu(budget_on(gpu, budget, work))
        with open_worker(
            work, EmulatedGpu(gpu), inline=False, timeout_s=defaults.TIMEOUT_S, memo=memo
        ) as worker:
            yield Sizer(worker, caps, batch_size, gpu.name, gpu.capability)
        return
    with Prober(budget=budget)._open(work, Request(), memo) as (worker, placement):
        here = placement.choose()
        worker.move_to(device := placement.device(here))
        if not here.has_cache:
            yield Sizer(worker, here.caps(), batch_size, "CPU", None)
            return
        name, capability = (
            short_device(device.environment().device),
            torch.cuda.get_device_capability(here.device),
        )
        yield Sizer(worker, here.caps(), batch_size, name, capability)
