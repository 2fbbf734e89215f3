"""Packed sequences, padding masks and CTC loss, whose kernels read lengths, which no fake has."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hpo_batch._torch.compat import kernels_replaced, pad_packed_sequence, run_composite, without_dispatch
from hpo_batch._torch.fake import FakeTensor

aten = torch.ops.aten
_MEAN, _SUM = 1, 2

# The lengths in a tensor or, where they are not known, the given one for each of its elements.
ReadLengths = Callable[[Tensor, int], list[int]]


def sequence_kernels(
    device_type: str, read: ReadLengths, note: Callable[..., None]
) -> AbstractContextManager[None]:
    kernels: dict[str, Any] = {
        "_pad_packed_sequence": partial(_pad, read),
        "_nested_tensor_from_mask_left_aligned": partial(_may_be_nested, read, note),
        "ctc_loss.IntList": partial(_ctc_loss, aten.ctc_loss.IntList, read, note),
        "ctc_loss.Tensor": partial(_ctc_loss, aten.ctc_loss.Tensor, read, note),
    }
    return kernels_replaced(f"Autograd{device_type.upper()}", kernels)


def pack(read: ReadLengths, padded: Tensor, lengths: Tensor, is_batch_first: bool) -> tuple[Tensor, Tensor]:
    """The batch sizes are a real tensor, since recurrent layers and the backward pass read them in C++."""
    counts = read(lengths, padded.shape[is_batch_first])[::-1]
    if not counts or counts[0] <= 0 or counts != sorted(counts):
        raise RuntimeError("The lengths of packed sequences must be positive, and in decreasing order.")
    sizes = [len(counts) - bisect_right(counts, step) for step in range(counts[-1])]
    with without_dispatch():
        batch_sizes = torch.tensor(sizes, device="cpu")
    return padded.new_empty(sum(sizes), *padded.shape[2:]), batch_sizes


def _pad(
    read: ReadLengths, packed: Tensor, batch_sizes: Tensor, is_batch_first: bool, value: float, length: int
) -> Any:
    if not isinstance(packed, FakeTensor):
        return run_composite(pad_packed_sequence, packed, batch_sizes, is_batch_first, value, length)
    sizes, rest = read(batch_sizes, len(packed) // len(batch_sizes)), packed.shape[1:]
    padded = packed.new_full((max(length, len(sizes)), sizes[0], *rest), value)
    step = row = 0
    for size, run in groupby(sizes):
        count = len(list(run))
        padded[step : step + count, :size].copy_(packed[row : row + count * size].view(count, size, *rest))
        step, row = step + count, row + count * size
    sizes.reverse()
    lengths = torch.tensor([len(sizes) - bisect_right(sizes, n) for n in range(sizes[-1])], device="cpu")
    return padded.transpose(0, 1) if is_batch_first else padded, lengths


def _may_be_nested(read: ReadLengths, note: Callable[..., None], tokens: Tensor, is_token: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this in eval mode, to leave out the padding. No fake tensor is nested, so
    the trace takes the padded path, and digests what decides the memory of the nested one.
    """
    ends = (is_token * torch.arange(1, is_token.shape[1] + 1, device=is_token.device)).amax(1)
    lengths = read(is_token.sum(1), is_token.shape[1])
    note(sum(lengths), max(lengths), min(lengths), lengths == read(ends, is_token.shape[1]))
    return False


def _ctc_loss(
    op: Any, read: ReadLengths, note: Callable[..., None], scores: Tensor, targets: Tensor, *others: Any
) -> Any:
    if not isinstance(scores, FakeTensor):
        return run_composite(op, scores, targets, *others)
    defaults: tuple[Any, ...] = (0, _MEAN)
    frames, labels, blank, reduction = (*others, *defaults[len(others) - 2 :])[:4]
    most_labels = min(targets.shape[-1], len(scores))
    frames = read(frames, len(scores)) if isinstance(frames, Tensor) else frames
    labels = read(labels, most_labels) if isinstance(labels, Tensor) else labels
    # These values decide whether cuDNN takes the call, and the size of its workspace.
    note(targets.dtype, tuple(targets.shape), blank, min(frames), sum(labels))
    batched = scores if scores.ndim == 3 else scores.unsqueeze(1)
    losses = _Ctc.apply(batched, (batched.shape[1], len(scores), 2 * max(labels) + 1))
    if reduction in (_MEAN, _SUM):
        return losses.mean() if reduction == _MEAN else losses.sum()
    return losses if scores.ndim == 3 else losses.squeeze(0)


class _Ctc(torch.autograd.Function):
    """Allocates as the kernels do: a table of alignments in each direction."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, table_shape: Sequence[int]) -> Tensor:
        ctx.save_for_backward(scores, scores.new_empty(table_shape))
        return scores.new_empty(table_shape[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        scores, table = ctx.saved_tensors
        gradient = scores.new_empty(scores.shape)
        torch.empty_like(table)
        return gradient, None
