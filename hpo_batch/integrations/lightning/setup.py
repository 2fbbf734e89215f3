"""Do what ``fit`` does before its first step, on copies of the module and the data module."""

import copy
import logging
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hpo_batch._torch_compat import loader_copy, uncompiled
from hpo_batch.errors import Error, InvalidWorkload, UsageError, WorkloadError, warn
from hpo_batch.integrations.base import DISTRIBUTED
from hpo_batch.integrations.lightning.runner import Runner, TrainerSettings, overrides, package_of
from hpo_batch.workload.references import reachable
from hpo_batch.workload.state import preserve_state

_BUILDING_HOOKS = ("prepare_data", "setup", "configure_model")
_CALLBACKS_THAT_HOLD_WEIGHTS = {"ModelPruning", "StochasticWeightAveraging", "WeightAveraging"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Fit:
    settings: TrainerSettings
    model: nn.Module
    datamodule: Any
    training: DataLoader[Any]
    validation: Any  # None if the trainer does not validate


def set_up(trainer: Any, model: Any, training: Any, validation: Any, datamodule: Any) -> Fit:
    pl, settings = package_of(trainer), TrainerSettings.of(trainer)
    if not isinstance(trainer.strategy, pl.strategies.SingleDeviceStrategy):
        raise InvalidWorkload(
            f"The trainer uses {type(trainer.strategy).__name__}. {DISTRIBUTED} Pass it devices=1."
        )
    if isinstance(training, pl.LightningDataModule):
        training, datamodule = None, training
    module = uncompiled(model)
    _check_arguments(pl, module, datamodule, has_loaders=training is not None or validation is not None)
    is_rebuilt = settings.converts_weights or any(overrides(pl, module, h) for h in _BUILDING_HOOKS)
    with preserve_state(module, datamodule):
        model = _deep_copy(model) if is_rebuilt else model
        module = uncompiled(model) if is_rebuilt else _attachable(pl, module)
        datamodule = None if datamodule is None else _deep_copy(datamodule)
        source: Any = module if datamodule is None else datamodule
        if training is None and not overrides(pl, source, "train_dataloader"):
            raise UsageError("There is no training data. Pass the loader or data module that fit will get.")
        validates = trainer.limit_val_batches != 0 and overrides(pl, module, "validation_step")
        try:
            with Runner(settings, module, datamodule, torch.device("cpu")).set_up():
                training = source.train_dataloader() if training is None else training
                if validates and validation is None and overrides(pl, source, "val_dataloader"):
                    validation = source.val_dataloader()
        except Error:
            raise
        except Exception as error:
            raise WorkloadError(f"Setting up the fit failed:\n{traceback.format_exc()}") from error
    if not isinstance(training, DataLoader):
        raise InvalidWorkload(
            f"The training data must be one DataLoader, not a {type(training).__name__}. For several, "
            "write a hb.Workload whose data is a function batch_size -> batch."
        )
    _warn_of_callbacks(pl, trainer.callbacks, model)
    return Fit(
        settings=settings,
        model=model,
        datamodule=datamodule,
        training=_converting(training, settings),
        validation=_converting(validation, settings) if validates else None,
    )


def _check_arguments(pl: Any, module: Any, datamodule: Any, *, has_loaders: bool) -> None:
    if not isinstance(module, pl.LightningModule):
        raise UsageError(
            f"model must be a LightningModule of {pl.__name__}, as the trainer is, "
            f"not a {type(module).__name__}."
        )
    if not isinstance(datamodule, pl.LightningDataModule | None):
        raise UsageError(f"datamodule must be a LightningDataModule, not a {type(datamodule).__name__}.")
    if datamodule is not None and has_loaders:
        raise UsageError("Pass either loaders or a data module, as to trainer.fit; not both.")
    if pl.utilities.signature_utils.is_param_in_hook_signature(module.training_step, "dataloader_iter", True):
        raise InvalidWorkload(
            "training_step takes dataloader_iter, so the probe cannot choose its batch. "
            "Write a hb.Workload with step=."
        )


def _warn_of_callbacks(pl: Any, callbacks: list[Any], model: nn.Module) -> None:
    has_frozen_weights = not all(parameter.requires_grad for parameter in model.parameters())
    for callback in callbacks:
        if has_frozen_weights and isinstance(callback, pl.callbacks.BaseFinetuning):
            warn(
                f"{type(callback).__name__} may unfreeze layers, and the probe runs no callbacks. Check the "
                "model with those layers trainable, and freeze them in freeze_before_training."
            )
        if _CALLBACKS_THAT_HOLD_WEIGHTS.intersection(kind.__name__ for kind in type(callback).__mro__):
            warn(
                f"{type(callback).__name__} keeps a copy of the weights, and the probe runs no callbacks. "
                "Lower the budget by that much."
            )


def _deep_copy(original: Any) -> Any:
    """A copy that hooks may change. Data sets and the trial are shared, and the trainer is left behind."""
    shared = (Dataset, DataLoader, BaseTrial)
    memo: dict[int, Any] = {id(item): item for item in reachable(original) if isinstance(item, shared)}
    is_module = isinstance(original, nn.Module)
    if not is_module and getattr(original, "trainer", None) is not None:
        memo[id(original.trainer)] = None
    try:
        return copy.deepcopy(original, memo)
    except Exception as error:
        if not is_module:  # an open file or a client, which the copy may as well share
            logger.debug("%s is copied shallowly: %s", type(original).__name__, error)
            return copy.copy(original)
        raise InvalidWorkload(
            f"The probe sets up a copy of {type(original).__name__}, which cannot be copied: {error}"
        ) from error


def _attachable(pl: Any, module: nn.Module) -> nn.Module:
    """A copy that shares the weights. Attaching a trainer also reaches child LightningModules."""
    twin = copy.copy(module)
    vars(twin).update({name: table.copy() for name, table in vars(module).items() if type(table) is dict})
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
