"""The main path of every check and probe: trace, look up, run what is still open, store, and decide."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from hpo_batch.decision import Decision
from hpo_batch.errors import DeviceBusy, warn
from hpo_batch.probe import messages
from hpo_batch.probe.actions import Action, Attempt, RunAttempt, RunTiming, RunTrace, ShortData
from hpo_batch.probe.decide import decide
from hpo_batch.probe.evidence import Evidence, Result
from hpo_batch.probe.next_action import forecast, forecast_of_size, next_action, too_few_samples
from hpo_batch.probe.request import Request
from hpo_batch.probe.series import Forecast, first_traces
from hpo_batch.probe.step_errors import rows_to_share
from hpo_batch.probe.traces import Traces
from hpo_batch.probe.worker import Worker
from hpo_batch.records import Failure, Limit, Origin, Task
from hpo_batch.scheduler.budget import DeviceBudget, with_headroom
from hpo_batch.scheduler.placement import Placement
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.trace.result import Trace

# The holder of a lease needs about this many attempts at worst. After that we measure for ourselves.
_TIMEOUTS_FOR_A_LEASE = 3

Predicted = TypeVar("Predicted")


def answer(
    request: Request, worker: Worker, placement: Placement, store: ProbeCache, origin: Origin
) -> Decision:
    """Decide on a request and, if it is to train, reserve its memory.

    The loop goes round again only if the room changed while we waited, or another GPU may do better.
    """
    attempts: tuple[int, ...] = ()
    while True:
        started = time.perf_counter()
        budget = _choose_device(request, worker, placement, store)
        evidence = replace(_load(worker, placement, budget, store), attempts=attempts)
        evidence, is_complete = _gather(request, evidence, budget, worker, placement, store, origin)
        attempts = evidence.attempts
        if not is_complete:
            continue
        decision = replace(decide(request, evidence, budget), origin=origin)
        if not placement.is_final(budget, decision):
            continue
        if decision.is_fact:
            store.save(_report(evidence, origin, decision.limit, time.perf_counter() - started))
        if placement.trains and decision.candidate:
            if not (share := placement.reserve(budget, decision, worker.work.model)):
                continue
            decision = replace(decision, share=share)
            if decision.outcome != "fits" and (crowded := placement.crowded_device(budget)):
                warn(messages.lowered_by_others(crowded, decision.message))
        for warning in decision.warnings:
            warn(warning)
        return decision


def _load(worker: Worker, placement: Placement, budget: DeviceBudget, store: ProbeCache) -> Evidence:
    """Trace at the base size, and read the store's rows for that trace's digest, which is the signature."""
    base, environment = (
        worker.run(RunTrace(Task(), worker.info.base_size)),
        placement.device(budget).environment(),
    )
    if isinstance(base, ShortData):
        raise too_few_samples(base.sample_count)
    assert isinstance(base, Trace)
    stored = store.lookup(base.digest, environment)
    return Evidence(
        workload=worker.info,
        environment=environment,
        traces={Task(): Traces({worker.info.base_size: base}, budget.caching)},
        elsewhere=Measurements() if stored.observations else store.elsewhere(base.digest, environment),
    ).with_stored(stored)


def _gather(
    request: Request,
    evidence: Evidence,
    budget: DeviceBudget,
    worker: Worker,
    placement: Placement,
    store: ProbeCache,
    origin: Origin,
) -> tuple[Evidence, bool]:
    """Run actions until the evidence is complete. It is not if the room shrank below the budget meanwhile."""
    may_measure = False
    with ExitStack() as lease:
        try:
            while action := next_action(request, evidence, budget):
                if isinstance(action, RunAttempt) and not may_measure:
                    # A miss. Another node may be measuring this workload, so wait for it and look again.
                    if not (may_measure := _take_lease(lease, action, evidence, budget, placement, store)):
                        break
                    evidence = evidence.with_stored(store.lookup(evidence.signature, evidence.environment))
                elif (result := _run(action, budget, worker, placement)) is not None:
                    evidence = evidence.add(action, result)
                else:
                    break
        finally:
            if rows_to_share(evidence):  # also if there is no answer, and before the lease goes
                store.save(_report(evidence, origin))
    return evidence, action is None


def _take_lease(
    lease: ExitStack,
    action: RunAttempt,
    evidence: Evidence,
    budget: DeviceBudget,
    placement: Placement,
    store: ProbeCache,
) -> bool:
    """Memory comes first, and is given up to wait for the lease: to wait while holding either stalls others.

    Returns False if the device must be chosen again.
    """
    if placement.hold(budget, action.need_bytes, is_sure=action.need_bytes > 0) is None:
        return False
    key = evidence.signature, evidence.environment
    if lease.enter_context(store.lease(*key, wait_s=0)):
        return True
    placement.step_aside(budget)
    got_lease = lease.enter_context(store.lease(*key, _TIMEOUTS_FOR_A_LEASE * placement.timeout_s))
    return not (got_lease and placement.has_choice) and placement.come_back(budget)


def _run(action: Action, budget: DeviceBudget, worker: Worker, placement: Placement) -> Result | None:
    """Have the worker run an action, once the bytes for it are ours. None if the room has shrunk."""
    if isinstance(action, RunTrace):
        return worker.run(action)
    if isinstance(action, RunTiming):
        if (contexts := placement.hold_alone(budget, action.need_bytes)) is None:
            return None
        with placement.making_way(budget):
            return worker.run(replace(action, own_contexts=contexts), budget.allowed_bytes)
    allowed_bytes = action.allowed_bytes if isinstance(action, RunAttempt) else budget.allowed_bytes
    # To hold little more than the predicted need lets other trials go on. Only a pass counts under that cap.
    for is_sure in (True, False) if action.need_bytes else (False,):
        if (cap_bytes := placement.hold(budget, action.need_bytes, is_sure)) is None:
            return None
        try:
            with placement.making_way(budget):
                result = worker.run(action, min(cap_bytes, allowed_bytes))
        except DeviceBusy:
            if placement.has_context_grown(budget):  # the worker itself took what was missing
                return None
            raise
        if cap_bytes >= allowed_bytes or not (
            isinstance(result, Attempt) and _lacked_memory(result, cap_bytes)
        ):
            break
    return result


def _lacked_memory(attempt: Attempt, cap_bytes: int) -> bool:
    last = attempt.validation or attempt
    return last.failure in (Failure.OUT_OF_MEMORY, Failure.AMBIGUOUS) or last.reading.peak_bytes > cap_bytes


def _report(
    evidence: Evidence, origin: Origin, limit: Limit | None = None, seconds: float = 0.0
) -> ProbeReport:
    """Without a limit, what the attempts have shown. With one, the answer, for people who query the store."""
    rows = rows_to_share(evidence)
    are_rows_saved = limit and rows
    return ProbeReport(
        signature=evidence.signature,
        environment=evidence.environment,
        description=evidence.base_trace.description,
        origin=origin,
        learned=Measurements()
        if are_rows_saved
        else Measurements(curves=evidence.new_curves(), observations=rows),
        limit=limit,
        seconds=seconds,
    )


def _choose_device(request: Request, worker: Worker, placement: Placement, store: ProbeCache) -> DeviceBudget:
    """Wait for room to trace. If there is a choice of GPUs, a first prediction of the need makes it."""
    budget, need_bytes = placement.choose(), 0
    worker.move_to(placement.device(budget))
    if not (placement.has_choice or budget.excess.per_weight):
        return budget
    evidence = _load(worker, placement, budget, store)
    if placement.has_choice and request.sizes:
        if second := first_traces(evidence, Task(), request.sizes[-1]):
            evidence = evidence.add(second, worker.run(second))
        need_bytes = evidence.traces[Task()].curve.bytes_at(request.sizes[-1])
    weight_bytes = evidence.base_trace.resident.weights
    budget = placement.choose(need_bytes, need_bytes and with_headroom(need_bytes), weight_bytes)
    worker.move_to(placement.device(budget))
    return budget


def predict_limit(request: Request, worker: Worker, placement: Placement, store: ProbeCache) -> int:
    """For a sampler that looks ahead: the same loop with traces alone, and nothing stored or reserved."""
    assert request.up_to
    budget = _choose_device(request, worker, placement, store)
    if budget.is_limited_by_others:  # what a busy GPU refuses must not steer the sampler
        return request.up_to
    return _by_traces(forecast, request, worker, _load(worker, placement, budget, store), budget)


def predict_size(request: Request, worker: Worker, placement: Placement, store: ProbeCache) -> Forecast:
    """Likewise, for whether the one size that is asked for will fit."""
    budget = _choose_device(request, worker, placement, store)
    evidence = _load(worker, placement, budget, store).with_stored(Measurements())
    return _by_traces(forecast_of_size, request, worker, evidence, budget)


def _by_traces(
    predict: Callable[[Request, Evidence, DeviceBudget], Predicted | RunTrace],
    request: Request,
    worker: Worker,
    evidence: Evidence,
    budget: DeviceBudget,
) -> Predicted:
    while isinstance(found := predict(request, evidence, budget), RunTrace):
        evidence = evidence.add(found, worker.run(found))
    return found
