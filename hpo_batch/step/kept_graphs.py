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

    They are those of the model's outputs, and of derivatives that were taken with ``create_graph=True``.
    """

    def __init__(self) -> None:
        self._last_step: list[Tensor] = []
        self._this_step: list[Tensor] = []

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

    def end_step(self) -> None:
        self._last_step, self._this_step = self._this_step, []

    def _keep(self, output: Any) -> None:
        """Of the step's earlier outputs, only those stay that the step itself still holds."""
        earlier, self._this_step = list(map(weakref.ref, self._this_step)), []
        alive = [tensor for reference in earlier if (tensor := reference()) is not None]
        self._this_step = alive + [tensor for tensor in tensors_of(output) if tensor.grad_fn is not None]
