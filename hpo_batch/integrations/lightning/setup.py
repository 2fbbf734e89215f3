"""Do what ``fit`` does before its first step, on copies of the module and the data module."""

import copy
import gc
import logging
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hpo_batch._torch.compat import loader_copy, uncompiled
from hpo_batch.data.state import preserve_state
from hpo_batch.device.storages import storage_bytes
from hpo_batch.errors import Error, InvalidWorkload, UsageError, WorkloadError, warn
from hpo_batch.integrations.lightning.loaders import TrainingLoaders
from hpo_batch.integrations.lightning.runner import Runner, TrainerSettings, overrides, package_of
from hpo_batch.step.training_loop import model_tensors
from hpo_batch.units import format_bytes
from hpo_batch.user_code import reachable

_BUILDING_HOOKS = ("prepare_data", "setup", "configure_model")
# Pruning keeps a mask and the masked weights, and for the lottery ticket the first weights too.
_COPIES_OF_THE_WEIGHTS = {"ModelPruning": 3, "StochasticWeightAveraging": 1, "WeightAveraging": 1}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Fit:
    settings: TrainerSettings
    model: nn.Module
    datamodule: Any
    training: TrainingLoaders
    validation: list[Any]  # its loaders, if the trainer validates
    weight_copies: int  # that callbacks keep
    finetuning: list[Any]  # the callbacks that may unfreeze layers
    holds_gpu_memory: bool


def set_up(trainer: Any, model: Any, training: Any, validation: Any, datamodule: Any) -> Fit:
    """The arguments are those of `fit`."""
    pl = package_of(trainer)
    if isinstance(training, pl.LightningDataModule):
        training, datamodule = None, training
    _check_arguments(pl, uncompiled(model), datamodule, training, validation)
    on = partial(_set_up_on, trainer, model, training, validation, datamodule)
    try:
        try:
            return on(trainer.strategy.root_device)
        except torch.OutOfMemoryError as error:
            logger.debug("The fit is set up on the CPU, so that the probe can tell what it needs: %s", error)
        gc.collect()
        return on(torch.device("cpu"))
    except Error:
        raise
    except Exception as error:
        raise WorkloadError(f"Setting up the fit failed:\n{traceback.format_exc()}") from error


def _set_up_on(
    trainer: Any, model: Any, training: Any, validation: Any, datamodule: Any, device: torch.device
) -> Fit:
    pl, settings, module = package_of(trainer), TrainerSettings.of(trainer, []), uncompiled(model)
    is_rebuilt = settings.converts_weights or any(overrides(pl, module, hook) for hook in _BUILDING_HOOKS)
    validates = trainer.limit_val_batches != 0 and overrides(pl, module, "validation_step")
    if device.type == "cuda" and (is_rebuilt or datamodule is not None):
        torch.cuda.init()  # so that the GPU's generator is among those that are put back
    allocated_bytes = _allocated_bytes(device)
    with preserve_state(module, datamodule):
        model = _spare(model) if is_rebuilt else model
        module = uncompiled(model) if is_rebuilt else _attachable(pl, module)
        datamodule = _spare(datamodule)
        source: Any = module if datamodule is None else datamodule
        with Runner(settings, module, datamodule, device).set_up() as own_callbacks:
            training = source.train_dataloader() if training is None else training
            if validates and validation is None and overrides(pl, source, "val_dataloader"):
                validation = source.val_dataloader()
    kept = [
        each for each in trainer.callbacks if not any(isinstance(own, type(each)) for own in own_callbacks)
    ]
    callbacks = [*kept, *own_callbacks]
    has_frozen_weights = not all(parameter.requires_grad for parameter in model.parameters())
    return Fit(
        settings=TrainerSettings.of(trainer, callbacks),
        model=model,
        datamodule=datamodule,
        training=TrainingLoaders.of(pl, training, partial(_converting, settings=settings)),
        validation=[_converting(loader, settings) for loader in _loaders_in(pl, validation)]
        if validates
        else [],
        weight_copies=sum(_weight_copies(callback, model) for callback in callbacks),
        finetuning=[
            each for each in callbacks if has_frozen_weights and isinstance(each, pl.callbacks.BaseFinetuning)
        ],
        holds_gpu_memory=_allocated_bytes(device) > allocated_bytes,
    )


def _loaders_in(pl: Any, validation: Any) -> list[Any]:
    """Those that take turns. A CombinedLoader in another mode makes one batch of all of its loaders'."""
    if validation is None:
        return []
    if not isinstance(validation, pl.utilities.CombinedLoader):
        validation = pl.utilities.CombinedLoader(validation, "sequential")
    return list(validation.flattened) if validation._mode == "sequential" else [validation]


def _allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _check_arguments(pl: Any, module: Any, datamodule: Any, training: Any, validation: Any) -> None:
    if not isinstance(module, pl.LightningModule):
        raise UsageError(
            f"model must be a LightningModule of {pl.__name__}, as the trainer is, "
            f"not a {type(module).__name__}."
        )
    if not isinstance(datamodule, pl.LightningDataModule | None):
        raise UsageError(f"datamodule must be a LightningDataModule, not a {type(datamodule).__name__}.")
    if datamodule is not None and not (training is None and validation is None):
        raise UsageError("Pass either loaders or a data module, as to trainer.fit; not both.")
    if training is None and not overrides(
        pl, module if datamodule is None else datamodule, "train_dataloader"
    ):
        raise UsageError("There is no training data. Pass the loader or data module that fit will get.")
    if pl.utilities.signature_utils.is_param_in_hook_signature(module.training_step, "dataloader_iter", True):
        raise InvalidWorkload(
            "training_step takes dataloader_iter, so the probe cannot choose its batch. "
            "Write a hb.Workload with step=."
        )


def _weight_copies(callback: object, model: nn.Module) -> int:
    count = max(_COPIES_OF_THE_WEIGHTS.get(kind.__name__, 0) for kind in type(callback).__mro__)
    if count:
        warn(
            f"{type(callback).__name__} keeps a copy of the weights. The probe runs no callbacks, and counts "
            f"{format_bytes(count * storage_bytes(model_tensors(model)))} in its place. If it keeps more, "
            "lower the budget by the rest."
        )
    return count


def _spare(original: Any) -> Any:
    """A copy that hooks may change. Data sets and the trial are shared, and the trainer is left behind."""
    shared = (Dataset, DataLoader, BaseTrial)
    memo: dict[int, Any] = {id(item): item for item in reachable(original) if isinstance(item, shared)}
    for name in ("trainer", "_trainer"):
        memo[id(getattr(original, "__dict__", {}).get(name))] = None
    return _deep_copy(original, memo, is_required=True)


def _deep_copy(value: Any, memo: dict[int, Any], is_required: bool = False) -> Any:
    """What `deepcopy` refuses is taken apart, down to the lock, file or client that the copy must share."""
    attempt = dict(memo)
    try:
        twin = copy.deepcopy(value, attempt)
    except Exception as error:
        logger.debug("A %s cannot be copied whole: %s", type(value).__name__, error)
    else:
        memo.update(attempt)
        return twin
    if isinstance(value, torch.Tensor):  # one with a history, as weight_norm keeps
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(_deep_copy(item, memo) for item in value)
    if isinstance(value, dict):
        twin = memo[id(value)] = copy.copy(value)
        twin.update({key: _deep_copy(item, memo) for key, item in value.items()})
    elif is_required or isinstance(value, nn.Module):
        twin = memo[id(value)] = object.__new__(type(value))
        vars(twin).update(_deep_copy(vars(value), memo))
    else:
        twin = memo[id(value)] = value
    return twin


def _attachable(pl: Any, module: nn.Module) -> nn.Module:
    """A copy that shares the weights. Attaching a trainer also reaches child LightningModules."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: part.copy() if type(part) is dict else part for name, part in vars(module).items()}
    )
    for name, child in module.named_children():
        if isinstance(child, pl.LightningModule):
            setattr(twin, name, _attachable(pl, child))
    return twin


def _converting(loader: Any, settings: TrainerSettings) -> Any:
    """True precisions convert a whole batch before it moves, so that is what the device holds."""
    if not (settings.converts_weights and isinstance(loader, DataLoader)):
        return loader
    return loader_copy(
        loader, collate_fn=partial(_collate_and_convert, loader.collate_fn, settings.precision)
    )


def _collate_and_convert(collate: Any, precision: Any, samples: list[Any]) -> Any:
    return precision.convert_input(collate(samples))
