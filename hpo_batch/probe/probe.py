"""One call's state: what the store holds on the workload, the real attempts, and what is saved at the end."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from hpo_batch.device.base import Device
from hpo_batch.device.failures import Failure
from hpo_batch.errors import WorkerLost
from hpo_batch.memory.curve import Curve
from hpo_batch.probe.attempt import Attempt, Job
from hpo_batch.probe.comparison import Comparison, Subject
from hpo_batch.probe.executor import Executor, logger
from hpo_batch.records import Environment, Limit, Mode, Observation, Origin
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.scheduler.placement import Placement
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.trace.result import Trace
from hpo_batch.units import format_bytes
from hpo_batch.worker.runner import TimedOut
from hpo_batch.workload.tasks import Task

# The holder of a lease needs about this many attempts at worst. After that we measure for ourselves.
_TIMEOUTS_FOR_A_LEASE = 3

# The mode and variant of a task's rows.
TaskKey = tuple[Mode, str]


class StaleBudget(Exception):
    """While a search waited, the room that its budget was made for shrank."""


@dataclass
class Probe:
    """One workload on one device under one budget.

    Attributes:
        attempts: The sizes that were really run.
        curves: Those that this call has fitted.
        fact_getters: For each task, a function that gives what this call has measured and may share.
    """

    executor: Executor
    placement: Placement
    budget: DeviceBudget
    cache: ProbeCache
    attempts: list[int] = field(default_factory=list)
    curves: dict[TaskKey, Curve] = field(default_factory=dict)
    fact_getters: dict[TaskKey, Callable[[], list[Observation]]] = field(default_factory=dict)
    has_lost_a_worker: bool = False
    _lease: ExitStack | None = None

    @property
    def device(self) -> Device:
        return self.placement.device(self.budget)

    @property
    def base_trace(self) -> Trace:
        """The trace whose digest is the signature."""
        return self.executor.base(Task())

    @cached_property
    def environment(self) -> Environment:
        return self.device.environment()

    @cached_property
    def stored(self) -> Measurements:
        return self.cache.lookup(self.base_trace.digest, self.environment)

    @cached_property
    def stored_elsewhere(self) -> Measurements:
        """What another kind of GPU has measured."""
        return self.cache.elsewhere(self.base_trace.digest, self.environment)

    def lease_and_reload(self, need_bytes: int) -> bool:
        """Be the one who measures this workload. Returns whether the last holder has left new rows.

        The memory comes first, and is given up for the lease: to wait while holding either stalls others.
        """
        if self._lease:
            return False
        key, before = (self.base_trace.digest, self.environment), self.stored
        self._hold(need_bytes, is_sure=not self.base_trace.error)
        self._lease = ExitStack()
        if not self._lease.enter_context(self.cache.lease(*key, wait_s=0)):
            self.placement.step_aside(self.budget)
            wait_s = _TIMEOUTS_FOR_A_LEASE * self.placement.timeout_s
            if self._lease.enter_context(self.cache.lease(*key, wait_s)) and self.placement.has_choice:
                raise StaleBudget  # this GPU may have been taken meanwhile, and another be free
            if not self.placement.come_back(self.budget):
                raise StaleBudget
        self.stored = self.cache.lookup(*key)
        return set(self.stored.observations) != set(before.observations)

    def run(self, job: Job, allowed_bytes: int, need_bytes: int, is_retry: bool = False) -> Attempt:
        """Run real steps, once the bytes that they should need are ours."""
        logger.info("Running %s at batch %d within %s", job.task.mode, job.size, format_bytes(allowed_bytes))
        self.attempts.append(job.size)
        try:
            # To take no more than is likely needed lets other trials go on. Only a pass counts then.
            is_sure = bool(need_bytes) and not self.base_trace.error
            cap_bytes = self._hold(need_bytes, is_sure)
            if cap_bytes < allowed_bytes:
                attempt = self.executor.attempt(
                    self.device, job, cap_bytes, self.placement.making_way(self.budget)
                )
                if not _may_lack_memory(attempt, cap_bytes):
                    return attempt
                self._hold(need_bytes, is_sure=False)
            return self.executor.attempt(
                self.device, job, allowed_bytes, self.placement.making_way(self.budget)
            )
        except WorkerLost as lost:
            # One death may be the host's doing. Once there is a pattern, it is the step's.
            if is_retry or isinstance(lost, TimedOut) or self.has_lost_a_worker:
                self.has_lost_a_worker = True
                raise
            return self.run(job, allowed_bytes, need_bytes, is_retry=True)

    def compare(self, question: Callable[[Subject], Comparison], need_bytes: int) -> Comparison:
        """Run a comparison, once the bytes that the training needs are ours. Its result is not stored."""
        cap_bytes = self._hold(need_bytes, is_sure=True)
        with self.placement.making_way(self.budget):
            return self.executor.compare(self.device, question, cap_bytes)

    def _hold(self, need_bytes: int, is_sure: bool) -> int:
        if (cap_bytes := self.placement.hold(self.budget, need_bytes, is_sure)) is None:
            raise StaleBudget
        return cap_bytes

    def report(
        self, origin: Origin, learned: Measurements, limit: Limit | None, seconds: float
    ) -> ProbeReport:
        return ProbeReport(
            signature=self.base_trace.digest,
            environment=self.environment,
            description=self.base_trace.description,
            origin=origin,
            learned=learned,
            limit=limit,
            seconds=seconds,
        )

    def close(self, origin: Origin, limit: Limit | None, seconds: float) -> None:
        """Save what was measured, also if there is no answer, and let the lease go."""
        with self._lease or ExitStack():
            limit = None if self.has_lost_a_worker else limit
            facts = tuple(seen for get_facts in self.fact_getters.values() for seen in get_facts())
            measured = {(seen.mode, seen.variant) for seen in facts}
            curves = {key: curve for key, curve in self.curves.items() if limit or key in measured}
            if limit or facts:
                learned = Measurements(curves=curves, observations=facts)
                self.cache.save(self.report(origin, learned, limit, seconds))


def _may_lack_memory(attempt: Attempt, cap_bytes: int) -> bool:
    last = attempt.validation or attempt
    return last.failure in (Failure.OUT_OF_MEMORY, Failure.AMBIGUOUS) or last.reading.peak_bytes > cap_bytes
