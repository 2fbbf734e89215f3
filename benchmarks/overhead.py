"""The share of a study that is not training, when each trial trains a ConvNet for a minute.

The store starts empty and the worker cold, and every trial has a new architecture. All that is not the
training loop counts against the plugin: probes, redraws, the guard, and Optuna itself.
"""

import argparse
import tempfile
import time

import optuna
import torch
from torch.utils.data import DataLoader

import hpo_batch as hb
from studies.digits import conv_net, digits, loss

SIDE = 32
BUDGET = "96MiB"


def workload(trial):
    model = conv_net(
        SIDE,
        channels=trial.suggest_int("channels", 16, 64),
        layers=trial.suggest_int("layers", 2, 4),
        hidden=trial.suggest_int("hidden", 64, 512),
    )
    trial.suggest_int("batch_size", 32, 512, log=True)
    return hb.Workload(model, digits(SIDE)[0], loss=loss, optimizer=torch.optim.AdamW)


def train_for(seconds, work, batch_size):
    """Real steps until the time is up. Returns the time that they took."""
    optimizer, started = work.optimizer(work.model.parameters()), time.perf_counter()
    while True:
        for batch in DataLoader(work.data, batch_size, shuffle=True):
            optimizer.zero_grad()
            work.loss(work.model, batch).backward()
            optimizer.step()
            if (elapsed := time.perf_counter() - started) >= seconds:
                return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="of training in each trial")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    digits(SIDE)
    training_seconds = []

    def objective(trial):
        work = workload(trial)
        training_seconds.append(train_for(args.seconds, work, trial.params["batch_size"]))
        return 0.0

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget=BUDGET)
        sampler = hb.MemorySampler(optuna.samplers.TPESampler(seed=args.seed), workload, prober=prober)
        study = optuna.create_study(sampler=sampler)
        study.optimize(hb.guard(objective), n_trials=args.trials)
        total_seconds = time.perf_counter() - started

    print(hb.summary(study))
    other_seconds = total_seconds - sum(training_seconds)
    share = other_seconds / total_seconds
    print(f"Not training: {other_seconds:.1f} s of {total_seconds:.1f} s, or {share:.1%} (target under 5%)")


if __name__ == "__main__":
    main()
