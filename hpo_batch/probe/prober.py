"""The prober: where to probe, under what budget, and where to remember."""

import copy
import gc
import numbers
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch

from hpo_batch import defaults
from hpo_batch.decision import Decision
from hpo_batch.device.base import Device
from hpo_batch.device.select import AUTO, named_device, open_device, open_devices
from hpo_batch.errors import UsageError
from hpo_batch.probe import loop
from hpo_batch.probe.largest import Measurement, largest_input
from hpo_batch.probe.plan import Plan, plan_of
from hpo_batch.probe.request import Request
from hpo_batch.probe.series import Forecast
from hpo_batch.probe.tracing_worker import TraceMemo
from hpo_batch.probe.worker import Worker, open_worker, require_workload
from hpo_batch.records import Limit, Origin
from hpo_batch.rng import preserve_rng_state
from hpo_batch.scheduler import reservations
from hpo_batch.scheduler.placement import Placement
from hpo_batch.scheduler.rules import BudgetRules
from hpo_batch.speeds import Speeds
from hpo_batch.step.workload import Workload, only_predicts
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.store.store import Store
from hpo_batch.units import parse_budget, positive_int
from hpo_batch.worker.launch import stop_starting_early, warm_up_early

_NOBODY = Origin()


class Prober:
    """Finds a workload's largest safe batch. It is cheap to make, pickles, and can be shared by threads.

    To make one starts the workers' fork server in the background, so do that before you load your data.

    Args:
        store: A URL, a path or a ``Store``; else ``$HPO_BATCH_STORE``; else SQLite in the cache folder.
        device: Else ``$HPO_BATCH_DEVICE``; else the current GPU; else ``"cpu"``. With ``"auto"``, each
            trial gets a visible GPU that has room for it, as ``plan.device``, and is held to its share.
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
        self._set_up(store, device, budget, margin, isolation, timeout)
        if self._inline:
            stop_starting_early()
        else:
            warm_up_early()

    def _set_up(
        self, store: Any, device: Any, budget: Any, margin: float, isolation: str, timeout: float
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
        self._inline, self._pinned_device = isolation == "inline", ""
        self._arguments = {"budget": budget, "margin": margin, "isolation": isolation, "timeout": timeout}
        if device is not None:
            self._open_device()  # an absent GPU is an error now, not in the first trial

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments | {"store": self._store, "device": self._device_name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state["_settings"].arguments() if "_settings" in state else state)
        # The device is looked for when it is used, since a study may be read on a node that has none.
        device = arguments.pop("device")
        self._set_up(device=None, **arguments)
        self._device_name = device

    @property
    def device(self) -> torch.device:
        """The device that is probed. Train on this one or, with ``"auto"``, on ``plan.device``."""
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

    def largest(
        self,
        workload_at: Callable[[int], Workload],
        low: int,
        high: int,
        batch_size: int = 8,
        multiple_of: int = 1,
    ) -> int:
        """The largest ``n`` from ``low`` to ``high`` at which ``workload_at(n)`` is safe by measurement.

        It sizes anything that makes a step heavier as it grows, such as a sequence's length or an image's
        side. The answer is within about 10% of the true limit, and 0 when not even ``low`` fits.

        Args:
            batch_size: The batch that must fit, in training and in validation. An ``eval_data`` loader keeps
                its own size.
            multiple_of: Only multiples of this are tried as ``n``.

        Raises:
            WorkloadError: The workload raises at ``low``.
        """
        if not callable(workload_at):
            raise UsageError(
                f"largest takes a function from n to a workload, not a {type(workload_at).__name__}."
            )
        low, high, step = (
            positive_int(*each) for each in ((low, "low"), (high, "high"), (multiple_of, "multiple_of"))
        )
        if low > high:
            raise UsageError(f"low={low} is above high={high}. Give the smaller size first.")
        if not (sizes := range(low + -low % step, high + 1, step)):
            raise UsageError(f"There is no multiple of {step} from low={low} up to high={high}.")
        request = Request(
            sizes=[positive_int(batch_size, "batch_size")], may_lower_validation=False, is_yes_or_no=True
        )

        def forecast(n: int) -> Forecast:
            _check_request(work := workload_at(n), request)
            with self._open(work, request, None) as (worker, placement):
                return loop.predict_size(request, worker, placement, ProbeCache(self._store))

        def run(n: int) -> Measurement:
            decision = self._answer(workload_at(n), request, Origin(params={"n": n}))
            fits, limit = not decision.is_lowered, decision.limit
            peak_bytes = decision.peak_bytes if fits else max(decision.wanted_bytes, limit.budget_bytes)
            return Measurement(fits, peak_bytes / limit.budget_bytes, limit.message)

        with preserve_rng_state():  # how many models were built must not change the user's next draw
            return largest_input(sizes, forecast, run)

    def speeds(self, work: Workload, up_to: int | None = None) -> Speeds:
        """Time real steps at a few powers of two up to the limit, to find the ``efficient_batch``.

        It waits until no other trial runs on the device. The times are stored, unless some other process
        was using it. Validation is not timed, and neither is the loading of data.

        Args:
            up_to: As in :meth:`probe`.
        """
        require_workload(work)
        if work.parallel:
            raise UsageError(
                "speeds runs one process, and cannot time what ranks send each other. Leave out parallel=."
            )
        request = Request(up_to=None if up_to is None else positive_int(up_to, "up_to"), is_timed=True)
        return self._answer(work, request).speeds

    # The verbs below are for the rest of the package. The underscore keeps them from being public.

    def _probe(self, work: Workload, up_to: int | None, origin: Origin) -> Limit:
        request = Request(up_to=None if up_to is None else positive_int(up_to, "up_to"))
        return self._answer(work, request, origin).limit

    def _answer(
        self, work: Workload, request: Request, origin: Origin = _NOBODY, memo: TraceMemo | None = None
    ) -> Decision:
        """Answer a request, save what was learned, and reserve the memory for a plan."""
        _check_request(work, request)
        with self._open(work, request, memo) as (worker, placement):
            return loop.answer(request, worker, placement, ProbeCache(self._store), origin)

    def _plan(self, work: Workload, request: Request, decision: Decision) -> Plan:
        return plan_of(decision, work, request, timeout_s=self._timeout_s, inline=self._inline)

    def _forecast(self, work: Workload, up_to: int) -> int:
        """The largest size up to `up_to` that is predicted to fit. No real step is run."""
        require_workload(work)
        request = Request(up_to=up_to)
        with self._open(work, request, None) as (worker, placement):
            return loop.predict_limit(request, worker, placement, ProbeCache(self._store))

    def _is_crowded_out(self, decision: Decision) -> bool:
        """After an OOM in training, whether others have taken its memory. Frees this process's cache."""
        device = open_device(decision.device)
        device.release_workspaces()
        room_bytes = device.free_bytes()
        is_short = room_bytes < (decision.cap_bytes or decision.limit.budget_bytes)
        return is_short and device.is_crowded(room_bytes + device.resident_bytes())

    def _record_late_oom(self, decision: Decision, origin: Origin) -> None:
        """Keep the store from giving this answer again."""
        if decision.late_oom:
            report = ProbeReport(
                signature=decision.limit.signature,
                environment=decision.environment,
                description=decision.description,
                origin=origin,
                learned=Measurements(observations=(decision.late_oom,)),
                limit=None,
                seconds=0.0,
            )
            ProbeCache(self._store).save(report)

    def _release(self, decision: Decision | None = None) -> None:
        """End a decision's reservation, and empty the cache."""
        if decision and decision.share:
            reservations.release_plan(decision.share.token)
        for device in self._open_devices():
            device.release_workspaces()

    def _held_bytes(self, expected_bytes: int | None = None) -> int:
        """The live tensors on the devices. Garbage is collected only if there are more than expected."""
        devices = self._open_devices()
        if expected_bytes is not None:
            size_bytes = sum(device.held_bytes() for device in devices)
            if size_bytes <= expected_bytes:
                return size_bytes
        gc.collect()
        return sum(device.held_bytes() for device in devices)

    def _for_trainer_on(self, device: torch.device) -> "Prober":
        """A trainer cannot be moved, so its GPU is the only one that "auto" may choose."""
        if not (self._is_auto and device.type == "cuda"):
            return self
        pinned = copy.copy(self)
        pinned._pinned_device = str(device)
        return pinned

    def _for_rank(self) -> "Prober":
        """A rank has chosen its GPU, and must not be capped: it could not run a trial again by itself."""
        if not self._is_auto:
            return self
        own = copy.copy(self)
        own._device_name = (
            self._pinned_device or open_device("cuda" if self._open_device().has_cache else "cpu").name
        )
        return own

    @property
    def _is_auto(self) -> bool:
        return named_device(self._device_name)[0] == AUTO

    @contextmanager
    def _open(
        self, work: Workload, request: Request, memo: TraceMemo | None
    ) -> Iterator[tuple[Worker, Placement]]:
        """Pack the workload, and find the devices that it may use."""
        devices = self._open_devices()
        # A sampler or pruner cannot tell its trial which GPU to use, and a sampler's trial may run elsewhere.
        only_asks = request.is_yes_or_no or (request.is_for_sampler and (self._is_auto or not request.owner))
        trains = bool(request.sizes) and not only_asks
        with open_worker(
            work,
            devices[0],
            inline=self._inline,
            timeout_s=self._timeout_s,
            memo=memo,
            up_to=request.sizes[-1] if request.sizes else 0,
        ) as worker:
            if request.sizes and request.sizes[-1] == 1 and (request.is_yes_or_no or request.may_checkpoint):
                worker.info = replace(worker.info, is_one_sample=True)
            devices = [device for device in devices if worker.writer.is_on(device)][:1] or devices
            nccl_bytes = own_nccl_bytes = 0
            if work.parallel and devices[0].has_cache:
                nccl_bytes, own_nccl_bytes = work.parallel._nccl_shares(request.nccl_bytes)
            rules = BudgetRules(
                given=self._budget,
                margin=self._margin,
                excess=request.excess,
                ranks=max(request.ranks_on_device, 1),
                nccl_bytes=nccl_bytes,
                own_nccl_bytes=own_nccl_bytes,
            )
            with Placement(
                devices,
                rules,
                held=worker.writer.held_on(devices[0]),
                stop_worker=worker.free_the_gpu,
                timeout_s=self._timeout_s,
                is_inline=self._inline,
                is_rank=request.ranks_on_device > 0,
                owner=request.owner,
                trains=trains,
                caps=trains and self._is_auto and devices[0].has_cache,
            ) as placement:
                yield worker, placement

    def _open_device(self) -> Device:
        """Found for each call, since a pickled prober may wake up on another node."""
        return open_device(self._pinned_device or self._device_name)

    def _open_devices(self) -> list[Device]:
        return open_devices(self._pinned_device or self._device_name)


def _check_request(work: Workload, request: Request) -> None:
    require_workload(work)
    if only_predicts(work) and set(request.remedies) - {"shrink"}:
        raise UsageError(
            'A workload that only predicts cannot be split or checkpointed. Pass too_big="shrink".'
        )
    if request.split and work.loss is None:
        given = "a custom step=" if work.step else "your own train= loop"
        raise UsageError(f'too_big="split" needs a workload with loss=, since {given} cannot be split.')
    if request.may_checkpoint and not isinstance(work.model, torch.nn.Module):
        raise UsageError(
            'too_big="checkpoint" switches checkpointing on in the model that you train, and this workload '
            "has only a function that builds one. Pass the model itself: hb.Workload(model, ...)."
        )
    sizes = request.sizes or range(request.up_to or work.multiple_of, 0, -1)
    if all(size % work.multiple_of for size in sizes):
        can_shrink = request.sizes and not request.is_yes_or_no
        shrink = ', or let too_big="shrink" lower it to one' if can_shrink else ""
        raise UsageError(
            f"The workload has multiple_of={work.multiple_of}, and batch size {max(sizes)} is not a multiple "
            f"of that. Ask for one that is{shrink}."
        )


def checked_prober(prober: object) -> Prober:
    if prober is None:
        return Prober()
    if not isinstance(prober, Prober):
        raise UsageError(f"prober must be a hb.Prober(...) or None, not a {type(prober).__name__}.")
    return prober


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
