"""Check a Lightning fit before it starts, for ``lightning`` and ``pytorch_lightning`` alike."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from optuna.trial import BaseTrial

from hpo_batch.errors import InvalidWorkload, UsageError, warn
from hpo_batch.integrations import lightning_internals as internals
from hpo_batch.integrations.admission import (
    DISTRIBUTED,
    lowered_eval_batch,
    prober_for,
    stands_for,
    weighted_chunks,
)
from hpo_batch.integrations.amendments import Amendments
from hpo_batch.integrations.extras import require
from hpo_batch.integrations.lightning_setup import Fit, set_up, with_batch_size
from hpo_batch.integrations.lightning_step import Rehearsal
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober
from hpo_batch.study.check import TooBig, check_with_validation
from hpo_batch.workload.workload import Workload

__all__ = ["check", "workload"]

require("lightning", "lightning", "pytorch_lightning")

_CALLBACKS_THAT_HOLD_WEIGHTS = {"ModelPruning", "StochasticWeightAveraging", "WeightAveraging"}


def workload(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    name: str | None = None,
) -> Workload:
    """The step that ``trainer.fit`` would run on these arguments, for ``Prober.probe`` and its like.

    Precision, accumulation and clipping come from the trainer, whose callbacks and loggers do not run.
    ``weight``, ``split`` and ``name`` are those of :class:`hpo_batch.Workload`.
    """
    fit = _checked_fit(trainer, model, train_dataloaders, val_dataloaders, datamodule)
    return _workload(fit, may_split=False, weight=weight, split=split, name=name)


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
    name: str | None = None,
) -> Plan:
    """Make sure that ``trainer.fit`` fits on these arguments, and set the trainer to follow the plan.

    The batch size is the training loader's. A split happens within each batch, so the updates, the schedule
    and all that Lightning counts in batches stay as they are. ``trial``, ``too_big``, ``prober`` and the
    errors are those of :func:`hpo_batch.check`.
    """
    fit = _checked_fit(trainer, model, train_dataloaders, val_dataloaders, datamodule)
    prober = prober_for(trainer.strategy.root_device, prober)
    work = _workload(fit, may_split=too_big == "split", weight=weight, split=split, name=name)
    wanted = fit.training.batch_size
    if wanted is None:
        raise InvalidWorkload(
            "The training loader has a batch_sampler, so its batch size is unknown. Pass the largest to "
            "hb.check(trial, workload(trainer, model, ...), batch_size)."
        )
    if too_big == "split" and work.step:
        raise UsageError(
            'too_big="split" needs automatic optimization and the standard backward(). '
            'Pass too_big="shrink" or "prune".'
        )
    amendments = Amendments.afresh(trainer)
    eval_size = fit.validation.batch_size if work.evaluate else 0
    plan = check_with_validation(trial, work, wanted, too_big, prober, eval_size)
    if plan.accumulation_steps > 1:
        internals.split_batches(
            trainer, amendments, partial(weighted_chunks, work, most=plan.micro_batch_size)
        )
    elif plan.batch_size < wanted:
        internals.edit_loader(trainer, amendments, "train", partial(with_batch_size, plan.batch_size))
    if size := lowered_eval_batch(plan, eval_size, too_big):
        internals.edit_loader(trainer, amendments, "val", partial(with_batch_size, size))
    return plan


def _checked_fit(trainer: Any, model: Any, training: Any, validation: Any, datamodule: Any) -> Fit:
    pl = internals.package_of(trainer)
    if not isinstance(trainer.strategy, pl.strategies.SingleDeviceStrategy):
        raise InvalidWorkload(
            f"The trainer uses {type(trainer.strategy).__name__}. {DISTRIBUTED} Pass it devices=1."
        )
    fit = set_up(trainer, model, training, validation, datamodule)
    has_frozen_weights = not all(parameter.requires_grad for parameter in fit.model.parameters())
    for callback in trainer.callbacks:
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
    return fit


def _workload(fit: Fit, *, may_split: bool, **options: Any) -> Workload:
    rehearsal = Rehearsal(fit, may_split=may_split)
    is_validated = fit.validation is not None and stands_for(fit.training, fit.validation)
    return Workload(
        fit.model,
        fit.training,
        loss=rehearsal.loss if rehearsal.has_plain_backward else None,
        step=None if rehearsal.has_plain_backward else rehearsal.step,
        optimizer=rehearsal.start,
        evaluate=rehearsal.evaluate if is_validated else None,
        autocast=fit.settings.autocast,
        **options,
    )
