"""Do what ``fit`` does before its first step, on spare copies of the module and the data module."""

import copy
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset

from hpo_batch.errors import Error, InvalidWorkload, UsageError, WorkloadError
from hpo_batch.integrations import lightning_internals as internals
from hpo_batch.integrations.lightning_internals import Settings, Stage
from hpo_batch.workload.references import reachable
from hpo_batch.workload.state import preserve_state

_BUILDING_HOOKS = ("prepare_data", "setup", "configure_model")


@dataclass(frozen=True, kw_only=True)
class Fit:
    settings: Settings
    model: nn.Module
    datamodule: Any
    training: DataLoader[Any]
    validation: Any  # None if the trainer does not validate


def set_up(trainer: Any, model: Any, training: Any, validation: Any, datamodule: Any) -> Fit:
    pl, settings = internals.package_of(trainer), Settings.of(trainer)
    if isinstance(training, pl.LightningDataModule):
        training, datamodule = None, training
    module = internals.uncompiled(model)
    _check_arguments(pl, module, datamodule, has_loaders=training is not None or validation is not None)
    is_rebuilt = settings.converts_weights or any(internals.overrides(pl, module, h) for h in _BUILDING_HOOKS)
    with preserve_state(module, datamodule):
        model = _spare(model) if is_rebuilt else model
        module = internals.uncompiled(model) if is_rebuilt else _attachable(pl, module)
        datamodule = None if datamodule is None else _spare(datamodule)
        source: Any = module if datamodule is None else datamodule
        if training is None and not internals.overrides(pl, source, "train_dataloader"):
            raise UsageError("There is no training data. Pass the loader or data module that fit will get.")
        validates = trainer.limit_val_batches != 0 and internals.overrides(pl, module, "validation_step")
        try:
            with Stage(settings, module, datamodule, torch.device("cpu")).set_up():
                training = source.train_dataloader() if training is None else training
                if validates and validation is None and internals.overrides(pl, source, "val_dataloader"):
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
    return Fit(
        settings=settings,
        model=model,
        datamodule=datamodule,
        training=_converting(training, settings),
        validation=_converting(validation, settings) if validates else None,
    )


def with_batch_size(size: int, loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy that keeps the class, the sampler and every other setting."""
    twin = copy.copy(loader)
    batches = BatchSampler(loader.sampler, size, loader.drop_last)
    vars(twin).update(batch_size=size, batch_sampler=batches, _iterator=None)
    return twin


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
    if internals.takes_an_iterator(pl, module):
        raise InvalidWorkload(
            "training_step takes dataloader_iter, so the probe cannot choose its batch. "
            "Write a hb.Workload with step=."
        )


def _spare(original: Any) -> Any:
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
            return copy.copy(original)
        raise InvalidWorkload(
            f"The probe sets up a copy of {type(original).__name__}, which cannot be copied: {error}"
        ) from error


def _attachable(pl: Any, module: nn.Module) -> nn.Module:
    """A copy that shares the weights. Attaching a trainer also reaches child LightningModules."""
    twin = copy.copy(module)
    vars(twin)["_modules"] = vars(module)["_modules"] | {
        name: _attachable(pl, child)
        for name, child in module.named_children()
        if isinstance(child, pl.LightningModule)
    }
    return twin


def _converting(loader: Any, settings: Settings) -> Any:
    """True precisions convert a whole batch before it moves, so that is what the device holds."""
    if not (settings.converts_weights and isinstance(loader, DataLoader)):
        return loader
    twin = copy.copy(loader)
    twin.collate_fn = partial(_collate_and_convert, loader.collate_fn, settings.precision)
    return twin


def _collate_and_convert(collate: Any, precision: Any, samples: list[Any]) -> Any:
    return precision.convert_input(collate(samples))
