"""One task's real attempts as observations, what their errors mean, and which of them may be shared."""

from collections.abc import Callable
from dataclasses import replace

from hpo_batch.device.failures import Failure
from hpo_batch.errors import WorkerLost, WorkloadError
from hpo_batch.probe.attempt import Attempt
from hpo_batch.probe.executor import Executor, logger
from hpo_batch.probe.probe import TaskKey
from hpo_batch.probe.search import Lost, SearchResult
from hpo_batch.records import Breakdown, Observation, Outcome
from hpo_batch.units import format_bytes
from hpo_batch.workload.tasks import Task

_MEMORY_FAILURES = (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY, Failure.AMBIGUOUS)
# What steps ask of a batch size: pairs for Mixup, triplets, groups for a norm, tiles for a kernel.
_LIKELY_MULTIPLES = (2, 3, 4, 8, 16)


class AttemptLog:
    """What this call has run of one task.

    Attributes:
        stored: The stored rows that are taken as facts.
        tracebacks: By size, those of the errors that may be bugs.
        multiple: Only multiples of this can run: the workload says so, or its errors have shown it.
        first_traced_error: The smallest size at which the trace raises, once that has been looked for.
        resident: As real steps found it.
    """

    def __init__(self, executor: Executor, task: Task, key: TaskKey, allowed_bytes: int) -> None:
        self.observations: list[Observation] = []
        self.stored: list[Observation] = []
        self.tracebacks: dict[int, str] = {}
        has_own_data = task.mode == "eval" and executor.work.eval_data is not None
        self.multiple = 1 if has_own_data else executor.work.multiple_of
        self.first_traced_error = 0
        self.resident: Breakdown | None = None
        self._executor, self._task, self._key, self._allowed_bytes = executor, task, key, allowed_bytes
        self._is_size_to_blame = False  # for the errors that no trace foresaw
        self._has_looked_for_a_multiple = False

    def add(self, size: int, attempt: Attempt | WorkerLost) -> None:
        traced = self._executor.trace(self._task, size)
        blank = Observation(
            mode=self._key[0],
            variant=self._key[1],
            batch_size=size,
            digest=traced.digest,
            exact=False,
            outcome="kernel",
            allowed_bytes=self._allowed_bytes,
            peak_bytes=0,
            tensor_bytes=0,
        )
        if isinstance(attempt, WorkerLost):
            self.observations.append(Lost(**vars(replace(blank, message=str(attempt)))))
            return
        reading = attempt.reading
        outcome: Outcome = "oom" if attempt.failure in _MEMORY_FAILURES else "kernel"
        if attempt.failure is None:
            outcome = "fits" if reading.peak_bytes <= self._allowed_bytes else "oom"
            self.resident = attempt.resident
        if outcome == "kernel" or attempt.failure is Failure.AMBIGUOUS:
            self.tracebacks[size] = attempt.traceback
        logger.info("Batch %d: %s, peak %s", size, outcome, format_bytes(reading.peak_bytes))
        # A trace that stopped at the very error that real steps meet has followed them exactly.
        is_followed = traced.exact or (self._is_foreseen(size, attempt.message) and not traced.guessed)
        has_same_values = traced.checksum in (None, attempt.checksum)
        seen = replace(
            blank,
            exact=self._executor.base(self._task).exact and is_followed and has_same_values,
            outcome=outcome,
            peak_bytes=reading.peak_bytes,
            tensor_bytes=0 if attempt.failure else reading.tensor_bytes,
            seconds=attempt.seconds,
            message="" if outcome == "oom" else attempt.message,
        )
        self.observations.append(seen)

    def facts(self) -> list[Observation]:
        """The observations to store. Errors count only above a size that ran, and as hints if in doubt."""
        ran = [seen.batch_size for seen in (*self.observations, *self.stored) if seen.tensor_bytes]
        facts = []
        for seen in self.observations:
            size = seen.batch_size
            is_limit = ran and size > max(min(ran), self._executor.base_size) and size % self.multiple == 0
            if not isinstance(seen, Lost) and (size not in self.tracebacks or is_limit):
                facts.append(replace(seen, exact=False) if self._is_doubted(seen) else seen)
        return facts

    def may_be_transient(self, size: int, attempt: Attempt | WorkerLost) -> bool:
        """Whether this is a first error that a second try may not meet: a full disk, a lost connection."""
        if isinstance(attempt, WorkerLost) or attempt.failure in (None, *_MEMORY_FAILURES):
            return False
        return attempt.is_from_the_system or not (self.tracebacks or self._is_foreseen(size, attempt.message))

    def notice_multiple(self, size: int, fails: Callable[[int], bool] | None = None) -> bool:
        """After an error at a size: whether it is because the step takes only multiples of some number.

        Args:
            fails: Runs a size for real. It is asked only about pairs, where traces miss the error.
        """
        if self.multiple == 1 and size > 1 and not self._has_looked_for_a_multiple:
            messages = [seen.message for seen in self.observations if seen.batch_size == size]
            if not messages or self._is_foreseen(size, messages[-1]):
                self.multiple = self._multiple_in_traces(size)
            elif fails and size % 2:
                self._has_looked_for_a_multiple = True
                self.multiple = 2 if not fails(2) and fails(3) and not fails(4) else 1
        return size % self.multiple != 0

    def error_to_check(self, result: SearchResult) -> int:
        """The size of this call's error at which the search has stopped, if its cause is still open."""
        failure = result.first_failure
        if failure is None or isinstance(failure, Lost) or failure not in self.observations:
            return 0
        is_checkable = result.max_batch >= 2 and self.multiple == 1 and self._task.mode != "split"
        return failure.batch_size if is_checkable and self._is_doubted(failure) else 0

    def conclude_from_halves(self, size: int, halves: Attempt) -> None:
        """A half of the batch that failed is smaller than one that ran. If it fails too, the data is bad."""
        if halves.failure is None:
            self._is_size_to_blame = True
        elif halves.is_error:
            self._forget_errors()
            raise WorkloadError(
                f"The workload raised on a sample among the first {size}, whatever the batch size. "
                f"Look for a bad label or value.\n{halves.traceback}"
            )

    def raise_if_from_the_system(self, size: int, attempt: Attempt | WorkerLost) -> None:
        if isinstance(attempt, Attempt) and attempt.is_from_the_system:
            self._forget_errors()
            raise WorkloadError(f"The workload raised twice at batch {size}:\n{attempt.traceback}")

    def raise_if_broken(self, result: SearchResult) -> None:
        """An error at the base size is a bug and no limit. One at a single sample may be BatchNorm's."""
        by_size = {
            seen.batch_size: seen for seen in self.observations if seen.batch_size % self.multiple == 0
        }
        base_size = max(self._executor.base_size, self.multiple)
        smallest = by_size.get(base_size) or by_size.get(1)
        is_plain_error = smallest and smallest.outcome == "kernel" and not isinstance(smallest, Lost)
        if result.max_batch >= (base_size if is_plain_error else 1):
            return
        if smallest and (size := smallest.batch_size) in self.tracebacks:
            raise WorkloadError(f"The workload raised at batch {size}:\n{self.tracebacks[size]}")
        for seen in (smallest, result.first_failure):
            if isinstance(seen, Lost):
                raise WorkerLost(f"At batch {seen.batch_size}: {seen.message}")

    def _multiple_in_traces(self, size: int) -> int:
        kind = self._executor.trace(self._task, size).error.partition(":")[0]

        def raises(other: int) -> bool:
            return self._executor.trace(self._task, other).error.partition(":")[0] == kind

        for multiple in _LIKELY_MULTIPLES:
            above = max(size - size % multiple + multiple, 2 * multiple)
            if size % multiple and not raises(multiple) and raises(multiple + 1) and not raises(above):
                return multiple
        return 1

    def _is_foreseen(self, size: int, message: str) -> bool:
        """A trace sees no values, so an error that it meets too is the size's doing."""
        return bool(message) and self._executor.trace(self._task, size).error == message

    def _is_doubted(self, seen: Observation) -> bool:
        is_explained = self._is_size_to_blame or self._is_foreseen(seen.batch_size, seen.message)
        return seen.batch_size in self.tracebacks and not is_explained

    def _forget_errors(self) -> None:
        self.observations = [seen for seen in self.observations if seen.batch_size not in self.tracebacks]
