"""All that we use of the Trainer beyond its public interface. tests/integrations trains through each part."""

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState, trainer_callback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainerMemoryTracker

from hpo_batch.integrations.amendments import Amendments, unamended_copy
from hpo_batch.patching import patched

_LEFT_BEHIND = (
    *("train_dataset", "eval_dataset", "compute_metrics", "lr_scheduler", "gather_function", "_tr_loss"),
    *("model_init", "hp_space", "hp_name", "hp_search_backend", "compute_objective", "_trial"),
)


def understudy(trainer: Trainer, model: nn.Module) -> Trainer:
    """A trainer of the same class and settings, with no callbacks, no data and nothing of an earlier run."""
    twin = unamended_copy(trainer)
    vars(twin).update(dict.fromkeys(_LEFT_BEHIND))
    vars(twin).pop("_eval_dataloaders", None)
    if "_original_forward" in vars(model):  # an earlier run's autocast, which cannot be pickled
        model = copy.copy(model)
        del vars(model)["forward"], vars(model)["_original_forward"]
    twin.model = twin.model_wrapped = model
    if trainer.model_init is not None:
        twin.optimizer = None
    while isinstance(twin.optimizer, AcceleratedOptimizer):
        twin.optimizer = twin.optimizer.optimizer
    twin.args = copy.copy(trainer.args)
    twin.args.auto_find_batch_size = False
    twin.accelerator = copy.copy(trainer.accelerator)
    vars(twin.accelerator).update(_models=[], _optimizers=[], _schedulers=[], _dataloaders=[], trackers=[])
    twin.accelerator.gradient_state = copy.copy(trainer.accelerator.gradient_state)
    twin.accelerator.gradient_state.dataloader_references = [None]
    twin.accelerator.scaler = None  # it holds a few scalars and reads them, which a trace cannot follow
    with patched(trainer_callback.logger, "disabled", True):  # it warns that the default flow is missing
        twin.callback_handler = CallbackHandler([], model, None, None, None)
    twin.state, twin.control = TrainerState(max_steps=max(trainer.args.max_steps, 1000)), TrainerControl()
    twin._memory_tracker = TrainerMemoryTracker(skip_memory_metrics=True)
    twin.current_gradient_accumulation_steps = 1
    return twin


def loaders_of(twin: Trainer, training: Any, validation: Any) -> tuple[DataLoader[Any], Any]:
    """The loaders, before accelerate wraps them. Validation has none unless it has one data set."""
    lender = copy.copy(twin)
    lender.train_dataset, lender.eval_dataset = training, validation
    lender.accelerator = copy.copy(twin.accelerator)
    lender.accelerator.prepare = lender.accelerator.prepare_data_loader = lambda loader, **_: loader

    def loader(dataset: Any, getter: str, size: int) -> Any:
        if getattr(type(twin), getter) is not getattr(Trainer, getter):
            return getattr(lender, getter)()
        # Removing columns from a data set makes a new one, which every trial would scan again.
        collate = lender._get_collator_with_removed_columns(twin.data_collator)
        return DataLoader(dataset, size, collate_fn=collate)

    has_one = validation is not None and not isinstance(validation, dict)
    return (
        loader(training, "get_train_dataloader", twin.args.train_batch_size),
        loader(validation, "get_eval_dataloader", twin.args.eval_batch_size) if has_one else None,
    )


def move_to(twin: Trainer, device: torch.device) -> None:
    vars(twin.args)["_setup_devices"] = device


def prepare_model(twin: Trainer) -> None:
    """All that `train` does to the model before its loop: checkpointing, Liger kernels and NEFTune."""
    with patched(twin, "_inner_training_loop", lambda *_, **__: None):
        Trainer.train(twin)


def inputs_of(twin: Trainer, batch: Any) -> Any:
    return twin._prepare_inputs(batch)


def shifts_labels(trainer: Trainer) -> bool:
    """The Trainer's own flag misses the causal models that name no loss type, as GPT-2."""
    if getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
        return False
    is_adapter = hasattr(trainer.model, "get_base_model")  # as peft's models are
    model = trainer.model.get_base_model() if is_adapter else trainer.model
    names = {kind.__name__ for kind in type(model).__mro__}
    is_causal = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return is_causal or getattr(trainer, "_loss_shifts_labels", False)


def batch_size_of(trainer: Trainer) -> int:
    """The Trainer copies it from its arguments when it is made, and misses a later change to them."""
    return int(trainer._train_batch_size)


def set_batch_size(trainer: Trainer, amendments: Amendments, size: int) -> None:
    amendments.set(trainer.args, "per_device_train_batch_size", size)
    amendments.set(trainer, "_train_batch_size", size)


def split_batches(
    trainer: Trainer, amendments: Amendments, cut: Callable[[Any], Iterable[tuple[Any, float]]]
) -> None:
    """Have `train` run each batch as weighted chunks."""
    reference = weakref.ref(trainer)

    def training_step(model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        live: Any = reference()
        backward, losses = live.accelerator.backward, []
        for chunk, share in cut(inputs):

            def weighted(loss: torch.Tensor, share: float = share, **options: Any) -> None:
                backward(loss.to(torch.promote_types(loss.dtype, torch.float32)) * share, **options)

            # A loss that divides by the count, and one that takes its own mean, both come out right this way.
            count = None if num_items_in_batch is None else num_items_in_batch * share
            with patched(live.accelerator, "backward", weighted):
                losses.append(Trainer.training_step(live, model, chunk, count).float() * share)
        return torch.stack(losses).sum(0)

    amendments.set(trainer, "training_step", training_step)


def after_trial_setup(trainer: Trainer, amendments: Amendments, action: Callable[[Any], None]) -> None:
    """Act once a trial's model is built and its `hp_space` is applied, before any callback hears of it."""
    set_up = trainer._hp_search_setup

    def set_up_and_act(trial: Any) -> None:
        set_up(trial)
        action(trial)

    amendments.set(trainer, "_hp_search_setup", set_up_and_act)


def let_go_of_the_model(trainer: Trainer) -> None:
    """The search keeps a trial's model and optimizer into the next, and after an error cleans up nothing."""
    trainer.model = trainer.model_wrapped = None
    for holder in (trainer, trainer.callback_handler):
        holder.model = holder.optimizer = holder.lr_scheduler = None
    trainer.is_in_train = False
    trainer.accelerator.free_memory()
