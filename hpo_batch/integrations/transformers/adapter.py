"""The adapter of a transformers Trainer. The tests train through each private API that it uses."""

import copy
import math
import weakref
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerControl, TrainerState, trainer_callback
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainerMemoryTracker

from hpo_batch.errors import UsageError, warn
from hpo_batch.integrations.base import Adapter, MicroBatches, batch_size_of, can_be_measured, most_updates
from hpo_batch.integrations.patches import Patches, unpatched_copy
from hpo_batch.integrations.schedules import length_of, stretch
from hpo_batch.integrations.transformers.distributed import parallel_of
from hpo_batch.integrations.transformers.evaluation import Evaluation, batches_kept
from hpo_batch.integrations.transformers.groups import Groups
from hpo_batch.integrations.transformers.step import TrainerStep, weighted
from hpo_batch.patching import patched
from hpo_batch.rng import preserve_rng_state
from hpo_batch.step.checkpointing import checkpoint_blocks
from hpo_batch.step.gradient_sync import syncing
from hpo_batch.step.workload import Workload
from hpo_batch.study.check import TooBig, may_split

_BATCH_SIZE = "per_device_train_batch_size"
_PAIR_COLLATOR = "DataCollatorForPreference"  # of trl's DPO and reward trainers
_LEFT_BEHIND = (
    *("train_dataset", "eval_dataset", "compute_metrics", "lr_scheduler", "gather_function", "_tr_loss"),
    *("model_init", "hp_space", "hp_name", "hp_search_backend", "compute_objective", "_trial"),
)


class TrainerAdapter(Adapter):
    """A Trainer, with the model that it will train. `is_prepared` is that of :class:`TrainerStep`."""

    def __init__(self, trainer: Trainer, model: nn.Module, *, is_prepared: bool = False) -> None:
        super().__init__(trainer, trainer.args.device)
        self._model, self._is_prepared = model, is_prepared
        self._owns_arguments = False
        if batches_kept(trainer) is None:
            self.validation_advice = (
                " The Trainer keeps all predictions on the device for compute_metrics. Set "
                "eval_accumulation_steps=1, or reduce them with preprocess_logits_for_metrics."
            )

    def workloads(
        self,
        too_big: TooBig = "prune",
        weight: Any = None,
        split: Any = None,
        multiple_of: int = 1,
        **options: Any,
    ) -> list[Workload]:
        trainer, twin = self.trainer, _bare_copy(self.trainer, self._model)
        training, validation = self._loaders()
        groups = Groups.of(trainer)
        if groups and may_split(too_big):
            raise UsageError(
                f"{type(trainer).__name__} generates and scores whole groups, which a split would break. "
                'Pass too_big="shrink" or "prune".'
            )
        is_stream = isinstance(training.dataset, IterableDataset)
        step = TrainerStep(twin, is_prepared=self._is_prepared, is_stream=is_stream)
        is_whole = step.is_overridden and not may_split(too_big)
        has_pairs = _PAIR_COLLATOR in (kind.__name__ for kind in type(twin.data_collator).__mro__)
        batches = math.ceil(length_of(training) * trainer.args.num_train_epochs)
        work = Workload(
            twin.model,
            training,
            loss=None if is_whole else step.loss,
            step=step.step if is_whole else None,
            optimizer=step.start,
            keeps_outputs=False,
            _moves_model=True,
            _most_updates=most_updates(trainer.args.max_steps, batches, training.batch_size, too_big),
            autocast=step.autocast,
            parallel=parallel_of(trainer, twin),
            weight=weight or step.label_count,
            split=split or (_split_pairs if has_pairs else None),
            multiple_of=groups.multiple(multiple_of) if groups else multiple_of,
            **options,
        )

        def with_validation(loader: DataLoader[Any]) -> Workload:
            samples = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
            evaluation = Evaluation(
                trainer, 2 * samples if has_pairs else samples, shows_growth=too_big == "prune"
            )
            return replace(
                work,
                evaluate=partial(step.evaluate, evaluation),
                eval_data=loader,
                _score=partial(step.score, evaluation),
            )

        return [with_validation(loader) for loader in validation if can_be_measured(loader)] or [work]

    def set_batch_size(self, patches: Patches, size: int) -> None:
        trainer, args = self.trainer, self.trainer.args
        before = self._loaders()[0]
        if args.auto_find_batch_size:  # it takes the size of the checkpoint that it resumes
            patches.wrap(
                trainer, "_inner_training_loop", lambda loop, most, **rest: loop(min(most, size), **rest)
            )
        elif size == trainer._train_batch_size != args.per_device_train_batch_size:
            warn(
                f"The Trainer trains at batch {size}, which it was made with, and ignores a later change of "
                "per_device_train_batch_size. Make a new Trainer for another size."
            )
        if size == batch_size_of(before):
            return
        groups = Groups.of(trainer)
        for name, value in (groups.arguments(size) if groups else {_BATCH_SIZE: size}).items():
            self._set_argument(patches, name, value)
        patches.set(trainer, "_train_batch_size", getattr(trainer.args, _BATCH_SIZE))
        if batch_size_of(self._loaders()[0]) > size:
            raise UsageError(
                f"A batch of {size} fits, but {type(trainer).__name__}.get_train_dataloader does not follow "
                'per_device_train_batch_size. Make it do so, or pass too_big="split" or "prune".'
            )
        is_given = trainer.lr_scheduler is not None and not trainer._created_lr_scheduler
        if is_given and length_of(before) and args.max_steps <= 0:
            planned = math.ceil(length_of(before) / args.world_size / args.gradient_accumulation_steps)
            stretch(patches, trainer.lr_scheduler, planned, partial(_position, weakref.proxy(trainer)))

    def set_eval_batch_size(self, patches: Patches, size: int) -> None:
        if groups := Groups.of(self.trainer):
            size = groups.eval_size(size)
        self._set_argument(patches, "per_device_eval_batch_size", size)
        patches.set(self.trainer, "_eval_dataloaders", {})  # those kept for their persistent workers
        if any(batch_size_of(loader) > size for loader in self._loaders()[1] if can_be_measured(loader)):
            warn(
                f"Validation fits at batch {size} at most, and the trainer's get_eval_dataloader does not "
                "follow per_device_eval_batch_size. Give its loader that size."
            )

    def can_offload_predictions(self) -> bool:
        return batches_kept(self.trainer) != 1

    def offload_predictions(self, patches: Patches) -> None:
        self._set_argument(patches, "eval_accumulation_steps", 1)
        self.validation_advice = ""

    def split_batches(self, patches: Patches, micro_batches: MicroBatches) -> None:
        patches.wrap(
            self.trainer, "training_step", partial(_accumulate, weakref.proxy(self.trainer), micro_batches)
        )

    def checkpoint_blocks(self, patches: Patches, count: int) -> None:
        def build(call_model_init: Any, *args: Any, **kwargs: Any) -> Any:
            checkpoint_blocks(model := call_model_init(*args, **kwargs), count)
            return model

        if not self._is_prepared:  # a search has built this trial's model already
            patches.wrap(self.trainer, "call_model_init", build)

    def evaluation_loops(self) -> list[tuple[object, str]]:
        return [(self.trainer, "evaluation_loop")]

    def _loaders(self) -> tuple[DataLoader[Any], list[Any]]:
        return _loaders_of(self.trainer, self._model)

    def _set_argument(self, patches: Patches, name: str, value: object) -> None:
        if not self._owns_arguments:  # other trainers may share the original
            self.trainer.args, self._owns_arguments = copy.copy(self.trainer.args), True
        patches.set(self.trainer.args, name, value)


def _position(trainer: Trainer) -> tuple[int, int]:
    updates = math.ceil(
        len(trainer.callback_handler.train_dataloader) / trainer.args.gradient_accumulation_steps
    )
    return trainer.state.global_step % updates, updates


def _accumulate(
    trainer: Trainer,
    micro_batches: MicroBatches,
    step: Any,
    model: Any,
    inputs: Any,
    num_items_in_batch: Any = None,
) -> torch.Tensor:
    losses, turns = [], micro_batches(inputs)
    for number, (chunk, share) in enumerate(turns, 1):
        # A loss that divides by the count, and one that takes its own mean, both come out right this way.
        count = None if num_items_in_batch is None else num_items_in_batch * (share or 1)
        with weighted(trainer.accelerator, share), syncing(model, number == len(turns)):
            losses.append(step(model, chunk, count).float() * share)
    return torch.stack(losses).sum(0)


def _split_pairs(batch: Mapping[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """The tokens have a row for each chosen answer and then for each rejected one; the rest for each pair."""
    pairs = len(batch["input_ids"]) // 2
    for start in range(0, pairs, size):
        yield {
            name: part.unflatten(0, (-1, pairs))[:, start : start + size].flatten(0, 1)
            for name, part in batch.items()
        }


def _bare_copy(trainer: Trainer, model: nn.Module) -> Trainer:
    """A trainer of the same class and settings, with no callbacks, no data and nothing of an earlier run."""
    twin = unpatched_copy(trainer)
    vars(twin).update(dict.fromkeys(_LEFT_BEHIND))
    vars(twin).pop("_eval_dataloaders", None)
    twin.model = twin.model_wrapped = model
    if trainer.model_init is not None:
        twin.optimizer = None
    while isinstance(twin.optimizer, AcceleratedOptimizer):
        twin.optimizer = twin.optimizer.optimizer
    twin.args = copy.copy(trainer.args)
    twin.args.auto_find_batch_size = False
    twin.accelerator = copy.copy(trainer.accelerator)
    vars(twin.accelerator).update(_models=[], _optimizers=[], _schedulers=[])
    twin.accelerator.scaler = None  # it holds a few scalars and reads them, which a trace cannot follow
    with patched(trainer_callback.logger, "disabled", True):  # it warns that the default flow is missing
        twin.callback_handler = CallbackHandler([], model, None, None, None)
    twin.state, twin.control = TrainerState(max_steps=max(trainer.args.max_steps, 1000)), TrainerControl()
    twin._memory_tracker = TrainerMemoryTracker(skip_memory_metrics=True)
    twin.current_gradient_accumulation_steps = 1
    return twin


def _loaders_of(trainer: Trainer, model: nn.Module) -> tuple[DataLoader[Any], list[Any]]:
    """The training loader and the validation loaders, before accelerate wraps them."""
    twin, args, validation = copy.copy(trainer), trainer.args, trainer.eval_dataset
    twin.model, twin._eval_dataloaders, twin.accelerator = model, {}, copy.copy(trainer.accelerator)
    twin.accelerator.prepare = twin.accelerator.prepare_data_loader = lambda loader, **_: loader

    def loader(dataset: Any, size: int, getter: str, *name: str) -> Any:
        if getattr(type(twin), getter) is not getattr(Trainer, getter):
            return getattr(twin, getter)(*name)
        # Removing columns from a data set makes a new one, which every trial would scan again.
        collate = twin._get_collator_with_removed_columns(twin.data_collator)
        return DataLoader(dataset, size, collate_fn=collate, drop_last=args.dataloader_drop_last)

    if isinstance(validation, dict):
        sets = [(dataset, [name]) for name, dataset in validation.items()]
    else:
        sets = [] if validation is None else [(validation, [])]
    with preserve_rng_state():
        return (
            loader(trainer.train_dataset, trainer._train_batch_size, "get_train_dataloader"),
            [loader(dataset, args.eval_batch_size, "get_eval_dataloader", *name) for dataset, name in sets],
        )
