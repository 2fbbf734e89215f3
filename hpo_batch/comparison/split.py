"""Find out whether micro-batches give the whole batch's loss and gradients. This runs in the worker."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hpo_batch._torch.compat import batch_norms
from hpo_batch._torch.distributed import local_part
from hpo_batch.comparison.subject import Subject
from hpo_batch.data.containers import copy_to
from hpo_batch.device.failures import drop_frames, headline, is_out_of_memory
from hpo_batch.errors import Error
from hpo_batch.patching import patched_in_this_thread
from hpo_batch.records import Comparison
from hpo_batch.step.accumulation import backward_in_chunks, shares_of, split_batch

# Batches and their micro-batches. The smaller a micro-batch is, the more a weak coupling shows.
_SMALL_SIZES = ((16, 2), (8, 2), (4, 2), (2, 1))
# Some losses couple only larger batches (the hardest 64 samples, say), or run only on them.
_LARGE_BATCHES = (256, 128, 64, 32)
_TIMES_THE_NOISE = 4
_SCALE_THAT_ROUNDS_ANEW = 0.7


class _Distance(NamedTuple):
    """Between two passes, relative to the first."""

    loss: float
    gradients: float


# What rounding explains. A GPU rounds its convolutions to TF32.
_ROUNDING = {"cpu": _Distance(5e-5, 1e-3), "cuda": _Distance(5e-4, 5e-3), "half": _Distance(2e-2, 5e-2)}
_ROUNDING_OF_A_LOSS_NEAR_ZERO = 1e-7


class _Pass(NamedTuple):
    loss: float
    gradients: list[torch.Tensor]


def compare_split(subject: Subject, *, batch_size: int, micro_batch_size: int) -> Comparison:
    """Compare a few batches, whole and split, that are not much larger than a micro-batch that fits."""
    unit = subject.loop.work.multiple_of
    most = min(batch_size, 2 * micro_batch_size) // unit
    small = [pair for pair in _SMALL_SIZES[subject.is_fallback :] if pair[0] <= max(most, 2)]
    large = [(size, size // 2) for size in _LARGE_BATCHES if size <= most // 2 and not subject.is_fallback]
    for norm in subject.loop.frozen_norms:
        norm.eval()
    with _fixed_statistics(subject.loop.model) as norms:
        found = _first_comparable(subject, small)
        if large and not found.difference:
            larger = _first_comparable(subject, large[:1], needs_room=False)
            found = larger if larger.difference or (found.obstacle and not larger.obstacle) else found
    return replace(found, batch_norm=norms[0] if norms else "")


def _first_comparable(
    subject: Subject, sizes: Sequence[tuple[int, int]], *, needs_room: bool = True
) -> Comparison:
    unit, obstacle = subject.loop.work.multiple_of, ""
    for _ in subject.ways_to_run():
        for size, micro_size in sizes:
            try:
                found = _compare(subject, size * unit, micro_size * unit)
            except Error:
                raise
            except Exception as error:
                if not is_out_of_memory(error):
                    cause = f"a batch of {size * unit} in micro-batches of {micro_size * unit}"
                    found = Comparison(obstacle=f"{cause} raised {headline(error).rstrip('.')}")
                elif needs_room and subject.is_as_given and (size, micro_size) == sizes[-1] and not obstacle:
                    raise
                else:
                    drop_frames(error)
                    continue
            if not found.obstacle:
                return found
            obstacle = obstacle or found.obstacle
    return Comparison(obstacle=obstacle or "there is no room for it")


def _compare(subject: Subject, size: int, micro_size: int) -> Comparison:
    work = subject.loop.work
    batch = subject.varied(subject.sources.training.mixed_batch(size))
    chunks = split_batch(work, batch, micro_size)
    whole = _run(subject, [batch], [1.0])
    length = sum(map(_squared_length, whole.gradients))
    if not math.isfinite(whole.loss + length):
        return Comparison(obstacle=f"the loss of a batch of {size}, or its gradient, is not finite")
    if not (length or whole.loss):
        return Comparison(obstacle=f"the loss of a batch of {size} is 0, and so is its gradient")
    allowed = _ROUNDING["half" if subject.draws.has_half_precision else subject.loop.device.type]
    as_mean = _distance(whole, _run(subject, chunks, shares_of(work, chunks)))
    if _is_within(as_mean, allowed):
        return Comparison()
    as_sum = _distance(whole, _run(subject, chunks, shares_of(work, chunks, is_summed=True)))
    if _is_within(as_sum, allowed):
        return Comparison(is_summed=True)
    # What differs between two whole passes (NumPy's draws, the rounding of a long sum) is no coupling.
    loss, gradients = _run(subject, [batch], [_SCALE_THAT_ROUNDS_ANEW], seed=1)
    again = _Pass(loss / _SCALE_THAT_ROUNDS_ANEW, [part / _SCALE_THAT_ROUNDS_ANEW for part in gradients])
    noise = _distance(whole, again)
    # One pair of random losses says little about their spread. Their gradients say more.
    spread = max(noise) if noise.loss > allowed.loss else noise.loss
    allowed = _Distance(
        max(allowed.loss, _TIMES_THE_NOISE * spread),
        max(allowed.gradients, _TIMES_THE_NOISE * noise.gradients),
    )
    is_summed = as_sum.gradients < as_mean.gradients
    nearest = as_sum if is_summed else as_mean
    if _is_within(nearest, allowed):
        return Comparison(is_summed=is_summed)
    split = f"a batch of {size} in micro-batches of {micro_size}"
    if not math.isfinite(sum(nearest)):
        return Comparison(difference=f"{split} gives a loss or gradients that are not finite")
    return Comparison(
        difference=f"for {split}, the loss differs by {nearest.loss:.2%} and the gradients by "
        f"{nearest.gradients:.2%}",
        is_summed=is_summed and as_sum.loss < as_mean.loss,
    )


def _run(subject: Subject, chunks: Sequence[Any], shares: Sequence[float], seed: int = 0) -> _Pass:
    loop, loss = subject.loop, 0.0
    loop.model.zero_grad()
    for chunk, share in zip(chunks, shares, strict=True):
        if share:
            model, on_device = loop.wrapped, copy_to(chunk, loop.device)
            with subject.one_pass(seed):
                loss += float(backward_in_chunks(loop.work, model, [on_device], [share], loop.device))
    found = (torch.zeros(()) if p.grad is None else local_part(p.grad) for p in loop.model.parameters())
    gradients = [gradient.cpu().to_dense() for gradient in found]
    loop.model.zero_grad()
    return _Pass(loss, gradients)


def _distance(whole: _Pass, other: _Pass) -> _Distance:
    apart = sum(_squared_length(a - b) for a, b in zip(whole.gradients, other.gradients, strict=True))
    length = sum(map(_squared_length, whole.gradients)) or apart or 1
    loss_apart = max(abs(whole.loss - other.loss) - _ROUNDING_OF_A_LOSS_NEAR_ZERO, 0)
    return _Distance(loss_apart / (abs(whole.loss) or loss_apart or 1), math.sqrt(apart / length))


def _is_within(distance: _Distance, allowed: _Distance) -> bool:
    return distance.loss <= allowed.loss and distance.gradients <= allowed.gradients


def _squared_length(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs().float())) ** 2


@contextmanager
def _fixed_statistics(model: torch.nn.Module) -> Iterator[list[str]]:
    """Each BatchNorm keeps the statistics of its first batch, so that any other coupling shows beside it.

    The list gets the names of those that would take them from each batch.
    """
    norms = [norm for norm in batch_norms(model) if norm.training]
    names = [type(norm).__name__ for norm in norms]
    batch_norm = F.batch_norm
    statistics: dict[tuple[int, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def fixed(
        input: torch.Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if training and not names:
            names.append("BatchNorm")
        if (key := (id(running_mean), input.shape[1])) not in statistics:
            values = (
                input.detach().transpose(0, 1).flatten(1).to(input.dtype if weight is None else weight.dtype)
            )
            variance, mean = torch.var_mean(values, dim=1, correction=0)
            statistics[key] = mean, variance + variance.mean()  # a flat channel must not magnify rounding
        return batch_norm(input, *statistics[key], weight, bias, False, 0.0, eps)

    for norm in norms:
        norm.eval()
    with patched_in_this_thread(F, "batch_norm", fixed):
        yield names
