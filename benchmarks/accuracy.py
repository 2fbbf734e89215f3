"""How safe, how full and how few attempts: each answer is trained for real, and judged by the oracle."""

import argparse
import statistics
import tempfile
import time

from rich.console import Console
from rich.table import Table

import hpo_batch as hb
from hpo_batch.units import parse_budget
from tests.oracle import training_peak
from tests.workloads.cpu import WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    table = Table("workload", "budget", "max_batch", "used", "attempts", "again", "miss s", "hit s")
    shares, counts = [], []
    for name in parser.parse_args().names or WORKLOADS:
        case = WORKLOADS[name]
        work = case.build()
        with tempfile.TemporaryDirectory() as folder:
            prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget=case.budget)
            started = time.perf_counter()
            limit = prober.probe(work)
            missed = time.perf_counter()
            again = prober.probe(work)
            times = f"{missed - started:.1f}", f"{time.perf_counter() - missed:.1f}"
        shares.append(training_peak(work, limit.max_batch) / parse_budget(case.budget).bytes_of(0))
        counts.append(len(limit.attempts))
        attempts = " ".join(map(str, limit.attempts))
        table.add_row(
            name,
            case.budget,
            str(limit.max_batch),
            f"{shares[-1]:.1%}",
            attempts,
            str(len(again.attempts)),
            *times,
        )
    Console(width=120).print(table)
    print(f"answers over the budget: {sum(share > 1 for share in shares)} of {len(shares)} (target 0)")
    print(f"share of the budget used: {min(shares):.1%} to {max(shares):.1%} (target at least 85% on each)")
    print(f"attempts: median {statistics.median(counts):g}, most {max(counts)} (targets 2 and 8)")


if __name__ == "__main__":
    main()
