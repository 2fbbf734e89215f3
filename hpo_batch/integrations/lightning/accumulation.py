"""Gradient accumulation within one batch of a Lightning fit."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from hpo_batch.data.containers import tensors_of
from hpo_batch.integrations.base import MicroBatches
from hpo_batch.integrations.lightning.runner import package_of
from hpo_batch.step.gradient_sync import syncing


def move_only(trainer: Any, transfer: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """The transfer hooks may augment on the device, so they wait for each micro-batch, as in the probe."""
    if trainer.training:
        return package_of(trainer).utilities.move_data_to_device(batch, trainer.strategy.root_device)
    return transfer(batch, *args, **kwargs)


def accumulating_closure(
    trainer: Any, micro_batches: MicroBatches, transfer: Any, make_closure: Any, arguments: Any, *rest: Any
) -> Any:
    """Lightning's closure for the optimizer, with a forward and a backward pass for each micro-batch."""
    whole, optimization = make_closure(arguments, *rest), trainer.fit_loop.epoch_loop.automatic_optimization
    zero_grad, backward = whole._zero_grad_fn, whole._backward_fn

    def accumulate(*_: Any, **__: Any) -> Any:
        losses, outputs, result = [], _JoinedOutputs(), None
        turns = micro_batches(arguments["batch"])
        total = sum(share for _, share in turns)  # more than 1 for a summed loss
        for turn, (chunk, share) in enumerate(turns):
            result, chunk = None, transfer(chunk)
            trainer._results.batch, trainer._results.batch_size = chunk, None  # self.log weighs by it
            with syncing(trainer.strategy.model, turn == len(turns) - 1):
                result = optimization._training_step(OrderedDict(arguments, batch=chunk))
                if turn == 0 and zero_grad:
                    zero_grad()
                if result.closure_loss is not None:
                    dtype = torch.promote_types(result.loss.dtype, torch.float32)
                    backward(result.closure_loss.to(dtype) * share)
                    losses.append(result.loss.to(dtype) * share)
                    outputs.add(result.extra, chunk, share / total)
        assert result is not None
        result.loss, result.extra = torch.stack(losses).sum(0) if losses else None, outputs.whole()
        return result

    whole.closure = torch.enable_grad()(accumulate)
    return whole


def per_sample(outputs: dict[str, Any], chunk: Any) -> dict[str, torch.Tensor]:
    """The outputs that have a row for each of the chunk's samples, or for each of its tokens."""
    counts = {
        count for part in tensors_of(chunk) for count in (part.shape[:1].numel(), part.shape[:2].numel())
    }
    return {
        name: value.detach()
        for name, value in outputs.items()
        if isinstance(value, torch.Tensor) and value.ndim and value.shape[0] in counts
    }


class _JoinedOutputs:
    """A step's other outputs: rows are concatenated, scalar floats averaged, and the rest replaced."""

    def __init__(self) -> None:
        self._rows: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._means: dict[str, Any] = defaultdict(float)
        self._last: dict[str, Any] = {}

    def add(self, outputs: dict[str, Any], chunk: Any, share: float) -> None:
        rows = per_sample(outputs, chunk)
        for name, value in outputs.items():
            if name in rows:
                self._rows[name].append(rows[name])
            elif isinstance(value, torch.Tensor) and not value.ndim and value.is_floating_point():
                self._means[name] += value.detach() * share
            else:
                self._last[name] = value

    def whole(self) -> dict[str, Any]:
        rows = {
            name: torch.cat(parts) if len({part.shape[1:] for part in parts}) == 1 else parts[-1]
            for name, parts in self._rows.items()
        }
        return self._last | self._means | rows
