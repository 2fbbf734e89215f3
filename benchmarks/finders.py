"""Other batch size finders, run for real on a workload whose step fails above a given size."""

import copy
import logging
import tempfile
import time
import warnings
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader

STEPS_FOR_A_SIZE = 3
FIRST_SIZE_FROM_ABOVE = 8192


@dataclass
class Tally:
    answer: int = 0
    steps: int = 0
    ooms: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def admit(self, size, limit):
        """With a limit, a failure costs the rival nothing, which favours it. With None the card decides."""
        if limit is not None and size > limit:
            self.ooms += 1
            raise torch.OutOfMemoryError("CUDA out of memory. The batch is above the limit.")


def lightning_binary_search(work, limit, accelerator="cpu"):
    """`work` has a model instance, a data function and an optimizer function."""
    import lightning
    from lightning.pytorch.tuner import Tuner

    tally = Tally()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.batch_size = copy.deepcopy(work.model).train(), 2

        def train_dataloader(self):
            def collate(indices):
                tally.admit(len(indices), limit)
                return work.data(len(indices))

            return DataLoader(range(10**7), self.batch_size, collate_fn=collate)

        def training_step(self, batch, index):
            tally.steps += 1
            return work.loss(self.model, batch)

        def configure_optimizers(self):
            return work.optimizer(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=accelerator, devices=1, default_root_dir=folder, enable_checkpointing=False, **quiet
        )
        started, used = time.perf_counter(), time.process_time()
        tally.answer = Tuner(trainer).scale_batch_size(
            module, mode="binsearch", steps_per_trial=STEPS_FOR_A_SIZE
        )
        tally.seconds, tally.cpu_seconds = time.perf_counter() - started, time.process_time() - used
    return tally


def accelerate_counts(limit):
    """It retries the training itself, so only its sizes are counted: one passes, and the rest are OOMs."""
    from accelerate.utils import find_executable_batch_size

    return _from_above(find_executable_batch_size(starting_batch_size=FIRST_SIZE_FROM_ABOVE), limit)


def toma_counts(limit):
    from toma import toma

    return _from_above(toma.batch(initial_batchsize=FIRST_SIZE_FROM_ABOVE), limit)


def _from_above(decorator, limit):
    tally = Tally()

    @decorator
    def train(batch_size):
        tally.admit(batch_size, limit)
        tally.steps, tally.answer = 1, batch_size

    train()
    return tally
