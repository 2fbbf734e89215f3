"""Follow tensors that pile up over an epoch, such as logits for a metric, to the epoch's end."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from hpo_batch.device.base import Device
from hpo_batch.memory.growth import (
    LEAST_PILE_BYTES,
    REPEATS_OF_A_VALIDATION_BATCH,
    describe_growth,
    growth_in,
)
from hpo_batch.step.tasks import HostBatches
from hpo_batch.step.user_loop import Step
from hpo_batch.units import KIB

# Less in a step is a few scalars. They count only where an epoch is known to turn them into much.
LEAST_GROWTH_BYTES = KIB
# The epoch runs for real this long. One tensor then stands in for what the rest of it would keep.
_SECONDS_OF_REAL_STEPS = 5
# Training runs half an epoch, within these bounds, so that a queue of past outputs has time to fill.
_FEWEST_TRAINING_STEPS, _MOST_TRAINING_STEPS = 64, 1024
# The last so many span several updates of a loop that accumulates gradients.
_TRAINING_STEPS_COMPARED = 24


@dataclass
class RestOfEpoch:
    """Gives the steps that take one epoch to its end.

    Attributes:
        copies: How many of its pile the loop makes in each step.
        report: Is told how much piles up, if anything does.
        rest: Stands in for what the steps that were left out would keep, until the caller lets go of this.
    """

    batches: HostBatches
    device: Device
    copies: float
    report: Callable[[str], None]
    rest: torch.Tensor | None = None
    _held_bytes: list[int] = field(default_factory=list)

    def of_validation(self, steps: Iterable[Step]) -> Iterator[Step]:
        """The steps and, if tensors pile up in them, the rest of the epoch."""
        held_bytes = self._held_bytes
        yield from self._noting(steps)
        growth_bytes = growth_in(held_bytes[-REPEATS_OF_A_VALIDATION_BATCH:])
        if growth_bytes >= LEAST_GROWTH_BYTES or growth_bytes * self._step_count >= LEAST_PILE_BYTES:
            self._report("Validation", growth_bytes)
            yield from self._noting(self._for_a_while(self._step_count - len(held_bytes) - 1))
            yield from self._last_step(self._step_count - len(held_bytes), growth_bytes)

    def of_training(self) -> Iterator[Step]:
        """More steps of an epoch that has begun and, if tensors still pile up after them, its last step."""
        held_bytes = self._held_bytes
        yield from self._noting([Step(self.batches.full[0])] * REPEATS_OF_A_VALIDATION_BATCH)
        most = min(max(self._step_count // 2, _FEWEST_TRAINING_STEPS), _MOST_TRAINING_STEPS)
        yield from self._noting(self._for_a_while(min(most, self._step_count or most) - len(held_bytes)))
        growth_bytes = growth_in(held_bytes[-_TRAINING_STEPS_COMPARED:])
        if growth_bytes and not self._is_garbage(growth_bytes):
            if self.batches.sample_count or growth_bytes >= LEAST_GROWTH_BYTES:
                self._report("Training", growth_bytes)
            # The loop may have begun a new epoch among our steps, so all of an epoch's pile is made up for.
            piled_bytes = max(held_bytes[-1] - min(held_bytes), 0)
            yield from self._last_step(self._step_count - piled_bytes // growth_bytes, growth_bytes)

    @property
    def _step_count(self) -> int:
        return math.ceil((self.batches.sample_count or 0) / self.batches.batch_size)

    def _report(self, phase: str, growth_bytes: int) -> None:
        self.report(describe_growth(phase, growth_bytes / self.batches.batch_size, self.batches.sample_count))

    def _is_garbage(self, growth_bytes: int) -> bool:
        """Tensors in reference cycles pile up only until Python's next collection."""
        before = self.device.held_bytes()
        gc.collect()
        return before - self.device.held_bytes() >= growth_bytes * _TRAINING_STEPS_COMPARED

    def _noting(self, steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            yield step
            self._held_bytes.append(self.device.held_bytes())

    def _for_a_while(self, most: int) -> Iterator[Step]:
        give_up = time.monotonic() + _SECONDS_OF_REAL_STEPS
        for _ in range(most):
            if time.monotonic() < give_up:
                yield Step(self.batches.full[0])

    def _last_step(self, steps_left: int, growth_bytes: int) -> Iterator[Step]:
        """The loop copies only what it has kept itself, so a copy of the rest has a stand-in too."""
        if steps_left > 0:
            self.rest = self._empty(rest_bytes := (steps_left - 1) * growth_bytes)
            # A caching allocator must find a larger block for each step's copy, so that gets room of its own.
            copied_bytes = self._step_count * growth_bytes if self.device.caching else rest_bytes
            copy = self._empty(copied_bytes * self.copies)
            yield Step(self.batches.full[0])
            del copy

    def _empty(self, size_bytes: float) -> torch.Tensor:
        return torch.empty(round(size_bytes), dtype=torch.uint8, device=self.device.name)
