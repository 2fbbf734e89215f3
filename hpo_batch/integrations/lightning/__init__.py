"""Check a Lightning fit before it starts, for ``lightning`` and ``pytorch_lightning`` alike."""

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from optuna.trial import BaseTrial

from hpo_batch.errors import InvalidWorkload
from hpo_batch.integrations.base import admit, require, step_options
from hpo_batch.integrations.lightning.adapter import LightningAdapter
from hpo_batch.integrations.lightning.distributed import start_ranks
from hpo_batch.integrations.lightning.runner import package_of
from hpo_batch.integrations.lightning.setup import set_up
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober
from hpo_batch.step.workload import Workload
from hpo_batch.study.check import TooBig
from hpo_batch.study.ranks import together

__all__ = ["check", "workload"]

require("lightning", "lightning", "pytorch_lightning")


def workload(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    multiple_of: int = 1,
    name: str | None = None,
) -> Workload:
    """The step that ``trainer.fit`` would run on these arguments, for ``Prober.probe`` and its like.

    Precision, accumulation and clipping come from the trainer, whose callbacks and loggers do not run.
    ``weight``, ``split``, ``multiple_of`` and ``name`` are those of :class:`hpo_batch.Workload`.
    """
    fit = set_up(trainer, model, train_dataloaders, val_dataloaders, datamodule)
    options = step_options(weight, split, multiple_of, name)
    return LightningAdapter.of(trainer, fit).workload(**options)


def check(
    trial: BaseTrial | None,
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    too_big: TooBig = "prune",
    prober: Prober | None = None,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    multiple_of: int = 1,
    name: str | None = None,
) -> Plan:
    """Make sure that ``trainer.fit`` fits on these arguments, and set the trainer to follow the plan.

    The batch size is the training loader's. Of several loaders it is the largest, and the others keep their
    proportions. A split happens within each batch, so the updates, the schedule and all that Lightning counts
    in batches stay as they are. ``trial``, ``too_big``, ``prober`` and the errors are those of
    :func:`hpo_batch.check`. Under DDP every rank calls it, as every rank calls ``fit``.
    """
    with together(trial, start_ranks(package_of(trainer), trainer)):
        fit = set_up(trainer, model, train_dataloaders, val_dataloaders, datamodule)
        if fit.training.batch_size is None:
            raise InvalidWorkload(
                "The training loader has a batch_sampler, so its batch size is unknown. Pass the largest to "
                "hb.check(trial, workload(trainer, model, ...), batch_size)."
            )
        options = step_options(weight, split, multiple_of, name)
        plan = admit(trial, LightningAdapter.of(trainer, fit), too_big, prober, **options)
    if fit.holds_gpu_memory:  # which the real fit is about to allocate again
        del fit
        gc.collect()
        torch.cuda.empty_cache()
    return plan
