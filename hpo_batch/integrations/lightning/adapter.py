"""The adapter of a Lightning trainer."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hpo_batch._torch.compat import uncompiled
from hpo_batch.errors import UsageError
from hpo_batch.integrations.base import Adapter, MicroBatches, can_be_measured, most_updates
from hpo_batch.integrations.lightning.accumulation import accumulating_closure, move_only
from hpo_batch.integrations.lightning.distributed import in_spawned_ranks, spawns_ranks
from hpo_batch.integrations.lightning.loaders import set_up_smaller
from hpo_batch.integrations.lightning.runner import overrides
from hpo_batch.integrations.lightning.setup import Fit
from hpo_batch.integrations.lightning.step import LightningStep
from hpo_batch.integrations.patches import Patches
from hpo_batch.integrations.schedules import stretch
from hpo_batch.probe.plan import Plan
from hpo_batch.step.checkpointing import checkpoint_blocks
from hpo_batch.step.workload import Workload
from hpo_batch.study.check import TooBig, may_split


class LightningAdapter(Adapter):
    """A trainer and its fit. A rank that `fit` has spawned only follows a plan, and needs no fit.

    Args:
        batch_size: That of the user's training loader; of the largest, if there are several.
        batches: Those of this rank's epoch at that size; 0 if unknown.
    """

    def __init__(
        self, trainer: Any, batch_size: int | None, batches: int, has_several: bool, fit: Fit | None = None
    ) -> None:
        super().__init__(trainer, trainer.strategy.root_device)
        self._batch_size, self._batches, self._has_several = batch_size, batches, has_several
        self._fit, self._epoch_loop = fit, trainer.fit_loop.epoch_loop

    @classmethod
    def of(cls, trainer: Any, fit: Fit) -> "LightningAdapter":
        training, rank = fit.training, fit.settings.rank
        batches = training.batch_count
        if rank and trainer._data_connector._requires_distributed_sampler(training.loaders[0]):
            batches = math.ceil(batches / rank.parallel.world_size)
        return cls(trainer, training.batch_size, batches, len(training.loaders) > 1, fit)

    def follow(self, patches: Patches, plan: Plan, eval_size: int) -> None:
        if self._fit is None or not spawns_ranks(self.trainer):
            super().follow(patches, plan, eval_size)
            return
        loader, not_lowered = (self._batch_size, self._batches, self._has_several), self.not_lowered

        def follow(trainer: Any) -> None:
            adapter = LightningAdapter(trainer, *loader)
            adapter.not_lowered = not_lowered
            adapter.follow(Patches.reset(trainer, "rank"), plan, eval_size)

        in_spawned_ranks(self.trainer, patches, follow)

    def workloads(self, too_big: TooBig = "prune", **options: Any) -> list[Workload]:
        assert self._fit is not None
        fit, step = self._fit, LightningStep(self._fit, may_split=may_split(too_big))
        if may_split(too_big) and not step.has_plain_backward:
            raise UsageError(
                'too_big="split" needs automatic optimization and the standard backward(). '
                'Pass too_big="shrink", "checkpoint" or "prune".'
            )
        if may_split(too_big):
            options |= fit.training.split_options(options["weight"], options["split"], options["multiple_of"])
        batches = self._batches * max(self.trainer.max_epochs or 0, 0)
        work = Workload(
            fit.model,
            fit.training.data,
            loss=step.loss if step.has_plain_backward else None,
            step=None if step.has_plain_backward else step.step,
            optimizer=step.start,
            keeps_outputs=False,
            _moves_model=True,
            _most_updates=most_updates(self.trainer.max_steps, batches, self._batch_size, too_big),
            _next_epoch=step.next_epoch if step.follows_epochs else None,
            _keeps_batch=False,
            autocast=fit.settings.autocast,
            parallel=fit.settings.rank.parallel if fit.settings.rank else None,
            **options,
        )
        return [
            replace(
                work,
                evaluate=partial(step.evaluate, index),
                eval_data=loader,
                _score=partial(step.score, "validation", index),
            )
            for index, loader in enumerate(fit.validation)
            if can_be_measured(loader)
        ] or [work]

    def other_evaluations(self) -> dict[str, Workload]:
        assert self._fit is not None
        pl, module = self._fit.settings.package, uncompiled(self._fit.model)
        work = self.workloads()[0]
        step = LightningStep(self._fit, may_split=False)
        work = replace(work, optimizer=step.start)
        works = {
            "test": replace(work, _score=partial(step.score, "test", 0)),
            "predict": replace(work, evaluate=step.predict, _score=None),
        }
        return {
            name: work
            for name, work in works.items()
            if overrides(pl, module, f"{name}_step")
            and getattr(module, f"{name}_step") != module.validation_step
        }

    def set_batch_size(self, patches: Patches, size: int) -> None:
        if size == self._batch_size:
            return
        self._lower(patches, self.trainer.fit_loop, size, (self._batch_size or 0) * self._has_several)
        if self._batches:
            _stretch_schedules(self.trainer, patches, self._batches)

    def set_eval_batch_size(self, patches: Patches, size: int) -> None:
        names = [name for name in ("validate", "test", "predict") if name not in self.not_lowered]
        for loop in (self._epoch_loop.val_loop, *(getattr(self.trainer, f"{name}_loop") for name in names)):
            self._lower(patches, loop, size)

    def split_batches(self, patches: Patches, micro_batches: MicroBatches) -> None:
        strategy, optimization = self.trainer.strategy, self._epoch_loop.automatic_optimization
        closure = partial(accumulating_closure, self.trainer, micro_batches, strategy.batch_to_device)
        patches.wrap(optimization, "_make_closure", closure)
        patches.wrap(strategy, "batch_to_device", partial(move_only, self.trainer))

    def checkpoint_blocks(self, patches: Patches, count: int) -> None:
        def set_up(setup: Any, trainer: Any) -> None:  # after `configure_model`, and before DDP wraps it
            checkpoint_blocks(trainer.lightning_module, count)
            setup(trainer)

        patches.wrap(self.trainer.strategy, "setup", set_up)

    def evaluation_loops(self) -> list[tuple[object, str]]:
        others = (self.trainer.validate_loop, self.trainer.test_loop, self.trainer.predict_loop)
        return [(loop, "run") for loop in (self._epoch_loop.val_loop, *others)]

    def _lower(self, patches: Patches, loop: Any, size: int, largest: int = 0) -> None:
        patches.wrap(loop, "setup_data", partial(set_up_smaller, self.trainer, loop, size, largest))


def _stretch_schedules(trainer: Any, patches: Patches, batches: int) -> None:
    """A schedule is taken to be made for an epoch of `batches`, unless it was sized by asking the trainer."""
    limit, epoch_loop = trainer.limit_train_batches, trainer.fit_loop.epoch_loop
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    planned = math.ceil(batches / trainer.accumulate_grad_batches)
    if trainer.max_steps != -1 and not 0 < planned * (trainer.max_epochs or 0) < trainer.max_steps:
        return  # max_steps ends the run, after as many updates as before
    lengths: list[int | None] = []

    def position() -> tuple[int, int]:
        count = trainer.accumulate_grad_batches
        return epoch_loop.batch_idx // count, math.ceil(trainer.num_training_batches / count)

    def setup_optimizers(set_up: Callable[[Any], None], _: Any) -> None:
        set_up(trainer)
        has_asked = trainer.train_dataloader is not None  # for estimated_stepping_batches
        lengths[:] = [_length(each.scheduler) if has_asked else None for each in trainer.lr_scheduler_configs]

    def on_run_start(start: Callable[[], None]) -> None:
        for config, length in zip(trainer.lr_scheduler_configs, lengths, strict=False):
            if length is None:
                stretch(patches, config.scheduler, planned, position)
            elif (restored := _length(config.scheduler)) < length:  # from a run with larger batches
                stretch(patches, config.scheduler, round(position()[1] * restored / length), position)
        start()

    patches.wrap(trainer.strategy, "setup_optimizers", setup_optimizers)
    patches.wrap(trainer.fit_loop, "on_run_start", on_run_start)


def _length(scheduler: Any) -> int:
    """Of the schedules whose length a checkpoint overwrites; else 0."""
    return max(getattr(scheduler, name, 0) for name in ("total_steps", "T_max", "total_iters"))
