"""Hold the probe and the estimate to real training on a card. `--device cpu` runs the same logic, small."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest import mock

import torch

import hpo_batch as hb
from benchmarks.card_workloads import CASES
from benchmarks.finders import lightning_binary_search
from hpo_batch.units import GIB, MIB, format_bytes
from tests.gpu import recording, truth

BUDGETS = {"cuda": (8 * GIB, 24 * GIB), "cpu": (16 * MIB, 48 * MIB)}
STEPS = {"cuda": 100, "cpu": 4}
ON_THE_WHOLE_CARD = ("vit_bf16", "bert_bf16")
RACED = ("resnet50", "gpt2")
TRACED = ("resnet50", "gpt2_bf16", "lstm")
SECONDS_FOR_A_RUN = 45  # none is started with less left


@dataclass
class Run:
    case: str
    budget_bytes: int | None  # None is the whole card
    size: int
    attempts: int
    peak_bytes: int | None  # None if training ran out of memory
    limit: int
    estimated_bytes: int
    held_bytes: int
    miss_ratio: float | None = None
    hit_ratio: float | None = None

    def __str__(self):
        budget = format_bytes(self.budget_bytes) if self.budget_bytes else "whole"
        error = f"{self.estimated_bytes / self.peak_bytes - 1:+.1%}" if self.peak_bytes else "OOM"
        race = f"  miss {self.miss_ratio:.1f}x, hit {self.hit_ratio:.1f}x" if self.miss_ratio else ""
        return (
            f"{self.case:24}{budget:>9}{self.size:10}{self.limit:8}{self.size / max(self.limit, 1):7.2f}"
            f"{self.attempts:9}{error:>9}{race}"
        )


def run(name, budget_bytes, device, is_raced):
    kind = torch.device(device).type
    torch.set_float32_matmul_precision("high" if kind == "cuda" else "highest")
    torch.backends.cudnn.benchmark = CASES[name].cudnn_benchmark
    work = CASES[name].build(kind == "cpu")
    free_before = truth.free_on_card(device) if kind == "cuda" else 0
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device=device, budget=budget_bytes)
        found, miss_s = timed(prober.probe, work)
        hit_s = timed(prober.probe, work)[1] if is_raced else None
    held_bytes = max(free_before - torch.cuda.mem_get_info(device)[0], 0) if kind == "cuda" else 0
    size = max(found.max_batch, 1)
    peak_bytes = truth.peak_within(work, size, budget_bytes, device, STEPS[kind])
    limit = truth.true_limit(work, size, budget_bytes, device) if peak_bytes else 0
    guess = hb.estimate(work, budget=budget_bytes or free_before, up_to=size)
    result = Run(
        name, budget_bytes, size, len(found.attempts), peak_bytes, limit, guess.bytes_at(size), held_bytes
    )
    if is_raced:
        with truth.capped(device, budget_bytes):
            rival_s = lightning_binary_search(work, limit if kind == "cpu" else None, kind).seconds
        result.miss_ratio, result.hit_ratio = rival_s / miss_s, rival_s / hit_s
    return result


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def run_in_its_environment(name, *arguments):
    if not CASES[name].environ:
        return run(name, *arguments)
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, CASES[name].environ), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(run, name, *arguments).result()


def allocator_traces(result, device):
    """With room to spare, at the limit, where the cache is released, and beyond it."""
    work = CASES[result.case].build(False)
    return [
        {"case": f"{result.case} at {size}"}
        | recording.allocator_trace(work, size, result.budget_bytes, device)
        for size in (max(result.limit // 2, 2), max(result.limit, 2), result.limit * 5 // 4 + 2)
    ]


def verdicts(runs, traces, is_card):
    """Each target with its figure, and whether it is met: None where it needs a card."""
    trained = [one for one in runs if one.peak_bytes]
    shares = [one.size / one.limit for one in trained] or [0]
    yield "OOMs in training at max_batch", len(runs) - len(trained), "0", len(runs) == len(trained)
    yield "max_batch over the true limit, least", f"{min(shares):.2f}", "0.85", min(shares) >= 0.85
    share, attempts = statistics.median(shares), statistics.median(one.attempts for one in runs)
    yield "max_batch over the true limit, median", f"{share:.2f}", "0.92", share >= 0.92
    yield "real attempts, median", f"{attempts:g}", "2", attempts <= 2
    for what, target in (("miss", 3), ("hit", 20)):
        if ratios := [getattr(one, f"{what}_ratio") for one in runs if one.miss_ratio]:
            is_met = min(ratios) >= target if is_card else None
            yield f"a {what} beside Lightning, least", f"{min(ratios):.1f}x", f"{target}x", is_met
    same = sum(map(recording.is_modelled, traces))
    yield "traces with the model's peak and OOM", same, len(traces), same == len(traces) if traces else None
    error = statistics.median([abs(one.estimated_bytes / one.peak_bytes - 1) for one in trained] or [1])
    yield "error of the estimate, median", f"{error:.1%}", "5%", error <= 0.05 if is_card else None
    held = max(one.held_bytes for one in runs)
    yield "memory held after a probe", format_bytes(held), "0", not held if is_card else None


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cuda is the first visible card"
    )
    parser.add_argument("--record", type=Path, metavar="DIR", help="save what the card did, for CI to replay")
    parser.add_argument("--minutes", type=float, default=8, help="leave out the runs that would end later")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no case is called {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA card. --device cpu runs the logic, and proves nothing of a card.")
    if arguments.record and arguments.device == "cpu":
        parser.error("--record needs a card: a recording holds only what a real one did.")
    return arguments


def main():
    arguments = parse_arguments()
    deadline, is_card = time.monotonic() + 60 * arguments.minutes, arguments.device == "cuda"
    device, names = "cuda:0" if is_card else "cpu", arguments.names or list(CASES)
    small, large = BUDGETS[arguments.device]
    plan = [(name, budget) for budget in (small, large) for name in names]
    if is_card:
        card = recording.card_replies(device)
        print("{name}, driver {driver}, torch {torch}, CUDA {cuda}, cuDNN {cudnn}".format(**card))
        plan = [(name, budget) for name, budget in plan if budget < card["free_bytes"] - GIB]
        plan += [(name, None) for name in names if name in ON_THE_WHOLE_CARD]
    else:
        print("On the CPU: this checks the logic. The estimates are for a card, and so do not compare.")
    failures = recording.real_failures(device) if arguments.record else []
    # The first probe in a process starts the helper, as Lightning's import is not timed either.
    with tempfile.TemporaryDirectory() as folder:
        hb.Prober(store=f"{folder}/store.db", device=device).probe(CASES["gpt2"].build(True), up_to=2)
    print(f"{'case':24}{'budget':>9}{'max_batch':>10}{'limit':>8}{'share':>7}{'attempts':>9}{'estimate':>9}")
    runs, traces = [], []
    for name, budget in plan:
        if runs and time.monotonic() > deadline - SECONDS_FOR_A_RUN:
            break
        runs.append(run_in_its_environment(name, budget, device, name in RACED and budget == small))
        print(runs[-1], flush=True)
        if is_card and name in TRACED and budget == small:
            traces += allocator_traces(runs[-1], device)
    if not runs:
        sys.exit("The card has too little free memory for these cases.")
    rows = [
        *verdicts(runs, traces, is_card),
        ("runs done in time", len(runs), len(plan), len(runs) == len(plan)),
    ]
    print()
    for what, figure, target, is_met in rows:
        verdict = {True: "met", False: "MISSED", None: "not judged"}[is_met]
        print(f"{what:40}{figure:>8}  target {target!s:6}{verdict}")
    if arguments.record:
        peaks = [asdict(one) for one in runs if one.peak_bytes and one.budget_bytes == runs[0].budget_bytes]
        found = {"card": card, "traces": traces, "failures": failures, "peaks": peaks}
        print(f"Recorded in {recording.save(found, arguments.record)}")
    return any(row[-1] is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
