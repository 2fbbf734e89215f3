"""A workload put together on a device, and the steps that traces and real attempts both run."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hpo_batch._torch.compat import batch_norms, fill_lbfgs_history
from hpo_batch._torch.distributed import is_zero_redundancy, take_largest_partition
from hpo_batch.data.containers import copy_to, tensors_of
from hpo_batch.device.storages import storage_bytes
from hpo_batch.errors import InvalidWorkload
from hpo_batch.patching import UnsavedHook
from hpo_batch.records import NO_SURVEY, Breakdown, Survey
from hpo_batch.sandbox.refusals import raising_refusals
from hpo_batch.step.accumulation import autocast_for, backward_in_chunks, checked_loss, leading_chunk
from hpo_batch.step.first_steps import UPDATES, FirstSteps
from hpo_batch.step.fixed_draws import run_with_fixed_draws
from hpo_batch.step.gradient_sync import backward_in_turns
from hpo_batch.step.kept_graphs import KeptGraphs
from hpo_batch.step.parallel import models_in, refuse_wrapped
from hpo_batch.step.user_loop import ShortLoader, Step
from hpo_batch.step.workload import (
    Workload,
    keeps_a_part_on_the_host,
    only_predicts,
    optimizer_instances,
    parameters_of,
)

logger = logging.getLogger(__name__)


@raising_refusals()
def build_model(work: Workload) -> nn.Module:
    model = work.model if isinstance(work.model, nn.Module) else work.model()
    if not isinstance(model, nn.Module):
        raise InvalidWorkload(f"model() must return an nn.Module, and it returned {type(model).__name__}.")
    refuse_wrapped(model)
    return model


def placed(work: Workload, model: nn.Module, device: str) -> nn.Module:
    """The model on the device: all of it, the part that the user has put there, or this rank's shards."""
    if work.parallel is None:
        return model if device != "cpu" and keeps_a_part_on_the_host(work, model) else model.to(device)
    work.parallel._place(model, torch.device(device), optimizer_instances(work))
    return model


def model_tensors(model: nn.Module) -> list[torch.Tensor]:
    loose = [
        value for part in model.modules() for value in vars(part).values() if isinstance(value, torch.Tensor)
    ]
    return [*model.parameters(), *model.buffers(), *loose]


def optimizer_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for state in optimizer.state.values() for tensor in tensors_of(state)]


class TrainingLoop:
    """Runs the user's own loops or, for a `loss`, `step` or `evaluate`, the heaviest ordinary loop around it.

    In that loop the last step's batch, outputs, loss and gradients stay alive until the next replaces them.

    Args:
        every_parameter: Give a gradient to parameters that got none. Where data decides the route, a later
            batch may reach an expert that ours did not, and its optimizer state must be counted.

    Attributes:
        resident: The bytes of the weights, and of the gradients and optimizer state after an update.
        updates: How often each optimizer has stepped with a gradient.
        validation_graphs: Those that the last validation has left alive.
        calls_of_train: How often the user's own loop has returned or raised.
    """

    def __init__(self, work: Workload, model: nn.Module, device: str, every_parameter: bool = False) -> None:
        self.work, self.model, self.device = work, model, torch.device(device)
        # A part that is in eval mode under a training model may be frozen, or the loop may call train().
        self._frozen = [part for part in model.modules() if model.training and not part.training]
        norms = batch_norms(model)
        self.frozen_norms = [
            child
            for part in model.modules()
            if part.training
            for child in part.children()
            if child in norms and not child.training
        ]
        if work.train or only_predicts(work):
            self._frozen = []  # the user's loop sets the modes
        else:
            model.train()
        self._is_partly_on_host = keeps_a_part_on_the_host(work, model)
        self._given = [] if only_predicts(work) else _build_optimizer(work, model)
        self.optimizers = list(self._given) if isinstance(self._given, list | tuple) else [self._given]
        if work.loss and (needy := next(filter(_needs_closure, self.optimizers), None)):
            raise InvalidWorkload(f"{type(needy).__name__}.step needs a closure. Give the update as step=.")
        for optimizer in filter(is_zero_redundancy, self.optimizers):
            take_largest_partition(optimizer)
        self.resident = Breakdown(weights=self._bytes_on_device(model_tensors(model)))
        self._every_parameter = every_parameter
        self._owners = {id(p): index for index, o in enumerate(self.optimizers) for p in parameters_of(o)}
        self.updates = [0] * len(self.optimizers)
        self._had_gradients = False
        self._outputs = _KeptOutputs()
        self.validation_graphs = KeptGraphs()
        self._batch: Any = None
        self._loss: Any = None
        self.calls_of_train = 0
        self.start = FirstSteps(self)

    @cached_property
    def wrapped(self) -> nn.Module:
        """The model as the user's functions get it. DDP's buckets are made within the first measurement."""
        return self.work.parallel._wrap(self.model, self.device) if self.work.parallel else self.model

    def tensors(self) -> list[torch.Tensor]:
        owned = [t for o in self.optimizers for t in (*parameters_of(o), *optimizer_tensors(o))]
        return [*model_tensors(self.model), *owned]

    def forget_optimizers(self) -> None:
        self._batch = self._loss = None
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def first_steps(
        self, batches: Sequence[Any], survey: Survey = NO_SURVEY, updates: int = UPDATES
    ) -> Iterator[Step]:
        return self.start.steps(batches, survey, updates)

    def set_frozen_parts_training(self, is_training: bool) -> None:
        for part in self._frozen:
            part.training = is_training

    def has_frozen_weights(self) -> bool:
        return not all(parameter.requires_grad for parameter in self.model.parameters())

    def train(self, loader: ShortLoader, micro_batch_size: int = 0, *, is_timed: bool = False) -> None:
        """Train on the loader's steps: whole, or in micro-batches. With no update, only predict.

        Args:
            is_timed: Leave out the hooks that serve to count memory, since they would slow a short step.
        """
        if only_predicts(self.work):
            self.validate(loader)
            return
        self._switch_optimizers("train")
        model = self.wrapped
        with ExitStack() as hooks:
            if not is_timed:  # global hooks also see an optimizer that a wrapper (SAM, Lookahead) steps
                hooks.enter_context(register_optimizer_step_pre_hook(self._before))
                hooks.enter_context(register_optimizer_step_post_hook(self._after))
            if train := self.work.train:
                with autocast_for(self.work, self.device):
                    loader.drive("train", partial(self._call, train, model, loader), model, self.device)
            elif micro_batch_size:
                _run_each(partial(self._split_step, micro_batch_size), loader)
            else:
                keeps_outputs = self.work.loss and self.work.keeps_outputs and not is_timed
                with self._outputs.of(models_in(model) if keeps_outputs else []):
                    _run_each(self._step, loader)

    def validate(self, loader: ShortLoader) -> None:
        """Validate on the loader's steps, beside all that training has left alive."""
        alive: dict[str, Any] = {}
        model, graphs, work = self.wrapped, self.validation_graphs, self.work

        def keep(result: Any) -> None:
            graphs.end_step(result if work.keeps_outputs else None)

        def evaluate(batch: Any) -> None:
            assert work.evaluate is not None
            alive["batch"] = copy_to(batch, self.device)
            with torch.no_grad(), autocast_for(work, self.device):
                alive["result"] = work.evaluate(model, alive["batch"])
            keep(alive["result"])

        with _eval_mode(model):
            self._switch_optimizers("eval")
            if validate := work.validate:
                with autocast_for(work, self.device):
                    loader.drive("validate", lambda: keep(validate(model, loader)), model, self.device)
            else:
                with graphs.of(models_in(model) if work.keeps_outputs else []):
                    _run_each(evaluate, loader)

    def _call(self, train: Callable[..., object], model: nn.Module, loader: ShortLoader) -> None:
        try:
            train(model, loader, self._given)
        finally:
            self.calls_of_train += 1

    def _bytes_on_device(self, tensors: Iterable[torch.Tensor]) -> int:
        return storage_bytes(tensor for tensor in tensors if not self._is_partly_on_host or tensor.is_cuda)

    def _take(self, batch: Any) -> None:
        if not self.work._keeps_batch:
            self._batch = self._loss = None
        self._batch = copy_to(batch, self.device)

    def _step(self, batch: Any) -> None:
        self._take(batch)
        if self.work.step:
            with autocast_for(self.work, self.device):
                self.work.step(self.wrapped, self._batch, self._given)
            return
        with self._outputs.replaced():
            self._loss = checked_loss(self.work, self.wrapped, self._batch, self.device)
        self._zero_gradients()
        self._loss.backward()
        self._update()

    def _split_step(self, size: int, batch: Any) -> None:
        self._take(batch)
        self._zero_gradients()
        # The first micro-batch is the heaviest. Run again beside its own gradients, it is the worst of any.
        chunk = leading_chunk(self.work, self._batch, size)
        if self.work.parallel:  # DDP's last pass is unlike the others
            self._loss = backward_in_turns(self.work, self.wrapped, [(chunk, 1 / 3)] * 3, self.device)
        else:
            self._loss = backward_in_chunks(self.work, self.model, [chunk, chunk], [0.5, 0.5], self.device)
        self._update()

    def _zero_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _update(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _switch_optimizers(self, mode: str) -> None:
        """A schedule-free optimizer has `train()` and `eval()`, and refuses to step in eval mode."""
        for optimizer in self.optimizers:
            if callable(switch := getattr(optimizer, mode, None)):
                switch()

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
        if isinstance(optimizer, torch.optim.LBFGS):
            fill_lbfgs_history(optimizer)
        for index in {self._owners[id(p)] for p in ours}:
            self.updates[index] += 1
        gradients = self._bytes_on_device(p.grad for p in self.model.parameters() if p.grad is not None)
        if self.work.parallel:
            gradients += self.work.parallel._bucket_bytes(self.model)
        stepped = dict.fromkeys([*self.optimizers, optimizer])
        state = self._bytes_on_device(tensor for each in stepped for tensor in optimizer_tensors(each))
        self.resident = replace(
            self.resident,
            weights=self._bytes_on_device(model_tensors(self.model)),  # lazy modules have theirs by now
            gradients=max(gradients, self.resident.gradients),
            optimizer=max(state, self.resident.optimizer),
        )


class _KeptOutputs:
    """Holds what the model returns until it next returns, as `output = model(x)` in a loop does."""

    def __init__(self) -> None:
        self._old: list[Any] = []
        self._new: list[Any] | None = None

    @contextmanager
    def of(self, models: list[nn.Module]) -> Iterator[None]:
        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            if self._new is not None:
                self._old = []
                self._new.append(output)

        with ExitStack() as stack:
            for model in models:
                # Through the class, since a scripted model refuses it.
                stack.enter_context(nn.Module.register_forward_hook(model, UnsavedHook(keep)))
            yield

    @contextmanager
    def replaced(self) -> Iterator[None]:
        self._new = []
        try:
            yield
        finally:
            self._old, self._new = self._new, None


def _run_each(run: Callable[[Any], None], loader: ShortLoader) -> None:
    for step in loader.steps():
        if step.ends_epoch:
            continue
        with step.tolerating_errors():
            run_with_fixed_draws(partial(run, step.batch), step.quantile)


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train()
        for part, is_training in modes.items():
            part.training = is_training


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@raising_refusals()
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
    except (AttributeError, TypeError) as error:
        logger.debug("The optimizer function does not take the parameters (%r), so it gets the model", error)
        return factory(model)
