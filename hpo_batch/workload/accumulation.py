"""Gradient accumulation: cut a batch into chunks (micro-batches), and check that they train as it does."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from hpo_batch._torch_compat import batch_norms
from hpo_batch.errors import InvalidWorkload
from hpo_batch.workload.containers import copy_to, map_leaves, map_tensors, parts_of
from hpo_batch.workload.rng import seed_generators
from hpo_batch.workload.workload import Workload

_FIX = "Give the Workload split=(batch, size) -> chunks, and weight=batch -> its share of the loss's mean."
# The relative distance between two gradients that rounding alone explains.
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-3}
_HALF_PRECISION_TOLERANCE = 5e-2
_TIMES_THE_NOISE = 4  # a random loss differs from itself, and only a distance well beyond that counts


def chunk_size(batch_size: int, most: int, fewest: int = 1) -> int | None:
    """The chunk size: a divisor if one is at least half of `most`. None if a chunk would be under `fewest`.

    >>> chunk_size(128, 96), chunk_size(127, 50), chunk_size(5, 2, fewest=2)
    (64, 43, None)
    """
    for size in range(most, max(math.ceil(most / 2), fewest) - 1, -1):
        if batch_size % size == 0:
            return size
    sizes = chunk_sizes(batch_size, most) if most else [0]
    return sizes[0] if sizes[-1] >= fewest else None


def chunk_sizes(batch_size: int, most: int) -> list[int]:
    """As few chunks as will do, as equal as can be, the larger first."""
    count = math.ceil(batch_size / most)
    return [batch_size // count + (index < batch_size % count) for index in range(count)]


def split_batch(work: Workload, batch: Any, most: int) -> list[Any]:
    if work.split:
        return list(work.split(batch, most))
    count = sample_count(batch)
    if count <= most:
        return [batch]
    unit = work.multiple_of if count % work.multiple_of == 0 else 1
    bounds = np.cumsum(
        [0, *(unit * size for size in chunk_sizes(count // unit, max(most // unit, 1)))]
    ).tolist()
    return [_slice(batch, count, slice(*pair)) for pair in pairwise(bounds)]


def leading_chunk(work: Workload, batch: Any, size: int) -> Any:
    if work.split:
        return next(iter(work.split(batch, size)))
    return _slice(batch, sample_count(batch), slice(size))


def require_splittable(work: Workload, batch: Any, batch_size: int) -> None:
    """Refuse a batch whose first axis is not its samples: time-major, or a graph."""
    if not work.split and (count := sample_count(batch)) != batch_size:
        raise InvalidWorkload(
            f"A batch of {batch_size} cannot be split: its first axis has length {count}. {_FIX}"
        )
    leading_chunk(work, batch, 1)


def sample_count(batch: Any) -> int:
    count = _first_length(batch)
    if count is None:
        raise InvalidWorkload(
            f"A batch of type {type(batch).__name__} cannot be split: it has no tensor. {_FIX}"
        )
    return count


def autocast_for(work: Workload, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype=work.autocast) if work.autocast else nullcontext()


def checked_loss(work: Workload, model: Any, batch: Any, device: torch.device) -> torch.Tensor:
    assert work.loss is not None
    with autocast_for(work, device):
        loss = work.loss(model, batch)
    if not isinstance(loss, torch.Tensor):
        raise InvalidWorkload(f"loss must return a scalar tensor, and it returned {type(loss).__name__}.")
    if loss.numel() != 1:
        raise InvalidWorkload(
            f"loss must return a scalar, not shape {tuple(loss.shape)}. Reduce it with .mean()."
        )
    if not loss.requires_grad:
        raise InvalidWorkload("The loss has no gradient. Is it detached, or is every parameter frozen?")
    return loss


def shares_of(work: Workload, chunks: Sequence[Any]) -> list[float]:
    """Each chunk's share of the whole batch's mean."""
    if len(chunks) <= 1:
        return [1.0]
    weights = [float((work.weight or sample_count)(chunk)) for chunk in chunks]
    if not all(0 <= weight < math.inf for weight in weights):
        raise InvalidWorkload(
            f"weight must return a count that is finite and not negative, and gave {weights}."
        )
    total = sum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


def backward_in_chunks(
    work: Workload,
    model: Any,
    chunks: Sequence[Any],
    shares: Sequence[float],
    device: torch.device,
    scale: Callable[[torch.Tensor], torch.Tensor] = lambda loss: loss,
) -> torch.Tensor:
    """Accumulate the chunks' gradients, and return the whole batch's loss, detached."""
    losses = []
    for chunk, share in zip(chunks, shares, strict=True):
        if share:  # the mean over no tokens is NaN
            loss = checked_loss(work, model, map_tensors(chunk, lambda tensor: tensor.to(device)), device)
            if share != 1:
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * share
            scale(loss).backward()
            losses.append(loss.detach().clone())  # a scalar can keep a full-size buffer under it
            del loss
    return torch.stack(losses).sum(0)


def split_difference(work: Workload, model: nn.Module, batch: Any, size: int, device: torch.device) -> str:
    """Why chunks of `size` are not the same training as `batch` whole; empty if they are. Spoils `model`."""
    if norms := [norm for norm in batch_norms(model) if norm.training]:
        return f"{type(norms[0]).__name__} takes its statistics from each chunk, not from the whole batch"
    batch = copy_to(batch, device)

    def gradient(chunks: list[Any], seed: int) -> list[torch.Tensor]:
        seed_generators(seed)
        model.zero_grad()
        shares = shares_of(work, chunks)
        backward_in_chunks(work, model, chunks, shares, device)
        found = (torch.zeros(()) if p.grad is None else p.grad for p in model.parameters())
        return [tensor.to_dense().cpu() for tensor in found]

    _switch_dropout_off(model)
    whole = gradient([batch], seed=0)
    noise = _distance(whole, gradient([batch], seed=1))
    if noise:  # functional dropout, which follows the mode, or noise that is part of the loss
        model.eval()
        for recurrent in (module for module in model.modules() if isinstance(module, nn.RNNBase)):
            recurrent.train()  # cuDNN has no backward pass in eval mode
        whole = gradient([batch], seed=0)
        noise = _distance(whole, gradient([batch], seed=1))
    error = _distance(whole, gradient(split_batch(work, batch, size), seed=0))
    dtype = work.autocast or next(model.parameters()).dtype
    if not error > max(_TOLERANCE.get(dtype, _HALF_PRECISION_TOLERANCE), _TIMES_THE_NOISE * noise):
        return ""
    return (
        f"its gradients differ from the whole batch's by {error:.1%}. The loss is no mean over samples: it "
        "may be a sum, contrastive, the log of a mean, or a mean over tokens with no weight="
    )


def _switch_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        if "Dropout" in type(module).__name__:
            module.eval()
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


def _distance(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    apart = sum(float((a - b).abs().double().square().sum()) for a, b in zip(first, second, strict=True))
    length = sum(float(a.abs().double().square().sum()) for a in first)
    return float((apart / length) ** 0.5) if length else 0.0


def _first_length(batch: Any) -> int | None:
    for _, part in parts_of(batch):
        if isinstance(part, PackedSequence):
            return int(part.batch_sizes.numpy()[0])
        if isinstance(part, torch.Tensor | np.ndarray) and part.ndim:
            return int(part.shape[0])
        if isinstance(part, list | tuple) and part and all(isinstance(item, str) for item in part):
            return len(part)
    return None


def _slice(batch: Any, count: int, rows: slice) -> Any:
    def has_rows(part: Any) -> bool:
        if type(part) not in (list, tuple) or len(part) != count:
            return isinstance(part, PackedSequence | torch.Tensor | np.ndarray)
        is_fields = all(_first_length(item) == count for item in part)
        return not is_fields and (part is not batch or isinstance(part[0], str))

    def rows_of(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            return pack_sequence(unpack_sequence(part)[rows], enforce_sorted=part.sorted_indices is None)
        if isinstance(part, torch.Tensor | np.ndarray):
            if not part.ndim or part.shape[0] == 1:
                return part
            if part.shape[0] != count:
                raise InvalidWorkload(
                    f"A batch of {count} cannot be split: it holds shape {tuple(part.shape)}. {_FIX}"
                )
        return part[rows]

    return map_leaves(batch, rows_of, has_rows)
