"""The description of one training step."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpo_batch._torch.distributed import is_zero_redundancy
from hpo_batch.data.batches import is_data_object
from hpo_batch.errors import InvalidWorkload
from hpo_batch.step.parallel import Parallel, refuse_wrapped
from hpo_batch.units import positive_int


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A model, its data and its update. Making one runs nothing.

    Args:
        model: A module on any device, or a function that builds one. Put several in a ``ModuleDict``.
        data: A ``DataLoader``, a ``Dataset``, or a function from a batch size to the heaviest such batch.
        loss: ``(model, batch) -> scalar``. The batch arrives on the device.
        optimizer: A function from parameters to an optimizer or, beside a model instance, an optimizer.
            For several: a list, or a function from the model to a list.
        step: In place of ``loss``: ``(model, batch, optimizer) -> None``, a whole custom update.
        train: In place of ``loss``: ``(model, loader, optimizer) -> anything``, your own epoch function. It
            gets the model on the device and a short loader of worst-case batches, which it moves itself.
            Inside it the trial and experiment trackers do nothing, and files are written to private copies.
        evaluate: ``(model, batch) -> anything``. It runs in eval mode without gradients.
        validate: In place of ``evaluate``: ``(model, loader) -> anything``, your own validation function.
            With one of these two, no update and no optimizer, the workload only predicts, on ``data``.
        eval_data: Validation's own data. A ``DataLoader``'s batch size is the one that is checked.
        keeps_outputs: With ``loss``: whether your loop holds the model's outputs through backward and the
            next forward, as ``output = model(x)`` does. In validation: whether it holds those with a
            graph, through the next step or the next epoch of training.
        multiple_of: Only multiples of this are tried, answered or used as micro-batches.
        parallel: ``hb.DDP(n)`` or ``hb.FSDP(n, wrap=...)``, for training on several GPUs. Leave the model
            unwrapped: your functions get it wrapped. Every size is then for one rank.
        autocast: The dtype to which all of these functions are autocast.
        weight: ``batch ->`` its share of the loss's mean (tokens, say). The default is its sample count.
        split: ``(batch, size) ->`` chunks of at most that many samples, for batches that cannot be sliced
            on their first axis. It needs ``weight``.
        name: A label for queries. It is no part of the signature.

    >>> work = Workload(
    ...     lambda: nn.Linear(8, 1),
    ...     lambda size: torch.randn(size, 8),
    ...     loss=lambda model, batch: model(batch).square().mean(),
    ...     optimizer=torch.optim.Adam,
    ... )
    """

    model: nn.Module | Callable[[], nn.Module]
    data: Any
    _: KW_ONLY
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    optimizer: Optimizer | Sequence[Any] | Callable[[Any], Any] | None = None
    step: Callable[[Any, Any, Any], object] | None = None
    train: Callable[[Any, Any, Any], object] | None = None
    evaluate: Callable[[Any, Any], object] | None = None
    validate: Callable[[Any, Any], object] | None = None
    eval_data: Any = None
    keeps_outputs: bool = True
    multiple_of: int = 1
    parallel: Parallel | None = None
    autocast: torch.dtype | None = None
    weight: Callable[[Any], Any] | None = None
    split: Callable[[Any, int], Iterable[Any]] | None = None
    name: str | None = None
    # False for a trainer whose loop is known to free a step's batch and loss before it moves the next batch.
    _keeps_batch: bool = True
    # True where all of the model is known to be moved, even if only a part of it is on a GPU so far.
    _moves_model: bool = False
    # For a trainer: the most updates that it makes, and a function that goes on to a later epoch.
    _most_updates: int = 0
    _next_epoch: Callable[[], bool] | None = None
    # A trainer's `(model, batches) -> metrics`, reduced over the batches as its validation epoch does.
    _score: Callable[[Any, Any], object] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            refuse_wrapped(self.model)
        else:
            _require_function("model", self.model, "", "an nn.Module or ")
        if not is_data_object(self.data):
            _require_function("data", self.data, "batch_size", "a DataLoader, a Dataset or ")
        if not (self.eval_data is None or is_data_object(self.eval_data, "eval_data")):
            _require_function("eval_data", self.eval_data, "batch_size", "a DataLoader, a Dataset or ")
        self._check_functions()
        if not only_predicts(self):
            self._check_optimizer()
        if self.autocast not in (None, torch.float16, torch.bfloat16):
            raise InvalidWorkload(
                f"autocast must be torch.bfloat16, torch.float16 or None, not {self.autocast!r}."
            )
        if not isinstance(self.keeps_outputs, bool):
            raise InvalidWorkload(f"keeps_outputs must be True or False, not {self.keeps_outputs!r}.")
        object.__setattr__(self, "multiple_of", positive_int(self.multiple_of, "multiple_of"))
        if not isinstance(self.parallel, Parallel | None):
            raise InvalidWorkload(
                f"parallel must be hb.DDP(n), hb.FSDP(n, wrap=...) or None, not {self.parallel!r}."
            )
        if not isinstance(self.name, str | None):
            raise InvalidWorkload(f"name must be a string, not {self.name!r}.")

    def __repr__(self) -> str:
        model = getattr(self.model, "__name__", type(self.model).__name__)
        return f"Workload({model}, name={self.name!r})"

    def _check_functions(self) -> None:
        if [self.loss, self.step, self.train].count(None) != 2 and not only_predicts(self):
            raise InvalidWorkload(
                "Give exactly one of loss=(model, batch) -> scalar, step=(model, batch, optimizer) and "
                "train=(model, loader, optimizer). To size predictions, give evaluate= and no optimizer."
            )
        if self.evaluate is not None and self.validate is not None:
            raise InvalidWorkload("Give evaluate=(model, batch) or validate=(model, loader), not both.")
        if self.eval_data is not None and only_predicts(self):
            raise InvalidWorkload("A workload that only predicts does so on its data. Leave out eval_data.")
        if self.eval_data is not None and not has_validation(self):
            raise InvalidWorkload("eval_data needs evaluate=(model, batch) or validate=(model, loader).")
        if type(self.loss).__module__ == "torch.nn.modules.loss":
            raise InvalidWorkload(
                f"loss must be a function (model, batch), and {type(self.loss).__name__} takes (input, "
                "target). Write loss=lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        for name, arguments in (
            ("loss", "model, batch"),
            ("step", "model, batch, optimizer"),
            ("train", "model, loader, optimizer"),
            ("evaluate", "model, batch"),
            ("validate", "model, loader"),
            ("weight", "batch"),
            ("split", "batch, size"),
        ):
            if getattr(self, name) is not None:
                _require_function(name, getattr(self, name), arguments)
        if self.split and not self.weight:
            raise InvalidWorkload("split= needs weight=, which tells each chunk's share of the loss's mean.")

    def _check_optimizer(self) -> None:
        given = self.optimizer if isinstance(self.optimizer, list | tuple) else [self.optimizer]
        if self.optimizer is None or not given:
            raise InvalidWorkload(
                "optimizer is required, since its state can outweigh the model. "
                "Pass the one you train with: optimizer=lambda parameters: torch.optim.AdamW(parameters)."
            )
        for optimizer in given:
            if not isinstance(optimizer, Optimizer):
                _require_function("optimizer", optimizer, "parameters", "an optimizer or ")
            elif is_zero_redundancy(optimizer):
                raise InvalidWorkload(
                    "A ZeroRedundancyOptimizer holds its process group. Pass a function that makes one: "
                    "optimizer=lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.AdamW), "
                    "with parallel=hb.DDP(n)."
                )
            elif not isinstance(self.model, nn.Module):
                raise InvalidWorkload(
                    "optimizer is an instance and model is a function, so it holds another model's "
                    "parameters. Pass a function parameters -> optimizer, or the model itself."
                )
            elif not set(map(id, self.model.parameters())) & set(map(id, parameters_of(optimizer))):
                raise InvalidWorkload(
                    "optimizer holds none of the model's parameters. Is it another model's?"
                )


def has_validation(work: Workload) -> bool:
    """Whether it validates beside a training."""
    return (work.evaluate is not None or work.validate is not None) and not only_predicts(work)


def only_predicts(work: Workload) -> bool:
    trains = any(part is not None for part in (work.loss, work.step, work.train, work.optimizer))
    return not trains and (work.evaluate is not None or work.validate is not None)


def keeps_a_part_on_the_host(work: Workload, model: nn.Module) -> bool:
    """Whether the user has put only a part of the model on a GPU, and left an embedding table out, say."""
    places = {tensor.is_cuda for tensor in (*model.parameters(), *model.buffers())}
    return len(places) == 2 and not (work._moves_model or work.parallel)


def functions_of(work: Workload) -> tuple[object, ...]:
    """The user's code that runs in steps."""
    return work.loss, work.step, work.train, work.evaluate, work.validate


def optimizer_instances(work: Workload) -> list[Optimizer]:
    given = work.optimizer if isinstance(work.optimizer, list | tuple) else [work.optimizer]
    return [optimizer for optimizer in given if isinstance(optimizer, Optimizer)]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _require_function(name: str, function: Any, arguments: str, alternative: str = "") -> None:
    wanted = f"{name} must be {alternative}a function of ({arguments})"
    if not callable(function):
        raise InvalidWorkload(f"{wanted}, not {type(function).__name__}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*arguments.split(",") if arguments else ())
    except TypeError as error:
        raise InvalidWorkload(f"{wanted}, and this one takes {signature}: {error}.") from None
