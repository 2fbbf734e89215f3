"""A search space of tiny MLPs, about half of which do not fit in 2 MiB."""

import functools
import math

import optuna
import torch
from torch import nn
from torch.nn import functional as F

import hpo_batch as hb
from tests.oracle import training_peak

BUDGET = 2 * 2**20
SMALL, TIGHT, HUGE = 256, 768, 2048  # widths at which 256 fits, only smaller batches fit, and nothing fits
SIZES = [8, 64, 256]


def mlp(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def batch_of(size):
    return torch.ones(size, 64), torch.zeros(size, dtype=torch.long)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def work(width):
    return hb.Workload(mlp(width), batch_of, loss=loss, optimizer=torch.optim.Adam, name=f"mlp-{width}")


def suggest_width(trial):
    return trial.suggest_int("width", SMALL, HUGE, step=256)


def workload(trial):
    width = suggest_width(trial)
    trial.suggest_categorical("batch_size", SIZES)
    return work(width)


def score(width, batch_size, lr=0.5):
    """Larger is better, so the optimum lies at the memory limit."""
    return -math.log(width) - 0.1 * math.log(batch_size) + (lr - 0.5) ** 2


def objective(trial):
    """It asks in another order than `workload`, and knows nothing of the plugin."""
    lr = trial.suggest_float("lr", 0, 1, step=0.5)
    batch_size = trial.suggest_categorical("batch_size", SIZES)
    return score(suggest_width(trial), batch_size, lr)


@functools.cache
def really_fits(width, batch_size, budget=BUDGET):
    return training_peak(work(width), batch_size) <= budget


def trained(study):
    return study.get_trials(states=[optuna.trial.TrialState.COMPLETE])


def all_really_fit(study, budget=BUDGET):
    points = [(trial.params["width"], trial.params["batch_size"]) for trial in trained(study)]
    return bool(points) and all(really_fits(*point, budget) for point in points)


def outcomes(study):
    return [trial.user_attrs.get("hpo_batch:outcome") for trial in study.trials]
