"""After an OOM in a split, run the batch again in smaller micro-batches, if the gradients stay the same."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hpo_batch._torch.compat import batch_norms
from hpo_batch.device.failures import classify, drop_frames, is_out_of_memory
from hpo_batch.errors import warn
from hpo_batch.micro_batches import chunk_size
from hpo_batch.records import Failure
from hpo_batch.step.accumulation import backward_in_chunks, shares_of, split_batch
from hpo_batch.step.workload import Workload

Scale = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Redo:
    """A split's backward pass. Once its `micro_batch_size` is lowered, it stays so for the later batches.

    Attributes:
        compare: For a batch that was to train whole. It is asked before the first split whether the loss is
            a sum, and answers None if a split would change the loss.
    """

    micro_batch_size: int
    is_summed: bool = False
    compare: Callable[[Workload, int], bool | None] | None = None

    def backward(
        self, work: Workload, model: nn.Module, batch: Any, chunks: list[Any], scale: Scale
    ) -> torch.Tensor:
        device, earlier = next(model.parameters()).device, _EarlierGradients(model)
        pending, losses = self._with_shares(work, chunks, 1.0), []
        while pending:
            chunk, share = pending[0]
            roots: list[Any] = []  # the graph, from the moment that backward may add to any gradient

            def scale_and_note(loss: torch.Tensor, roots: list[Any] = roots) -> torch.Tensor:
                roots.append(loss.grad_fn)
                return scale(loss)

            try:
                losses.append(backward_in_chunks(work, model, [chunk], [share], device, scale_and_note))
                del pending[0]
                continue
            except Exception as error:
                is_halfway = bool(roots)
                smaller = self._smaller(work, model) if _is_recoverable(error, device) else None
                if not smaller or (is_halfway and not earlier.can_be_restored(roots.pop())):
                    raise
                if not self._may_split(work):
                    error.add_note("The batch is not run again in micro-batches: that could change its loss.")
                    raise
                drop_frames(error)
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()
            warn(_message(model, self.micro_batch_size, smaller))
            self.micro_batch_size = smaller
            if is_halfway:
                earlier.restore()
                pending, losses = [(batch, 1.0)], []
            pending = [
                part
                for whole, share in pending
                for part in self._with_shares(work, split_batch(work, whole, smaller), share)
            ]
        return torch.stack(losses).sum(0)

    def _may_split(self, work: Workload) -> bool:
        if self.compare:
            if (is_summed := self.compare(work, self.micro_batch_size)) is None:
                return False
            self.is_summed, self.compare = is_summed, None
        return True

    def _with_shares(self, work: Workload, chunks: list[Any], whole_share: float) -> list[tuple[Any, float]]:
        shared = zip(chunks, shares_of(work, chunks, is_summed=self.is_summed), strict=True)
        return [(chunk, share * whole_share) for chunk, share in shared if share]

    def _smaller(self, work: Workload, model: nn.Module) -> int | None:
        multiple = work.multiple_of
        fewest = 2 if multiple == 1 and any(norm.training for norm in batch_norms(model)) else 1
        count = self.micro_batch_size // multiple
        smaller = chunk_size(count, (count + 1) // 2, fewest) if count > fewest else None
        return smaller and smaller * multiple


class _EarlierGradients:
    """The gradients before a batch. There is no room for a copy, so only zeros can be put back."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._present = [p.grad for p in self._parameters if p.grad is not None]
        self._absent = [p for p in self._parameters if p.grad is None]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in self._present]
        # The norm stays on the device, so a step that does not run out of memory never waits for it.
        self._norm = torch.nn.utils.get_total_norm(dense, norm_type=1.0)

    def can_be_restored(self, root: Any) -> bool:
        """Not if the loss has parameters of its own, of whose earlier gradients we know nothing."""
        ours = set(map(id, self._parameters))
        return all(id(leaf) in ours for leaf in _leaves(root)) and float(self._norm) == 0

    def restore(self) -> None:
        for grad in self._present:
            grad.zero_()
        for parameter in self._absent:
            parameter.grad = None


def _leaves(root: Any) -> Iterator[torch.Tensor]:
    nodes, seen = [root], {None, root}
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            yield node.variable
        nodes += (new := {following for following, _ in node.next_functions} - seen)
        seen |= new


def _is_recoverable(error: Exception, device: torch.device) -> bool:
    return is_out_of_memory(error) and (device.type == "cpu" or classify(error) is not Failure.HOST_MEMORY)


def _message(model: nn.Module, size: int, smaller: int) -> str:
    message = (
        f"A micro-batch of {size} ran out of memory, though it passed its probe. This batch and the later "
        f"ones run in micro-batches of at most {smaller}. Describe all that the loop holds."
    )
    if norms := [norm for norm in batch_norms(model) if norm.training]:
        return f"{message} {type(norms[0]).__name__} now takes its statistics from those."
    return message
