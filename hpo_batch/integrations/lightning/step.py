"""Lightning's own step, as the worker runs it."""

import dis
from collections.abc import Iterable, Iterator, Sized
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpo_batch._torch.compat import uncompiled
from hpo_batch.data.containers import tensors_of
from hpo_batch.integrations.base import FrameworkStep, switch_to_training, with_methods
from hpo_batch.integrations.lightning.accumulation import per_sample
from hpo_batch.integrations.lightning.runner import Runner, overrides
from hpo_batch.integrations.lightning.setup import Fit
from hpo_batch.step.accumulation import sample_count
from hpo_batch.step.training_loop import model_tensors

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_FRAMEWORKS = ("builtins", "lightning", "lightning_fabric", "pytorch_lightning", "torch")
_PARTS_OF_A_LOADER = {"dataset", "sampler", "batch_sampler"}
_BATCH_INDEX_POSITIONS = {"training_step": 2, "on_train_batch_start": 2, "on_train_batch_end": 3}
_STEP_METHODS = ("forward", "training_step", "validation_step")
_CONCATENATIONS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dim_zero_cat"}
_MOST_SKIPPED = 16


class LightningStep(FrameworkStep):
    """The hooks of one batch, in the order in which `fit` calls them.

    Args:
        may_split: Leave room for the whole batch's outputs, which a split fit gathers from its chunks.

    Attributes:
        has_plain_backward: Whether the probe may call `backward` on the loss itself, as a split must.
        follows_epochs: Whether a later epoch may train otherwise than the first.
    """

    def __init__(self, fit: Fit, *, may_split: bool) -> None:
        pl, module = fit.settings.package, uncompiled(fit.model)
        is_custom = overrides(pl, module, "backward")
        self.has_plain_backward = module.automatic_optimization and not is_custom
        self._settings, self._batch_size = fit.settings, fit.training.batch_size or 1
        # A data module and the loaders hold the data sets, so they are sent only if the step needs them.
        names = _names_used_by(module)
        has_hooks = any(overrides(pl, fit.datamodule, hook) for hook in _TRANSFER_HOOKS)
        self._datamodule = fit.datamodule if has_hooks or "datamodule" in names else None
        datasets = (getattr(loader, "dataset", None) for loader in fit.validation)
        self._validation_lengths = [len(data) if isinstance(data, Sized) else 0 for data in datasets]
        self._concatenates = any(
            code.co_name not in _STEP_METHODS and _CONCATENATIONS.intersection(code.co_names)
            for code in _users_code(module)
        )
        validation = fit.validation[0] if len(fit.validation) == 1 else fit.validation
        self._loaders = {
            name: loader
            for name, loader in (("train_dataloader", fit.training.as_given), ("val_dataloaders", validation))
            if name in names and names & _PARTS_OF_A_LOADER and loader != []
        }
        self._may_split, self._weight_copies = may_split, fit.weight_copies
        self._copies: list[torch.Tensor] = []
        self._in_eval_mode = {name for name, part in fit.model.named_modules() if not part.training}
        self._model: Any = None
        self._runner: Any = None
        self._batches = self._validated = 0
        # The probe sees no framework's counters. Those that the module reads are kept where it does see them.
        self._reads_step, self._step_counts = "global_step" in names, list[object]()
        self._batch_index = [0] if _reads_the_batch_index(module) else []
        self._finetuning = fit.finetuning
        self.follows_epochs = "current_epoch" in names or bool(fit.finetuning)
        self._batch: Any = None
        self._outputs: Any = None
        self._gathered: torch.Tensor | None = None

    def start(self, model: nn.Module) -> Optimizer | list[Optimizer]:
        self.attach(model)
        self._model = model
        for name, part in model.named_modules():  # Lightning trains each part in the mode that it is in
            part.training = name not in self._in_eval_mode
        self._runner = Runner(self._settings, model, self._datamodule, self.device)
        self._step_counts = self._runner.step_counts() if self._reads_step else []
        if self.follows_epochs:
            self._runner.count_epochs()
        optimizers: list[Optimizer] = self._runner.start(
            self._batch_size, self._loaders, len(self._validation_lengths)
        )
        if self.has_plain_backward:
            return with_methods(optimizers[0], step=self._update, zero_grad=self._zero_grad)
        return optimizers

    def loss(self, model: nn.Module, batch: Any) -> Any:
        with self.without_autocast():
            self._runner.step_through(model)
            for _ in range(_MOST_SKIPPED):
                self._begin(batch)
                loss, self._outputs = self._runner.forward(self._batch, self._trained)
                if loss is not None:
                    self._runner.hook("on_before_backward", loss)
                    self._leave_room_for_outputs()
                    break
                self._end()  # a step that returns None skips its batch
        return loss

    def step(self, model: nn.Module, batch: Any, optimizers: object) -> None:
        with self.without_autocast():
            self._runner.step_through(model)
            self._begin(batch)
            self._outputs = self._runner.run_batch(self._batch, self._trained)
            self._end()

    def evaluate(self, loader_index: int, model: nn.Module, batch: Any) -> None:
        lists = [(items, len(items)) for items in _lists_in(model)] if self._concatenates else []
        with self.without_autocast():
            self._runner.step_through(model)
            has_several = len(self._validation_lengths) > 1
            self._runner.evaluate_batch(
                "validation", batch, self._validated, loader_index if has_several else None
            )
        self._validated += 1
        added = tensors_of([items[length:] for items, length in lists])
        if size_bytes := sum(tensor.nbytes for tensor in added if tensor.device == self.device):
            # The probe follows the lists to the epoch's end. There they are copied into one tensor.
            size_bytes = size_bytes * self._validation_lengths[loader_index] // sample_count(batch)
            torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def score(self, stage: str, loader_index: int, model: nn.Module, batches: Iterable[Any]) -> Any:
        with self.without_autocast():
            self._runner.step_through(model)
            has_several = stage == "validation" and len(self._validation_lengths) > 1
            return self._runner.evaluate_epoch(stage, batches, loader_index if has_several else None)

    def predict(self, model: nn.Module, batch: Any) -> Any:
        with self.without_autocast():
            self._runner.step_through(model)
            return self._runner.evaluate_batch("predict", batch, 0, None)

    def next_epoch(self) -> bool:
        return self._runner.next_epoch(self._finetuning)  # type: ignore[no-any-return]

    @property
    def _trained(self) -> int:
        return self._batch_index[0] if self._batch_index else self._batches

    def _begin(self, batch: Any) -> None:
        self._batch = self._outputs = None
        self._runner.end_evaluation()
        self._validated = 0
        if self._weight_copies and not self._copies:
            self._copies = [torch.empty_like(t) for t in model_tensors(self._model) * self._weight_copies]
        for optimizer in self._runner.trainer.optimizers:  # a callback may be the one that does it
            switch_to_training(optimizer)
        self._batch = self._runner.transfer(batch)
        self._runner.hook("on_train_batch_start", self._batch, self._trained)

    def _leave_room_for_outputs(self) -> None:
        if self._may_split and self._gathered is None and (rows := per_sample(self._outputs, self._batch)):
            samples = min(part.shape[0] for part in tensors_of(self._batch) if part.ndim)
            size_bytes = sum(part.nbytes for part in rows.values()) // samples * self._batch_size
            self._gathered = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def _end(self) -> None:
        self._runner.hook("on_train_batch_end", self._outputs, self._batch, self._trained)
        self._batch = self._outputs = self._gathered = None
        self._batches += 1
        self._batch_index[:] = [index + 1 for index in self._batch_index]

    def _zero_grad(self) -> None:
        if (
            self._runner.trainer.accumulate_grad_batches > 1
        ):  # every pass but an update's first adds to gradients that are there
            self._runner.trainer.optimizers[0].zero_grad(set_to_none=False)
        else:
            self._runner.zero_grad()

    def _update(self) -> None:
        self._runner.hook("on_after_backward")
        if self._gathered is not None:
            self._gathered = self._gathered.clone()  # the rows are concatenated
        done: list[torch.Tensor] = [self._outputs["loss"]]

        def closure() -> Any:
            # The first call's passes have been run. LBFGS and SAM ask for more.
            return done.pop() if done else self._runner.closure(self._batch, self._trained)()

        self._runner.optimizer_step(self._trained, closure)
        self._end()


def _lists_in(model: nn.Module) -> Iterator[list[Any]]:
    """The lists in which a module or a metric may collect its outputs."""
    for value in (value for part in model.modules() for value in vars(part).values()):
        members = value.values() if isinstance(value, dict) else [value]
        yield from (member for member in members if isinstance(member, list))


def _names_used_by(module: nn.Module) -> set[str]:
    return {name for code in _users_code(module) for name in (*code.co_names, *_texts(code))}


def _reads_the_batch_index(module: nn.Module) -> bool:
    return any(
        instruction.opname.startswith("LOAD") and index in instruction.argrepr.split(", ")
        for code in _users_code(module)
        if (position := _BATCH_INDEX_POSITIONS.get(code.co_name))
        for index in code.co_varnames[position : min(position + 1, code.co_argcount)]
        for instruction in dis.get_instructions(code)
    )


def _users_code(module: nn.Module) -> Iterator[CodeType]:
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    theirs = (kind for kind in kinds if kind.__module__.partition(".")[0] not in _FRAMEWORKS)
    return (code for kind in theirs for member in vars(kind).values() for code in _code_of(member))


def _code_of(member: object) -> Iterator[CodeType]:
    """Through properties, decorators and nested functions."""
    if isinstance(member, CodeType):
        yield member
        inner = member.co_consts
    else:
        inner = tuple(getattr(member, name, None) for name in ("__code__", "__wrapped__", "fget"))
    for part in inner:
        if isinstance(part, CodeType) or callable(part):
            yield from _code_of(part)


def _texts(code: CodeType) -> Iterator[str]:
    return (constant for constant in code.co_consts if isinstance(constant, str))
