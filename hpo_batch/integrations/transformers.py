"""Check a transformers ``Trainer`` before it trains, or each trial of its ``hyperparameter_search``."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from optuna.trial import BaseTrial
from torch.utils.data import IterableDataset

from hpo_batch.errors import InvalidWorkload, UsageError, warn
from hpo_batch.integrations.admission import (
    DISTRIBUTED,
    lowered_eval_batch,
    prober_for,
    stands_for,
    weighted_chunks,
)
from hpo_batch.integrations.amendments import Amendments
from hpo_batch.integrations.extras import require
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober
from hpo_batch.study.check import TooBig, check_with_validation
from hpo_batch.study.guard import guard
from hpo_batch.workload.rng import preserve_rng_state
from hpo_batch.workload.workload import Workload

# Earlier releases apply a trial's hp_space before they build its model.
require("transformers", "transformers", oldest=(5, 3))
require("transformers", "accelerate")

from transformers import Trainer  # noqa: E402

from hpo_batch.integrations import transformers_internals as internals  # noqa: E402
from hpo_batch.integrations.transformers_step import Rehearsal  # noqa: E402

__all__ = ["check", "hyperparameter_search", "workload"]


def workload(
    trainer: Trainer,
    trial: BaseTrial | None = None,
    *,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    name: str | None = None,
) -> Workload:
    """The step that ``trainer.train(trial=trial)`` would run, for ``Prober.probe`` and its like.

    The collator, loss, optimizer, precision, accumulation and checkpointing come from the trainer, whose
    callbacks do not run. ``weight``, ``split`` and ``name`` are those of :class:`hpo_batch.Workload`. The
    default weight is the number of labels that count towards the loss.
    """
    _refuse_unsupported(trainer)
    model = trainer.model
    if trainer.model_init is not None:
        with preserve_rng_state():
            model = trainer.call_model_init(trial)
    return _workload(trainer, model, is_prepared=False, weight=weight, split=split, name=name)


def check(
    trial: BaseTrial | None,
    trainer: Trainer,
    *,
    too_big: TooBig = "prune",
    prober: Prober | None = None,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    name: str | None = None,
) -> Plan:
    """Make sure that ``trainer.train`` fits, and set the trainer to follow the plan.

    The batch size is ``per_device_train_batch_size``. A split happens within each batch, so the updates and
    the schedule stay as they are. ``trial``, ``too_big``, ``prober`` and the errors are those of
    :func:`hpo_batch.check`.
    """
    work = workload(trainer, trial, weight=weight, split=split, name=name)
    return _admit(trial, trainer, work, too_big, prober_for(trainer.args.device, prober))


def hyperparameter_search(
    trainer: Trainer,
    *args: Any,
    too_big: TooBig = "prune",
    prober: Prober | None = None,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    name: str | None = None,
    **kwargs: Any,
) -> Any:
    """``trainer.hyperparameter_search`` with Optuna, with each trial checked, guarded and cleaned up after.

    The other arguments are passed on, and its result is returned.
    """
    _refuse_unsupported(trainer)
    prober = prober_for(trainer.args.device, prober)
    if (kwargs.pop("backend", None) or "optuna") != "optuna" or kwargs.get("n_jobs", 1) != 1:
        raise UsageError('The search needs backend="optuna", and n_jobs=1 since its trials share a trainer.')
    search, train = Amendments.afresh(trainer, "search"), trainer.train

    def check_trial(trial: BaseTrial) -> None:
        work = _workload(trainer, trainer.model, is_prepared=True, weight=weight, split=split, name=name)
        _admit(trial, trainer, work, too_big, prober)

    @guard
    def objective(trial: BaseTrial, **options: Any) -> Any:
        try:
            train(trial=trial, **options)
            if trainer.objective is None:  # the search would evaluate next, beyond the guard's reach
                return trainer.compute_objective(trainer.evaluate())
            return trainer.objective
        finally:
            Amendments.afresh(trainer)
            internals.let_go_of_the_model(trainer)

    def run_trial(**options: Any) -> None:
        trainer.objective = objective(**options)

    Amendments.afresh(trainer)
    internals.after_trial_setup(trainer, search, check_trial)
    search.set(trainer, "train", run_trial)
    try:
        return trainer.hyperparameter_search(*args, backend="optuna", **kwargs)
    finally:
        search.undo()


def _refuse_unsupported(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(f"trainer must be a transformers Trainer, not a {type(trainer).__name__}.")
    args = trainer.args
    for is_used, cause, cure in (
        (args.deepspeed or trainer.is_deepspeed_enabled, "DeepSpeed", "Leave out deepspeed=."),
        (args.fsdp or trainer.is_fsdp_enabled, "FSDP", "Leave out fsdp=."),
        (args.world_size > 1, "DDP", "Run one process for each GPU, each with its own trials."),
        (args.n_gpu > 1, "DataParallel", "Show it one GPU with CUDA_VISIBLE_DEVICES."),
        (trainer.is_model_parallel, "a device map", "Load the model on one device."),
    ):
        if is_used:
            raise InvalidWorkload(f"The trainer uses {cause}. {DISTRIBUTED} {cure}")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise InvalidWorkload(
            'train_sampling_strategy="batch_rebalance" chooses its own batch sizes. Use "group_by_length".'
        )
    if trainer.train_dataset is None:
        raise UsageError("There is no training data. Give the Trainer a train_dataset.")


def _workload(trainer: Trainer, model: Any, *, is_prepared: bool, weight: Any, **options: Any) -> Workload:
    twin = internals.understudy(trainer, model)
    with preserve_rng_state():
        training, validation = internals.loaders_of(twin, trainer.train_dataset, trainer.eval_dataset)
    is_stream = isinstance(training.dataset, IterableDataset)
    rehearsal = Rehearsal(twin, is_prepared=is_prepared, is_stream=is_stream)
    # How long a generated answer gets depends on the weights, so a few steps cannot vouch for it.
    is_validated = not getattr(twin.args, "predict_with_generate", False) and stands_for(training, validation)
    return Workload(
        twin.model,
        training,
        loss=rehearsal.loss if rehearsal.has_plain_backward else None,
        step=None if rehearsal.has_plain_backward else rehearsal.step,
        optimizer=rehearsal.start,
        evaluate=rehearsal.evaluate if is_validated else None,
        autocast=rehearsal.autocast,
        weight=weight or rehearsal.label_count,
        **options,
    )


def _admit(
    trial: BaseTrial | None, trainer: Trainer, work: Workload, too_big: TooBig, prober: Prober
) -> Plan:
    if too_big == "split" and work.step:
        raise UsageError(
            f'too_big="split" needs the standard training_step, which {type(trainer).__name__} overrides. '
            'Pass too_big="shrink" or "prune".'
        )
    amendments = Amendments.afresh(trainer)
    wanted = internals.batch_size_of(trainer)
    if wanted != trainer.args.per_device_train_batch_size and not trainer.args.auto_find_batch_size:
        warn(
            f"The Trainer trains at batch {wanted}, which it was made with, and ignores a later change of "
            "per_device_train_batch_size. Make a new Trainer for another size."
        )
    wanted_eval = trainer.args.per_device_eval_batch_size
    plan = check_with_validation(trial, work, wanted, too_big, prober, wanted_eval)
    if plan.accumulation_steps > 1:
        internals.split_batches(
            trainer, amendments, partial(weighted_chunks, work, most=plan.micro_batch_size)
        )
    eval_size = lowered_eval_batch(plan, wanted_eval, too_big)
    if eval_size or plan.batch_size < wanted:
        trainer.args = copy.copy(trainer.args)  # other trainers may share the original
    if plan.batch_size < wanted:
        internals.set_batch_size(trainer, amendments, plan.batch_size)
    if eval_size:
        amendments.set(trainer.args, "per_device_eval_batch_size", eval_size)
    return plan
