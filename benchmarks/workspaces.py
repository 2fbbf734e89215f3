"""A probe's attempts on a null H100 whose cuDNN takes 0 to 6 times the workspaces that our rules say.

    python -m benchmarks.workspaces

Each answer then trains in a plain loop in a new process, capped at the budget. It exits with 1 if one does
not, or if a probe took more than three attempts. A recording counts as one.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from itertools import product

import hpo_batch as hb
from tests import null_gpu
from tests.gpu import truth
from tests.workloads.h100 import CASES

MOST_ATTEMPTS = 3
FACTORS = (0, 0.5, 1, 2, 4, 6)
NAMES = ("lstm", "small_cnn", "generator", "temporal_convolutions", "resnet50", "video_resnet")
BUDGETS = (4 * 2**30, 8 * 2**30)


def workload(name, validates):
    return replace(CASES[name], evaluate=CASES[name].loss if validates else None)


def probe(name, validates, budget):
    with tempfile.TemporaryDirectory() as folder:
        limit = hb.Prober(budget=budget, store=f"{folder}/store.db").probe(workload(name, validates))
    return limit.max_batch, limit.eval_batch, limit.attempts


def train(name, validates, budget, size, eval_size, last_share):
    return bool(truth.peak_within(workload(name, validates), size, budget, 3, eval_size, last_share))


def measure():
    """Prints one line of JSON for each probe."""
    warnings.simplefilter("ignore")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "tests.workloads.h100", "torchvision"])
    # A process keeps the kernels that cuDNN chose in an earlier training.
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, validates, budget in product(NAMES, (False, True), BUDGETS):
            size, eval_size, attempts = probe(name, validates, budget)
            runs = [(name, validates, budget, size, eval_size, share) for share in truth.LAST_SHARES]
            trains = all(pool.starmap(train, runs, chunksize=1))
            print(json.dumps([name, budget >> 30, validates, attempts, trains]), flush=True)


def main():
    counts, failures = Counter(), 0
    for factor in FACTORS:
        with tempfile.TemporaryDirectory() as folder:
            env = null_gpu.environment(folder, gpu="H100", conv_ws=factor, rnn_ws=factor)
            command = [sys.executable, "-m", __spec__.name, "--measure"]
            lines = subprocess.check_output(command, env=env, text=True).splitlines()
        for name, gib, validates, attempts, trains in map(json.loads, lines):
            counts[len(attempts)] += 1
            failures += not trains
            if len(attempts) > MOST_ATTEMPTS or not trains:
                case = f"{name}{' with validation' * validates} under {gib} GiB, workspaces times {factor}"
                print(f"{case}: attempts {attempts}{'' if trains else ', and out of memory'}", flush=True)
    print(
        f"Probes by their attempts: {dict(sorted(counts.items()))}. Answers that did not train: {failures}."
    )
    return bool(failures) or max(counts) > MOST_ATTEMPTS


if __name__ == "__main__":
    sys.exit(measure() if "--measure" in sys.argv else main())
