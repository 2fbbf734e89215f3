"""Predict a workload's memory on a CUDA card, on a machine that need not have one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from hpo_batch import defaults
from hpo_batch._torch_compat import allocator_settings
from hpo_batch.device.emulation.gpu import EmulatedGpu
from hpo_batch.errors import UsageError
from hpo_batch.memory.gpus import AMPERE, Gpu, find_gpu, usable_bytes
from hpo_batch.probe.executor import BASE_SIZE, Executor, require_workload
from hpo_batch.probe.forecast import Forecast, Prediction
from hpo_batch.records import Bound, Breakdown
from hpo_batch.units import GIB, format_bytes, parse_budget, positive_int
from hpo_batch.workload.loop import Task
from hpo_batch.workload.workload import Workload

_NOT_MEASURED = (
    "Nothing ran on a card, and the workspaces that cuDNN picks there are guessed. "
    "Only hb.Prober or hb.check, on the card itself, shows that a size is safe."
)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A prediction, and no promise.

    Attributes:
        max_batch: The largest size predicted to fit; 0 when nothing does.
        bound: What stops a larger size: ``"memory"``, or ``"ceiling"`` when ``up_to`` fits.
        eval_batch: The same as ``max_batch`` for ``evaluate``, or ``None`` without one.
        gpu: The card's name in the catalogue, or ``None`` for a budget alone.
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
    _prediction: Prediction = field(repr=False)

    def bytes_at(self, batch_size: int) -> int:
        """What the allocator would reserve, without the CUDA context. More than the budget means no fit.

        The allocator keeps freed blocks while there is room, so a larger budget can give a larger figure.
        """
        return self._prediction.bytes_at(positive_int(batch_size, "batch_size"), self.budget_bytes)

    def __str__(self) -> str:
        memory = f"{format_bytes(sum(self.breakdown.values()))} of {format_bytes(self.budget_bytes)}"
        lead = "at least" if self.bound == "ceiling" else "about"
        answer = (
            f"{lead} {self.max_batch} in a batch, using"
            if self.max_batch
            else "no batch fits; one sample needs"
        )
        text = f"Estimate for {self.gpu or 'a CUDA card'}: {answer} {memory} ({self.breakdown})."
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
    """Predict the largest batch on a CUDA card, from a trace on fake tensors. It uses no GPU and no store.

    Args:
        gpu: A card of the catalogue, such as ``"A100-40GB"``. The step may use what a ``Prober`` would
            allow it there: the capacity, less a CUDA context and 5%.
        budget: Bytes or ``"24GiB"``, all of which the step may use. Beside ``gpu`` it can be ``"80%"``.
        up_to: By default the data set's length, and at most 65,536.

    Raises:
        WorkloadError: The workload is at fault, whatever the size.
    """
    require_workload(work)
    card = None if gpu is None else find_gpu(gpu)
    budget_bytes = _budget_bytes(card, budget)
    chosen = None if up_to is None else positive_int(up_to, "up_to")
    target = EmulatedGpu(card.capability if card else AMPERE)
    with Executor(work, target, inline=False, timeout_s=defaults.TIMEOUT_S) as executor:
        forecast = Forecast(executor, budget_bytes, chosen or executor.default_up_to)
        found = forecast.predict(Task())
        max_batch = found.max_batch
        bound: Bound = "ceiling" if max_batch == forecast.up_to else "memory"
        eval_batch = None
        if work.evaluate:
            eval_batch = max_batch and forecast.predict(Task("eval", min(BASE_SIZE, max_batch))).max_batch
    shown = max(max_batch, 1)
    return Estimate(
        max_batch=max_batch,
        bound=bound,
        eval_batch=eval_batch,
        gpu=card.name if card else None,
        budget_bytes=budget_bytes,
        breakdown=found.curve.breakdown(shown, found.bytes_at(shown, budget_bytes)),
        caveats=tuple(
            dict.fromkeys([_NOT_MEASURED, *forecast.caveats, *_doubts(work, card, budget is not None)])
        ),
        _prediction=found,
    )


def _budget_bytes(card: Gpu | None, budget: float | str | None) -> int:
    if budget is None:
        if card is None:
            raise UsageError('Name a card or a budget, as in gpu="A100-40GB" or budget="24GiB".')
        return usable_bytes(card.capacity_bytes)
    parsed = parse_budget(budget)
    if card is None:
        if parsed.is_share:
            raise UsageError(f'budget={budget!r} is a share of no card. Add gpu=, or give a size: "24GiB".')
        return parsed.bytes_of(0)
    budget_bytes = parsed.bytes_of(card.capacity_bytes)
    if budget_bytes > max(card.capacity_bytes, card.label_gb * GIB):
        raise UsageError(
            f"budget={budget!r} is more than the {card.name} has ({format_bytes(card.capacity_bytes)}). "
            "Lower it, or leave gpu out."
        )
    return min(budget_bytes, usable_bytes(card.capacity_bytes, margin=0))


def _doubts(work: Workload, card: Gpu | None, is_whole: bool) -> Iterator[str]:
    if is_whole:
        yield "The step may use the whole budget here, while hb.Prober leaves a margin of it unused."
    if card and card.capability < AMPERE and work.autocast is torch.bfloat16:
        yield f"The {card.name} has no bfloat16 kernels, so this step may not run on it. Try float16."
    if torch.backends.cudnn.benchmark:
        yield "cudnn.benchmark picks the fastest kernels, whose workspaces can fill what is free."
    if settings := allocator_settings():
        yield f"The allocator's settings ({settings}) are followed roughly, or not at all."
