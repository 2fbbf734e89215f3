"""The Trainer's own step, as the worker runs it."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, get_constant_schedule
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hpo_batch._torch.fake import FakeTensor
from hpo_batch.data.containers import tensors_of
from hpo_batch.device.storages import storage_bytes
from hpo_batch.errors import InvalidWorkload
from hpo_batch.integrations.base import FrameworkStep, switch_to_training, with_methods
from hpo_batch.integrations.transformers.evaluation import Evaluation
from hpo_batch.integrations.transformers.groups import Groups
from hpo_batch.patching import patched
from hpo_batch.step.accumulation import sample_count

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class LabelCount:
    """A batch's share of the loss's mean: its labels that count or, if it has none, its samples."""

    is_shifted: bool

    def __call__(self, batch: Any) -> Any:
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor):
            return sample_count(batch)
        if self.is_shifted and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return labels.ne(_IGNORED_LABEL).sum()


@contextmanager
def weighted(accelerator: Any, share: Any) -> Iterator[list[None]]:
    """Multiply the loss of each backward pass by `share`. The list gets an entry for each pass."""
    backward = accelerator.backward
    passes: list[None] = []

    def weighted_backward(loss: torch.Tensor, **options: Any) -> None:
        passes.append(None)
        backward(loss.to(torch.promote_types(loss.dtype, torch.float32)) * share, **options)

    with patched(accelerator, "backward", weighted_backward):
        yield passes


class TrainerStep(FrameworkStep):
    """One update of a copy of the user's Trainer.

    Args:
        is_prepared: `train` has already done its part to the model, as it has within a search.
        is_stream: The data set is iterable, so accelerate concatenates each batch into a copy.

    Attributes:
        is_overridden: Whether the trainer has a `training_step` of its own.
    """

    def __init__(self, twin: Trainer, *, is_prepared: bool, is_stream: bool) -> None:
        self.is_overridden = getattr(twin.training_step, "__func__", None) is not Trainer.training_step
        autocasts = twin.accelerator.native_amp and not twin.is_fsdp_enabled  # FSDP casts the weights instead
        self.autocast = _AUTOCAST.get(twin.accelerator.mixed_precision) if autocasts else None
        self.label_count = LabelCount(_shifts_labels(twin))
        self._trainer, self._is_prepared, self._is_stream = twin, is_prepared, is_stream
        self._groups = Groups.of(twin)
        self._passes = twin.args.gradient_accumulation_steps
        syncs_always = twin.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        # Between the passes of one update, the Trainer has FSDP keep the gradients unsharded.
        self._unsynced_passes = min(self._passes - 1, 2) if twin.is_fsdp_enabled and not syncs_always else 0
        self._model: Any = None
        self._evaluation: Evaluation | None = None
        self._batch_bytes = 0
        self._waiting: torch.Tensor | None = None

    def start(self, model: nn.Module) -> Optimizer:
        trainer, args = self._trainer, self._trainer.args
        self.attach(model)
        vars(args)["_setup_devices"] = self.device
        if not self._is_prepared:  # all that train does before its loop: checkpointing, Liger, NEFTune
            with patched(trainer, "_inner_training_loop", lambda *_, **__: None):
                Trainer.train(trainer)
        if self.autocast and not hasattr(model, "_original_forward"):
            # As accelerate does: the forward pass alone, with its outputs made float32.
            forward = torch.autocast(args.device.type, self.autocast)(model.forward)
            model.forward = lambda *inputs, **named: convert_to_fp32(forward(*inputs, **named))
        if self._groups and (generation := getattr(trainer, "generation_config", None)):
            generation.min_new_tokens = (
                generation.max_new_tokens
            )  # answers may get longer as the model learns
        self._model = None
        trainer.create_optimizer()
        trainer.lr_scheduler = get_constant_schedule(trainer.optimizer)  # a subclass may log its rate
        return with_methods(trainer.optimizer, step=self._update, zero_grad=lambda: None)

    def loss(self, model: nn.Module, batch: Any) -> Any:
        trainer, count = self._trainer, self._begin(model, batch)
        if self.is_overridden:
            # The subclass runs its own backward pass. The probe's starts it, with the micro-batch's share.
            start = torch.zeros((), requires_grad=True)
            start.register_hook(partial(self._weighted_step, copy.copy(batch), count))
            return start.clone()
        with self.without_autocast(), trainer.compute_loss_context_manager():
            return trainer.compute_loss(self._model, trainer._prepare_inputs(batch), num_items_in_batch=count)

    def step(self, model: nn.Module, batch: Any, optimizer: Optimizer) -> None:
        count = self._begin(model, batch)
        with self.without_autocast():
            self._trainer.training_step(self._model, batch, count)
            optimizer.step()

    def evaluate(self, evaluation: Evaluation, model: nn.Module, batch: Any) -> Any:
        self._evaluation = evaluation
        self._adopt(model)
        batch = self._in_whole_groups(batch)
        with self.without_autocast():
            return evaluation.run(self._trainer, self._model, batch)

    def score(self, evaluation: Evaluation, model: nn.Module, batches: Iterable[Any]) -> dict[str, Any]:
        self._adopt(model)
        with self.without_autocast():
            return evaluation.score(self._trainer, self._model, map(self._in_whole_groups, batches))

    def _in_whole_groups(self, batch: Any) -> Any:
        if not self._groups:
            return batch
        batch = list(islice(cycle(batch), self._groups.eval_size(len(batch))))
        self._trainer.args.per_device_eval_batch_size = len(batch)
        return batch

    def _adopt(self, model: nn.Module) -> None:
        """The model as it arrives in a step, where DDP has wrapped it."""
        if self._model is None:
            args = self._trainer.args
            self._model = self._trainer.model_wrapped = model
            if args.torch_compile:
                backend = args.torch_compile_backend or "inductor"
                self._model = torch.compile(model, backend=backend, mode=args.torch_compile_mode)

    def _begin(self, model: nn.Module, batch: Any) -> Any:
        """The Trainer moves all of an update's batches to the device, and counts their labels."""
        self._adopt(model)
        if self._evaluation is not None:
            self._evaluation.end_epoch()
        if self._groups:
            if isinstance(next(model.parameters()), FakeTensor):  # it would generate without end
                raise NotImplementedError("Generation reads its tokens, so only real steps can measure it.")
            vars(self._trainer.args).update(self._groups.arguments(len(batch)))
        switch_to_training(self._trainer.optimizer)
        self._batch_bytes = storage_bytes(tensors_of(batch))  # a chunk is a view of the whole batch
        is_on_host = self.device.type == "cpu"  # where the loader reads one batch ahead
        self._waiting = None
        copies = self._trainer.args.world_size if self._is_stream else 0  # each rank gets every rank's batch
        self._waiting = self._room_for(self._passes - 1 + is_on_host + copies)
        count = self._trainer.get_batch_samples(iter([batch]), 1, self.device)[1]
        # A real split gives each chunk a count in proportion to its weight.
        count = None if count is None else self.label_count(batch)
        accelerator = self._trainer.accelerator
        for _ in range(self._unsynced_passes):
            with self.without_autocast(), accelerator.no_sync(model), weighted(accelerator, 0.0):
                self._trainer.training_step(self._model, copy.copy(batch), count)
        return count

    def _weighted_step(self, batch: Any, count: Any, share: torch.Tensor) -> None:
        trainer = self._trainer
        with torch.enable_grad(), self.without_autocast(), weighted(trainer.accelerator, share) as passes:
            trainer.training_step(self._model, batch, count)
        if not passes:
            raise InvalidWorkload(
                f'too_big="split" needs {type(trainer).__name__}.training_step to run its backward pass '
                'through self.accelerator.backward(loss). Write that, or pass too_big="shrink" or "prune".'
            )

    def _update(self) -> None:
        trainer = self._trainer
        if (trainer.args.max_grad_norm or 0) > 0:
            nn.utils.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.state.global_step += 1
        # With accumulation, every pass but an update's first adds to gradients that are there.
        trainer.model.zero_grad(set_to_none=self._passes == 1 or self._unsynced_passes > 0)
        self._room_for(self._passes)  # the next update's batches arrive before this one's are dropped

    def _room_for(self, batches: int) -> torch.Tensor:
        return torch.empty(batches * self._batch_bytes, dtype=torch.uint8, device=self.device)


def _shifts_labels(trainer: Trainer) -> bool:
    """The Trainer's own flag misses the causal models that name no loss type, as GPT-2."""
    if getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
        return False
    is_adapter = hasattr(trainer.model, "get_base_model")  # as peft's models are
    model = trainer.model.get_base_model() if is_adapter else trainer.model
    names = {kind.__name__ for kind in type(model).__mro__}
    is_causal = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return is_causal or getattr(trainer, "_loss_shifts_labels", False)
