"""Runs the probe's actions on one workload, in another process unless the probe is inline."""

import gc
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from hpo_batch.comparison.split import compare_split
from hpo_batch.comparison.subject import compare
from hpo_batch.comparison.validation import compare_validation
from hpo_batch.data.batches import ShortBatch, batch_source
from hpo_batch.device.base import Device
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import InvalidWorkload, UsageError, WorkerLost, WorkloadError, tolerating
from hpo_batch.probe.actions import (
    Action,
    Attempt,
    Recording,
    RunAttempt,
    RunComparison,
    RunRecording,
    RunTiming,
    RunTrace,
    ShortData,
    Timing,
)
from hpo_batch.probe.attempt import Conditions, attempt
from hpo_batch.probe.evidence import Result
from hpo_batch.probe.recording import record
from hpo_batch.probe.timing import time_steps
from hpo_batch.probe.tracing_worker import TraceMemo, TracingWorker
from hpo_batch.progress import progress
from hpo_batch.records import Comparison, Failure, Task
from hpo_batch.step.first_steps import UPDATES
from hpo_batch.step.tasks import Sources
from hpo_batch.step.workload import Workload
from hpo_batch.trace.result import Trace
from hpo_batch.trace.varying_steps import is_steady
from hpo_batch.units import format_bytes
from hpo_batch.worker.launch import warm_up
from hpo_batch.worker.payload_writer import PayloadWriter
from hpo_batch.worker.runner import TimedOut
from hpo_batch.worker.scratch import scratch_file

Returned = TypeVar("Returned")

logger = logging.getLogger("hpo_batch.probe")


def require_workload(work: object) -> None:
    if not isinstance(work, Workload):
        raise UsageError(f"Expected a hb.Workload(model, data, ...), not {type(work).__name__}.")


@contextmanager
def open_worker(
    work: Workload,
    target: TraceTarget,
    *,
    inline: bool,
    timeout_s: float,
    memo: TraceMemo | None = None,
    up_to: int = 0,
) -> Iterator["Worker"]:
    """Scan the workload's data, and pack it. No process starts until there is something to run."""
    if not inline:
        warm_up()
    kind = torch.device(target.name).type
    if work.autocast is None and torch.is_autocast_enabled(kind):
        work = replace(work, autocast=torch.get_autocast_dtype(kind))  # the caller trains in this block
    training = validation = batch_source(work.data, keeps_its_size=up_to == 1)
    if work.eval_data is not None:
        validation = replace(batch_source(work.eval_data, keeps_its_size=True), is_validation=True)
    writer = PayloadWriter(work, Sources(training, validation), inline=inline)
    with closing(
        Worker(writer, target, {} if memo is None else memo, None if inline else timeout_s)
    ) as worker:
        yield worker


class Worker(TracingWorker):
    """Whatever runs on real tensors gets a new process to itself."""

    def __init__(
        self, writer: PayloadWriter, target: TraceTarget, memo: TraceMemo, timeout_s: float | None
    ) -> None:
        super().__init__(writer, target, memo, timeout_s)
        self._tensor_data: dict[bool, str | bytes] = {}
        self._files = ExitStack()

    def run(self, action: Action, cap_bytes: int = 0, device: Device | None = None) -> Result:
        """Short data and a lost process are results too. What runs on real tensors is held to the cap."""
        try:
            if isinstance(action, RunTrace):
                return self.trace(action.task, action.size)
            on = device or self.target
            assert isinstance(on, Device)
            if isinstance(action, RunAttempt):
                return self._attempt(action, on, cap_bytes)
            if isinstance(action, RunRecording):
                return self._record(action, on, cap_bytes)
            if isinstance(action, RunTiming):
                return self._time(action, on, cap_bytes)
            return self._compare(action, on, cap_bytes)
        except ShortBatch as short:
            return ShortData(short.available, short.is_validation)

    def close(self) -> None:
        with self._files:
            self._runner.close()

    def _attempt(self, action: RunAttempt, device: Device, cap_bytes: int) -> Attempt:
        logger.info(
            "Running %s at batch %d within %s", action.task.mode, action.size, format_bytes(cap_bytes)
        )
        task = action.candidate.task if action.training_key else action.task
        conditions = self._conditions(task, self._updates_needed(action, device))
        run = partial(self._compiled_and_cached, device, cap_bytes, action=action, conditions=conditions)
        try:
            with progress(f"running real steps at batch {action.size}"):
                if device.has_cache and self._may_leave_out_weights():
                    with tolerating(InvalidWorkload, doing="running steps on random weights"):
                        found = run(has_weights=False)
                        if (found.validation or found).failure in (None, Failure.OUT_OF_MEMORY):
                            return found
                return run()
        except WorkerLost as lost:
            failure = Failure.TIMED_OUT if isinstance(lost, TimedOut) else Failure.WORKER_LOST
            return Attempt(failure=failure, message=str(lost))
        except InvalidWorkload as error:
            if not action.halves:
                raise
            return Attempt(failure=Failure.WORKER_LOST, message=str(error))  # the batch cannot be halved

    def _compiled_and_cached(self, device: Device, cap_bytes: int, **arguments: Any) -> Attempt:
        """Steps that compile a graph leave the allocator in another state than steps that load it from the
        compiler's cache. The training may do either, so both must fit.
        """
        run = partial(self._on_real_tensors, attempt, device, cap_bytes, **arguments)
        first = run()
        if first.has_compiled and device.has_cache and not (first.validation or first).failure:
            return max(first, run(), key=_severity)
        return first

    def _record(self, action: RunRecording, device: Device, cap_bytes: int) -> Recording:
        """Whatever goes wrong here, the attempts that follow will show it again."""
        logger.info("Recording real allocations below batch %d", action.size)
        conditions = {task: self._conditions(task, UPDATES) for task in action.tasks}
        has_weights = not self._may_leave_out_weights()
        with tolerating(WorkloadError, doing="recording allocations"), progress("recording real allocations"):
            return self._on_real_tensors(
                record, device, cap_bytes, has_weights, action=action, conditions=conditions
            )
        return {}

    def _conditions(self, task: Task, updates: int) -> Conditions:
        base = self.trace(task)
        return Conditions(
            survey=replace(
                base.survey,
                jumps=base.jumps if base.compiled else None,
                is_open=bool(base.error) and task.mode != "eval",
            ),
            compiled=base.compiled,
            touched=base.touched,
            follows_data=base.follows_data,
            checks_values=any(each.checksum is not None for each in self._base_traces()),
            updates=updates,
        )

    def _may_leave_out_weights(self) -> bool:
        """Large weights take longer to send than a GPU takes for the steps, which seldom read them."""
        return bool(self.writer.large_weights) and all(each.exact for each in self._base_traces())

    def _base_traces(self) -> list[Trace]:
        return [self.trace(task) for task, traces in self.traces.items() if traces]

    def _compare(self, action: RunComparison, device: Device, cap_bytes: int) -> Comparison:
        candidate = action.candidate
        question = partial(compare_validation, fitting_size=candidate.eval_batch_size)
        if action.of == "split":
            question = partial(
                compare_split, batch_size=candidate.batch_size, micro_batch_size=candidate.micro_batch_size
            )
        try:
            with progress("comparing results at two batch sizes"):
                return self._on_real_tensors(
                    compare,
                    device,
                    cap_bytes,
                    question=question,
                    checkpointed_blocks=candidate.checkpointed_blocks,
                )
        except WorkerLost as lost:
            return Comparison(obstacle=f"its worker was lost ({str(lost).splitlines()[0]})")

    def _time(self, action: RunTiming, device: Device, cap_bytes: int) -> tuple[Timing, ...]:
        logger.info("Timing steps at batches up to %d", action.sizes[-1])
        conditions = self._conditions(Task(), UPDATES)
        with progress("timing steps"):
            return self._on_real_tensors(time_steps, device, cap_bytes, action=action, conditions=conditions)

    def _on_real_tensors(
        self,
        function: Callable[..., Returned],
        device: Device,
        cap_bytes: int,
        has_weights: bool = True,
        **arguments: Any,
    ) -> Returned:
        """A trace may have left a fake tensor in the user's globals, and real steps leave memory behind."""
        self._runner.close()
        if has_weights not in self._tensor_data:
            self._tensor_data[has_weights] = self._write_tensor_data(has_weights)
        with ExitStack() as after:
            after.callback(self._runner.close)
            if self._is_inline:
                after.callback(device.release_cache)
                after.callback(gc.collect)
            return self._runner.call(
                function,
                device=device,
                allowed_bytes=cap_bytes,
                tensor_data=self._tensor_data[has_weights],
                own_process=not self._is_inline,
                **arguments,
            )

    def _updates_needed(self, action: RunAttempt, device: Device) -> int:
        """Every step shapes a GPU's cache, and a trace shows neither a recompile nor DDP's new buckets."""
        task, size = action.candidate.task, action.candidate.forward_size
        is_plain = action.is_quick or not (device.has_cache or self.trace(task).compiled)
        if not (is_plain and action.training_key) or self.work.parallel or action.halves:
            return UPDATES
        is_repeated = is_steady(self.trace(task)) and is_steady(self.trace(task, size))
        return UPDATES - 1 if is_repeated else UPDATES

    def _write_tensor_data(self, has_weights: bool) -> str | bytes:
        """The path of a file that holds the weights or, if the disk is full, the weights themselves."""
        try:
            with ExitStack() as stack:
                file, path = stack.enter_context(scratch_file())
                self.writer.write_tensor_data(file, has_weights)
                self._files.push(stack.pop_all())
                return path
        except OSError as error:
            logger.debug("The weights go to the worker through a pipe: %r", error)
        in_memory = io.BytesIO()
        self.writer.write_tensor_data(in_memory, has_weights)
        return in_memory.getvalue()


def _severity(result: Attempt) -> tuple[bool, int]:
    last = result.validation or result
    return last.failure is not None, last.reading.peak_bytes
