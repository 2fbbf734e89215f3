"""Check a transformers ``Trainer`` before it trains, or each trial of its ``hyperparameter_search``."""

import math
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from optuna import Study, Trial, TrialPruned
from optuna.trial import BaseTrial, FrozenTrial

from hpo_batch.errors import DoesNotFit, InvalidWorkload, UsageError
from hpo_batch.integrations.base import admit, prober_for, require, step_options
from hpo_batch.integrations.patches import Patches
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober
from hpo_batch.rng import preserve_rng_state
from hpo_batch.step.workload import Workload
from hpo_batch.study.attrs import LOWERED_PARAMS
from hpo_batch.study.check import TooBig
from hpo_batch.study.guard import guard
from hpo_batch.study.internals import own_trial
from hpo_batch.study.ranks import together

# Earlier releases apply a trial's hp_space before they build its model.
require("transformers", "transformers", oldest=(5, 3))
require("transformers", "accelerate")

from transformers import Trainer  # noqa: E402

from hpo_batch.integrations.transformers.adapter import TrainerAdapter  # noqa: E402

__all__ = ["check", "hyperparameter_search", "workload"]

_LOWERED_ARGUMENTS = ("per_device_train_batch_size", "per_device_eval_batch_size")


class AllTrialsPruned(DoesNotFit, ValueError):
    """A search has no best run to return. Optuna's own error, which gives no cause, is a ValueError too."""


def workload(
    trainer: Trainer,
    trial: BaseTrial | None = None,
    *,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    multiple_of: int = 1,
    name: str | None = None,
) -> Workload:
    """The step that ``trainer.train(trial=trial)`` would run, for ``Prober.probe`` and its like.

    The collator, loss, optimizer, precision, accumulation and checkpointing come from the trainer, whose
    callbacks do not run. ``weight``, ``split``, ``multiple_of`` and ``name`` are those of
    :class:`hpo_batch.Workload`. The default weight is the number of labels that count towards the loss.
    """
    return _adapter(trainer, trial).workload(**step_options(weight, split, multiple_of, name))


def check(
    trial: BaseTrial | None,
    trainer: Trainer,
    *,
    too_big: TooBig = "prune",
    prober: Prober | None = None,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    multiple_of: int = 1,
    name: str | None = None,
) -> Plan:
    """Make sure that ``trainer.train`` fits, and set the trainer to follow the plan.

    The batch size is ``per_device_train_batch_size``. A split happens within each batch, so the updates and
    the schedule stay as they are. ``trial``, ``too_big``, ``prober`` and the errors are those of
    :func:`hpo_batch.check`. On several GPUs every rank calls it, as every rank calls ``train``.
    """
    _refuse_unsupported(trainer)
    with together(trial, trainer.args.world_size > 1):
        return admit(
            trial, _adapter(trainer, trial), too_big, prober, **step_options(weight, split, multiple_of, name)
        )


def hyperparameter_search(
    trainer: Trainer,
    *args: Any,
    too_big: TooBig = "prune",
    prober: Prober | None = None,
    weight: Callable[[Any], Any] | None = None,
    split: Callable[[Any, int], Iterable[Any]] | None = None,
    multiple_of: int = 1,
    name: str | None = None,
    **kwargs: Any,
) -> Any:
    """``trainer.hyperparameter_search`` with Optuna, with each trial checked, guarded and cleaned up after.

    The other arguments are passed on, and its result is returned. Where a batch size was lowered, the best
    run's ``hyperparameters`` have the size that trained.
    """
    _refuse_unsupported(trainer)
    if (kwargs.pop("backend", None) or "optuna") != "optuna" or kwargs.get("n_jobs", 1) != 1:
        raise UsageError('The search needs backend="optuna", and n_jobs=1 since its trials share a trainer.')
    is_parallel = trainer.args.world_size > 1
    if is_parallel and kwargs.get("timeout") is not None:
        raise UsageError("The other ranks would wait for ever after a timeout=. Set n_trials alone.")
    with together(None, is_parallel):  # from here on, the guard knows of the other ranks
        prober = prober_for(trainer.args.device, prober)
    reasons: list[str] = []  # why each trial was pruned; empty if it was not
    studies: list[Study] = []  # the search's own, on the rank that has it

    def set_up_and_check(set_up: Callable[[BaseTrial], None], trial: BaseTrial) -> None:
        with together(trial, is_parallel):
            set_up(trial)  # the model is built and hp_space is applied, and no callback has heard of it
            adapter = TrainerAdapter(trainer, trainer.model, is_prepared=True)
            asked = {key: getattr(trainer.args, key) for key in _LOWERED_ARGUMENTS}
            admit(trial, adapter, too_big, prober, **step_options(weight, split, multiple_of, name))
            if isinstance(own := own_trial(trial), Trial):
                studies[:] = [own.study]
                _record_lowered(trainer, own, asked)

    def report_on_all_ranks(report: Callable[..., None], trial: BaseTrial, *rest: Any) -> None:
        with together(trial, is_parallel):  # or rank 0 alone would hear that the pruner stops the trial
            report(trial, *rest)

    @guard
    def objective(train: Callable[..., object], trial: BaseTrial, **options: Any) -> Any:
        try:
            train(trial=trial, **options)
            if trainer.objective is None:  # the search would evaluate next, beyond the guard's reach
                return trainer.compute_objective(trainer.evaluate())
            return trainer.objective
        finally:
            Patches.reset(trainer)
            _free_the_model(trainer)

    def run_trial(train: Callable[..., object], **options: Any) -> None:
        reasons.append("")
        try:
            trainer.objective = objective(train, **options)
        except TrialPruned as pruned:
            reasons[-1] = str(pruned) or "The pruner stopped it."
            if trainer.args.process_index == 0:
                raise
            trainer.objective = math.nan  # the other ranks have no study to catch it

    Patches.reset(trainer)
    patches = Patches.reset(trainer, "search")
    patches.wrap(trainer, "_hp_search_setup", set_up_and_check)
    patches.wrap(trainer, "train", run_trial)
    patches.wrap(trainer, "_report_to_hp_search", report_on_all_ranks)
    try:
        best = trainer.hyperparameter_search(*args, backend="optuna", **kwargs)
    except ValueError as error:
        if not (reasons and all(reasons)):
            raise
        raise AllTrialsPruned(f"All {len(reasons)} trials were pruned. The last: {reasons[-1]}") from error
    finally:
        patches.undo()
    if not (studies and best):
        return best
    trials = studies[0].get_trials(deepcopy=False)
    return [_as_trained(run, trials) for run in best] if isinstance(best, list) else _as_trained(best, trials)


def _record_lowered(trainer: Trainer, trial: Trial, asked: dict[str, int]) -> None:
    """Each under the name of the parameter that `hp_space` has taken it from, or else of the argument."""
    lowered = {}
    for argument, before in asked.items():
        if (size := getattr(trainer.args, argument)) != before:
            is_searched = argument not in trial.params and argument in trainer.hp_space(trial)
            names = [name for name, value in trial.params.items() if is_searched and value == before]
            names = get_close_matches(argument, names, n=1, cutoff=0)
            lowered[names[0] if names else argument] = size
    if lowered or LOWERED_PARAMS in trial.user_attrs:
        trial.set_user_attr(LOWERED_PARAMS, lowered)


def _as_trained(run: Any, trials: list[FrozenTrial]) -> Any:
    lowered = trials[int(run.run_id)].user_attrs.get(LOWERED_PARAMS, {})
    return run._replace(hyperparameters=run.hyperparameters | lowered)


def _adapter(trainer: Trainer, trial: BaseTrial | None) -> TrainerAdapter:
    _refuse_unsupported(trainer)
    with preserve_rng_state():
        return TrainerAdapter(
            trainer, trainer.call_model_init(trial) if trainer.model_init else trainer.model
        )


def _free_the_model(trainer: Trainer) -> None:
    """The search keeps a trial's model and optimizer into the next, and after an error cleans up nothing."""
    trainer.model_wrapped, trainer.is_in_train = None, False
    for holder in (trainer, trainer.callback_handler):
        holder.model = holder.optimizer = holder.lr_scheduler = None
    trainer.accelerator.free_memory()


def _refuse_unsupported(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(f"trainer must be a transformers Trainer, not a {type(trainer).__name__}.")
    args, accelerator = trainer.args, trainer.accelerator
    for is_used, cause, fix in (
        (args.deepspeed or trainer.is_deepspeed_enabled, "DeepSpeed", "Leave out deepspeed=."),
        (trainer.is_fsdp_xla_enabled, "XLA's FSDP", 'Leave "xla" out of fsdp_config.'),
        (trainer.is_fsdp_enabled and not accelerator.is_fsdp2, "FSDP1", 'Set fsdp_config={"version": 2}.'),
        (
            getattr(accelerator, "parallelism_config", None),
            "tensor, context or hybrid parallelism",
            "Leave out parallelism_config=.",
        ),
        (
            args.n_gpu > 1,
            "DataParallel",
            "Start it with torchrun, or show it one GPU in CUDA_VISIBLE_DEVICES.",
        ),
        (trainer.is_model_parallel, "a device map", "Load the model on one device."),
    ):
        if is_used:
            raise InvalidWorkload(f"The trainer uses {cause}, which is not supported. {fix}")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise InvalidWorkload(
            'train_sampling_strategy="batch_rebalance" chooses its own batch sizes. Use "group_by_length".'
        )
    if trainer.train_dataset is None:
        raise UsageError("There is no training data. Give the Trainer a train_dataset.")
