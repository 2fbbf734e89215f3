"""What a study pays again and again, or once: hits on large models, scans, and the fork server's start."""

import multiprocessing
import tempfile
import time
from statistics import median

import optuna
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import hpo_batch as hb
from benchmarks.clock import timed
from benchmarks.workloads import ADAMW, classifier, labelled, mlp

ROUNDS, SAMPLES, TRIALS, SET_UP_S = 5, 10_000, 5, 15
READS = []


def new_prober(folder):
    return hb.Prober(store=f"{folder}/store.db", device="cpu", budget="1GiB")


def six_steps(work):
    """A hit must run the user's step three times at each of two sizes. Here with no tracer."""
    optimizer = work.optimizer(work.model.parameters())
    for _ in range(6):
        optimizer.zero_grad()
        work.loss(work.model, work.data(2)).backward()
        optimizer.step()


def hits_on_more_tensors(folder):
    prober = new_prober(folder)
    works = [classifier(mlp(*[16] * (tensors // 2 + 1)), labelled(16)) for tensors in (160, 1600)]
    for work in works:
        prober.probe(work, 32)
    for name, call in (("a hit", lambda work: prober.probe(work, 32)), ("six bare steps", six_steps)):
        rounds = [[timed(call, work) for work in works] for _ in range(ROUNDS)]
        small, large = (median(each.cpu_seconds for each in runs) for runs in zip(*rounds, strict=True))
        print(
            f"{name} on 160 and 1,600 tensors: {small:.2f} and {large:.2f} CPU s, {large / small:.1f} times"
        )
    print("  target for a hit: at most 5 times")


class Texts(Dataset):
    def __init__(self, longest):
        self.lengths = [longest if index == SAMPLES // 3 else 1 + index % 20 for index in range(SAMPLES)]

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        READS.append(index)
        return torch.ones(self.lengths[index], 4)


def samples_read_again(folder):
    prober, counts = new_prober(folder), []

    def objective(trial):
        READS.clear()
        texts = Texts(longest=20 if trial.number < TRIALS else 200)
        loader = DataLoader(texts, shuffle=True, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
        model = mlp(4, trial.suggest_int("width", 8, 64), 1)
        work = hb.Workload(model, loader, loss=lambda model, batch: model(batch).mean(), optimizer=ADAMW)
        plan = hb.check(trial, work, 16, prober=prober)
        counts.append(len(READS))
        return plan.limit.peak_bytes

    optuna.create_study().optimize(objective, n_trials=TRIALS + 1)
    first, *later, changed = (count / SAMPLES for count in counts)
    print(f"samples read: {first:.1%} at first, and at most {max(later):.2%} in later trials (target 2%)")
    print(f"  with one longer sample: {changed:.1%}")


def first_probe(set_up_s):
    """As in a new script. Only a main process starts the fork server early."""
    multiprocessing.current_process().name = "MainProcess"
    with tempfile.TemporaryDirectory() as folder:
        prober = new_prober(folder)
        time.sleep(set_up_s)
        return timed(prober.probe, classifier(mlp(16, 16), labelled(16)), 32).seconds


def start_beside_the_set_up():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        at_once, later = (pool.apply(first_probe, [seconds]) for seconds in (0, SET_UP_S))
    print(f"a first probe: {at_once:.1f} s at once, and {later:.1f} s after {SET_UP_S} s of other set-up")


def main():
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        samples_read_again(folder)
        hits_on_more_tensors(folder)
    start_beside_the_set_up()


if __name__ == "__main__":
    main()
