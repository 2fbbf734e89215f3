"""The prober: where to probe, under what budget, and where to remember."""

import gc
import numbers
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch

from hpo_batch import defaults
from hpo_batch.device.base import Device
from hpo_batch.device.budget import DeviceBudget, tries
from hpo_batch.device.locks import DeviceLock, turn_wait_s
from hpo_batch.device.select import open_device
from hpo_batch.errors import DeviceBusy, UsageError
from hpo_batch.probe import planner
from hpo_batch.probe.decision import Decision, Request
from hpo_batch.probe.executor import TraceMemo, open_executor, require_workload
from hpo_batch.probe.probe import Probe
from hpo_batch.probe.task_search import TaskSearch
from hpo_batch.records import Limit, Origin
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.store import Store
from hpo_batch.units import format_bytes, parse_budget, positive_int
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.tasks import Task
from hpo_batch.workload.workload import Workload

_NOBODY = Origin()


class Prober:
    """Finds a workload's largest safe batch. It is cheap to make, pickles, and can be shared by threads.

    Args:
        store: A URL, a path or a ``Store``; else ``$HPO_BATCH_STORE``; else SQLite in the cache folder.
        device: Else ``$HPO_BATCH_DEVICE``; else the current GPU; else ``"cpu"``.
        budget: Bytes, ``"12GiB"``, or ``"80%"`` of the capacity; else ``$HPO_BATCH_BUDGET``; else what is
            free on the GPU, or half of the host's available memory.
        margin: The share of the budget that is left unused.
        isolation: ``"process"`` runs steps in a throwaway process. ``"inline"`` probes a copy in this one.
        timeout: Seconds for one attempt in a process.
    """

    def __init__(
        self,
        *,
        store: str | os.PathLike[str] | Store | None = None,
        device: str | int | torch.device | None = None,
        budget: float | str | None = None,
        margin: float = defaults.MARGIN,
        isolation: Literal["process", "inline"] = "process",
        timeout: float = defaults.TIMEOUT_S,
    ) -> None:
        if not (_is_number(margin) and 0 <= margin < 1):
            raise UsageError(
                f"margin is a share of the budget, from 0 to below 1 (0.05 is 5%), not {margin!r}."
            )
        if isolation not in ("process", "inline"):
            raise UsageError(f'isolation must be "process" or "inline", not {isolation!r}.')
        if not (_is_number(timeout) and timeout > 0):
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        source = "budget"
        if budget is None:
            source, budget = "HPO_BATCH_BUDGET", os.environ.get("HPO_BATCH_BUDGET") or None
        self._store = Store(store)
        self._budget = None if budget is None else parse_budget(budget, source)
        self._device_name, self._margin, self._timeout_s = device, float(margin), float(timeout)
        self._inline = isolation == "inline"
        self._arguments = {"budget": budget, "margin": margin, "isolation": isolation, "timeout": timeout}
        if device is not None:
            self._open_device()  # an absent GPU is an error now, not in the first trial

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments | {"store": self._store, "device": self._device_name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state["_settings"].arguments() if "_settings" in state else state)
        # The device is looked for when it is used, since a study may be read on a node that has none.
        device = arguments.pop("device")
        Prober.__init__(self, **arguments)
        self._device_name = device

    @property
    def device(self) -> torch.device:
        """The device that is probed. Train on this one."""
        return torch.device(self._open_device().name)

    def probe(self, work: Workload, up_to: int | None = None) -> Limit:
        """The largest batch size, at most ``up_to``, that is safe by measurement.

        Args:
            up_to: By default the data set's length, and at most 65,536.

        Raises:
            WorkloadError: The workload is at fault, whatever the size.
            DeviceBusy: Others held the memory for longer than we wait.
        """
        return self._probe(work, up_to, _NOBODY)

    # The verbs below are for the rest of the package. The underscore keeps them from being public.

    def _probe(self, work: Workload, up_to: int | None, origin: Origin) -> Limit:
        request = Request(up_to=None if up_to is None else positive_int(up_to, "up_to"))
        return self._decide(work, request, origin).limit

    def _decide(
        self, work: Workload, request: Request, origin: Origin = _NOBODY, memo: TraceMemo | None = None
    ) -> Decision:
        """Answer a request, save what was learned, and reserve the memory for a plan."""
        require_workload(work)
        planner.check_request(work, request)
        for _ in tries(self._timeout_s):
            started, limit = time.perf_counter(), None
            with self._open(work, memo) as probe:
                try:
                    decision = planner.decide(probe, work, request)
                    is_final = decision.micro_batch_size or decision.limit.bound == "kernel"
                    if is_final or not probe.budget.is_refused_by_others(decision.need_bytes):
                        if decision.plan:
                            probe.reserve(decision.peak_bytes)
                        limit = decision.limit
                        return decision
                finally:
                    probe.close(origin, limit, time.perf_counter() - started)
        need, left = format_bytes(decision.need_bytes), format_bytes(decision.limit.budget_bytes)
        raise DeviceBusy(f"{self.device} is busy: this needs {need}, and others leave {left}.")

    def _forecast(self, work: Workload, up_to: int) -> int:
        """The largest size up to `up_to` that is predicted to fit. No real step is run."""
        require_workload(work)
        try:
            with self._open(work, None) as probe:
                # What a busy GPU refuses must not steer the sampler.
                return up_to if probe.budget.is_squeezed else TaskSearch(probe, Task()).forecast(up_to)
        except ShortBatch:
            return up_to  # the check that follows says what is wrong

    def _record_late_oom(self, decision: Decision, origin: Origin) -> bool:
        """Keep the store from giving this answer again, unless others on the device may be the cause."""
        self._release()
        device = self._open_device()
        room_bytes = device.free_bytes()
        is_crowded_out = device.is_crowded(room_bytes) and room_bytes < decision.limit.budget_bytes
        if decision.late_oom is None or is_crowded_out:
            return False
        ProbeCache(self._store).save(replace(decision.late_oom, origin=origin))
        return True

    def _release(self) -> None:
        """Drop this thread's reservation and empty the cache."""
        device = self._open_device()
        DeviceLock(device).release()
        device.release_cache()

    def _held_bytes(self, expected_bytes: int | None = None) -> int:
        """The live tensors on the device. Garbage is collected only if there are more than expected."""
        device = self._open_device()
        if expected_bytes is not None and (size_bytes := device.held_bytes()) <= expected_bytes:
            return size_bytes
        gc.collect()
        return device.held_bytes()

    @contextmanager
    def _open(self, work: Workload, memo: TraceMemo | None) -> Iterator[Probe]:
        """Pack the workload, take our turn on the device, and see how much of it we may use."""
        device = self._open_device()
        lock = DeviceLock(device)
        lock.release()
        with (
            open_executor(
                work, device, inline=self._inline, timeout_s=self._timeout_s, memo=memo
            ) as executor,
            # On a GPU even a trace takes memory, and another probe would skew what is free.
            lock.turn(turn_wait_s(self._timeout_s)) if device.worker_bytes else nullcontext(),
        ):
            budget = DeviceBudget(
                device, lock, executor.writer.held_on(device), self._timeout_s, self._inline
            )
            budget.measure(self._budget, self._margin)
            try:
                yield Probe(executor, budget, ProbeCache(self._store))
            finally:
                executor.vacate(device)

    def _open_device(self) -> Device:
        """Found for each call, since a pickled prober may wake up on another node."""
        return open_device(self._device_name)


def checked_prober(prober: object) -> Prober:
    if prober is None:
        return Prober()
    if not isinstance(prober, Prober):
        raise UsageError(f"prober must be a hb.Prober(...) or None, not a {type(prober).__name__}.")
    return prober


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
