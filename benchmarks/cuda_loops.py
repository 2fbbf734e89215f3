"""Three epochs with validation on CUDA, as people write them: a plain loop, Lightning's and the Trainer's.

These are the oracle of `benchmarks.cuda_safety`. Only `check` calls into `hpo_batch`.
"""

import gc
import tempfile
from contextlib import nullcontext
from functools import cache

import torch
from torch.utils.data import DataLoader

EPOCHS = 3
# An epoch has so many full batches, and then a short one.
FULL_BATCHES, FULL_EVAL_BATCHES = 3, 2
LAST_SHARE, LAST_EVAL_SHARE = 0.3, 0.8


def runs(loop, *arguments, cap_bytes=None):
    """Whether a loop ends without running out of memory, on a GPU that starts empty."""
    capacity_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min((cap_bytes or capacity_bytes) / capacity_bytes, 1.0))
    try:
        loop(*arguments)
        return True
    except torch.OutOfMemoryError:
        return False
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def clear_gpu():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def epoch_sizes(size, full, share):
    return [size] * full + [max(int(size * share), 2)]


def blank_batch(case, size, device="cuda"):
    """Kernels on the null GPU read no values, so none are made."""
    return tuple(torch.empty(size, *part.shape[1:], dtype=part.dtype, device=device) for part in case.data(2))


def plain(case, size, eval_size, validates_first):
    with torch.device("cuda"):
        model = case.model()
    optimizer = case.optimizer(model.parameters())
    scaler = torch.amp.GradScaler(enabled=case.autocast is torch.float16)
    kept = {}
    model.register_forward_hook(
        lambda _, __, output: kept.update({model.training: output})
    )  # output = model(x)

    def autocast():
        return torch.autocast("cuda", case.autocast) if case.autocast else nullcontext()

    def validate():
        model.eval()
        for count in epoch_sizes(eval_size, FULL_EVAL_BATCHES, LAST_EVAL_SHARE):
            batch = blank_batch(case, count)
            with torch.no_grad(), autocast():
                case.loss(model, batch).item()
        del kept[False]

    if validates_first:
        validate()
    for _ in range(EPOCHS):
        model.train()
        for count in epoch_sizes(size, FULL_BATCHES, LAST_SHARE):
            batch = blank_batch(case, count)
            with autocast():
                loss = case.loss(model, batch)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        validate()


class Samples(torch.utils.data.Dataset):
    def __init__(self, case, length):
        self.sample, self.length = tuple(part[0] for part in case.data(2)), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample


def repeat(samples):
    """A collate function that copies nothing on the host."""
    return tuple(part.expand(len(samples), *part.shape) for part in samples[0])


def as_keywords(samples):
    batch = repeat(samples)
    return {"input_ids": batch[0], "labels": batch[-1]}


def data_sets(case, size, eval_size):
    lengths = (
        epoch_sizes(size, FULL_BATCHES, LAST_SHARE),
        epoch_sizes(eval_size, FULL_EVAL_BATCHES, LAST_EVAL_SHARE),
    )
    return [Samples(case, sum(sizes)) for sizes in lengths]


@cache
def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, case):
            super().__init__()
            self.case, self.network = case, case.model()

        def training_step(self, batch, index):
            return self.case.loss(self.network, batch)

        def validation_step(self, batch, index):
            self.log("loss", self.case.loss(self.network, batch))

        def configure_optimizers(self):
            return self.case.optimizer(self.parameters())

    return Module


def with_lightning(case, size, eval_size, validates_first, check=None):
    import lightning

    precision = {None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}[case.autocast]
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    sanity_steps = 2 if validates_first else 0
    trainer = lightning.Trainer(
        accelerator="gpu",
        devices=1,
        precision=precision,
        max_epochs=EPOCHS,
        num_sanity_val_steps=sanity_steps,
        **quiet,
    )
    training, validation = data_sets(case, size, eval_size)
    loaders = (
        DataLoader(training, size, collate_fn=repeat),
        DataLoader(validation, eval_size, collate_fn=repeat),
    )
    model = lightning_module()(case)
    if check:
        check(trainer, model, *loaders)
    trainer.fit(model, *loaders)


def with_trainer(case, size, eval_size, validates_first, check=None):
    import transformers

    training, validation = data_sets(case, size, eval_size)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            per_device_eval_batch_size=eval_size,
            num_train_epochs=EPOCHS,
            eval_strategy="epoch",
            eval_on_start=validates_first,
            bf16=case.autocast is torch.bfloat16,
            fp16=case.autocast is torch.float16,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            remove_unused_columns=False,
        )
        trainer = transformers.Trainer(case.model(), arguments, as_keywords, training, validation)
        trainer.remove_callback(transformers.PrinterCallback)
        if check:
            check(trainer)
        trainer.train()
