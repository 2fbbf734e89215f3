"""Search for a ConvNet that reads scikit-learn's handwritten digits, under a tight memory budget.

Some trials fit as they are, some get a smaller batch, and some are pruned before they train. Trials run
side by side. Run it twice with --workers 1, which repeats the trials, to see the store answer the second run.
"""

import argparse
import functools
import sys
from collections.abc import Sequence

import optuna
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb

TRIALS, EPOCHS = 40, 6
SHORT_TRIALS, SHORT_EPOCHS = 8, 1
# The 8 x 8 scans are enlarged until memory matters. A GPU spends tens of MiB on workspaces alone.
IMAGE_SIDE = {"cpu": 16, "cuda": 64}
BUDGET = {"cpu": "14MiB", "cuda": "256MiB"}


@functools.cache
def digits(side: int) -> tuple[TensorDataset, TensorDataset]:
    """The training and validation sets."""
    bunch = load_digits()
    images = F.interpolate(torch.tensor(bunch.images / 16).float()[:, None], size=side, mode="bilinear")
    labels = torch.tensor(bunch.target)
    parts = train_test_split(range(len(labels)), test_size=0.3, random_state=0, stratify=bunch.target)
    training, validation = (TensorDataset(images[part], labels[part]) for part in parts)
    return training, validation


def conv_net(side: int, channels: int, layers: int, hidden: int) -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(channels if index else 1, channels, 3, padding=1), nn.ReLU())
        for index in range(layers)
    ]
    head = [nn.Linear(channels * (side // 2) ** 2, hidden), nn.ReLU(), nn.Linear(hidden, 10)]
    return nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Flatten(), *head)


def loss(model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def default_prober(
    store: str | None = None, device: str | None = None, budget: str | None = None
) -> hb.Prober:
    """A prober with this study's budget for the device, unless another is given."""
    kind = hb.Prober(device=device).device.type
    return hb.Prober(store=store, device=device, budget=budget or BUDGET[kind])


def objective(trial: optuna.Trial, prober: hb.Prober | None = None, epochs: int = EPOCHS) -> float:
    """The validation loss of one ConvNet."""
    prober = prober or default_prober()
    side = IMAGE_SIDE[prober.device.type]
    training, validation = digits(side)
    torch.manual_seed(trial.number)
    model = conv_net(
        side,
        channels=trial.suggest_int("channels", 8, 48, step=8),
        layers=trial.suggest_int("layers", 1, 3),
        hidden=trial.suggest_int("hidden", 32, 320, step=32),
    )
    make_optimizer = functools.partial(torch.optim.AdamW, lr=trial.suggest_float("lr", 3e-4, 1e-2, log=True))

    # All that the plugin asks of an objective:
    work = hb.Workload(model, training, loss=loss, optimizer=make_optimizer, name="digits")
    plan = hb.suggest_batch(trial, work, 16, 512, log=True, prober=prober)

    device = plan.device
    optimizer = make_optimizer(model.to(device).parameters())
    for _ in range(epochs):
        for batch in DataLoader(training, plan.batch_size, shuffle=True):
            optimizer.zero_grad()
            loss(model, [part.to(device) for part in batch]).backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        batches = DataLoader(validation, plan.batch_size)
        logits = torch.cat([model(images.to(device)).cpu() for images, _ in batches])
    labels = validation.tensors[1]
    trial.set_user_attr("accuracy", (logits.argmax(1) == labels).float().mean().item())
    return F.cross_entropy(logits, labels).item()


def show_progress(study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
    """One line for each trial."""
    params, attrs = trial.params, trial.user_attrs
    model = f"{params['layers']} x {params['channels']:>2} channels, {params['hidden']:>3} hidden"
    outcome, request = attrs.get("hpo_batch:outcome", "failed"), params.get("batch_size_request")
    batch = f"{request} -> {params['batch_size']}" if outcome == "shrunk" else f"{request}"
    result = trial.state.name.lower()
    if trial.state == optuna.trial.TrialState.COMPLETE:
        result = f"loss {trial.value:.3f}, accuracy {attrs['accuracy']:.1%}"
    print(f"trial {trial.number:>2}  {model}  batch {batch:<10}  {outcome:<8} {result}", flush=True)


def show_result(study: optuna.Study) -> None:
    print()
    if complete := study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE]):
        best = min(complete, key=lambda trial: trial.values)  # best_trial fails on psycopg before Optuna 4.5
        params = ", ".join(f"{name}={value:.4g}" for name, value in best.params.items())
        print(
            f"Best trial:  {best.number}, loss {best.value:.3f}, accuracy {best.user_attrs['accuracy']:.1%}"
        )
        print(f"             {params}")
    print(hb.summary(study))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m studies.digits", description=__doc__)
    parser.add_argument("--short", action="store_true", help=f"{SHORT_TRIALS} trials of one epoch")
    parser.add_argument("--trials", type=int, help=f"default: {TRIALS}")
    parser.add_argument("--epochs", type=int, help=f"default: {EPOCHS}")
    parser.add_argument("--workers", type=int, help="default: as many as the machine can feed")
    parser.add_argument("--budget", help=f"default: {BUDGET['cpu']} on the CPU, {BUDGET['cuda']} on a GPU")
    parser.add_argument("--device", help="default: any GPU that has room, else the CPU")
    parser.add_argument("--store", help="URL or path of the store; default: the one in your cache folder")
    parser.add_argument("--seed", type=int, default=0, help="of the sampler")
    parser.add_argument("--plot", metavar="FILE", help="save a plot of the trials against the memory limit")
    args = parser.parse_args(argv)
    for name, full, short in (("trials", TRIALS, SHORT_TRIALS), ("epochs", EPOCHS, SHORT_EPOCHS)):
        if getattr(args, name) is None:
            setattr(args, name, short if args.short else full)
        elif getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    return args


def main(argv: Sequence[str] | None = None) -> optuna.Study:
    args = parse_arguments(argv)
    prober = default_prober(args.store, args.device, args.budget)
    device = prober.device
    print(f"{args.trials} trials on {device}, within {args.budget or BUDGET[device.type]}", flush=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(study_name="digits", sampler=optuna.samplers.TPESampler(seed=args.seed))
    train = functools.partial(objective, prober=prober, epochs=args.epochs)
    hb.optimize(study, train, args.trials, workers=args.workers or "auto", callbacks=[show_progress])
    show_result(study)
    if args.plot:
        hb.summary(study).plot(args.plot)
        print(f"Plot:        {args.plot}")
    return study


if __name__ == "__main__":
    torch.set_num_threads(1)  # on models this small, more threads mostly wait for each other
    try:
        main()
    except hb.Error as error:
        sys.exit(f"error: {error}")
