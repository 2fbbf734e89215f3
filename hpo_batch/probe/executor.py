"""One workload, packed once, and the traces and real attempts that are run on it."""

import gc
import hashlib
import io
import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import UsageError, WorkerLost, WorkloadError, tolerating
from hpo_batch.memory.allocator import peak_live
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import TracedSteps, short_size
from hpo_batch.memory.piecewise import fit_piecewise
from hpo_batch.probe.attempt import Attempt, Conditions, Job, attempt, holds_nothing
from hpo_batch.probe.comparison import Comparison, Subject, compare
from hpo_batch.progress import progress
from hpo_batch.records import Breakdown, Description
from hpo_batch.trace.later_steps import first_step_tells_all, with_later_steps
from hpo_batch.trace.leftovers import Leftovers
from hpo_batch.trace.op_cache import share_shortcuts, shared_shortcuts
from hpo_batch.trace.result import Trace
from hpo_batch.trace.tracer import base_size_of, trace
from hpo_batch.trace.varying_steps import heaviest_trace, is_steady
from hpo_batch.worker.launch import warm_up
from hpo_batch.worker.payload import Payload
from hpo_batch.worker.payload_writer import PayloadWriter
from hpo_batch.worker.runner import InlineRunner, ProcessRunner, TimedOut
from hpo_batch.worker.scratch import scratch_file
from hpo_batch.workload.batches import batch_source
from hpo_batch.workload.fixed_draws import Quantiles
from hpo_batch.workload.loop import UPDATES
from hpo_batch.workload.tasks import Sources, Task
from hpo_batch.workload.workload import Workload

MOST_SAMPLES_IN_A_BATCH = 65_536
# A check needs the trace at its own size anyway. A larger one may be slow, and is seldom the answer.
_LARGEST_SECOND_TRACE = 512
_MOST_TRACES_IN_A_CURVE = 8
_MOST_TRACES_FOR_EPOCHS = 12
# A curve that is this near to a trace need not be fitted again.
_CURVE_TOLERANCE = 0.005

# For calls in quick succession: a payload that is the same to the byte need not be traced again.
TraceMemo = dict[bytes, dict[Task, dict[int, Trace]]]

logger = logging.getLogger("hpo_batch.probe")


@contextmanager
def open_executor(
    work: Workload, target: TraceTarget, *, inline: bool, timeout_s: float, memo: TraceMemo | None = None
) -> Iterator["Executor"]:
    """Scan the workload's data, and pack it for workers."""
    if not inline:
        warm_up()
    kind = torch.device(target.name).type
    if work.autocast is None and torch.is_autocast_enabled(kind):
        work = replace(work, autocast=torch.get_autocast_dtype(kind))  # the caller trains in this block
    training = validation = batch_source(work.data)
    if work.eval_data is not None:
        validation = replace(batch_source(work.eval_data), is_validation=True)
    sources = Sources(training, validation)
    writer = PayloadWriter(work, sources, inline=inline)
    payload = writer.pack()
    traces = {} if memo is None else memo.setdefault(payload.fingerprint(), {})
    with closing(
        Executor(writer, payload, target, traces, timeout_s=None if inline else timeout_s)
    ) as executor:
        yield executor


class Executor:
    """Runs traces and real attempts in one worker at a time. No worker runs two attempts.

    Args:
        timeout_s: For each call to a worker process. With None, calls run in this process.

    Attributes:
        base_size: The smallest size that is traced. Its trace gives the signature.
    """

    def __init__(
        self,
        writer: PayloadWriter,
        payload: Payload,
        target: TraceTarget,
        traces: dict[Task, dict[int, Trace]],
        *,
        timeout_s: float | None,
    ) -> None:
        self.writer, self.work, self.sources = writer, writer.work, writer.sources
        self.base_size = base_size_of(self.work)
        self.default_up_to = min(
            self.sources.training.length or MOST_SAMPLES_IN_A_BATCH, MOST_SAMPLES_IN_A_BATCH
        )
        self._payload, self._target, self._traces, self._timeout_s = payload, target, traces, timeout_s
        self._worker = InlineRunner(payload) if timeout_s is None else ProcessRunner(payload, timeout_s)
        self._curves: dict[object, Curve] = {}
        self._crashes_when_traced = False
        self._files = ExitStack()

    def close(self) -> None:
        with self._files:
            self._worker.close()

    def base(self, task: Task) -> Trace:
        return self.trace(task, self.base_size)

    def trace(self, task: Task, size: int) -> Trace:
        traces = self._traces.setdefault(task, {})
        if not traces:
            traces[self.base_size] = self._trace_base(task)
        if size not in traces:
            traces[size] = self._trace_like(traces[self.base_size], task, size)
        return traces[size]

    def labelled_trace(self, task: Task, size: int) -> Trace:
        """The same trace, with the module and the operation behind each allocation."""
        base, traces = self.base(task), self._traces[task]
        if size not in traces or traces[size].labels is None:
            traces[size] = self._trace_like(base, replace(task, is_labelled=True), size)
        return traces[size]

    def sketch(self, task: Task, size: int) -> Trace:
        """For predictions alone: a trace whose later steps are filled in, where the first tells them."""
        base, sketch = self.base(task), None
        if size not in self._traces[task] and task.mode != "eval" and first_step_tells_all(base):
            sketch = with_later_steps(self._trace_like(base, task, size, updates=1), base)
        return sketch or self.trace(task, size)

    def curve(self, task: Task, up_to: int) -> Curve:
        """Fitted to every trace so far. A second size is traced if there is none yet."""
        base, multiple = self.base(task), self.work.multiple_of
        if len(self._traces[task]) == 1 and not base.error:
            is_useful = self.base_size < up_to <= _LARGEST_SECOND_TRACE and up_to % multiple == 0
            self.trace(task, up_to if is_useful else self.base_size + multiple)
        return self._fitted(task, Curve.fit)

    def traced_steps(self, task: Task, up_to: int) -> TracedSteps | None:
        """The steps for the allocator model, if it can follow them through an epoch."""
        self.curve(task, up_to)
        base, curve = self.base(task), self._fitted(task, fit_piecewise)
        steps = TracedSteps(curve, (base.model_end, *base.step_ends))
        is_whole = curve.caching and not base.error and len(curve.events) == len(base.events)
        return steps if is_whole and steps.can_go_on() else None

    def trace_epoch(self, task: Task, size: int, multiple: int) -> bool:
        """Trace a size and its short last batch, as scratch follows no curve. Returns whether that is new."""
        before = len(self._traces[task])
        if before < _MOST_TRACES_FOR_EPOCHS and self.traced_steps(task, size):
            for count in (size, short_size(size, multiple)):
                self.trace(task, count)
        return len(self._traces[task]) > before

    def refit(self, task: Task, curve: Curve, size: int) -> Curve | None:
        """Trace at a size. If the curve is wrong there (a quadratic loss, a chunked loop), fit it again."""
        if len(self._traces.get(task, ())) >= _MOST_TRACES_IN_A_CURVE or self.base(task).error:
            return None
        found, foreseen_bytes = self.trace(task, size), curve.live_bytes(size)
        if found.error or abs(peak_live(found.events) - foreseen_bytes) <= foreseen_bytes * _CURVE_TOLERANCE:
            return None
        if len(self._traces[task]) == 3:  # a parabola goes through any three points, also a triplet loss's
            between = math.isqrt(size * (self.base_size + 1))
            self.trace(task, max(between - between % self.work.multiple_of, self.base_size))
        better = self.curve(task, size)
        return None if better == curve else better

    def raises(self, task: Task, size: int) -> bool:
        """Whether the step raises when it is traced at this size, though not at the base size."""
        if self.base(task).error:
            return False
        found = self.trace(task, size)
        return bool(found.error) and not found.is_cut_short

    def first_to_raise(self, task: Task, size: int, multiple: int) -> int:
        """Where the errors begin that the trace meets at this size."""
        sizes = range(size % multiple + multiple, size + 1, multiple)
        first = bisect_left(sizes, self.base_size + 1)
        return sizes[bisect_left(sizes, True, min(first, len(sizes) - 1), key=partial(self.raises, task))]

    def move_to(self, device: Device) -> None:
        """Trace on another GPU from now on. Its kernels may take other scratch memory."""
        if device.name != self._target.name:
            self._worker.close()
            if not (isinstance(self._target, Device) and self._target.environment() == device.environment()):
                self._traces, self._curves = {}, {}
            self._target = device

    def vacate(self, device: Device) -> None:
        """The worker's CUDA context would count against what is free. The next call starts another."""
        if device.worker_bytes:
            self._worker.close()

    def attempt(
        self,
        device: Device,
        job: Job,
        allowed_bytes: int,
        room: AbstractContextManager[object] | None = None,
    ) -> Attempt:
        """Run real steps inside `room`."""
        base, is_inline = self.base(job.task), self._timeout_s is None
        bases = [traces[self.base_size] for traces in self._traces.values() if traces]
        conditions = Conditions(
            allowed_bytes=allowed_bytes,
            tensor_data=self._tensor_data,
            own_process=not is_inline,
            quantiles=base.quantiles,
            compiled=base.compiled,
            touched=base.touched,
            follows_data=base.follows_data,
            is_untraced=bool(base.error),
            checks_values=any(each.checksum is not None for each in bases),
            updates=self._updates_needed(device, job),
        )
        if attempt in self._worker.called:
            self._worker.close()
        with room or nullcontext(), progress(f"running real steps at batch {job.size}"), ExitStack() as after:
            if is_inline:
                after.callback(device.release_cache)
                after.callback(gc.collect)
                return self._worker.call(attempt, device=device, job=job, conditions=conditions)
            after.callback(self._worker.close)
            found = self._attempt_in_worker(device, job, conditions)
            if self._may_trace_after(found, device):
                after.pop_all()
            return found

    def compare(
        self, device: Device, question: Callable[[Subject], Comparison], allowed_bytes: int
    ) -> Comparison:
        """Run a comparison in a worker of its own. With `allowed_bytes` of 0, it has no cap."""
        self._worker.close()
        with progress("comparing results at two batch sizes"), ExitStack() as after:
            if self._timeout_s is None:
                after.callback(device.release_cache)
                after.callback(gc.collect)
            after.callback(self._worker.close)
            try:
                return self._worker.call(
                    compare,
                    question=question,
                    device=device,
                    allowed_bytes=allowed_bytes,
                    tensor_data=self._tensor_data,
                    own_process=self._timeout_s is not None,
                )
            except WorkerLost as lost:
                return Comparison(obstacle=f"its worker was lost ({str(lost).splitlines()[0]})")

    def _attempt_in_worker(self, device: Device, job: Job, conditions: Conditions) -> Attempt:
        run = partial(self._worker.call, attempt, device=device, job=job)
        if self._worker.called:
            with tolerating(Leftovers, doing="running real steps after traces"):
                return run(conditions=replace(conditions, is_after_traces=True))
            self._worker.close()
        return run(conditions=conditions)

    def _may_trace_after(self, found: Attempt, device: Device) -> bool:
        """Only a context is worth keeping the worker for, and an error may have spoilt it."""
        if device.worker_bytes and not (found.validation or found).is_error:
            with tolerating(WorkloadError, doing="emptying a worker"):
                return self._worker.call(holds_nothing, device=device)
        return False

    def _updates_needed(self, device: Device, job: Job) -> int:
        """Every step shapes a GPU's cache, and a trace does not show how DDP rebuilds its buckets."""
        if device.has_cache or self.work.parallel or job.halves or job.task.mode == "eval":
            return UPDATES
        is_repeated = is_steady(self.base(job.task)) and is_steady(self.trace(job.task, job.size))
        return UPDATES - 1 if is_repeated else UPDATES

    def _fitted(self, task: Task, fit: Callable[..., Curve]) -> Curve:
        base, traces = self.base(task), self._traces[task]
        if (key := (task, fit, len(traces))) not in self._curves:
            whole = {size: found.events for size, found in traces.items() if not found.error}
            # A guessed route may train parameters that no real batch reaches.
            resident = Breakdown(weights=base.resident.weights) if base.follows_data else base.resident
            events = whole or {self.base_size: base.events}
            self._curves[key] = fit(events, caching=self._target.caching, resident=resident)
        return self._curves[key]

    def _trace_base(self, task: Task) -> Trace:
        """The batch's integers are followed only where that takes a trace further, since it takes longer."""
        plain = self._trace(task, self.base_size, ())
        if (plain.error or plain.lacks_values) and not (plain.is_sticky or self._crashes_when_traced):
            informed = self._trace(task, self.base_size, (), follows_values=True)
            plain = min(plain, informed, key=lambda found: (bool(found.error), found.lacks_values))
        again = partial(self._trace, task, self.base_size, follows_values=plain.checksum is not None)
        return plain if task.mode == "eval" else heaviest_trace(plain, again)

    def _trace_like(self, base: Trace, task: Task, size: int, updates: int = UPDATES) -> Trace:
        return self._trace(task, size, base.quantiles, updates, follows_values=base.checksum is not None)

    def _trace(
        self,
        task: Task,
        size: int,
        quantiles: Quantiles,
        updates: int = UPDATES,
        *,
        follows_values: bool = False,
        is_retry: bool = False,
    ) -> Trace:
        logger.info("Tracing %s at batch %d", task.mode, size)
        try:
            with progress(f"tracing the step at batch {size}"):
                found = self._worker.call(
                    trace,
                    target=self._target,
                    task=task,
                    size=size,
                    quantiles=quantiles,
                    updates=updates,
                    samples=self.writer.samples if follows_values else None,
                    shortcuts=None if trace in self._worker.called else shared_shortcuts(),
                )
        except TimedOut:
            raise
        except WorkerLost as lost:
            # One death may be the host's doing. A custom kernel crashes on fake tensors every time.
            if not (is_retry or self._crashes_when_traced):
                return self._trace(
                    task, size, quantiles, updates, follows_values=follows_values, is_retry=True
                )
            self._crashes_when_traced = True
            return self._blank_trace(task, str(lost))
        share_shortcuts(found.shortcuts)
        if found.is_sticky:
            self._worker.close()
        return found

    def _blank_trace(self, task: Task, error: str) -> Trace:
        """With no trace, the pickle alone tells this workload from another."""
        description = Description(
            name=self.work.name,
            model_class="",
            parameter_count=0,
            optimizer="",
            autocast=None,
            sample_shapes="",
        )
        digest = hashlib.sha256(self._payload.fingerprint() + repr(task).encode()).hexdigest()
        return Trace(digest=digest, events=[], resident=Breakdown(), description=description, error=error)

    @cached_property
    def _tensor_data(self) -> str | bytes:
        """The path of a file that holds the weights or, if the disk is full, the weights themselves."""
        try:
            with ExitStack() as stack:
                file, path = stack.enter_context(scratch_file())
                self.writer.write_tensor_data(file)
                self._files.push(stack.pop_all())
                return path
        except OSError as error:
            logger.debug("The weights go to the worker through a pipe: %r", error)
        in_memory = io.BytesIO()
        self.writer.write_tensor_data(in_memory)
        return in_memory.getvalue()


def require_workload(work: object) -> None:
    if not isinstance(work, Workload):
        raise UsageError(f"Expected a hb.Workload(model, data, ...), not {type(work).__name__}.")
