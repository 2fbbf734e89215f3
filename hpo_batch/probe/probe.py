"""Answer one call's questions from the store where the rules allow, and by real attempts where not."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from hpo_batch.device.base import Device
from hpo_batch.device.failures import Failure
from hpo_batch.device.locks import DeviceLock, turn_wait_s
from hpo_batch.errors import WorkerLost
from hpo_batch.memory.allocator import peak_live
from hpo_batch.memory.curve import Curve
from hpo_batch.probe.allowance import Allowance
from hpo_batch.probe.attempt import Attempt
from hpo_batch.probe.executor import BASE_SIZE, Executor, logger
from hpo_batch.probe.notes import Notes
from hpo_batch.probe.search import Lost, SearchResult, predict, search
from hpo_batch.records import Limit, Observation, Origin, Outcome
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.units import format_bytes
from hpo_batch.worker.runner import TimedOut
from hpo_batch.workload.loop import Task

_MEMORY_FAILURES = (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY, Failure.AMBIGUOUS)
_FIRST_SIZE_WITHOUT_A_TRACE = 8
_LARGEST_BLIND_ATTEMPT = 256
_TIMEOUTS_FOR_A_LEASE = 3


class _StartOver(Exception):
    """There is news that a search must start from: rows from the lease's last holder, or a hunch."""


class Inquiry:
    def __init__(
        self,
        executor: Executor,
        device: Device,
        seat: DeviceLock,
        allowance: Allowance,
        ledger: ProbeCache,
        timeout_s: float,
    ) -> None:
        self.executor, self.allowance = executor, allowance
        self.allowed_bytes = allowance.allowed_bytes
        self.base = executor.trace(Task(), BASE_SIZE)
        self.signature, self.environment = self.base.digest, device.environment()
        self.attempts: list[int] = []
        self._answer: Limit | None = None
        self._lease = ExitStack()
        self._device, self._seat, self._ledger, self._timeout_s = device, seat, ledger, timeout_s
        self._known = ledger.lookup(self.signature, self.environment)
        self._notes: dict[Task, Notes] = {}
        self._has_had_its_turn = False

    def find(self, task: Task, up_to: int) -> SearchResult:
        """The largest safe size. Stored rows count only once a trace at their size gives their digest."""
        notes = self._notes_on(task)
        while True:
            stored = self._stored(task)
            facts = [seen for seen in stored if seen.outcome == "late_oom" or self._is_fact(task, seen)]
            hints = [seen for seen in stored if seen not in facts]
            curve = self._curve(task, up_to)
            try:
                finding = search(
                    curve if facts else curve.corrected(hints or self._seen_elsewhere(notes)),
                    [*facts, *notes.results],  # type: ignore[list-item]
                    partial(self._attempt, task),
                    allowed_bytes=self.allowed_bytes,
                    up_to=up_to,
                    hunches=self._hunches(task, curve, hints, up_to),
                    unvouched=notes.unvouched,
                    refit=partial(self._refit, task, up_to),
                )
            except _StartOver:
                continue
            if not all(self._is_confirmed(task, seen) for seen in _evidence(finding, facts)):
                notes.trusts_store = False  # another program has our signature
            elif self._needs_more_than_its_witness(task, finding):
                notes.unvouched.add(finding.max_batch)
            else:
                notes.raise_if_broken(finding)
                return finding

    def forecast(self, up_to: int) -> int:
        """Like `find` for plain training, with no real step and so no promise."""
        task = Task()
        stored = self._stored(task)
        if not (self.base.exact or stored):
            return up_to if self.base.resident.weights <= self.allowed_bytes else 0
        while True:
            curve = self._curve(task, up_to)
            size = predict(curve, stored, allowed_bytes=self.allowed_bytes, up_to=up_to)
            if stored or size <= BASE_SIZE or not (better := self.executor.refit(task, curve, size)):
                return size
            self._notes_on(task).curve = better

    def accept(self, limit: Limit, peak_bytes: int) -> None:
        """Give this answer, and claim its bytes for the training that follows."""
        self.executor.vacate(self._device)
        self.allowance.promise(peak_bytes)
        self._answer = limit

    def refuse(self, limit: Limit, need_bytes: int) -> None:
        """Give this answer, unless an idle device would give another."""
        self.allowance.raise_if_squeezed(need_bytes)
        self._answer = limit

    def has_lost_a_worker(self) -> bool:
        return any(isinstance(result, Lost) for notes in self._notes.values() for result in notes.results)

    def limit(self, finding: SearchResult, eval_batch: int | None) -> Limit:
        curve = finding.curve
        if resident := self._notes_on(Task()).resident:
            curve = replace(curve, resident=resident)
        return Limit(
            max_batch=finding.max_batch,
            bound=finding.bound,
            eval_batch=eval_batch,
            peak_bytes=finding.peak_bytes,
            budget_bytes=self.allowed_bytes,
            breakdown=curve.breakdown(max(finding.max_batch, 1), finding.peak_bytes),
            signature=self.signature,
            attempts=tuple(self.attempts),
            message=finding.wall.message if finding.bound == "kernel" and finding.wall else "",
        )

    def report(self, origin: Origin, limit: Limit | None, seconds: float) -> ProbeReport:
        curves, observations = {}, []
        for notes in self._notes.values():
            facts = notes.facts()
            observations += facts
            if notes.curve and (facts or limit):
                curves[notes.key] = notes.curve
        return ProbeReport(
            signature=self.signature,
            environment=self.environment,
            description=self.base.description,
            origin=origin,
            learned=Measurements(curves=curves, observations=tuple(observations)),
            limit=limit,
            seconds=seconds,
        )

    def close(self, origin: Origin, seconds: float) -> None:
        """Save what was measured, also if there is no answer, and let the lease go."""
        with self._lease:
            report = self.report(origin, None if self.has_lost_a_worker() else self._answer, seconds)
            if report.limit or report.learned.observations:
                self._ledger.save(report)

    def _notes_on(self, task: Task) -> Notes:
        if task not in self._notes:
            digest = "" if task.mode == "train" else self.executor.trace(task, BASE_SIZE).digest
            self._notes[task] = Notes((task.mode, digest[:32]))
        return self._notes[task]

    def _stored(self, task: Task) -> list[Observation]:
        notes = self._notes_on(task)
        return [
            seen
            for seen in self._known.observations
            if notes.concerns(seen)
            if notes.trusts_store or seen.outcome == "late_oom" or self._is_confirmed(task, seen)
        ]

    def _seen_elsewhere(self, notes: Notes) -> list[Observation]:
        """Another card's measurements show what the trace misses, before we have any of our own."""
        if notes.results or not notes.trusts_store:
            return []
        rows = self._ledger.elsewhere(self.signature, self.environment).observations
        return [seen for seen in rows if (seen.mode, seen.variant) == notes.key]

    def _is_fact(self, task: Task, seen: Observation) -> bool:
        return seen.exact and self.executor.trace(task, BASE_SIZE).exact

    def _is_confirmed(self, task: Task, seen: Observation) -> bool:
        return self.executor.trace(task, seen.batch_size).digest == seen.digest

    def _needs_more_than_its_witness(self, task: Task, finding: SearchResult) -> bool:
        """A step that changes its ways with the size may need more at a smaller one."""
        if not finding.witness or finding.witness.batch_size == finding.max_batch:
            return False
        smaller, larger = (
            self.executor.trace(task, n) for n in (finding.max_batch, finding.witness.batch_size)
        )
        return smaller.error != larger.error or peak_live(smaller.events) > peak_live(larger.events)

    def _curve(self, task: Task, up_to: int) -> Curve:
        notes = self._notes_on(task)
        is_shared = notes.trusts_store and self.executor.trace(task, BASE_SIZE).exact
        if notes.curve is None and is_shared and notes.key in self._known.curves:
            return self._known.curves[notes.key]
        notes.curve = notes.curve or self.executor.curve(task, up_to)
        return notes.curve

    def _refit(self, task: Task, up_to: int, size: int) -> Curve | None:
        if better := self.executor.refit(task, self._curve(task, up_to), size):
            self._notes_on(task).curve = better
        elif not self._notes_on(task).suspect and (suspect := self.executor.first_to_raise(task, size)):
            self._notes_on(task).suspect = suspect
            raise _StartOver
        return better

    def _hunches(self, task: Task, curve: Curve, hints: list[Observation], up_to: int) -> list[int]:
        if suspect := self._notes_on(task).suspect:
            return [suspect - 1, suspect]
        if hints:
            size = predict(curve, hints, allowed_bytes=self.allowed_bytes, up_to=up_to)
            return [size, *(seen.batch_size for seen in hints if seen.batch_size == size + 1)]
        is_blind = self.executor.trace(task, BASE_SIZE).error and up_to > _LARGEST_BLIND_ATTEMPT
        return [_FIRST_SIZE_WITHOUT_A_TRACE] if is_blind else []

    def _attempt(self, task: Task, size: int) -> Observation | Lost:
        if not self._has_had_its_turn:
            wait_s = _TIMEOUTS_FOR_A_LEASE * self._timeout_s
            self._lease.enter_context(self._ledger.lease(self.signature, self.environment, wait_s))
            self._has_had_its_turn = True
            before, self._known = self._known, self._ledger.lookup(self.signature, self.environment)
            if set(self._known.observations) != set(before.observations):
                raise _StartOver
        notes = self._notes_on(task)
        facts = [
            seen for seen in self._stored(task) if seen.outcome != "late_oom" and self._is_fact(task, seen)
        ]
        # Another program's rows would lead attempts astray, so one is checked before the first.
        if (
            facts
            and not notes.results
            and not self._is_confirmed(task, min(facts, key=lambda seen: abs(seen.batch_size - size)))
        ):
            notes.trusts_store = False
            raise _StartOver
        try:
            result: Observation | Lost = self._observe(task, size, self._run(task, size))
        except WorkerLost as lost:
            result = Lost(size, str(lost))
        notes.results.append(result)
        return result

    def _run(self, task: Task, size: int, is_retry: bool = False) -> Attempt:
        with self._seat.turn(turn_wait_s(self._timeout_s)):
            need_bytes = min(self._curve(task, size).bytes_at(size), self.allowed_bytes)
            self.executor.vacate(self._device)
            self.allowance.wait_for(need_bytes)
            logger.info("Running %s at batch %d within %s", task.mode, size, format_bytes(self.allowed_bytes))
            self.attempts.append(size)
            park = self.allowance.is_model_in_the_way()
            try:
                return self.executor.attempt(self._device, task, size, self.allowed_bytes, park=park)
            except WorkerLost as lost:
                # One death may be the host's doing. Once there is a pattern, it is the step's.
                if is_retry or isinstance(lost, TimedOut) or self.has_lost_a_worker():
                    raise
                return self._run(task, size, is_retry=True)

    def _observe(self, task: Task, size: int, attempt: Attempt) -> Observation:
        notes, reading, traced = self._notes_on(task), attempt.reading, self.executor.trace(task, size)
        outcome: Outcome = "oom" if attempt.failure in _MEMORY_FAILURES else "kernel"
        if attempt.failure is None:
            outcome = "fits" if reading.peak_bytes <= self.allowed_bytes else "oom"
            notes.resident = attempt.resident
        if outcome == "kernel" or attempt.failure is Failure.AMBIGUOUS:
            notes.errors[size] = attempt.traceback
        # A trace that stopped at the very error that real steps meet has followed them exactly.
        is_same_error = attempt.failure is not None and traced.error == attempt.message and not traced.guessed
        logger.info(
            "Batch %d: %s", size, f"peak {format_bytes(reading.peak_bytes)}" if outcome == "fits" else outcome
        )
        return Observation(
            mode=notes.key[0],
            variant=notes.key[1],
            batch_size=size,
            digest=traced.digest,
            exact=self.executor.trace(task, BASE_SIZE).exact and (traced.exact or is_same_error),
            outcome=outcome,
            allowed_bytes=self.allowed_bytes,
            peak_bytes=reading.peak_bytes,
            tensor_bytes=0 if attempt.failure else reading.tensor_bytes,
            seconds=attempt.seconds,
            message="" if outcome == "oom" else attempt.message,
        )


def _evidence(finding: SearchResult, facts: list[Observation]) -> list[Observation]:
    relied_on = (finding.witness, finding.wall)
    return [seen for seen in facts if seen.outcome != "late_oom" and any(seen is item for item in relied_on)]
