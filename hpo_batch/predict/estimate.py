"""Predict a workload's memory on a CUDA GPU, on a machine that need not have one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from hpo_batch import defaults
from hpo_batch._torch.compat import allocator_settings
from hpo_batch.errors import UsageError
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import caps_for
from hpo_batch.memory.gpus import AMPERE, CONTEXT_BYTES, Gpu, find_gpu, usable_bytes
from hpo_batch.predict.emulation.gpu import EmulatedGpu
from hpo_batch.predict.predictor import Predictor
from hpo_batch.probe.worker import open_worker, require_workload
from hpo_batch.records import Bound, Breakdown, Task
from hpo_batch.step.workload import Workload, has_validation
from hpo_batch.units import GIB, format_bytes, parse_budget, positive_int

_NOT_MEASURED = (
    "Nothing ran on a GPU, and the workspaces that cuDNN picks there are guessed. "
    "Only hb.Prober or hb.check, on the GPU itself, shows that a size is safe."
)
_GPU_FOR_A_BUDGET = "A100"  # whose kernels stand in when no GPU is named


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a workload is predicted to need on a GPU. Only a probe there shows that a size is safe.

    Attributes:
        max_batch: The size that a probe is predicted to give; 0 when nothing does.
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
    _curve: Curve = field(repr=False)

    def bytes_at(self, batch_size: int) -> int:
        """What the allocator would reserve, without the CUDA context. More than the budget means no fit.

        The allocator keeps freed blocks while there is room, so a larger budget can give a larger figure.
        """
        return self._curve.bytes_at(positive_int(batch_size, "batch_size"), self.budget_bytes)

    def allocated_at(self, batch_size: int) -> int:
        """What ``torch.cuda.max_memory_allocated()`` would show. If the size does not fit, what it needs."""
        return self._curve.allocated_at(positive_int(batch_size, "batch_size"), self.budget_bytes)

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
    with open_worker(work, target, inline=False, timeout_s=defaults.TIMEOUT_S) as worker:
        predictor = Predictor(worker, caps_on_any_gpu(budget_bytes), chosen or worker.info.default_up_to)
        max_batch, memory = predictor.predict(Task())
        bound: Bound = "ceiling" if max_batch + work.multiple_of > predictor.up_to else "memory"
        eval_batch = None
        if has_validation(work):
            eval_batch = max_batch and predictor.predict(worker.info.eval_task).max_batch
    shown, curve = max(max_batch, 1), memory.training
    return Estimate(
        max_batch=max_batch,
        bound=bound,
        eval_batch=eval_batch,
        gpu=model.name if model else None,
        budget_bytes=budget_bytes,
        breakdown=curve.breakdown(shown, curve.bytes_at(shown, budget_bytes)),
        caveats=tuple(
            dict.fromkeys([_NOT_MEASURED, *predictor.caveats, *_doubts(work, model, budget is not None)])
        ),
        _curve=curve,
    )


def caps_on_any_gpu(budget_bytes: int) -> list[int]:
    """The limits that training may meet on a GPU that is not here."""
    return caps_for(budget_bytes, defaults.MARGIN, CONTEXT_BYTES)


def budget_on(model: Gpu | None, budget: float | str | None, work: Workload) -> int:
    """What a step may use, from the arguments of `estimate`."""
    nccl_bytes = work.parallel._reserve_bytes() if work.parallel else 0
    if budget is None:
        if model is None:
            raise UsageError('Name a GPU or a budget, as in gpu="A100-40GB" or budget="24GiB".')
        return usable_bytes(model.name, model.capacity_bytes - nccl_bytes)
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
    return min(budget_bytes, usable_bytes(model.name, model.capacity_bytes - nccl_bytes, margin=0))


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
