"""A prober's settings, and the set-up and clean-up around each of its calls."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.locks import DeviceLock, turn_wait_s
from hpo_batch.device.select import open_device
from hpo_batch.errors import InvalidWorkload
from hpo_batch.probe.allowance import Allowance, Squeezed, patiently
from hpo_batch.probe.executor import BASE_SIZE, Executor, TraceMemo, require_workload
from hpo_batch.probe.probe import Inquiry
from hpo_batch.probe.search import SearchResult
from hpo_batch.records import Origin
from hpo_batch.store.cache import ProbeCache
from hpo_batch.units import Budget
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.loop import Task
from hpo_batch.workload.workload import Workload

_LONGEST_WAIT_FOR_MEMORY_S = 60

Answer = TypeVar("Answer")


@dataclass(frozen=True, kw_only=True)
class Settings:
    ledger: ProbeCache
    device_name: str | int | torch.device | None
    budget: Budget | None
    margin: float
    inline: bool
    timeout_s: float
    memo: TraceMemo | None = None

    @property
    def memory_wait_s(self) -> float:
        return min(self.timeout_s, _LONGEST_WAIT_FOR_MEMORY_S)

    def device(self) -> Device:
        """Found for each call, since a pickled prober may wake up on another node."""
        return open_device(self.device_name)


def inquire(settings: Settings, work: Workload, origin: Origin, ask: Callable[[Inquiry], Answer]) -> Answer:
    """Put a question to a new inquiry, and again for a while if only a crowded device refuses it."""
    require_workload(work)
    with suppress(Squeezed):  # the first try stays outside the retrying, whose frames clutter a traceback
        return _inquire_once(settings, work, origin, ask)
    return patiently(settings.memory_wait_s, Squeezed)(lambda: _inquire_once(settings, work, origin, ask))


def _inquire_once(
    settings: Settings, work: Workload, origin: Origin, ask: Callable[[Inquiry], Answer]
) -> Answer:
    started, device = time.perf_counter(), settings.device()
    seat = DeviceLock(device)
    seat.release()
    # On a card even a trace takes memory, and another probe would skew what is free.
    with seat.turn(turn_wait_s(settings.timeout_s)) if device.worker_bytes else nullcontext():
        allowance = Allowance(device, seat, work, settings.budget, settings.margin, settings.memory_wait_s)
        with Executor(
            work, device, inline=settings.inline, timeout_s=settings.timeout_s, memo=settings.memo
        ) as executor:
            inquiry = Inquiry(executor, device, seat, allowance, settings.ledger, settings.timeout_s)
            try:
                return ask(inquiry)
            finally:
                inquiry.close(origin, time.perf_counter() - started)


def find_within_data(inquiry: Inquiry, task: Task, up_to: int, *, is_required: bool) -> SearchResult:
    """A data function that runs out of samples lowers the ceiling, unless the user asked for that size."""
    while True:
        try:
            return inquiry.find(task, up_to)
        except ShortBatch as short:
            if is_required or not 0 < short.available < up_to:
                raise InvalidWorkload(
                    f"data returns only {short.available} samples when it is asked for more, so a batch of "
                    f"{up_to} cannot be run. Let it repeat its samples, or pass a Dataset."
                ) from None
            up_to = short.available


def find_eval_batch(inquiry: Inquiry, work: Workload, training: SearchResult, up_to: int) -> int | None:
    if work.evaluate is None:
        return None
    if not training.max_batch:
        return 0  # evaluation is sized beside the state that an update leaves
    task = Task("eval", min(BASE_SIZE, training.max_batch))
    return find_within_data(inquiry, task, up_to, is_required=False).max_batch
