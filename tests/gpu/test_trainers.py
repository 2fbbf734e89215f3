"""Lightning and the transformers Trainer fit and validate on the whole GPU, at the size that we chose."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from hpo_batch.integrations.lightning import check as check_lightning
from hpo_batch.integrations.transformers import check as check_transformers
from tests.gpu.neighbour import Neighbour
from tests.models import GIB
from tests.workloads.cpu import mlp

pytestmark = pytest.mark.null_gpu(gpu="H100", shared=True)

FREE_BYTES = 4 * GIB
ASKED = 256  # too many for either model


@pytest.fixture(autouse=True)
def small_gpu(empty_gpu):
    torch.cuda.synchronize()
    with Neighbour(leaving=FREE_BYTES):
        torch.cuda.reset_peak_memory_stats()
        yield


def has_bf16():
    return torch.cuda.is_bf16_supported(including_emulation=False)


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, 2048, 2048, 4)

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch[0]).square().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit_with_lightning(too_big, folder):
    model, loader = Regressor(), DataLoader(TensorDataset(torch.zeros(2 * ASKED + 9, 2048, 4)), ASKED)
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed" if has_bf16() else "16-mixed",
        max_epochs=3,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    plan = check_lightning(None, trainer, model, loader, loader, too_big=too_big)
    trainer.fit(model, loader, loader)
    assert trainer.current_epoch == 3 and "val_loss" in trainer.callback_metrics
    assert_fills_the_gpu(plan, too_big)


def fit_with_transformers(too_big, folder):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=64, n_head=2, vocab_size=16384, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    texts = [{"input_ids": torch.arange(256), "labels": torch.arange(256)}] * (2 * ASKED + 9)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=ASKED,
        per_device_eval_batch_size=ASKED,
        bf16=has_bf16(),
        fp16=not has_bf16(),
        num_train_epochs=3,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=texts, eval_dataset=texts)
    plan = check_transformers(None, trainer, too_big=too_big)
    trainer.train()
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 3
    assert_fills_the_gpu(plan, too_big)


def assert_fills_the_gpu(plan, too_big):
    assert (plan.batch_size == ASKED) == (plan.accumulation_steps > 1) == (too_big == "split")
    # On the oldest versions, the Trainer's equal micro-batches take just under half.
    is_coarse = too_big == "split" and torch.__version__ < "2.9"
    assert torch.cuda.max_memory_reserved() > FREE_BYTES / (2.5 if is_coarse else 2)


def test_lightning_with_a_smaller_batch(gpu, tmp_path):
    fit_with_lightning("shrink", tmp_path)


def test_transformers_with_gradient_accumulation(gpu, tmp_path):
    fit_with_transformers("split", tmp_path)


def test_lightning_with_gradient_accumulation(tmp_path):
    fit_with_lightning("split", tmp_path)


def test_transformers_with_a_smaller_batch(tmp_path):
    fit_with_transformers("shrink", tmp_path)
