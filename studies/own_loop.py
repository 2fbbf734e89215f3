"""Search for a ConvNet that reads scikit-learn's digits, with a hand-written loop, under a tight budget.

The loop has an EMA, a schedule and validation. The probe runs these very functions, so no step is written
twice. The three lines that differ from the same study without the plugin are marked.
"""

import functools
from collections.abc import Sequence

import optuna
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import hpo_batch as hb
from studies import command, digits


def objective(trial: optuna.Trial, prober: hb.Prober, epochs: int) -> float:
    """The validation loss of the average of one ConvNet's weights."""
    device = prober.device
    side = digits.IMAGE_SIDE[device.type]
    training, validation = digits.digits(side)
    torch.manual_seed(trial.number)
    channels, layers = trial.suggest_int("channels", 8, 32, step=8), trial.suggest_int("layers", 1, 2)
    model = digits.conv_net(side, channels, layers, hidden=64).to(device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    optimizer = torch.optim.AdamW(model.parameters(), trial.suggest_float("lr", 2e-3, 1e-2, log=True))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    def train(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer) -> None:
        model.train()
        total = 0.0
        for images, labels in loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            ema.update_parameters(model)
            total += loss.item() * len(images)
        schedule.step()
        trial.set_user_attr("training_loss", total / len(loader.dataset))

    @torch.no_grad()
    def validate(model: nn.Module, loader: DataLoader) -> float:
        ema.eval()
        total = 0.0
        for images, labels in loader:
            total += F.cross_entropy(ema(images.to(device)), labels.to(device), reduction="sum").item()
        return total / len(loader.dataset)

    batch_size = trial.suggest_categorical("batch_size", [64, 128, 256, 512])
    work = hb.Workload(model, training, train=train, validate=validate, optimizer=optimizer)  # added
    plan = hb.check(trial, work, batch_size, too_big="shrink", prober=prober)  # added
    batch_size, eval_batch_size = plan.batch_size, plan.eval_batch_size  # changed

    for _ in range(epochs):
        train(model, DataLoader(training, batch_size, shuffle=True), optimizer)
        loss = validate(model, DataLoader(validation, eval_batch_size))
    return loss


def main(argv: Sequence[str] | None = None) -> optuna.Study:
    args = command.parse(argv, "own_loop", __doc__, trials=16, budgets=digits.BUDGET)
    study = optuna.create_study(study_name="own_loop", sampler=optuna.samplers.TPESampler(seed=args.seed))
    guarded = hb.guard(functools.partial(objective, prober=args.prober, epochs=2 if args.short else 6))
    study.optimize(guarded, n_trials=args.trials, callbacks=[command.show_trial])
    command.show_study(study, args.plot)
    return study


if __name__ == "__main__":
    command.run(main)
