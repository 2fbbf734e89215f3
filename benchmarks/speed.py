"""A miss and a hit, beside Lightning's binary search with the same limit, in one run."""

import argparse
import tempfile
import time
from functools import partial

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}")
    table = Table(
        "workload", "finder", "answer", "real steps", "OOMs", "seconds", "Lightning's time over ours"
    )
    names = parser.parse_args().names or CASES
    # The helper starts once in a process, as Lightning is imported once. Neither is in the ratios.
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget="1GiB")
        _, seconds = timed(prober.probe, workloads.gpt2(layers=1, width=64, length=2), 2)
    print(f"a first, tiny probe, which starts the helper and imports transformers there: {seconds:.1f} s")
    for name in names:
        work = CASES[name].build()
        with tempfile.TemporaryDirectory() as folder:
            prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget=CASES[name].budget)
            miss, miss_seconds = timed(prober.probe, work)
            hit, hit_seconds = timed(prober.probe, work)
        rival = finders.lightning_binary_search(work, miss.max_batch)
        for finder, limit, seconds in (
            ("hpo-batch, miss", miss, miss_seconds),
            ("hpo-batch, hit", hit, hit_seconds),
        ):
            ooms = sum(size > limit.max_batch for size in limit.attempts)
            counts = limit.max_batch, finders.STEPS_FOR_A_SIZE * len(limit.attempts), ooms
            table.add_row(name, finder, *map(str, counts), f"{seconds:.1f}", f"{rival.seconds / seconds:.1f}")
        for finder, tally in (
            ("Lightning", rival),
            ("Accelerate", finders.accelerate_counts(miss.max_batch)),
            ("toma", finders.toma_counts(miss.max_batch)),
        ):
            seconds = f"{tally.seconds:.1f}" if tally.seconds else ""
            table.add_row(name, finder, str(tally.answer), str(tally.steps), str(tally.ooms), seconds, "")
    Console(width=120).print(table)
    print("targets: a miss at least 3 times as fast, a hit at least 20 times")


if __name__ == "__main__":
    main()
