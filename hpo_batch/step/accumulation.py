"""Gradient accumulation: cut a batch into chunks (micro-batches), and add up their gradients."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from hpo_batch.data.containers import map_leaves, map_tensors, parts_of, shape_of
from hpo_batch.device.failures import classify, headline
from hpo_batch.errors import InvalidWorkload
from hpo_batch.micro_batches import chunk_sizes
from hpo_batch.records import Failure
from hpo_batch.step.workload import Workload

_FIX = (
    "Give the Workload a function that cuts it, and one that counts its samples: "
    "split=lambda batch, size: [<at most size samples>, ...], weight=lambda batch: <its sample count>."
)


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
    return [rows_of(batch, count, range(*pair)) for pair in pairwise(bounds)]


def leading_chunk(work: Workload, batch: Any, size: int) -> Any:
    if work.split:
        return next(iter(work.split(batch, size)))
    count = sample_count(batch)
    return rows_of(batch, count, range(min(size, count)))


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


def shares_of(work: Workload, chunks: Sequence[Any], *, is_summed: bool = False) -> list[float]:
    """What to multiply each chunk's loss by: its share of the whole batch's mean or, for a sum, 1."""
    if is_summed:
        return [1.0] * len(chunks)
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


def _first_length(batch: Any) -> int | None:
    for _, part in parts_of(batch):
        if isinstance(part, PackedSequence):
            return int(part.batch_sizes.numpy()[0])
        if isinstance(part, torch.Tensor | np.ndarray) and part.ndim:
            return int(part.size(0) if isinstance(part, torch.Tensor) else len(part))
        if isinstance(part, list | tuple) and part and all(isinstance(item, str) for item in part):
            return len(part)
    return None


def rows_of(batch: Any, count: int, rows: Sequence[int]) -> Any:
    """Those of a batch's `count` samples. A range of them is a view, and takes no memory."""
    is_range = isinstance(rows, range)
    cut_offsets: dict[int, torch.Tensor] = {}

    def has_rows(part: Any) -> bool:
        if type(part) not in (list, tuple) or len(part) != count:
            return isinstance(part, PackedSequence | torch.Tensor | np.ndarray)
        is_fields = all(_first_length(item) == count for item in part)
        return not is_fields and (part is not batch or isinstance(part[0], str))

    def taken(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            return pack_sequence(
                taken(unpack_sequence(part)), enforce_sorted=is_range and part.sorted_indices is None
            )
        if isinstance(part, torch.Tensor | np.ndarray):
            if (length := _first_length(part)) is None or length == 1 != count:
                return part
            if length != count:
                raise InvalidWorkload(
                    f"A batch of {count} cannot be split: it holds shape {shape_of(part)}. {_FIX}"
                )
        if isinstance(part, torch.Tensor) and part.is_nested:
            return _nested_rows(part, rows, cut_offsets)
        if isinstance(part, torch.Tensor) and part.layout is not torch.strided:
            chosen = part.to_sparse().index_select(0, torch.tensor(rows, device=part.device)).coalesce()
            return chosen.to_sparse(layout=part.layout)
        if isinstance(rows, range):
            return part[rows.start : rows.stop]
        return type(part)(part[row] for row in rows) if isinstance(part, list | tuple) else part[list(rows)]

    try:
        return map_leaves(batch, taken, has_rows)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        if classify(error) is not Failure.OTHER or isinstance(error, InvalidWorkload):
            raise
        raise InvalidWorkload(
            f"A batch of type {type(batch).__name__} cannot be sliced ({headline(error)}). {_FIX}"
        ) from None


def _nested_rows(part: Any, rows: Sequence[int], cut_offsets: dict[int, torch.Tensor]) -> torch.Tensor:
    """Jagged tensors that share their offsets still do, since only then can they be added to each other."""
    samples = part.unbind()
    chosen = [samples[row] for row in rows]
    if part.layout is torch.strided:
        return torch.nested.as_nested_tensor(chosen)
    axis = next(axis for axis, length in enumerate(part.shape) if not isinstance(length, int))
    lengths = [sample.shape[axis - 1] for sample in chosen]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=part.offsets().dtype, device=part.device)
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(chosen, axis - 1),
        cut_offsets.setdefault(id(part.offsets()), offsets),
        jagged_dim=axis,
        min_seqlen=min(lengths),
        max_seqlen=max(lengths),
    )
