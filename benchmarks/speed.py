"""A miss and a hit, beside Lightning's binary search with the same limit, in one run.

The floor is the two real updates at the limit without which no size is called safe, in a plain loop.
"""

import argparse
import copy
import tempfile
from functools import partial
from statistics import median

import torch

import hpo_batch as hb
from benchmarks import finders
from benchmarks.clock import timed
from tests.workloads import cpu

# A binary search takes more rounds the larger the limit is, so each model is run with two kinds of limit.
CASES = {
    "resnet18-64px-512MiB": cpu.Case(partial(cpu.resnet18, side=64), "512MiB"),
    "resnet18-64px": cpu.Case(partial(cpu.resnet18, side=64), "1GiB"),
    "gpt2-4-layers": cpu.Case(partial(cpu.gpt2, layers=4, width=256, length=16), "2GiB"),
    "resnet18-224px": cpu.Case(partial(cpu.resnet18, side=224), "1GiB"),
    "gpt2-12-layers": cpu.Case(partial(cpu.gpt2, layers=12, width=768, length=64), "3GiB"),
}


def two_updates(work, model, size):
    optimizer, batch = work.optimizer(model.parameters()), work.data(size)
    for _ in range(2):
        optimizer.zero_grad()
        work.loss(model, batch).backward()
        optimizer.step()


def race(case):
    """One round, with a hit on either side of Lightning's search."""
    work = case.build()
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget=case.budget)
        miss, hit = timed(prober.probe, work), timed(prober.probe, work)
        size = miss.result.max_batch
        rival = finders.lightning_binary_search(work, size)
        hits = [hit, timed(prober.probe, work), timed(prober.probe, work)]
    assert not any(hit.result.attempts for hit in hits)
    floor = timed(two_updates, work, copy.deepcopy(work.model).train(), size)
    return rival, {"miss": [miss], "floor": [floor], "hit": hits}


def report(name, rounds):
    rivals, limit = [rival for rival, _ in rounds], rounds[0][1]["miss"][0].result
    seconds = median(rival.seconds for rival in rivals)
    print(f"{name}: limit {limit.max_batch}, attempts at {limit.attempts}; Lightning {seconds:.1f} s")
    for kind in ("miss", "floor", "hit"):
        pairs = [(rival, ours) for rival, runs in rounds for ours in runs[kind]]
        by_clock = median(rival.seconds / ours.seconds for rival, ours in pairs)
        by_cpu = median(rival.cpu_seconds / ours.cpu_seconds for rival, ours in pairs)
        seconds = median(ours.seconds for _, ours in pairs)
        print(f"  {kind:5} {seconds:5.2f} s, {by_clock:5.1f} times as fast ({by_cpu:.1f} by CPU time)")
    for finder, tally in (
        ("Lightning", rivals[0]),
        ("Accelerate", finders.accelerate_counts(limit.max_batch)),
        ("toma", finders.toma_counts(limit.max_batch)),
    ):
        print(
            f"  {finder} answers {tally.answer} after {tally.steps} steps and {tally.ooms} OOMs", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument(
        "--rounds", type=int, default=3, help="a shared host's speed drifts, so medians count"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    # The fork server starts once in a process, as Lightning is imported once. Neither is in the ratios.
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget="1GiB")
        for work in (cpu.gpt2(layers=1, width=64, length=2), cpu.resnet18(side=8)):
            prober.probe(work, 2)
    for name in options.names or CASES:
        report(name, [race(CASES[name]) for _ in range(options.rounds)])
    print("targets: a miss 4 times as fast on the first and 3 times on the others, a hit 50 times")


if __name__ == "__main__":
    main()
