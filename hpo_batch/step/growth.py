"""Follow tensors that pile up over an epoch, such as logits for a metric, to the epoch's end."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from hpo_batch.device.base import Device
from hpo_batch.memory.growth import REPEATS_OF_A_VALIDATION_BATCH, describe_growth, growth_in
from hpo_batch.step.tasks import HostBatches
from hpo_batch.step.user_loop import Step
from hpo_batch.units import KIB

# Less in a step is a few scalars, which no epoch turns into much.
LEAST_GROWTH_BYTES = KIB
# The epoch runs for real this long. One tensor then stands in for what the rest of it would keep.
_SECONDS_OF_REAL_STEPS = 5
# Training runs half an epoch, within these bounds, so that a queue of past outputs has time to fill.
_FEWEST_TRAINING_STEPS, _MOST_TRAINING_STEPS = 64, 1024
# The last so many span several updates of a loop that accumulates gradients.
_TRAINING_STEPS_COMPARED = 24


def validation_to_the_epochs_end(
    steps: Iterable[Step],
    batches: HostBatches,
    device: Device,
    report: Callable[[str], None],
    keep: Callable[[torch.Tensor], None],
) -> Iterator[Step]:
    """The steps and, if tensors pile up in them, the rest of the epoch. `report` is then told how much.

    Args:
        keep: Gets the tensor that stands in for the steps that were left out.
    """
    held_bytes: list[int] = []
    yield from _noting(steps, device, held_bytes)
    if (growth_bytes := growth_in(held_bytes[-REPEATS_OF_A_VALIDATION_BATCH:])) >= LEAST_GROWTH_BYTES:
        report(describe_growth("Validation", growth_bytes / batches.batch_size, batches.sample_count))
        yield from _noting(
            _for_a_while(batches, _steps_in(batches) - len(held_bytes) - 1), device, held_bytes
        )
        yield from _last_step(batches, _steps_in(batches) - len(held_bytes), growth_bytes, device, keep)


def training_to_the_epochs_end(
    batches: HostBatches, device: Device, report: Callable[[str], None]
) -> Iterator[Step]:
    """More steps of an epoch that has begun and, if tensors still pile up after them, its last step."""
    held_bytes: list[int] = []
    yield from _noting([Step(batches.full[0])] * REPEATS_OF_A_VALIDATION_BATCH, device, held_bytes)
    most = min(max(_steps_in(batches) // 2, _FEWEST_TRAINING_STEPS), _MOST_TRAINING_STEPS)
    most = min(most, _steps_in(batches) or most)
    yield from _noting(_for_a_while(batches, most - len(held_bytes)), device, held_bytes)
    growth_bytes = growth_in(held_bytes[-_TRAINING_STEPS_COMPARED:])
    if growth_bytes and not _is_garbage(growth_bytes, device):
        if batches.sample_count or growth_bytes >= LEAST_GROWTH_BYTES:
            report(describe_growth("Training", growth_bytes / batches.batch_size, batches.sample_count))
        # The loop may have begun a new epoch among our steps, so all of an epoch's pile is made up for.
        piled_bytes = max(held_bytes[-1] - min(held_bytes), 0)
        yield from _last_step(batches, _steps_in(batches) - piled_bytes // growth_bytes, growth_bytes, device)


def _is_garbage(growth_bytes: int, device: Device) -> bool:
    """Tensors in reference cycles pile up only until Python's next collection."""
    before = device.held_bytes()
    gc.collect()
    return before - device.held_bytes() >= growth_bytes * _TRAINING_STEPS_COMPARED


def _steps_in(batches: HostBatches) -> int:
    return math.ceil((batches.sample_count or 0) / batches.batch_size)


def _noting(steps: Iterable[Step], device: Device, held_bytes: list[int]) -> Iterator[Step]:
    for step in steps:
        yield step
        held_bytes.append(device.held_bytes())


def _for_a_while(batches: HostBatches, most: int) -> Iterator[Step]:
    give_up = time.monotonic() + _SECONDS_OF_REAL_STEPS
    for _ in range(most):
        if time.monotonic() < give_up:
            yield Step(batches.full[0])


def _last_step(
    batches: HostBatches,
    steps_left: int,
    growth_bytes: int,
    device: Device,
    keep: Callable[[torch.Tensor], None] = lambda rest: None,
) -> Iterator[Step]:
    if steps_left > 0:
        rest = torch.empty((steps_left - 1) * growth_bytes, dtype=torch.uint8, device=device.name)
        yield Step(batches.full[0])
        keep(rest)
