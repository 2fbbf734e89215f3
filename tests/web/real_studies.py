"""Studies that really run out of memory, crash and wait. Run it on a null GPU of 4 GiB."""

import time

import optuna
import torch

import hpo_batch as hb
from hpo_batch.units import GIB, MIB
from tests.study import space


def named(name, width=256):
    return hb.Workload(
        lambda: space.mlp(width), space.batch_of, loss=space.loss, optimizer=torch.optim.Adam, name=name
    )


def hold(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def hungry(trial):
    """For each sample, its loop keeps far more than its workload describes."""
    plan = hb.check(trial, named("hungry"), 64, "shrink", PROBER)
    kept = [hold(10 * MIB) for _ in range(8 * plan.batch_size)]
    return len(kept)


def distil(trial):
    hb.check(trial, named("teacher", 2**17), 4096, "shrink", PROBER)
    hb.check(trial, named("student", 64), 8, prober=PROBER)
    if trial.number == 1:
        raise KeyError("a bug")
    return len(hold(5 * GIB if trial.number == 2 else MIB))


def large(trial):
    """Two do not fit side by side."""
    hb.check(trial, named("teacher", 2**17), 4096, "shrink", PROBER)
    time.sleep(1.5)
    return 0


PROBER = hb.Prober(isolation="inline")

if __name__ == "__main__":
    optuna.create_study(study_name="guarded").optimize(hb.guard(hungry), n_trials=3)
    optuna.create_study(study_name="bare").optimize(distil, n_trials=3, catch=Exception)
    optuna.create_study(study_name="packed").optimize(large, n_trials=2, n_jobs=2)
