"""Validation that differentiates, as a physics-informed net's does, has outputs that hold a graph."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hpo_batch._torch.hooks import watching_gradients
from hpo_batch.data.containers import tensors_of
from hpo_batch.patching import UnsavedHook


class KeptGraphs:
    """Holds the graphs that one validation step ends with until the next has ended, as a loop's variables do.

    They are those of the model's outputs, of derivatives that were taken with ``create_graph=True``, and of
    the step's result. An epoch's last step has no next, so its graphs live through the training that follows.
    """

    def __init__(self) -> None:
        self._last_step: list[Tensor] = []
        self._this_step: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._last_step)

    @contextmanager
    def of(self, models: list[nn.Module]) -> Iterator[None]:
        def after_forward(module: nn.Module, inputs: Any, output: Any) -> None:
            if torch.is_grad_enabled():
                self._keep(output)

        with ExitStack() as stack:
            for model in models:
                stack.enter_context(watching_gradients(self._keep))
                if not isinstance(model, nn.TransformerEncoderLayer):  # a hook takes it off its fast path
                    stack.enter_context(nn.Module.register_forward_hook(model, UnsavedHook(after_forward)))
            yield

    def add(self, tensor: Tensor) -> None:
        self._last_step.append(tensor)

    def end_step(self, result: Any) -> None:
        # The user's function may be called once more after its last batch, and return nothing of note.
        self._last_step, self._this_step = self._this_step + _with_graphs(result) or self._last_step, []

    def _keep(self, output: Any) -> None:
        """Of the step's earlier outputs, only those stay that the step itself still holds."""
        earlier, self._this_step = list(map(weakref.ref, self._this_step)), []
        alive = [tensor for reference in earlier if (tensor := reference()) is not None]
        self._this_step = alive + _with_graphs(output)


def _with_graphs(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_of(output) if tensor.grad_fn is not None]
