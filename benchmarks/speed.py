"""A miss and a hit, beside Lightning's binary search with the same limit, in one run."""

import argparse
import tempfile
import time
from functools import partial
from statistics import median

from rich.console import Console
from rich.table import Table

import hpo_batch as hb
from benchmarks import finders, workloads

# A binary search takes more rounds the larger the limit is, so each model is run with two kinds of limit.
CASES = {
    "resnet18-64px": workloads.Case(partial(workloads.resnet18, side=64), "1GiB"),
    "gpt2-4-layers": workloads.Case(partial(workloads.gpt2, layers=4, width=256, length=16), "2GiB"),
    "resnet18-224px": workloads.Case(partial(workloads.resnet18, side=224), "1GiB"),
    "gpt2-12-layers": workloads.Case(partial(workloads.gpt2, layers=12, width=768, length=64), "3GiB"),
}


def timed(call, *arguments):
    started = time.perf_counter()
    return call(*arguments), time.perf_counter() - started


def race(case):
    """One round: the miss and the hit, each with its seconds, and Lightning's tally."""
    work = case.build()
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget=case.budget)
        miss, hit = timed(prober.probe, work), timed(prober.probe, work)
    return miss, hit, finders.lightning_binary_search(work, miss[0].max_batch)


def rows_for(case, rounds):
    misses, hits, rivals = zip(*(race(case) for _ in range(rounds)), strict=True)
    for finder, results in (("hpo-batch, miss", misses), ("hpo-batch, hit", hits)):
        limits, seconds = zip(*results, strict=True)
        limit = max(limits, key=lambda limit: len(limit.attempts))
        ooms = sum(size > limit.max_batch for size in limit.attempts)
        ratios = [rival.seconds / ours for rival, ours in zip(rivals, seconds, strict=True)]
        spread = f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        steps = finders.STEPS_FOR_A_SIZE * len(limit.attempts)
        yield finder, limit.max_batch, steps, ooms, f"{median(seconds):.1f}", spread
    for finder, tally, seconds in (
        ("Lightning", rivals[0], f"{median(rival.seconds for rival in rivals):.1f}"),
        ("Accelerate", finders.accelerate_counts(limit.max_batch), ""),
        ("toma", finders.toma_counts(limit.max_batch), ""),
    ):
        yield finder, tally.answer, tally.steps, tally.ooms, seconds, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument(
        "--rounds", type=int, default=3, help="a shared host's speed drifts, so medians count"
    )
    options = parser.parse_args()
    table = Table(
        "workload", "finder", "answer", "real steps", "OOMs", "seconds", "Lightning's time over ours"
    )
    # The helper starts once in a process, as Lightning is imported once. Neither is in the ratios.
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget="1GiB")
        _, seconds = timed(prober.probe, workloads.gpt2(layers=1, width=64, length=2), 2)
    print(f"a first, tiny probe, which starts the helper and imports transformers there: {seconds:.1f} s")
    for name in options.names or CASES:
        for row in rows_for(CASES[name], options.rounds):
            table.add_row(name, *map(str, row))
    Console(width=120).print(table)
    print("targets: a miss at least 3 times as fast, a hit at least 20 times")


if __name__ == "__main__":
    main()
