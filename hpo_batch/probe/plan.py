"""How a trial trains its batch."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from hpo_batch._torch.compat import batch_norms
from hpo_batch.decision import Decision
from hpo_batch.device.cpu import Cpu
from hpo_batch.errors import UsageError, WorkloadError, tolerating
from hpo_batch.probe.actions import RunComparison
from hpo_batch.probe.evidence import Result
from hpo_batch.probe.request import Request
from hpo_batch.probe.worker import open_worker
from hpo_batch.records import Candidate, Comparison, Limit
from hpo_batch.scheduler import reservations
from hpo_batch.step.accumulation import backward_in_chunks, sample_count, shares_of, split_batch
from hpo_batch.step.gradient_sync import backward_on_rank
from hpo_batch.step.redo import Redo
from hpo_batch.step.workload import Workload, has_validation


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A batch size that is safe, whole or in micro-batches.

    Its memory is reserved until its trial ends. ``with plan:`` or :meth:`release` ends that sooner. With no
    trial and neither of those, it ends at this process's next check.

    Attributes:
        batch_size: The samples in one update. Give this to the data loader.
        micro_batch_size: The most samples in one forward pass.
        accumulation_steps: The forward passes in one update.
        checkpointed_blocks: How many of the model's blocks the check has switched to checkpointing.
        eval_batch_size: The batch size for the validation loader; ``None`` without validation. Without
            ``eval_data`` it is at most ``batch_size``.
        device: Where to train. With ``Prober(device="auto")``, it is the GPU that this trial was given.
        limit: What the probe found for whole batches, with no checkpointing.
        reserved_bytes: What the trial takes of its device, a GPU's context and headroom included.
    """

    batch_size: int
    micro_batch_size: int
    accumulation_steps: int
    checkpointed_blocks: int = 0
    eval_batch_size: int | None = None
    device: torch.device = field(default=torch.device("cpu"))
    limit: Limit
    reserved_bytes: int = field(default=0, compare=False)
    _token: str = field(default="", repr=False, compare=False)
    _work: Workload = field(repr=False, compare=False)
    _is_summed: bool = field(default=False, repr=False)
    _redo: Redo | None = field(default=None, repr=False, compare=False)

    def __enter__(self) -> "Plan":
        reservations.enter(self._token)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Give up this plan's memory. With the trial's last plan, the cap is lifted and the cache emptied."""
        reservations.release_plan(self._token)

    def backward(self, model: nn.Module, batch: Any, *, scaler: Any = None) -> torch.Tensor:
        """Run forward and backward, a micro-batch at a time, and return the whole batch's loss, detached.

        Each is moved to the model's device and run under the workload's autocast. Gradients add to
        those that are there, as with ``loss.backward()``. Under ``too_big="split"``, a batch that runs out
        of memory is run again in smaller micro-batches, unless that would lose such earlier gradients
        or change the loss.

        With ``parallel=``, every rank calls it with its wrapped model. DDP synchronizes after the last
        micro-batch only, the gradients are those of the global batch, and no batch is run again.

        Args:
            scaler: A ``torch.amp.GradScaler``. Go on with ``scaler.step(optimizer)`` and ``scaler.update()``.
        """
        work = self._work
        if work.loss is None:
            raise UsageError(
                "plan.backward needs a workload with loss=. Call your own step= or train= yourself."
            )
        size = self._redo.micro_batch_size if self._redo else self.micro_batch_size
        chunks = split_batch(work, batch, size) if size < self.batch_size else [batch]
        if (
            len(chunks) > 1
            and size == 2
            and not work.split
            and sample_count(batch) % 2
            and any(norm.training for norm in batch_norms(model))
        ):
            raise UsageError(
                "Chunks of 2 leave one sample of this batch to BatchNorm. Pass drop_last=True to the loader."
            )
        scale = scaler.scale if scaler else lambda loss: loss
        if self._redo:
            return self._redo.backward(work, model, batch, chunks, scale)
        device = next(model.parameters()).device
        if work.parallel:
            return backward_on_rank(
                work, model, chunks, device, scale, is_split=size < self.batch_size, is_summed=self._is_summed
            )
        shares = shares_of(work, chunks, is_summed=self._is_summed)
        return backward_in_chunks(work, model, chunks, shares, device, scale)


def plan_of(decision: Decision, work: Workload, request: Request, *, timeout_s: float, inline: bool) -> Plan:
    """The view of a decision that the user trains with."""
    candidate, share, redo = decision.candidate, decision.share, None
    assert candidate is not None
    # A rank that ran a batch again by itself would leave the others waiting.
    if request.split and not (work.parallel or request.ranks_on_device):
        compare = partial(
            _is_summed, may_be_inexact=request.may_split_inexactly, inline=inline, timeout_s=timeout_s
        )
        redo = Redo(
            candidate.forward_size, decision.is_summed, None if candidate.micro_batch_size else compare
        )
    return Plan(
        batch_size=candidate.batch_size,
        micro_batch_size=candidate.forward_size,
        accumulation_steps=math.ceil(candidate.batch_size / candidate.forward_size),
        checkpointed_blocks=candidate.checkpointed_blocks,
        eval_batch_size=candidate.eval_batch_size if has_validation(work) else None,
        device=torch.device(decision.device),
        limit=decision.limit,
        reserved_bytes=share.reserved_bytes if share else 0,
        _token=share.token if share else "",
        _work=work,
        _is_summed=decision.is_summed,
        _redo=redo,
    )


def _is_summed(
    work: Workload, size: int, *, may_be_inexact: bool, inline: bool, timeout_s: float
) -> bool | None:
    """After an OOM in a whole batch: whether its loss is a sum, or None if the batch must not be split.

    The comparison runs on the host, since the training holds the GPU.
    """
    found: Result | None = None
    with (
        tolerating(WorkloadError, doing="comparing a split after an OOM"),
        open_worker(work, Cpu(), inline=inline, timeout_s=timeout_s) as worker,
    ):
        found = worker.run(RunComparison("split", Candidate(size, min(size // 2, 4)), need_bytes=0))
    if not isinstance(found, Comparison):
        return False if may_be_inexact else None
    return found.is_summed if found.is_same or may_be_inexact else None
