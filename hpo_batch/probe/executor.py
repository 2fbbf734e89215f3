"""One workload, packed once, and the traces and real attempts that are run on it."""

import gc
import hashlib
import io
import logging
import math
from bisect import bisect_left
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from types import TracebackType

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.storages import parked_on_host
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import UsageError, WorkerLost
from hpo_batch.memory.allocator import peak_live
from hpo_batch.memory.curve import Curve
from hpo_batch.probe.attempt import Attempt, Order, attempt
from hpo_batch.records import Breakdown, Description
from hpo_batch.trace.tracer import Trace, trace
from hpo_batch.trace.varying_steps import heaviest_trace
from hpo_batch.worker.launch import warm_up
from hpo_batch.worker.payload import PayloadWriter, own_tensors
from hpo_batch.worker.runner import InlineRunner, ProcessRunner, TimedOut
from hpo_batch.worker.scratch import scratch_file
from hpo_batch.workload.batches import batch_source
from hpo_batch.workload.fixed_draws import Quantiles
from hpo_batch.workload.loop import Task
from hpo_batch.workload.workload import Workload

# One sample takes other paths and breaks BatchNorm, so this is the size that stands for a step.
BASE_SIZE = 2
MOST_SAMPLES_IN_A_BATCH = 65_536
_LARGEST_SECOND_TRACE = 512
_MOST_TRACES_IN_A_CURVE = 8

# For calls in quick succession: a payload that is the same to the byte need not be traced again.
TraceMemo = dict[bytes, dict[Task, dict[int, Trace]]]

logger = logging.getLogger("hpo_batch.probe")


class Executor:
    def __init__(
        self,
        work: Workload,
        target: TraceTarget,
        *,
        inline: bool,
        timeout_s: float,
        memo: TraceMemo | None = None,
    ) -> None:
        if not inline:
            warm_up()
        kind = torch.device(target.name).type
        if work.autocast is None and torch.is_autocast_enabled(kind):
            work = replace(work, autocast=torch.get_autocast_dtype(kind))  # the caller trains in this block
        source = batch_source(work.data)
        self.default_up_to = min(source.length or MOST_SAMPLES_IN_A_BATCH, MOST_SAMPLES_IN_A_BATCH)
        self._work, self._target, self._inline = work, target, inline
        self._writer = PayloadWriter(work, source, inline=inline)
        payload = self._writer.payload
        self._new_runner = (
            partial(InlineRunner, payload) if inline else partial(ProcessRunner, payload, timeout_s)
        )
        self._tracer = self._new_runner()
        self._traces = {} if memo is None else memo.setdefault(payload.fingerprint(), {})
        self._files = ExitStack()

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        with self._files:
            self._tracer.close()

    def trace(self, task: Task, size: int) -> Trace:
        traces = self._traces.setdefault(task, {})
        if not traces:
            base = partial(self._trace, task, BASE_SIZE)
            traces[BASE_SIZE] = base(()) if task.mode == "eval" else heaviest_trace(base)
        if size not in traces:
            traces[size] = self._trace(task, size, traces[BASE_SIZE].quantiles)
        return traces[size]

    def curve(self, task: Task, up_to: int) -> Curve:
        """Fitted to every trace so far. A second size is traced if there is none yet."""
        base = self.trace(task, BASE_SIZE)
        if len(self._traces[task]) == 1 and not base.error:
            # A check needs the trace at its own size anyway.
            self.trace(task, up_to if BASE_SIZE < up_to <= _LARGEST_SECOND_TRACE else BASE_SIZE + 1)
        whole = {size: found.events for size, found in self._traces[task].items() if not found.error}
        # A guessed route may train parameters that no real batch reaches.
        resident = Breakdown(weights=base.resident.weights) if base.error or base.guessed else base.resident
        return Curve.fit(whole or {BASE_SIZE: base.events}, caching=self._target.caching, resident=resident)

    def refit(self, task: Task, curve: Curve, size: int) -> Curve | None:
        """Trace at a size. If the curve is wrong there (a quadratic loss, a chunked loop), fit it again."""
        if len(self._traces.get(task, ())) >= _MOST_TRACES_IN_A_CURVE or self.trace(task, BASE_SIZE).error:
            return None
        found = self.trace(task, size)
        if (
            found.error
            or abs(peak_live(found.events) - curve.live_bytes(size)) <= curve.live_bytes(size) / 200
        ):
            return None
        if len(self._traces[task]) == 3:  # a parabola goes through any three points, also a triplet loss's
            self.trace(task, math.isqrt(size * (BASE_SIZE + 1)))
        better = self.curve(task, size)
        return None if better == curve else better

    def vacate(self, device: Device) -> None:
        """The tracer's CUDA context would count against what is free. The next trace starts another."""
        if device.worker_bytes:
            self._tracer.close()

    def first_to_raise(self, task: Task, size: int) -> int | None:
        """If the step raised when it was traced at this size and not at the base, where that begins."""
        found = self._traces[task].get(size)
        if not (found and found.error) or self.trace(task, BASE_SIZE).error or found.is_cut_short:
            return None
        sizes = range(BASE_SIZE + 1, size + 1)
        index = bisect_left(sizes, True, key=lambda candidate: bool(self.trace(task, candidate).error))
        return sizes[index] if sizes else None

    def attempt(self, device: Device, task: Task, size: int, allowed_bytes: int, *, park: bool) -> Attempt:
        """Run real steps in a worker of their own. With `park`, the caller's model waits on the host."""
        base = self.trace(task, BASE_SIZE)
        order = Order(
            task=task,
            size=size,
            quantiles=base.quantiles,
            allowed_bytes=allowed_bytes,
            tensor_data=self._tensor_data,
            compiled=base.compiled,
            touched=base.touched,
            follows_data=base.guessed or bool(base.error),
            own_process=not self._inline,
        )
        self.vacate(device)
        runner = self._new_runner()
        with parked_on_host(device.resident(own_tensors(self._work))) if park else nullcontext():
            device.release_cache()
            try:
                return runner.call(attempt, device=device, order=order)
            finally:
                runner.close()
                if self._inline:
                    gc.collect()
                    device.release_cache()

    def _trace(self, task: Task, size: int, quantiles: Quantiles) -> Trace:
        logger.info("Tracing %s at batch %d", task.mode, size)
        try:
            return self._tracer.call(trace, target=self._target, task=task, size=size, quantiles=quantiles)
        except TimedOut:
            raise
        except WorkerLost as lost:  # a custom kernel can crash on a tensor that has no memory
            return _blank_trace(self._work, str(lost))

    @cached_property
    def _tensor_data(self) -> str | bytes:
        """The path of a file that holds the weights or, if the disk is full, the weights themselves."""
        with suppress(OSError), ExitStack() as stack:
            file, path = stack.enter_context(scratch_file())
            self._writer.write_tensor_data(file)
            self._files.push(stack.pop_all())
            return path
        in_memory = io.BytesIO()
        self._writer.write_tensor_data(in_memory)
        return in_memory.getvalue()


def require_workload(work: object) -> None:
    if not isinstance(work, Workload):
        raise UsageError(f"Expected a hb.Workload(model, data, ...), not {type(work).__name__}.")


def _blank_trace(work: Workload, error: str) -> Trace:
    description = Description(
        name=work.name, model_class="", parameter_count=0, optimizer="", autocast=None, sample_shapes=""
    )
    digest = hashlib.sha256(b"untraced").hexdigest()
    return Trace(digest=digest, events=[], resident=Breakdown(), description=description, error=error)
