"""Find one task's largest safe size: from stored rows where the rules allow, else by real attempts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from hpo_batch.errors import InvalidWorkload, WorkerLost, tolerating
from hpo_batch.memory import evidence
from hpo_batch.memory.allocator import peak_live
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import TracedSteps, fits_epochs, sizes_near
from hpo_batch.probe.attempt import Attempt, Job
from hpo_batch.probe.attempt_log import AttemptLog
from hpo_batch.probe.probe import Probe, TaskKey
from hpo_batch.probe.search import Search, SearchResult
from hpo_batch.records import Observation
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.tasks import Task

# With no trace, a ceiling above the second of these could exhaust the host. The search starts at the first.
_FIRST_SIZE_WITHOUT_A_TRACE = 8
_LARGEST_BLIND_ATTEMPT = 256
# Whatever the order of its steps, a loop needs less than this many times the cache of three equal ones.
_ROOMY = 2
_TRACE_TOLERANCE = 0.02
# Real steps that need less than this share of what a hint says have lighter data, and may fit a larger size.
_SAME_NEED = 0.95
VARIANT_LENGTH = 32


class JointValidation(Protocol):
    """Validation, which on CUDA takes turns with training in the same attempts."""

    def fits_in_turns(self, training: "TaskSearch", size: int) -> bool: ...

    def join(self, training: "TaskSearch", job: Job) -> Job: ...

    def record(self, training: "TaskSearch", job: Job, attempt: Attempt) -> None: ...


class TaskSearch:
    """Searches one task's batch sizes, from stored rows and real attempts."""

    def __init__(self, probe: Probe, task: Task, validation: JointValidation | None = None) -> None:
        self.probe, self.task, self.executor = probe, task, probe.executor
        self._joint_validation = validation
        self.trusts_store = True
        self._unvouched: set[int] = set()  # sizes that no larger pass can speak for

    @cached_property
    def allowed_bytes(self) -> int:
        return self.probe.budget.allowed_bytes

    @cached_property
    def key(self) -> TaskKey:
        if self.task.mode == "train":
            return "train", ""
        return self.task.mode, self.executor.base(self.task).digest[:VARIANT_LENGTH]

    @cached_property
    def log(self) -> AttemptLog:
        return AttemptLog(self.executor, self.task, self.key, self.allowed_bytes)

    def find(self, up_to: int) -> SearchResult:
        """The largest safe size."""
        result = self._run_until_settled(up_to)
        self.log.raise_if_broken(result)
        self._check_error(result)
        return result

    def confirm(self, size: int) -> SearchResult | None:
        """Whether this very size is safe. No other is run."""
        result = self._run_until_settled(size, only=True)
        return result if result.max_batch else None

    def forecast(self, up_to: int) -> int:
        """Like `find`, but predicted: no real step is run."""
        stored, base = self._stored(), self.executor.base(self.task)
        if not (base.exact or stored):
            return up_to if base.resident.weights <= self.allowed_bytes else 0
        while True:
            size = self._search(self.curve(up_to), stored, up_to).predict()
            if stored or size <= self.executor.base_size or not self._refit(size, up_to):
                return size

    def next_attempt(self, up_to: int, only: bool = False, attempts: int = 0) -> tuple[Search, int | None]:
        """What is known now, and the size to run next, if the answer is still open."""
        while True:
            stored = self._stored()
            facts = [seen for seen in stored if seen.outcome == "late_oom" or self._is_fact(seen)]
            self.log.stored = facts
            hints = [seen for seen in stored if seen not in facts]
            curve = self.curve(up_to)
            guide = curve if facts else curve.corrected(hints or self._seen_elsewhere())
            known = [*facts, *self._confirmed_ooms(hints), *self.log.observations]
            search = self._search(guide, known, up_to, only)
            if size := search.next_size(attempts):
                sizes_first = self._sizes_to_try_first(curve, hints, up_to)
                open_sizes = range(search.best + self.log.multiple, search.ceiling + 1, self.log.multiple)
                first = next((n for n in sizes_first if n in open_sizes), None)
                size = size if only else first or self._lower_to_fit_epochs(size, search.best, up_to)
            # A stored row counts only once a trace at its size gives its digest.
            result = search.result()
            relied_on = self._nearest(facts, size) if size else [result.best_pass, result.first_failure]
            if not all(self._is_confirmed(seen) for seen in facts if seen in relied_on):
                self.trusts_store = False  # another program has our signature
            elif not size and self._needs_its_own_attempt(result):
                self._unvouched.add(result.max_batch)
            else:
                return search, size

    def curve(self, up_to: int) -> Curve:
        if fitted := self.probe.curves.get(self.key):
            return fitted
        is_shared = self.trusts_store and self.executor.base(self.task).exact
        if is_shared and (stored := self.probe.stored.curves.get(self.key)):
            return stored
        return self.probe.curves.setdefault(self.key, self.executor.curve(self.task, up_to))

    def traced_steps(self, size: int) -> TracedSteps | None:
        """The steps for the allocator model, unless real ones need clearly less, as compiled ones may."""
        is_refuted = self.untraced_bytes(size) < -_TRACE_TOLERANCE * self.allowed_bytes
        return None if is_refuted else self.executor.traced_steps(self.task, size)

    def untraced_bytes(self, size: int) -> int:
        """What real steps were seen to need beyond their trace."""
        curve = self.curve(size)
        measured = curve.corrected([*self._stored(), *self.log.observations])
        return measured.live_bytes(size) - curve.live_bytes(size)

    def fits_epochs(self, size: int) -> bool:
        """Whether the allocator model passes whole epochs, under the budget and on the whole GPU."""
        if self._is_roomy(size) or (steps := self.traced_steps(size)) is None:
            return True
        caps = [cap - max(self.untraced_bytes(size), 0) for cap in self.probe.budget.caps()]
        if not fits_epochs(steps, size, caps=caps):
            return False
        return self._joint_validation is None or self._joint_validation.fits_in_turns(self, size)

    def record(self, size: int, attempt: Attempt | WorkerLost) -> None:
        self.log.add(size, attempt)
        self.probe.fact_getters[self.key] = self.log.facts

    def _run_until_settled(self, up_to: int, only: bool = False) -> SearchResult:
        search, size = self.next_attempt(up_to, only)
        if size and self.probe.lease_and_reload(self.curve(size).bytes_at(size)):
            search, size = self.next_attempt(up_to, only)
        attempts = 0
        while size:
            if not self._learns_from_trace(size, up_to):
                self._measure(size)
                attempts += 1
            search, size = self.next_attempt(up_to, only, attempts)
        return search.result()

    def _is_roomy(self, size: int) -> bool:
        """Whether no order of steps can fragment the cache enough to matter."""
        return not self.probe.device.caching or _ROOMY * self.curve(size).bytes_at(size) <= self.allowed_bytes

    def _trace_epoch(self, size: int) -> bool:
        return not self._is_roomy(size) and self.executor.trace_epoch(self.task, size, self.log.multiple)

    def _measure(self, size: int) -> None:
        attempt = self._run(size)
        if self.log.may_be_transient(size, attempt):
            attempt = self._run(size)
        self.record(size, attempt)
        if size in self.log.tracebacks and not self.log.notice_multiple(size, self._fails):
            self.log.raise_if_from_the_system(size, attempt)

    def _run(self, size: int) -> Attempt | WorkerLost:
        job = self.job(size)
        if self._joint_validation:
            job = self._joint_validation.join(self, job)
        try:
            attempt = self.probe.run(job, self.allowed_bytes, self.curve(size).bytes_at(size))
        except WorkerLost as lost:
            return lost
        if self._joint_validation:
            self._joint_validation.record(self, job, attempt)
        return attempt

    def job(self, size: int) -> Job:
        return Job(self.task, size, multiple=self.log.multiple)

    def _fails(self, size: int) -> bool:
        if not any(seen.batch_size == size for seen in self.log.observations):
            self.record(size, self._run(size))
        return size in self.log.tracebacks

    def _check_error(self, result: SearchResult) -> None:
        """An error that no trace foresaw may come from a sample's values, which only a large batch holds."""
        if size := self.log.error_to_check(result):
            # If the batch cannot be halved, the error stays a hint.
            with tolerating(InvalidWorkload, WorkerLost, doing="running a batch in halves"):
                halves = self.probe.run(replace(self.job(size), halves=True), self.allowed_bytes, 0)
                self.log.conclude_from_halves(size, halves.validation or halves)

    def _learns_from_trace(self, size: int, up_to: int) -> bool:
        """Trace before running. The curve may be wrong at this size, or the step may raise."""
        if self._refit(size, up_to) or (size < up_to and self._trace_epoch(size)):
            return True
        if self.log.first_traced_error or not self.executor.raises(self.task, size):
            return False
        if size < up_to and self.log.notice_multiple(size):
            return True
        if size % 2 and not self.executor.raises(self.task, size + 1):
            return False  # the size that was asked for is refused only by real steps
        self.log.first_traced_error = self.executor.first_to_raise(self.task, size, self.log.multiple)
        return True

    def _refit(self, size: int, up_to: int) -> bool:
        if better := self.executor.refit(self.task, self.curve(up_to), size):
            self.probe.curves[self.key] = better
        return better is not None

    def _lower_to_fit_epochs(self, size: int, best: int, up_to: int) -> int | None:
        """The size or one just below it, at which the allocator model passes whole epochs."""
        if size == up_to:
            return size  # only a measurement may refuse the size that was asked for
        return self._first_that_fits(sizes_near(size, self.log.multiple), best) or (None if best else size)

    def _first_that_fits(self, sizes: Iterable[int], best: int) -> int | None:
        return next((size for size in dict.fromkeys(sizes) if size > best and self.fits_epochs(size)), None)

    def _sizes_to_try_first(self, curve: Curve, hints: list[Observation], up_to: int) -> list[int]:
        multiple = self.log.multiple
        if first := self.log.first_traced_error:
            return [first - multiple, first]
        if hints:
            search = self._search(curve, hints, up_to)
            size = search.next_size()
            size = (size and self._lower_to_fit_epochs(size, search.best, up_to)) or search.best
            return [size, *(seen.batch_size for seen in hints if seen.batch_size == size + multiple)]
        if self.executor.base(self.task).error and up_to > _LARGEST_BLIND_ATTEMPT:
            return [max(_FIRST_SIZE_WITHOUT_A_TRACE // multiple, 1) * multiple]
        return []

    def _search(self, curve: Curve, seen: list[Observation], up_to: int, only: bool = False) -> Search:
        multiple = up_to if only else self.log.multiple
        # An error at a size that the step never takes says nothing about the sizes that it does.
        relevant = [
            item
            for item in seen
            if item.outcome != "kernel" or item.batch_size % multiple == 0 or item.batch_size == up_to
        ]
        return Search(
            curve,
            relevant,
            allowed_bytes=self.allowed_bytes,
            up_to=up_to,
            multiple=multiple,
            unvouched=self._unvouched,
        )

    def _stored(self) -> list[Observation]:
        rows = [seen for seen in self.probe.stored.observations if self._concerns(seen)]
        return rows if self.trusts_store else list(filter(self._is_confirmed, rows))

    def _concerns(self, seen: Observation) -> bool:
        return evidence.bears_on(seen, *self.key)

    def _seen_elsewhere(self) -> list[Observation]:
        """Another GPU's measurements show what the trace misses, before we have any of our own."""
        if self.log.observations or not self.trusts_store:
            return []
        return [
            seen for seen in self.probe.stored_elsewhere.observations if (seen.mode, seen.variant) == self.key
        ]

    def _nearest(self, facts: list[Observation], size: int) -> Sequence[Observation | None]:
        """Another program's rows would lead attempts astray, so two are checked before the first."""
        probed = [seen for seen in facts if seen.outcome != "late_oom" and not self.log.observations]
        return sorted(probed, key=lambda seen: abs(seen.batch_size - size))[:2]

    def _confirmed_ooms(self, hints: list[Observation]) -> list[Observation]:
        """Once real steps have needed as much as a hint says, its neighbours' OOMs are not run again."""
        is_confirmed = not self.executor.base(self.task).exact and any(
            seen.batch_size == hint.batch_size and seen.tensor_bytes >= hint.tensor_bytes * _SAME_NEED > 0
            for seen in self.log.observations
            for hint in hints
        )
        passed = max((seen.batch_size for seen in self.log.observations if seen.outcome == "fits"), default=0)
        return [hint for hint in hints if is_confirmed and hint.outcome == "oom" and hint.batch_size > passed]

    def _is_fact(self, seen: Observation) -> bool:
        return seen.exact and self.executor.base(self.task).exact

    def _is_confirmed(self, seen: Observation) -> bool:
        if seen.outcome == "late_oom":
            return True
        with tolerating(ShortBatch, doing="tracing at a stored size"):
            return self.executor.trace(self.task, seen.batch_size).digest == seen.digest
        return False

    def _needs_its_own_attempt(self, result: SearchResult) -> bool:
        """Whether `max_batch` must be run although a larger size passed: a smaller one may need more."""
        if not result.best_pass or result.best_pass.batch_size == result.max_batch:
            return False
        smaller = self.executor.trace(self.task, result.max_batch)
        larger = self.executor.trace(self.task, result.best_pass.batch_size)
        if smaller.error != larger.error or peak_live(smaller.events) > peak_live(larger.events):
            return True
        self._trace_epoch(result.max_batch)
        return not self.fits_epochs(result.max_batch)
