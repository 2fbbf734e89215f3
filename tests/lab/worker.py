"""A small real study, for a test's own process or as a program: ``python -m tests.lab.worker OPTIONS``."""

import argparse
import json
import os
import time
import warnings
from functools import partial
from pathlib import Path

import optuna
import torch
import torch._dynamo  # every optimizer imports it: once, for all forks
from torch import nn
from torch._subclasses import FakeTensor

import hpo_batch as hb
from tests import fork_server
from tests.sandbox.escape import really_write
from tests.store.processes import FORK, finish, spawn

WIDTHS = (256, 512)
BUDGET = "2MiB"


def loss(model, batch, stall=None):
    if stall and not isinstance(batch, FakeTensor):
        really_write(stall)
        while stall.exists():
            time.sleep(0.05)
    return model(batch).square().mean()


def objective(trial, store, stall):
    width = trial.suggest_categorical("width", WIDTHS)
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = partial(torch.ones, device="cpu")
    work = hb.Workload(
        model, lambda size: samples(size, 8), loss=partial(loss, stall=stall), optimizer=optimizer
    )
    plan = hb.check(trial, work, 4096, too_big="shrink", prober=hb.Prober(store=store, budget=BUDGET))
    trial.set_user_attr("result", [width, plan.batch_size, bool(plan.limit.attempts)])
    value = plan.backward(model, samples(plan.batch_size, 8))
    optimizer.step()
    return float(value)


def run_study(store=None, widths=WIDTHS * 2, *, storage=None, stall=None, callbacks=()):
    """Each trial's width, batch size and whether it probed, and then the text of each warning of ours."""
    # Before Optuna 4.5, logging the best trial fails on psycopg.
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(storage=storage, study_name=f"worker-{os.getpid()}")
    for width in widths:
        study.enqueue_trial({"width": width})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        study.optimize(partial(objective, store=store, stall=stall), len(widths), callbacks=callbacks)
    assert all(trial.state == optuna.trial.TrialState.COMPLETE for trial in study.trials)
    ours = [str(warning.message) for warning in caught if warning.category.__module__.startswith("hpo_batch")]
    return [trial.user_attrs["result"] for trial in study.trials], ours


def report(args, gate, server=None):
    if server:
        fork_server.borrow(server)
    gate.wait()
    widths = WIDTHS[:1] if args.stall else WIDTHS
    os.write(1, f"{json.dumps(run_study(None, widths, storage=args.storage, stall=args.stall))}\n".encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--storage", help="Optuna's")
    parser.add_argument("--stall", type=Path, help="real steps make this file, and wait until it is gone")
    args = parser.parse_args()
    hb.check, hb.Prober, hb.Workload  # noqa: B018 (loaded once, for all forks)
    gate = FORK.Barrier(args.workers)
    if args.workers == 1:
        report(args, gate)
    else:
        server = fork_server.start()
        finish(*[spawn(report, args, gate, server) for _ in range(args.workers)])
