"""Wasted trials and regret under TPE, beside catching the out-of-memory error and pruning.

The plugin probes real MLPs. The loss is a formula, so that the optimum is known. The CPU never throws, so
the tests' oracle says where training would run out of memory, and judges every trial that the plugin passes.
"""

import argparse
import functools
import itertools
import math
import os
import statistics
import tempfile
import warnings
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import optuna
import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import hpo_batch as hb
from hpo_batch.units import KIB
from tests.oracle import training_peak

WIDTHS, DEPTHS, BATCHES = range(32, 257, 32), range(1, 5), range(8, 257)
TOKENS, FEATURES = 16, 32
BASELINE = "catch and prune"


@dataclass(frozen=True)
class Space:
    budget_bytes: int
    batch_cost: Callable[[int], float]

    def loss(self, width, depth, batch_size, lr=1e-3):
        capacity_cost = (32 / (width * math.sqrt(depth))) ** 0.5
        return capacity_cost + self.batch_cost(batch_size) + 0.05 * (math.log10(lr) + 3) ** 2


def larger_is_better(batch_size):
    return 0.5 * (8 / batch_size) ** 0.5


def sixteen_is_best(batch_size):
    return 0.05 * math.log2(batch_size / 16) ** 2


SPACES = {
    "30%": Space(3800 * KIB, larger_is_better),
    "60%": Space(1600 * KIB, larger_is_better),
    "85%": Space(560 * KIB, larger_is_better),
    "small-batch": Space(1600 * KIB, sixteen_is_best),
}


def work(width, depth):
    def model():
        sizes = itertools.pairwise([FEATURES, *[width] * depth])
        layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(width, 1))

    return hb.Workload(
        model,
        lambda size: torch.ones(size, TOKENS, FEATURES),
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=torch.optim.Adam,
    )


@functools.cache
def true_peak(width, depth, batch_size):
    return training_peak(work(width, depth), batch_size, steps=2)


@functools.cache
def fitting_batches(width, depth, budget_bytes):
    return BATCHES[: bisect_right(BATCHES, budget_bytes, key=functools.partial(true_peak, width, depth))]


def share_too_big_and_optimum(space):
    """Both by the whole budget: the margin that the plugin leaves counts against it."""
    models = {
        model: fitting_batches(*model, space.budget_bytes) for model in itertools.product(WIDTHS, DEPTHS)
    }

    def log_span(sizes):
        return math.log((sizes[-1] + 0.5) / (sizes[0] - 0.5)) if sizes else 0

    share = 1 - statistics.mean(map(log_span, models.values())) / log_span(BATCHES)
    return share, min(space.loss(*model, size) for model, sizes in models.items() for size in sizes)


def suggest_model(trial):
    width = trial.suggest_int("width", WIDTHS[0], WIDTHS[-1], step=WIDTHS.step)
    return width, trial.suggest_int("depth", DEPTHS[0], DEPTHS[-1])


def suggest_size(trial):
    return trial.suggest_int("batch_size", BATCHES[0], BATCHES[-1], log=True)


def workload(trial):
    model = suggest_model(trial)
    suggest_size(trial)
    return work(*model)


def run_study(method, space, prober, seed, trials):
    def objective(trial):
        model, lr = suggest_model(trial), trial.suggest_float("lr", 1e-5, 1e-1, log=True)
        if method == "suggest_batch":
            plan = hb.suggest_batch(trial, work(*model), BATCHES[0], BATCHES[-1], log=True, prober=prober)
            return space.loss(*model, plan.batch_size, lr)
        size = suggest_size(trial)
        if method == BASELINE and size not in fitting_batches(*model, space.budget_bytes):
            raise optuna.TrialPruned
        return space.loss(*model, size, lr)

    sampler = optuna.samplers.TPESampler(seed=seed)
    if method == "MemorySampler":
        sampler = hb.MemorySampler(sampler, workload, prober=prober)
    study = optuna.create_study(sampler=sampler)
    study.optimize(objective, n_trials=trials)
    return study.get_trials(states=[optuna.trial.TrialState.COMPLETE])


def measure(method, space, optimum, prober, args):
    """The share of wasted trials, the median regret, and how many trials trained over the budget."""
    studies = [run_study(method, space, prober, seed, args.trials) for seed in range(args.seeds)]
    trained = [trial.params for study in studies for trial in study]
    regrets = [min((trial.value for trial in study), default=math.inf) - optimum for study in studies]
    peaks = [true_peak(params["width"], params["depth"], params["batch_size"]) for params in trained]
    wasted = 1 - len(trained) / (args.seeds * args.trials)
    return wasted, statistics.median(regrets), sum(peak > space.budget_bytes for peak in peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--spaces", nargs="+", choices=SPACES, default=list(SPACES))
    parser.add_argument(
        "--isolation",
        choices=["inline", "process"],
        default="inline",
        help="inline is quicker on tiny models",
    )
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.filterwarnings("ignore", "All of the last")
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the oracle's profiler would print two lines a run

    table = Table("space", "too big", "method", "wasted", "median regret", "against baseline", "over budget")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.spaces:
            space = SPACES[name]
            share, optimum = share_too_big_and_optimum(space)
            settings = {"device": "cpu", "budget": space.budget_bytes, "isolation": args.isolation}
            prober = hb.Prober(store=f"{folder}/store.db", **settings)
            rows = {}
            for method in (BASELINE, "suggest_batch", "MemorySampler"):
                wasted, regret, over = rows[method] = measure(method, space, optimum, prober, args)
                figures = f"{wasted:.1%}", f"{regret:.4f}", f"{regret / rows[BASELINE][1]:.2f}", str(over)
                table.add_row(name, f"{share:.0%}", method, *figures, end_section=len(rows) == 3)
                print(f"{name}, {method}: {' '.join(figures)}", flush=True)
    Console(width=120).print(table)
    print(f"{args.seeds} seeds of {args.trials} trials, Optuna {optuna.__version__}")
    print("targets: none over the budget, at most 5% wasted, and at most half of the baseline's regret")


if __name__ == "__main__":
    main()
