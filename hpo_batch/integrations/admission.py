"""What the integrations' checks have in common: the device, the validation batch and the chunks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from hpo_batch.errors import UsageError, warn
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober, checked_prober
from hpo_batch.workload.accumulation import shares_of, split_batch
from hpo_batch.workload.batches import batch_source
from hpo_batch.workload.workload import Workload

DISTRIBUTED = "DDP, FSDP, DeepSpeed and other steps over several devices are not supported."


def prober_for(device: torch.device, prober: Prober | None) -> Prober:
    """A prober for the device that the trainer trains on."""
    ours = Prober(device=device)
    if prober is not None and checked_prober(prober).device != ours.device:
        raise UsageError(
            f"The trainer trains on {ours.device}, and the prober probes {prober.device}. "
            f'Pass hb.Prober(device="{ours.device}"), or move the trainer.'
        )
    return prober or ours


def stands_for(training: DataLoader[Any], validation: object) -> bool:
    """Whether the heaviest training samples, which the probe evaluates, bound the validation samples."""
    if not isinstance(validation, DataLoader) or validation.batch_size is None:
        return False
    if isinstance(validation.dataset, torch.utils.data.IterableDataset) or not len(validation):
        return False
    ours, theirs = (_heaviest_shapes(loader) for loader in (training, validation))
    return ours.keys() == theirs.keys() and all(
        len(shape) == len(ours[part]) and all(map(int.__le__, shape, ours[part]))
        for part, shape in theirs.items()
    )


def _heaviest_shapes(loader: DataLoader[Any]) -> dict[str, tuple[int, ...]]:
    """What a collator drops, such as the raw text, never reaches the device."""
    shapes = batch_source(loader).heaviest_shapes
    return {part: shape for part, shape in shapes.items() if part.startswith("collated")} or dict(shapes)


def lowered_eval_batch(plan: Plan, eval_size: int, too_big: str) -> int | None:
    """A smaller validation batch, if the user's is known not to fit and we may change it."""
    most = plan.limit.eval_batch
    if most is None or most >= eval_size:
        return None
    if most and too_big != "prune":
        return most
    cure = f"Give it a batch size of {most} or less." if most else "Not even one sample does."
    warn(f"Training fits, but validation at batch {eval_size} does not. {cure}")
    return None


def weighted_chunks(work: Workload, batch: Any, most: int) -> Iterator[tuple[Any, float]]:
    """Each chunk with its share of the batch's mean. The mean over no tokens is NaN, so those are skipped."""
    chunks = split_batch(work, batch, most)
    shares = shares_of(work, chunks)
    return ((chunk, share) for chunk, share in zip(chunks, shares, strict=True) if share)
