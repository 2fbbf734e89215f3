"""All that one call knows of a workload: the store's rows, and the results of its own actions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from hpo_batch.memory.curve import Curve
from hpo_batch.probe.actions import (
    Action,
    Attempt,
    Recording,
    RowKey,
    RunAttempt,
    RunComparison,
    RunRecording,
    RunTiming,
    RunTrace,
    ShortData,
    Timing,
)
from hpo_batch.probe.traces import Traces
from hpo_batch.records import QUICK_STEPS, TIMED, Comparison, Environment, Failure, Observation, Outcome, Task
from hpo_batch.store.exchange import Measurements
from hpo_batch.trace.result import Trace

Result = Trace | Attempt | Comparison | ShortData | Recording | tuple[Timing, ...]

_VARIANT_LENGTH = 32
_MEMORY_FAILURES = (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY, Failure.AMBIGUOUS)


@dataclass(frozen=True, kw_only=True)
class WorkloadInfo:
    """What is known of a workload without running it.

    Attributes:
        base_size: The smallest size that is traced. Its trace gives the signature.
        default_up_to: The largest batch of interest, unless the user names one.
        has_loss: Whether it has `loss=`, which a split needs.
        has_own_loop: Whether it has `train=`.
        sample_count: The length of `data`, if it has one.
        is_one_sample: Whether it will train on one sample at a time, so that no update of two need fit.
        eval_loader_size: The batch size of `eval_data`, if that is a loader; else 0.
        eval_sample_count: The length of `eval_data`, if it has one.
    """

    base_size: int = 2
    multiple_of: int = 1
    default_up_to: int
    has_loss: bool = True
    has_own_loop: bool = False
    only_predicts: bool = False
    is_one_sample: bool = False
    has_validation: bool = False
    has_eval_data: bool = False
    sample_count: int | None = None
    eval_loader_size: int = 0
    eval_sample_count: int | None = None

    @property
    def eval_task(self) -> Task:
        return Task("eval", 1 if self.is_one_sample else self.base_size)

    def eval_task_beside(self, training: Task) -> Task:
        """An update precedes validation, and it may fit only with the training's checkpointing."""
        return replace(self.eval_task, checkpointed_blocks=training.checkpointed_blocks)


@dataclass(frozen=True, kw_only=True)
class OwnObservation(Observation):
    """An observation that this call has made, with what the store does not keep.

    Attributes:
        is_foreseen: The trace met the same error. A trace sees no values, so the size is to blame.
        is_repeated: An earlier attempt at this size failed too.
        halves: What the batch's halves did, if they were run after an error.
    """

    task: Task
    action: RunAttempt
    attempt: Attempt
    is_foreseen: bool = False
    is_repeated: bool = False
    halves: Attempt | None = None

    @property
    def is_lost(self) -> bool:
        """The worker crashed, hung or was killed. That bounds this search, and is no fact about the model."""
        return self.attempt.failure in (Failure.WORKER_LOST, Failure.TIMED_OUT)

    @property
    def may_be_a_bug(self) -> bool:
        """The step raised, and not plainly for want of memory."""
        return not self.is_lost and (self.outcome == "kernel" or self.attempt.failure is Failure.AMBIGUOUS)

    def row(self) -> Observation:
        return Observation(**{part.name: getattr(self, part.name) for part in fields(Observation)})


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """It never changes: `add` returns a new one.

    Attributes:
        stored: The store's rows for this signature and environment.
        elsewhere: Its rows from another kind of GPU, which show what a trace misses.
        own: This call's observations, the latest for each task and size.
        attempts: The size of each attempt that this call has run.
        recorded: The tasks whose real allocations were asked for.
        timings: The times that this call has taken.
        short_data: The actions for which the data had too few samples.
    """

    workload: WorkloadInfo
    environment: Environment
    traces: Mapping[Task, Traces]
    stored: Measurements = field(default_factory=Measurements)
    elsewhere: Measurements = field(default_factory=Measurements)
    own: tuple[OwnObservation, ...] = ()
    attempts: tuple[int, ...] = ()
    comparisons: Mapping[RunComparison, Comparison] = field(default_factory=dict)
    recorded: frozenset[Task] = frozenset()
    timings: tuple[Timing, ...] = ()
    short_data: Mapping[Action, ShortData] = field(default_factory=dict)

    @property
    def base_trace(self) -> Trace:
        return self.traces[Task()].base

    @property
    def signature(self) -> str:
        return self.base_trace.digest

    @property
    def has_lost_a_worker(self) -> bool:
        return any(seen.is_lost for seen in self.own)

    def key_of(self, task: Task) -> RowKey:
        return _key_of(task, self.traces[task].base)

    def within_data(self, size: int, task: Task) -> int:
        """The size or, if a data function has run out of samples below it, their number."""
        is_validation = task.mode == "eval" and self.workload.has_eval_data
        counts = (
            each.sample_count for each in self.short_data.values() if each.is_validation == is_validation
        )
        return min([size, *filter(None, counts)])

    def new_curves(self) -> dict[RowKey, Curve]:
        """Those to store: the curves that led to attempts, and those that the store lacks."""
        measured = {seen.task for seen in self.own}
        return {
            self.key_of(task): traces.curve
            for task, traces in self.traces.items()
            if not traces.has_stored_curve
            and (task in measured or not (traces.stored_curve or task.checkpointed_blocks))
        }

    def row_of(self, timing: Timing) -> Observation:
        return Observation(
            mode=TIMED[0],
            variant=TIMED[1],
            batch_size=timing.size,
            digest=self.signature,
            exact=self.base_trace.exact,
            outcome="fits",
            allowed_bytes=timing.reading.peak_bytes,
            peak_bytes=timing.reading.peak_bytes,
            tensor_bytes=timing.reading.tensor_bytes,
            seconds=timing.step_seconds,
        )

    def with_stored(self, stored: Measurements) -> "Evidence":
        traces = {
            task: each.with_stored(stored.curves.get(self.key_of(task))) for task, each in self.traces.items()
        }
        return replace(self, stored=stored, traces=traces)

    def add(self, action: Action, result: Result) -> "Evidence":
        match action, result:
            case _, ShortData():
                return replace(self, short_data={**self.short_data, action: result})
            case RunTrace(), Trace():
                return self._add_trace(action, result)
            case RunAttempt(), Attempt():
                size = action.candidate.forward_size if action.training_key else action.size
                return replace(self._add_attempt(action, result), attempts=(*self.attempts, size))
            case RunRecording(), dict():
                traces = {task: each.add_recorded(result.get(task, {})) for task, each in self.traces.items()}
                attempts = (*self.attempts, max(result.get(action.tasks[0]) or [action.size]))
                return replace(
                    self, traces=traces, recorded=self.recorded.union(action.tasks), attempts=attempts
                )
            case RunComparison(), Comparison():
                return replace(self, comparisons={**self.comparisons, action: result})
            case RunTiming(), tuple():
                return replace(self, timings=(*self.timings, *result))
        raise AssertionError(f"{result!r} is no result of {action!r}")

    def _add_trace(self, action: RunTrace, trace: Trace) -> "Evidence":
        task = action.task
        if task in self.traces:
            return replace(self, traces={**self.traces, task: self.traces[task].add(action.size, trace)})
        stored_curve = self.stored.curves.get(_key_of(task, trace))
        first = Traces({action.size: trace}, self.traces[Task()].caching, stored_curve)
        return replace(self, traces={**self.traces, task: first})

    def _add_attempt(self, action: RunAttempt, attempt: Attempt) -> "Evidence":
        is_lost = attempt.failure in (Failure.WORKER_LOST, Failure.TIMED_OUT)
        if is_lost or action.halves or not action.training_key:
            parts = {action.task: attempt.validation or attempt}
        else:
            parts = {action.candidate.task: attempt}
            if attempt.validation:
                parts[self.workload.eval_task_beside(action.candidate.task)] = attempt.validation
        own = {(seen.key, seen.batch_size): seen for seen in self.own}
        for task, part in parts.items():
            seen = self._observation(task, action, part)
            if earlier := own.get((seen.key, seen.batch_size)):
                is_repeated = earlier.attempt.failure is not None
                seen = (
                    replace(earlier, halves=part) if action.halves else replace(seen, is_repeated=is_repeated)
                )
            own[seen.key, seen.batch_size] = seen
        return replace(self, own=tuple(own.values()))

    def _observation(self, task: Task, action: RunAttempt, attempt: Attempt) -> OwnObservation:
        key, size = action.training_key, action.candidate.forward_size
        if task.mode == "eval":
            key, size = action.eval_key, action.candidate.eval_batch_size
        assert key is not None
        traces, reading = self.traces[task], attempt.reading
        outcome: Outcome = "oom" if attempt.failure in _MEMORY_FAILURES else "kernel"
        if attempt.failure is None:
            outcome = "fits" if reading.peak_bytes <= action.allowed_bytes else "oom"
        trace = traces[size]
        is_foreseen = bool(attempt.failure and trace.error) and trace.error == attempt.message
        # A trace that stopped at the very error that real steps meet has followed them exactly.
        is_followed = trace.exact or (is_foreseen and not trace.guessed)
        return OwnObservation(
            mode=key[0],
            variant=key[1],
            batch_size=size,
            digest=trace.digest,
            exact=traces.base.exact and is_followed and trace.checksum in (None, attempt.checksum),
            outcome=outcome,
            allowed_bytes=action.allowed_bytes,
            peak_bytes=reading.peak_bytes,
            tensor_bytes=0 if attempt.failure else reading.tensor_bytes,
            seconds=attempt.seconds,
            message=QUICK_STEPS
            if action.is_quick and outcome == "fits"
            else ""
            if outcome == "oom"
            else attempt.message,
            task=task,
            action=action,
            attempt=attempt,
            is_foreseen=is_foreseen,
        )


def _key_of(task: Task, base: Trace) -> RowKey:
    """The base trace tells one split, `evaluate` or checkpointing from another of the same model."""
    digest, blocks = base.digest[:_VARIANT_LENGTH], task.checkpointed_blocks
    if blocks:
        return task.mode, f"{blocks} checkpointed, {digest}"
    return task.mode, "" if task.mode == "train" else digest
