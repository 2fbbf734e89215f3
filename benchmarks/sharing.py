"""How much sooner does a study end with eight workers on two GPUs than with one worker for each?

    python -m tests.null_gpu --count 2 --mib 24576,16384 python -m benchmarks.sharing [SECONDS_OF_TRAINING]

Trials allocate as a real loop does, and then sleep for their training time. So this shows the scheduling, and
not a GPU's throughput. Most trials are small, some fill a third of the larger GPU, and one in twenty asks for
more than it has. Both studies run the same points from an empty store. A third kills a worker in training.
"""

import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from functools import partial

import optuna
import torch
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from torch import nn

import hpo_batch as hb

TRIALS, WORKERS, TRAINING_S = 40, 8, 10
SIZES = [256] * 9 + [512] * 7 + [2048] * 3 + [16384]  # each sample takes 2 MiB


def data(size):
    return torch.zeros(size, 128, 4)


def loss(model, batch):
    return model(batch).square().mean()


def objective(trial, prober, seconds):
    size, width = trial.suggest_int("size", 1, SIZES[-1]), 1024
    model = nn.Sequential(
        nn.Linear(4, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 4)
    )
    asked = time.time()
    work = hb.Workload(model, data, loss=loss, optimizer=torch.optim.AdamW)
    plan = hb.check(trial, work, size, too_big="shrink", prober=prober)
    trial.set_user_attr("waited", time.time() - asked)
    trial.set_user_attr("place", [os.getpid(), str(plan.device), plan.batch_size])
    optimizer = torch.optim.AdamW(model.to(plan.device).parameters())
    for _ in range(3):
        value = loss(model, data(plan.batch_size).to(plan.device))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    time.sleep(seconds)
    return 0


def open_study(folder):
    storage = optuna.storages.JournalStorage(JournalFileBackend(f"{folder}/trials.log"))
    return optuna.create_study(storage=storage, study_name="sharing", load_if_exists=True)


def work(folder, device, seconds, left):
    prober, study = hb.Prober(store=f"{folder}/store.db", device=device), open_study(folder)
    run = hb.guard(partial(objective, prober=prober, seconds=seconds))
    while left.acquire(block=False):
        study.optimize(run, n_trials=1)


def run_study(devices, seconds, trials=TRIALS, kills=False):
    """The seconds from the workers' start to their end, and the trials."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        study, left = open_study(folder), fork.Semaphore(trials)
        sizes = (SIZES * trials)[:trials]
        for size in random.Random(0).sample(sizes, trials):
            study.enqueue_trial({"size": size})
        workers = [fork.Process(target=work, args=(folder, device, seconds, left)) for device in devices]
        started = time.time()
        for worker in workers:
            worker.start()
        while kills:
            time.sleep(0.5)
            training = [t for t in study.get_trials(states=[TrialState.RUNNING]) if "place" in t.user_attrs]
            if largest := [t for t in training if t.params["size"] == SIZES[-1]]:
                os.kill(largest[0].user_attrs["place"][0], signal.SIGKILL)
                kills = False
        for worker in workers:
            worker.join()
        return time.time() - started, study.trials


def describe(name, seconds, trials):
    done = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    ooms = sum(trial.user_attrs.get("hpo_batch:outcome") == "late_oom" for trial in trials)
    waits = [trial.user_attrs["waited"] for trial in done]
    lowered = [t.user_attrs["place"][1:] for t in done if t.user_attrs["place"][2] < t.params["size"]]
    print(
        f"{name}: {seconds:.0f} s, {len(done)} of {len(trials)} trained, {ooms} OOMs, check took a median of "
        f"{statistics.median(waits):.1f} s and at most {max(waits):.1f} s, lowered: {lowered}",
        flush=True,
    )


def main(seconds):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    shared = run_study(["auto"] * WORKERS, seconds)
    describe(f"{WORKERS} workers", *shared)
    alone = run_study(["cuda:0", "cuda:1"], seconds)
    describe("one for each GPU", *alone)
    print(f"{alone[0] / shared[0]:.2f} times as fast")
    describe("one killed", *run_study(["auto"] * WORKERS, seconds, len(SIZES), kills=True))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else TRAINING_S)
