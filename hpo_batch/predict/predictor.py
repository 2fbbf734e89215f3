"""Trace a workload at enough sizes to predict its limit. `estimate` and `explain` both take it from here."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hpo_batch.errors import WorkerLost, WorkloadError
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.model import MemoryModel
from hpo_batch.predict.emulation.gpu import StandInCpu
from hpo_batch.probe.actions import Attempt, RunAttempt, RunTrace, ShortData
from hpo_batch.probe.next_action import too_few_samples
from hpo_batch.probe.traces import Traces
from hpo_batch.probe.worker import Worker
from hpo_batch.records import Candidate, Failure, Task
from hpo_batch.trace.result import Trace

# Scratch memory is no polynomial, so these parts of the answer are traced too.
_FRACTIONS_TRACED = (4, 16, 64)
_MOST_CHECKS = 5
# A trace may have so many events more than that at the base size, or twice as many.
_FEW_EVENTS = 10_000
_GROWTH_OF_REAL_SIZES = 4
_RISE_OF_REAL_PEAKS = 1.5


class Prediction(NamedTuple):
    max_batch: int
    model: MemoryModel


class Predictor:
    """Predicts under one budget, and notes what makes that unsure.

    Args:
        caps: The budget, and then the larger limits that training may meet.

    Attributes:
        up_to: The ceiling, which falls if a data function runs out of samples.
    """

    def __init__(self, worker: Worker, caps: Sequence[int], up_to: int) -> None:
        self.worker, self.up_to, self.allowed_bytes = worker, up_to, caps[0]
        self.caveats: list[str] = []
        self._caps, self._base_size, self._multiple = caps, worker.info.base_size, worker.info.multiple_of

    def predict(self, task: Task, at: int = 0) -> Prediction:
        """With `at`, only that size and the limit are of interest, so fewer sizes are traced."""
        traces = self._with_sizes(self._base_traces(task), task, [at, self._base_size + self._multiple])
        if traces.base.guessed:
            self.caveats.append(
                "The step acts on values (.item(), a mask, a branch) or draws Python's or NumPy's random "
                "numbers. The trace guessed, and real data may take a path that needs more."
            )
        if traces.base.compiled:
            self.caveats.append("The step is compiled, and this is its eager form, which needs other memory.")
        if traces.base.error:
            model = MemoryModel(self._measured(task, traces.base.error))
        else:
            model = _model_of(self._traced_at_the_limit(task, traces, has_fractions=not at))
            model = replace(model, training_steps=None) if task.mode == "eval" else model
        return Prediction(model.largest(self._ceiling(task), self._multiple, *self._caps), model)

    def fits(self, size: int) -> bool:
        """With no search for the limit. A step that raises at this size does not fit."""
        traces = self._with_sizes(self._base_traces(Task()), Task(), [size])
        if traces.base.error or traces.raises(size):
            return False
        return _model_of(traces).fits(Candidate(size), self.allowed_bytes)

    def _base_traces(self, task: Task) -> Traces:
        base = self.worker.run(RunTrace(task, self._base_size))
        if isinstance(base, ShortData):
            raise too_few_samples(base.sample_count)
        assert isinstance(base, Trace)
        return Traces({self._base_size: base}, self.worker.target.caching)

    def _ceiling(self, task: Task) -> int:
        return task.loader_batch_size if task.mode == "split" else self.up_to

    def _with_sizes(self, traces: Traces, task: Task, sizes: Sequence[int]) -> Traces:
        for size in sizes:
            if size > self._base_size and size not in traces and not traces.base.error:
                found = self.worker.run(RunTrace(task, size))
                if isinstance(found, Trace):
                    traces = traces.add(size, found)
                elif isinstance(found, ShortData) and found.sample_count:
                    self.up_to = min(self.up_to, found.sample_count)
        return traces

    def _traced_at_the_limit(self, task: Task, traces: Traces, *, has_fractions: bool) -> Traces:
        """Trace at the predicted limit, until the curve has foreseen that trace."""
        least = self._base_size + 2 * self._multiple  # a third size shows what is quadratic
        for turn in range(_MOST_CHECKS):
            before, needed = traces.curve, _model_of(traces).training
            limit = needed.largest(self.allowed_bytes, self._ceiling(task), checks_below=False)
            most = min(limit, _largest_worth_tracing(traces, self._base_size + self._multiple))
            size = max(most - most % self._multiple, least)
            parts = _FRACTIONS_TRACED if has_fractions and not turn and most == limit else ()
            smaller = [size // count // self._multiple * self._multiple for count in parts]
            traces = self._with_sizes(traces, task, [size, *smaller])
            if size in traces and traces[size].error:
                self.caveats.append(
                    f"At batch {size} the trace stopped, so that size may not run: {traces[size].error}"
                )
            if size in traces and (traces[size].error or traces.is_foreseen(size, before)):
                break
        if anchors := traces.curve.anchors:
            self.caveats.append(
                "The step allocates differently at different sizes, so the figures between and beyond "
                f"batches {', '.join(str(size) for size, _ in anchors)} are rough."
            )
        return traces

    def _measured(self, task: Task, trace_error: str) -> Curve:
        """Real steps on the CPU tell a bug from a step that fake tensors cannot follow."""
        peaks: dict[int, int] = {}
        size = self._base_size
        # At small sizes the update makes the peak. The slope shows only once the activations do.
        while len(peaks) < 2 or (
            sorted(peaks.values())[-2] < _RISE_OF_REAL_PEAKS * peaks[self._base_size] and size <= self.up_to
        ):
            found = self._run_on_the_host(task, size)
            if isinstance(found, ShortData):
                if not peaks:
                    raise too_few_samples(found.sample_count)
                self.up_to = min(self.up_to, found.sample_count)
                if self.up_to <= max(peaks):
                    break
                size = self.up_to
                continue
            if found.failure and len(peaks) >= 2:
                break
            if found.failure:
                raise _error_of(found, size, trace_error)
            peaks[size], resident = found.reading.peak_bytes, found.resident
            larger = min(size * _GROWTH_OF_REAL_SIZES, self.up_to)
            size = max(larger - larger % self._multiple, size + self._multiple)
        self.caveats.append(
            f"Fake tensors cannot follow the step ({trace_error}). This is a line through real steps on the "
            f"CPU, up to batch {max(peaks)}. It leaves out CUDA's kernels and allocator, and is rough."
        )
        flat = ((float(peaks[self._base_size]), 0.0, 0.0),)
        return Curve(
            caching=False, resident=resident, polynomials=flat, events=(0,), anchors=tuple(peaks.items())
        )

    def _run_on_the_host(self, task: Task, size: int) -> Attempt | ShortData:
        host, is_eval = StandInCpu(), task.mode == "eval"
        action = RunAttempt(
            candidate=Candidate(self._base_size, 0, size) if is_eval else Candidate(size),
            task=task,
            training_key=None if is_eval else ("train", ""),
            allowed_bytes=host.default_budget(host.free_bytes()),
            need_bytes=0,
        )
        found = self.worker.run(action, action.allowed_bytes, host)
        assert isinstance(found, Attempt | ShortData)
        return found


def _largest_worth_tracing(traces: Traces, second_size: int) -> int:
    """A step that loops over its samples, as a detector does, takes longer to trace with each of them."""
    count = len(traces.base.events)
    more = len(traces[second_size].events) - count if second_size in traces else 0
    if more <= 0:
        return sys.maxsize
    return traces.base_size + (second_size - traces.base_size) * max(count, _FEW_EVENTS) // more


def _model_of(traces: Traces) -> MemoryModel:
    return MemoryModel(replace(traces.curve, resident=traces.base.resident), traces.steps)


def _error_of(failed: Attempt, size: int, trace_error: str) -> WorkloadError:
    if failed.failure in (Failure.WORKER_LOST, Failure.TIMED_OUT):
        return WorkerLost(failed.message)
    if failed.failure in (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY):
        return WorkloadError(
            f"Fake tensors cannot follow the step ({trace_error}), and this host has no room for real steps "
            f"at batch {size}. Use hb.Prober on the GPU."
        )
    return WorkloadError(f"The workload raised at batch {size}:\n{failed.traceback}")
