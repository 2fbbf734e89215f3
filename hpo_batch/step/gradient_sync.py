"""Gradient accumulation on several ranks: when DDP synchronizes, and how the ranks stay in step."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hpo_batch._torch.compat import uncompiled
from hpo_batch._torch.distributed import is_sharded
from hpo_batch.step.accumulation import backward_in_chunks, sample_count, shares_of
from hpo_batch.step.parallel import FSDP, models_in
from hpo_batch.step.workload import Workload

# A micro-batch, and what to multiply its loss by.
Turn = tuple[Any, float]


def syncing(model: nn.Module, is_on: bool) -> ExitStack:
    """Off, DDP keeps gradients to this rank. FSDP goes on reducing them, or it would hold them unsharded."""
    stack = ExitStack()
    for part in () if is_on else map(uncompiled, models_in(uncompiled(model))):
        # With a static graph, DDP fails if its first pass does not synchronize.
        if isinstance(part, DistributedDataParallel) and not part.static_graph:
            stack.enter_context(part.no_sync())
    return stack


def turns_of(
    work: Workload,
    chunks: Sequence[Any],
    device: torch.device,
    groups: Sequence[Any] = (None,),
    *,
    is_summed: bool,
) -> list[Turn]:
    """The mean over no tokens is NaN, so a micro-batch with no share is skipped.

    Each of FSDP's passes is a collective, so a rank with fewer than another repeats one, with a share of 0.
    """
    shares = shares_of(work, chunks, is_summed=is_summed)
    turns = [(chunk, share) for chunk, share in zip(chunks, shares, strict=True) if share]
    if not (isinstance(work.parallel, FSDP) and dist.is_initialized()):
        return turns
    most = torch.tensor(len(turns), device=device)
    for group in groups:
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
    return turns + [(turns[0][0], 0.0)] * (int(most) - len(turns))


def backward_in_turns(
    work: Workload,
    model: nn.Module,
    turns: Sequence[Turn],
    device: torch.device,
    scale: Callable[[torch.Tensor], torch.Tensor] = lambda loss: loss,
) -> torch.Tensor:
    """Accumulate the micro-batches' gradients, and return this rank's loss, detached."""
    losses = []
    for number, (chunk, share) in enumerate(turns, 1):
        with syncing(model, number == len(turns)):
            if share:
                losses.append(backward_in_chunks(work, model, [chunk], [share], device, scale))
            else:
                backward_in_chunks(work, model, [chunk], [1.0], device, lambda loss: loss * 0)
    return torch.stack(losses).sum(0)


def backward_on_rank(
    work: Workload,
    model: nn.Module,
    chunks: Sequence[Any],
    device: torch.device,
    scale: Callable[[torch.Tensor], torch.Tensor],
    *,
    is_split: bool,
    is_summed: bool,
) -> torch.Tensor:
    """`Plan.backward` on one of several ranks. Their gradients add up to those of the global batch."""
    groups = _groups_of(model)
    turns = turns_of(work, chunks, device, groups, is_summed=is_summed) if is_split else [(chunks[0], 1.0)]
    if not (groups and ((is_split and not is_summed) or work.weight)):
        return backward_in_turns(work, model, turns, device, scale)
    # The wrapper takes the mean over ranks, which is right only where they have equally many tokens.
    weight = sum(float((work.weight or sample_count)(chunk)) for chunk in chunks)
    total = torch.tensor(weight, dtype=torch.float64, device=device)
    for group in groups:
        dist.all_reduce(total, group=group)
    factor = torch.where(total > 0, weight * math.prod(map(dist.get_world_size, groups)) / total, 1.0).float()
    return backward_in_turns(work, model, turns, device, lambda loss: scale(loss * factor))


def _groups_of(model: nn.Module) -> list[Any]:
    """The groups that the wrapper averages over: two under hybrid sharding, and none without a wrapper."""
    for part in model.modules():
        if isinstance(part, DistributedDataParallel):
            return [part.process_group]
    shard: Any = next(filter(is_sharded, model.parameters()), None)
    return [] if shard is None else list(shard.device_mesh.get_all_groups())
