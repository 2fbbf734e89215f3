"""Follow tensors that pile up over a validation epoch, such as logits for a metric, to the epoch's end."""

import math
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from hpo_batch.device.base import Device
from hpo_batch.memory.growth import describe_growth, growth_in
from hpo_batch.step.tasks import HostBatches
from hpo_batch.step.user_loop import Step
from hpo_batch.units import KIB

# Less in a step is a few scalars, which no epoch turns into much.
LEAST_GROWTH_BYTES = KIB
# The epoch runs for real this long. One tensor then stands in for what the rest of it would keep.
_SECONDS_OF_REAL_STEPS = 5


def steps_to_the_epochs_end(
    steps: Iterable[Step], batches: HostBatches, device: Device, report: Callable[[str], None]
) -> Iterator[Step]:
    """The steps and, if tensors pile up in them, the rest of the epoch. `report` is then told how much."""
    held_bytes = []
    for step in steps:
        yield step
        held_bytes.append(device.held_bytes())
    if (growth_bytes := growth_in(held_bytes)) < LEAST_GROWTH_BYTES:
        return
    report(describe_growth(growth_bytes / batches.batch_size, batches.sample_count))
    left = math.ceil((batches.sample_count or 0) / batches.batch_size) - len(held_bytes)
    give_up = time.monotonic() + _SECONDS_OF_REAL_STEPS
    while left > 1 and time.monotonic() < give_up:
        yield step
        left -= 1
    if left > 0:
        rest = torch.empty((left - 1) * growth_bytes, dtype=torch.uint8, device=device.name)
        yield step
        del rest
