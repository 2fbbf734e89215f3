"""Search for a ConvNet that reads scikit-learn's digits, with Lightning, under a tight memory budget.

One call before `fit` checks each trial, and splits the batches that do not fit.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import optuna
import torch
from torch.utils.data import DataLoader

import hpo_batch as hb
from hpo_batch.integrations.lightning import check
from studies import command, digits


class Reader(pl.LightningModule):
    def __init__(self, side: int, channels: int, layers: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = digits.conv_net(side, channels, layers, hidden=64)

    def training_step(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        return digits.loss(self.net, batch)

    def validation_step(self, batch: Sequence[torch.Tensor]) -> None:
        self.log("val_loss", digits.loss(self.net, batch))

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.AdamW(self.parameters())
        updates = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=updates)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Digits(pl.LightningDataModule):
    def __init__(self, side: int, batch_size: int) -> None:
        super().__init__()
        self.side, self.batch_size = side, batch_size

    def setup(self, stage: str) -> None:
        self.training, self.validation = digits.digits(self.side)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, self.batch_size)


def objective(trial: optuna.Trial, prober: hb.Prober, epochs: int) -> float:
    """The validation loss of one ConvNet."""
    device = prober.device
    side = digits.IMAGE_SIDE[device.type]
    torch.manual_seed(trial.number)
    model = Reader(
        side,
        channels=trial.suggest_int("channels", 8, 32, step=8),
        layers=trial.suggest_int("layers", 1, 2),
        lr=trial.suggest_float("lr", 1e-3, 3e-2, log=True),
    )
    data = Digits(side, trial.suggest_categorical("batch_size", [32, 64, 128, 256]))
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        max_epochs=epochs,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )

    check(trial, trainer, model, data, too_big="split", prober=prober, name="with_lightning")
    trainer.fit(model, data)
    return trainer.callback_metrics["val_loss"].item()


def main(argv: Sequence[str] | None = None) -> optuna.Study:
    args = command.parse(argv, "with_lightning", __doc__, trials=16, budgets=digits.BUDGET)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    study = optuna.create_study(study_name="lightning", sampler=optuna.samplers.TPESampler(seed=args.seed))
    guarded = hb.guard(functools.partial(objective, prober=args.prober, epochs=1 if args.short else 6))
    study.optimize(guarded, n_trials=args.trials, callbacks=[command.show_trial])
    command.show_study(study, args.plot)
    return study


if __name__ == "__main__":
    command.run(main)
