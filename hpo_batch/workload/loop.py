"""A workload put together on a device, and the steps that traces and real attempts both run."""

import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hpo_batch._torch_compat import batch_norms
from hpo_batch.device.storages import storage_bytes
from hpo_batch.errors import InvalidWorkload
from hpo_batch.records import Breakdown, Mode
from hpo_batch.workload.accumulation import autocast_for, backward_in_chunks, checked_loss, leading_chunk
from hpo_batch.workload.containers import copy_to, tensors_of
from hpo_batch.workload.fixed_draws import Quantiles, run_with_fixed_draws
from hpo_batch.workload.workload import Workload, parameters_of, refuse_distributed

# A gradient scaler skips updates until its scale has fallen, and a step may update only now and then.
_MOST_STEPS = 64
_UPDATES = 3

Steps = Generator[Callable[[], None], None, None]


@dataclass(frozen=True)
class Task:
    """What is being sized. `other_size` is a split's whole batch, or the update that precedes evaluation."""

    mode: Mode = "train"
    other_size: int = 0


def build_model(work: Workload) -> nn.Module:
    model = work.model if isinstance(work.model, nn.Module) else work.model()
    if not isinstance(model, nn.Module):
        raise InvalidWorkload(f"model() must return an nn.Module, and it returned {type(model).__name__}.")
    refuse_distributed(model)
    return model


def model_tensors(model: nn.Module) -> list[torch.Tensor]:
    loose = [value for part in model.modules() for value in vars(part).values() if torch.is_tensor(value)]
    return [*model.parameters(), *model.buffers(), *loose]


def optimizer_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for state in optimizer.state.values() for tensor in tensors_of(state)]


class TrainingLoop:
    """Runs steps as a plain training loop does, with the last step's batch, loss and gradients still alive.

    Args:
        every_parameter: Give a gradient to parameters that got none. Where data decides the route, a later
            batch may reach an expert that ours did not, and its optimizer state must be counted.
    """

    def __init__(self, work: Workload, model: nn.Module, device: str, every_parameter: bool = False) -> None:
        # A part that is in eval mode under a training model may be frozen, or the loop may call train().
        self._frozen = [part for part in model.modules() if model.training and not part.training]
        norms = batch_norms(model)
        self.frozen_norms = [
            n
            for part in model.modules()
            if part.training
            for n in part.children()
            if n in norms and not n.training
        ]
        self.work, self.model, self.device = work, model.train(), torch.device(device)
        self._given = _build_optimizer(work, model)
        self.optimizers = list(self._given) if isinstance(self._given, list | tuple) else [self._given]
        if work.loss and (needy := next(filter(_needs_closure, self.optimizers), None)):
            raise InvalidWorkload(f"{type(needy).__name__}.step needs a closure. Give the update as step=.")
        self.resident = Breakdown(weights=storage_bytes(model_tensors(model)))
        self.on_host: list[torch.Tensor] = []
        self._every_parameter = every_parameter
        self._owners = {id(p): index for index, o in enumerate(self.optimizers) for p in parameters_of(o)}
        self._updates = [0] * len(self.optimizers)
        self._had_gradients = False
        self._batch: Any = None
        self._result: Any = None

    def tensors(self) -> list[torch.Tensor]:
        owned = [t for o in self.optimizers for t in (*parameters_of(o), *optimizer_tensors(o))]
        return [*model_tensors(self.model), *owned]

    def has_batch_norm(self) -> bool:
        return bool(batch_norms(self.model))

    def forget_optimizers(self) -> None:
        self._batch = self._result = None
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def steps(
        self, task: Task, size: int, batches: Callable[[int], Sequence[Any]], quantiles: Quantiles
    ) -> Steps:
        """Steps to be run in turn: the quantiles, each batch, and three updates by every optimizer.

        The batches are made at once and listed in `on_host`, so that a measurement can leave them out.
        """
        sized = batches(size) if task.mode != "split" else []
        others = batches(task.other_size) if task.mode != "train" else []
        self.on_host = tensors_of([*sized, *others])
        count = max(_UPDATES, len(sized or others) + 1)
        if task.mode == "eval":
            return self._evaluations(others, sized, count)
        if task.mode == "split":
            return self._updating(partial(self._split_step, size), others, count, quantiles)
        return self._updating(self._step, sized, count, quantiles)

    def _evaluations(self, small: Sequence[Any], batches: Sequence[Any], count: int) -> Steps:
        def first() -> None:
            # Validation runs beside the optimizer's state and the last gradients.
            for step in self._updating(self._step, small, 1):
                step()
            self._result = None
            self._evaluate(batches[0])

        yield first
        yield from (partial(self._evaluate, batches[turn % len(batches)]) for turn in range(1, count))

    def _updating(
        self, step: Callable[[Any], None], batches: Sequence[Any], count: int, quantiles: Quantiles = ()
    ) -> Steps:
        with self._watching_updates():
            for turn, luck in zip_longest(range(max(_MOST_STEPS, len(quantiles))), quantiles):
                for part in self._frozen:
                    part.training = turn % 2 == 0
                yield partial(run_with_fixed_draws, partial(step, batches[turn % len(batches)]), luck)
                if turn + 1 >= max(count, len(quantiles)) and min(self._updates) >= min(count, _UPDATES):
                    return
        if not min(self._updates):
            idle = type(self.optimizers[self._updates.index(0)]).__name__
            raise InvalidWorkload(
                f"In {_MOST_STEPS} steps the optimizer ({idle}) never stepped with a gradient, so there is "
                "nothing to measure. A step must call backward() and optimizer.step(), on a finite loss "
                "that depends on the optimizer's parameters."
            )

    def _step(self, batch: Any) -> None:
        self._batch = copy_to(batch, self.device)
        if self.work.step:
            with autocast_for(self.work, self.device):
                self.work.step(self.model, self._batch, self._given)
            return
        self._result = checked_loss(self.work, self.model, self._batch, self.device)
        self._zero_gradients()
        self._result.backward()
        self._update()

    def _split_step(self, size: int, batch: Any) -> None:
        self._batch = copy_to(batch, self.device)
        self._zero_gradients()
        # The first chunk is the heaviest. Run again beside its own gradients, it is the worst of any chunk.
        chunk = leading_chunk(self.work, self._batch, size)
        self._result = backward_in_chunks(self.work, self.model, [chunk, chunk], [0.5, 0.5], self.device)
        self._update()

    def _evaluate(self, batch: Any) -> None:
        assert self.work.evaluate is not None
        self._batch = copy_to(batch, self.device)
        with torch.no_grad(), autocast_for(self.work, self.device):
            self._result = self.work.evaluate(self.model.eval(), self._batch)

    def _zero_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _update(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    @contextmanager
    def _watching_updates(self) -> Iterator[None]:
        # The global hooks also see an optimizer that a wrapper (SAM, Lookahead) steps on its behalf.
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        ours = [p for p in parameters_of(optimizer) if id(p) in self._owners]
        gradients = [p.grad for p in ours if p.grad is not None]
        self._had_gradients = bool(gradients)
        if self._every_parameter and gradients and not any(gradient.is_sparse for gradient in gradients):
            for parameter in ours:
                if parameter.grad is None and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                    parameter.grad = torch.zeros_like(parameter)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        ours = [p for p in parameters_of(optimizer) if id(p) in self._owners]
        if not (self._had_gradients or any(p.grad is not None for p in ours)):
            return
        for index in {self._owners[id(p)] for p in ours}:
            self._updates[index] += 1
        gradients = storage_bytes(p.grad for p in self.model.parameters() if p.grad is not None)
        state = storage_bytes(t for o in (*self.optimizers, optimizer) for t in optimizer_tensors(o))
        self.resident = replace(
            self.resident,
            weights=storage_bytes(model_tensors(self.model)),  # lazy modules have theirs by now
            gradients=max(gradients, self.resident.gradients),
            optimizer=max(state, self.resident.optimizer),
        )


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _build_optimizer(work: Workload, model: nn.Module) -> Any:
    given = work.optimizer
    if isinstance(given, list | tuple):
        built: Any = [one if isinstance(one, Optimizer) else _call_factory(one, model) for one in given]
    else:
        built = given if isinstance(given, Optimizer) else _call_factory(given, model)
    for optimizer in (built or [built]) if isinstance(built, list | tuple) else [built]:
        if not isinstance(optimizer, Optimizer):
            raise InvalidWorkload(
                f"optimizer must return a torch optimizer or a list of them, not {type(optimizer).__name__}."
            )
    return built


def _call_factory(factory: Any, model: nn.Module) -> Any:
    """The function takes the parameters or the model, and only its body shows which."""
    if not any(True for _ in model.parameters()):
        raise InvalidWorkload("The model has no parameters, so there is nothing to train.")
    try:
        return factory(list(model.parameters()))
    except (AttributeError, TypeError):
        return factory(model)
