"""The steps that show a task's memory. Traces and real attempts both run them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch

from hpo_batch.data.batches import BatchSource
from hpo_batch.data.containers import tensors_of
from hpo_batch.memory.epochs import VALIDATION_FIRST
from hpo_batch.memory.growth import REPEATS_OF_A_VALIDATION_BATCH
from hpo_batch.records import Survey, Task
from hpo_batch.step.first_steps import UPDATES
from hpo_batch.step.training_loop import TrainingLoop
from hpo_batch.step.user_loop import ShortLoader, Step


class Sources(NamedTuple):
    """Without `eval_data`, the two are one."""

    training: BatchSource
    validation: BatchSource


@dataclass(frozen=True)
class HostBatches:
    """The worst-case batches of a loader. They are made ahead, so that a measurement can leave them out."""

    batch_size: int
    by_size: Mapping[int, Sequence[Any]]
    sample_count: int | None

    @property
    def full(self) -> Sequence[Any]:
        return self.by_size[self.batch_size]

    def tensors(self) -> list[torch.Tensor]:
        return tensors_of([list(batches) for batches in self.by_size.values()])

    def loader(self, steps: Iterable[Step], end_step: Callable[[], None]) -> ShortLoader:
        return ShortLoader(steps, self.batch_size, self.sample_count, end_step)


def start_training(
    loop: TrainingLoop,
    task: Task,
    size: int,
    batches: HostBatches,
    survey: Survey,
    end_step: Callable[[], None],
    then: Iterable[Step] = (),
    updates: int = UPDATES,
) -> ShortLoader:
    """Run a new model's first updates, and `then` more steps of the same epoch."""
    # For validation, one update leaves the optimizer's state and the gradients.
    first = loop.first_steps(batches.full, survey, 1 if task.mode == "eval" else updates)
    loader = batches.loader(chain(first, then), end_step)
    with task.change(loop) if task.change else nullcontext(), ExitStack() as stack:
        stack.callback(loop.start.clock.stop)
        loop.train(loader, micro_batch_size=size if task.mode == "split" else 0)
    return loader


def run_task(
    loop: TrainingLoop,
    task: Task,
    size: int,
    training: HostBatches,
    validation: HostBatches,
    survey: Survey,
    end_step: Callable[[], None],
) -> ShortLoader:
    """The steps whose allocations make a task's curve. Returns their last loader."""
    if task.mode == "eval" and loop.device.type == "cuda":
        # This shows what validation leaves for good when it comes before any training.
        first = [Step(validation.full[0], is_optional=True)] * len(VALIDATION_FIRST[0].batches)
        loop.validate(validation.loader(first, end_step))
    loader = start_training(loop, task, size, training, survey, end_step)
    if task.mode == "eval":
        loop.validate(loader := validation.loader(validation_steps(validation), end_step))
        if loop.validation_graphs:  # the next validation starts beside them
            loop.validate(loader := validation.loader(validation_steps(validation), end_step))
    return loader


def validation_steps(batches: HostBatches) -> Iterator[Step]:
    """Each worst-case batch, and the first of them last, several times."""
    first, *others = batches.full
    return map(Step, [*others, *[first] * REPEATS_OF_A_VALIDATION_BATCH])
