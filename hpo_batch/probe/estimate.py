"""Predict a workload's memory on a CUDA GPU, on a machine that need not have one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from hpo_batch import defaults
from hpo_batch._torch_compat import allocator_settings
from hpo_batch.device.emulation.gpu import EmulatedGpu, StandInCpu
from hpo_batch.device.failures import Failure
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import UsageError, WorkloadError
from hpo_batch.memory.allocator import Allocator, peak_live, replay
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.gpus import AMPERE, Gpu, find_gpu, usable_bytes
from hpo_batch.memory.piecewise import fit_piecewise
from hpo_batch.probe.attempt import Job
from hpo_batch.probe.executor import Executor, open_executor, require_workload
from hpo_batch.records import Bound, Breakdown
from hpo_batch.trace.result import Trace
from hpo_batch.units import GIB, format_bytes, parse_budget, positive_int
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.tasks import Task
from hpo_batch.workload.workload import Workload, has_validation

_NOT_MEASURED = (
    "Nothing ran on a GPU, and the workspaces that cuDNN picks there are guessed. "
    "Only hb.Prober or hb.check, on the GPU itself, shows that a size is safe."
)
_GPU_FOR_A_BUDGET = "A100"  # whose kernels stand in when no GPU is named
# Scratch memory is no polynomial, so these parts of the answer are traced too.
_FRACTIONS_TRACED = (4, 16, 64)
_MOST_CHECKS = 5
_TOLERANCE = 0.005
_GROWTH_OF_REAL_SIZES = 4
_RISE_OF_REAL_PEAKS = 1.5


@dataclass(frozen=True)
class _Prediction:
    """cuDNN takes a workspace while there is room, and does without when there is none."""

    max_batch: int
    curve: Curve  # what the step cannot do without
    roomy: Curve  # the same with the workspaces
    optional: frozenset[int] = frozenset()  # their numbers among its allocations

    def reserved_bytes(self, size: int, budget_bytes: int) -> int:
        allocator = self._replay(size, budget_bytes)
        return allocator.peak_reserved if allocator else self.curve.bytes_at(size, budget_bytes)

    def allocated_bytes(self, size: int, budget_bytes: int) -> int:
        allocator = self._replay(size, budget_bytes)
        return allocator.peak_allocated if allocator else self.curve.live_bytes(size)

    def _replay(self, size: int, budget_bytes: int) -> Allocator | None:
        """None if the size does not fit, or the curve does not follow the allocator request by request."""
        if not self.curve.caching or self.curve.anchors:
            return None
        needed = replay(self.curve.requests(size), budget_bytes)
        if needed and self.optional:
            return replay(self.roomy.requests(size), budget_bytes, self.optional) or needed
        return needed


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a workload is predicted to need on a GPU. Only a probe there shows that a size is safe.

    Attributes:
        max_batch: The largest size predicted to fit; 0 when nothing does.
        bound: What stops a larger size: ``"memory"``, or ``"ceiling"`` when ``up_to`` fits.
        eval_batch: The same as ``max_batch`` for ``evaluate``, or ``None`` without one.
        gpu: The GPU's name in the catalogue, or ``None`` for a budget alone.
        budget_bytes: What the allocator may reserve.
        breakdown: The bytes at ``max_batch``, or at one sample when nothing fits, by use.
        caveats: Whatever makes this prediction unsure.
    """

    max_batch: int
    bound: Bound
    eval_batch: int | None
    gpu: str | None
    budget_bytes: int
    breakdown: Breakdown
    caveats: tuple[str, ...]
    _prediction: _Prediction = field(repr=False)

    def bytes_at(self, batch_size: int) -> int:
        """What the allocator would reserve, without the CUDA context. More than the budget means no fit.

        The allocator keeps freed blocks while there is room, so a larger budget can give a larger figure.
        """
        return self._prediction.reserved_bytes(positive_int(batch_size, "batch_size"), self.budget_bytes)

    def allocated_at(self, batch_size: int) -> int:
        """What ``torch.cuda.max_memory_allocated()`` would show. If the size does not fit, what it needs."""
        return self._prediction.allocated_bytes(positive_int(batch_size, "batch_size"), self.budget_bytes)

    def __str__(self) -> str:
        memory = f"{format_bytes(sum(self.breakdown.values()))} of {format_bytes(self.budget_bytes)}"
        lead = "at least" if self.bound == "ceiling" else "about"
        answer = (
            f"{lead} {self.max_batch} in a batch, using"
            if self.max_batch
            else "no batch fits; one sample needs"
        )
        text = f"Estimate for {self.gpu or 'a CUDA GPU'}: {answer} {memory} ({self.breakdown})."
        if self.eval_batch is not None:
            text += f" Evaluation fits about {self.eval_batch}."
        return "\n".join([text, *(f"- {caveat}" for caveat in self.caveats)])


def estimate(
    work: Workload,
    gpu: str | None = None,
    budget: float | str | None = None,
    *,
    up_to: int | None = None,
) -> Estimate:
    """Predict the largest batch on a CUDA GPU, from a trace on fake tensors. It uses no GPU and no store.

    Args:
        gpu: A GPU of the catalogue, such as ``"A100-40GB"``. The step may use what a ``Prober`` would
            allow it there: the capacity, less a CUDA context, NCCL's reserve on several GPUs, and 5%.
        budget: Bytes or ``"24GiB"``, all of which the step may use. Beside ``gpu`` it can be ``"80%"``.
        up_to: By default the data set's length, and at most 65,536.

    Raises:
        WorkloadError: The workload is at fault, whatever the size.
    """
    require_workload(work)
    model = None if gpu is None else find_gpu(gpu)
    budget_bytes = budget_on(model, budget, work)
    chosen = None if up_to is None else positive_int(up_to, "up_to")
    target = EmulatedGpu(model or find_gpu(_GPU_FOR_A_BUDGET))
    with open_executor(work, target, inline=False, timeout_s=defaults.TIMEOUT_S) as executor:
        predictor = Predictor(executor, target, budget_bytes, chosen or executor.default_up_to)
        found = predictor.predict(Task())
        max_batch = found.max_batch
        bound: Bound = "ceiling" if max_batch == predictor.round_down(predictor.up_to) else "memory"
        eval_batch = None
        if has_validation(work):
            eval_batch = max_batch and predictor.predict(Task("eval", executor.base_size)).max_batch
    shown = max(max_batch, 1)
    return Estimate(
        max_batch=max_batch,
        bound=bound,
        eval_batch=eval_batch,
        gpu=model.name if model else None,
        budget_bytes=budget_bytes,
        breakdown=found.curve.breakdown(shown, found.reserved_bytes(shown, budget_bytes)),
        caveats=tuple(
            dict.fromkeys([_NOT_MEASURED, *predictor.caveats, *_doubts(work, model, budget is not None)])
        ),
        _prediction=found,
    )


class Predictor:
    """Finds the curve behind an estimate, and notes what makes it unsure.

    Attributes:
        up_to: The ceiling, which falls if a data function runs out of samples.
    """

    def __init__(self, executor: Executor, target: TraceTarget, budget_bytes: int, up_to: int) -> None:
        self.up_to = up_to
        self.caveats: list[str] = []
        self._executor, self._caching, self._budget_bytes = executor, target.caching, budget_bytes
        self._base_size, self._multiple = executor.base_size, executor.work.multiple_of

    def round_down(self, size: int) -> int:
        return size - size % self._multiple

    def predict(self, task: Task, at: int = 0) -> _Prediction:
        """With `at`, only that size and the limit are of interest, and fewer sizes are traced."""
        base = self._executor.base(task)
        traces = {self._base_size: base}
        if at > self._base_size and not base.error:
            traces[at] = self._executor.trace(task, at)
        if base.guessed:
            self.caveats.append(
                "The step acts on values (.item(), a mask, a branch) or draws Python's or NumPy's random "
                "numbers. The trace guessed, and real data may take a path that needs more."
            )
        if base.compiled:
            self.caveats.append("The step is compiled, and this is its eager form, which needs other memory.")
        while True:
            try:
                return self._measured(task, base.error) if base.error else self._traced(task, traces, at)
            except ShortBatch as short:
                if not 0 < short.available < self.up_to:
                    return self._fitted(traces)  # there are too few samples for a third size
                self.up_to = short.available

    def _traced(self, task: Task, traces: dict[int, Trace], at: int) -> _Prediction:
        """Trace at the answer, until the curve has foreseen that trace."""
        second = self._base_size + self._multiple
        traces[second] = self._executor.sketch(task, second)
        found = self._fitted(traces, is_rough=True)
        for turn in range(_MOST_CHECKS):
            size = max(found.max_batch, second + self._multiple)  # a third size shows what is quadratic
            foreseen_bytes = found.roomy.live_bytes(size)
            smaller = [] if turn or at else [self.round_down(size // parts) for parts in _FRACTIONS_TRACED]
            for count in (size, *(count for count in smaller if count > self._base_size)):
                if count not in traces:
                    traces[count] = self._executor.sketch(task, count)
            found = self._fitted(traces)
            if error := traces[size].error:
                self.caveats.append(f"At batch {size} the trace stopped, so that size may not run: {error}")
            if error or abs(peak_live(traces[size].events) - foreseen_bytes) <= _TOLERANCE * foreseen_bytes:
                break
        if found.curve.anchors:
            self.caveats.append(
                "The step allocates differently at different sizes, so the figures between and beyond "
                f"batches {', '.join(str(size) for size, _ in found.curve.anchors)} are rough."
            )
        return found

    def _fitted(self, traces: dict[int, Trace], is_rough: bool = False) -> _Prediction:
        """A rough one only chooses the sizes to trace, and so spares most replays of the allocator."""
        base = traces[self._base_size]
        whole = {size: trace for size, trace in traces.items() if not trace.error}
        fit = partial(fit_piecewise, caching=self._caching, resident=base.resident)
        roomy = fit({size: trace.events for size, trace in whole.items()})
        curve = fit({size: trace.needed_events for size, trace in whole.items()}) if base.optional else roomy
        return _Prediction(self._largest(curve, is_rough), curve, roomy, base.optional)

    def _largest(self, curve: Curve, is_rough: bool = False) -> int:
        return self.round_down(curve.largest(self._budget_bytes, self.up_to, checks_below=not is_rough))

    def _measured(self, task: Task, trace_error: str) -> _Prediction:
        """Real steps on the CPU tell a bug from a step that fake tensors cannot follow."""
        host = StandInCpu()
        allowed_bytes = host.default_budget(host.free_bytes())
        peaks: dict[int, int] = {}
        size = self._base_size
        # At small sizes the update makes the peak. The slope shows only once the activations do.
        while len(peaks) < 2 or (
            sorted(peaks.values())[-2] < _RISE_OF_REAL_PEAKS * peaks[self._base_size] and size <= self.up_to
        ):
            found = self._executor.attempt(host, Job(task, size), allowed_bytes)
            if found.failure and len(peaks) >= 2:
                break
            if found.failure in (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY):
                raise WorkloadError(
                    f"Fake tensors cannot follow the step ({trace_error}), and this host has no room for "
                    f"real steps at batch {size}. Use hb.Prober on the GPU."
                )
            if found.failure:
                raise WorkloadError(f"The workload raised at batch {size}:\n{found.traceback}")
            peaks[size], resident = found.reading.peak_bytes, found.resident
            size = max(self.round_down(min(size * _GROWTH_OF_REAL_SIZES, self.up_to)), size + self._multiple)
        self.caveats.append(
            f"Fake tensors cannot follow the step ({trace_error}). This is a line through real steps on the "
            f"CPU, up to batch {max(peaks)}. It leaves out CUDA's kernels and allocator, and is rough."
        )
        anchors = tuple(peaks.items())
        flat = ((float(peaks[self._base_size]), 0.0, 0.0),)
        curve = Curve(caching=False, resident=resident, polynomials=flat, events=(0,), anchors=anchors)
        return _Prediction(self._largest(curve), curve, curve)


def budget_on(model: Gpu | None, budget: float | str | None, work: Workload) -> int:
    """What a step may use, from the arguments of `estimate`."""
    nccl_bytes = work.parallel._reserve_bytes() if work.parallel else 0
    if budget is None:
        if model is None:
            raise UsageError('Name a GPU or a budget, as in gpu="A100-40GB" or budget="24GiB".')
        return usable_bytes(model.capacity_bytes - nccl_bytes)
    parsed = parse_budget(budget)
    if model is None:
        if parsed.is_share:
            raise UsageError(f'budget={budget!r} is a share of no GPU. Add gpu=, or give a size: "24GiB".')
        return parsed.bytes_of(0)
    budget_bytes = parsed.bytes_of(model.capacity_bytes)
    if budget_bytes > max(model.capacity_bytes, model.label_gb * GIB):
        raise UsageError(
            f"budget={budget!r} is more than the {model.name} has ({format_bytes(model.capacity_bytes)}). "
            "Lower it, or leave gpu out."
        )
    return min(budget_bytes, usable_bytes(model.capacity_bytes - nccl_bytes, margin=0))


def _doubts(work: Workload, model: Gpu | None, is_whole: bool) -> Iterator[str]:
    if is_whole:
        yield "The step may use the whole budget here, while hb.Prober leaves a margin of it unused."
    if model and model.capability < AMPERE and work.autocast is torch.bfloat16:
        yield f"The {model.name} has no bfloat16 kernels, so this step may not run on it. Try float16."
    if work.parallel:
        yield from work.parallel._caveats(has_gpu=model is not None)
    if torch.backends.cudnn.benchmark:
        yield "cudnn.benchmark picks the fastest kernels, whose workspaces can fill what is free."
    if settings := allocator_settings():
        yield f"The allocator's settings ({settings}) are followed roughly, or not at all."
