"""Takes the traces of one workload, and keeps them."""

import hashlib
import logging
import re
from dataclasses import replace
from functools import partial

from hpo_batch.device.base import Device
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import WorkerLost
from hpo_batch.probe.evidence import WorkloadInfo
from hpo_batch.progress import progress
from hpo_batch.records import Breakdown, Description, Survey, Task
from hpo_batch.step.workload import has_validation, only_predicts
from hpo_batch.trace.op_cache import share_shortcuts, shared_shortcuts
from hpo_batch.trace.recorder import Recorder
from hpo_batch.trace.result import Trace
from hpo_batch.trace.tracer import base_size_of, trace
from hpo_batch.trace.varying_steps import heaviest_trace
from hpo_batch.worker.payload_writer import PayloadWriter
from hpo_batch.worker.runner import InlineRunner, ProcessRunner, TimedOut

MOST_SAMPLES_IN_A_BATCH = 65_536
_MIXED_DEVICES = re.compile(r"cuda.*cpu|cpu.*cuda|same device|different devices", re.IGNORECASE)

# For calls in quick succession: a payload that is the same to the byte need not be traced again.
# It must not outlast them: a model function may read a file, and be another step in a later trial.
TraceMemo = dict[bytes, dict[Task, dict[int, Trace]]]

logger = logging.getLogger("hpo_batch.probe")


class TracingWorker:
    """Traces in a row share one process.

    Args:
        timeout_s: For each call to a process. With None, calls run in this one.

    Attributes:
        target: The device that it traces for.
        traces: All that it has taken there, by task and size.
    """

    def __init__(
        self, writer: PayloadWriter, target: TraceTarget, memo: TraceMemo, timeout_s: float | None
    ) -> None:
        self.target, self.info, self._memo, self._timeout_s = target, _info_of(writer), memo, timeout_s
        self._is_inline = timeout_s is None
        self._crashes_when_traced = False
        self._pack(writer)

    def _pack(self, writer: PayloadWriter) -> None:
        self.writer, self.work, timeout_s = writer, writer.work, self._timeout_s
        self._payload = payload = writer.pack()
        self.traces = self._memo.setdefault(payload.fingerprint(), {})
        self._runner = InlineRunner(payload) if timeout_s is None else ProcessRunner(payload, timeout_s)

    def trace(self, task: Task, size: int = 0) -> Trace:
        """At the base size by default. Raises `ShortBatch` if the data has too few samples."""
        base_size = self.info.base_size
        if not (traces := self.traces.get(task)):
            base = self._trace_base(task)
            traces = self.traces[task] = {base_size: base}
        if size and size not in traces:
            traces[size] = self._trace_like(traces[base_size], task, size)
        return traces[size or base_size]

    def labelled_trace(self, task: Task, size: int, recorder: type[Recorder]) -> Trace:
        """The same trace, taken by a recorder that also labels the allocations."""
        base, traces = self.trace(task), self.traces[task]
        if size not in traces or traces[size].labels is None:
            traces[size] = self._trace_like(base, task, size, recorder)
        return traces[size]

    def move_to(self, device: Device) -> None:
        """Run on another GPU from now on. Its kernels may take other scratch memory."""
        if device.name != self.target.name:
            self._runner.close()
            if not (isinstance(self.target, Device) and self.target.environment() == device.environment()):
                self.traces = {}
            self.target = device

    def free_the_gpu(self) -> None:
        """End the process, whose CUDA context would count against what is free."""
        if isinstance(self.target, Device) and self.target.worker_bytes:
            self._runner.close()

    def _trace_base(self, task: Task) -> Trace:
        """The batch's integers are followed only where that takes a trace further, since it takes longer."""
        size, first = self.info.base_size, Survey()
        if task.mode == "eval":  # it runs beside the state of training's heaviest stage
            first = Survey(stages=self.trace(Task()).survey.stages)
        plain = self._first_trace(task, first)
        if _MIXED_DEVICES.search(plain.error) and not (self.traces or self.work._moves_model):
            # The part of the model that is on the host was not meant to stay there.
            self._runner.close()
            self._pack(
                PayloadWriter(
                    replace(self.work, _moves_model=True), self.writer.sources, inline=self._is_inline
                )
            )
            plain = self._first_trace(task, first)
        is_final = plain.checksum is not None or plain.is_sticky or self._crashes_when_traced
        if (plain.error or plain.lacks_values) and not is_final:
            informed = self._trace(task, size, first, follows_values=True)
            plain = min(plain, informed, key=lambda found: (bool(found.error), found.lacks_values))
        again = partial(self._trace, task, size, follows_values=plain.checksum is not None)
        return plain if task.mode == "eval" else heaviest_trace(plain, again)

    def _first_trace(self, task: Task, survey: Survey) -> Trace:
        found = self._trace(task, self.info.base_size, survey)
        return (
            self._trace(task, self.info.base_size, survey, follows_values=True)
            if found.needs_values
            else found
        )

    def _trace_like(self, base: Trace, task: Task, size: int, recorder: type[Recorder] = Recorder) -> Trace:
        repeated = base if base.notes and recorder is Recorder else None  # labels are not repeated
        follows_values = base.checksum is not None
        return self._trace(task, size, base.survey, recorder, follows_values=follows_values, base=repeated)

    def _trace(
        self,
        task: Task,
        size: int,
        survey: Survey,
        recorder: type[Recorder] = Recorder,
        *,
        follows_values: bool = False,
        base: Trace | None = None,
    ) -> Trace:
        logger.info("Tracing %s at batch %d", task.mode, size)
        # One death may be the host's doing. A custom kernel crashes on fake tensors every time.
        for _ in range(1 if self._crashes_when_traced else 2):
            try:
                with progress(f"tracing the step at batch {size}"):
                    found = self._runner.call(
                        trace,
                        target=self.target,
                        task=task,
                        size=size,
                        survey=survey,
                        recorder=recorder,
                        base=base and replace(base, shortcuts={}),
                        samples=self.writer.samples if follows_values else None,
                        shortcuts=None if self._runner.is_started else shared_shortcuts(),
                    )
            except TimedOut:
                raise
            except WorkerLost as lost:
                error = str(lost)
                continue
            share_shortcuts(found.shortcuts)
            if found.is_sticky:
                self._runner.close()
            return found
        self._crashes_when_traced = True
        return self._blank_trace(task, error)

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


def _info_of(writer: PayloadWriter) -> WorkloadInfo:
    work, sources = writer.work, writer.sources
    eval_loader_size = getattr(work.eval_data, "batch_size", None)
    return WorkloadInfo(
        base_size=base_size_of(work),
        multiple_of=work.multiple_of,
        default_up_to=min(sources.training.length or MOST_SAMPLES_IN_A_BATCH, MOST_SAMPLES_IN_A_BATCH),
        sample_count=sources.training.length,
        has_loss=work.loss is not None,
        has_own_loop=work.train is not None,
        only_predicts=only_predicts(work),
        has_validation=has_validation(work),
        has_eval_data=work.eval_data is not None,
        eval_loader_size=eval_loader_size if isinstance(eval_loader_size, int) else 0,
        eval_sample_count=None if work.eval_data is None else sources.validation.length,
    )
