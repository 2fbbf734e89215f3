"""The batch sizes that trl's online trainers allow. They generate a group of answers for each prompt."""

import math
from dataclasses import dataclass

from transformers import Trainer


@dataclass(frozen=True)
class Groups:
    """The loader's batch holds the samples of `steps` steps, and all ranks' batches hold whole groups."""

    size: int
    size_in_evaluation: int
    steps: int
    ranks: int

    @classmethod
    def of(cls, trainer: Trainer) -> "Groups | None":
        args = trainer.args
        size, steps = getattr(args, "num_generations", None), getattr(args, "steps_per_generation", None)
        if not (size and steps):
            return None
        return cls(size, getattr(args, "num_generations_eval", None) or size, steps, args.world_size)

    def multiple(self, for_each_step: int) -> int:
        """Of the loader's batch size."""
        return math.lcm(self.steps * for_each_step, self.size // math.gcd(self.size, self.ranks))

    def arguments(self, loader_size: int) -> dict[str, int]:
        return {
            "per_device_train_batch_size": loader_size // self.steps,
            "generation_batch_size": loader_size * self.ranks,
        }

    def eval_size(self, size: int) -> int:
        """Rounded down to whole groups, and at least one."""
        unit = self.size_in_evaluation // math.gcd(self.size_in_evaluation, self.ranks)
        return max(size // unit, 1) * unit
