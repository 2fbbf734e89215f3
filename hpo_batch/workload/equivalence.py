"""Whether a split batch trains as the whole batch does, judged by their gradients."""

from typing import Any

import torch
from torch import nn

from hpo_batch._torch_compat import batch_norms
from hpo_batch.workload.accumulation import backward_in_chunks, shares_of, split_batch
from hpo_batch.workload.containers import copy_to
from hpo_batch.workload.rng import seed_generators
from hpo_batch.workload.workload import Workload

_TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-3}
_HALF_PRECISION_TOLERANCE = 5e-2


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
    if not error > max(_TOLERANCE.get(dtype, _HALF_PRECISION_TOLERANCE), 4 * noise):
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
