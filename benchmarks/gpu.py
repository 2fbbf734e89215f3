"""Hold the probe and the estimate to real training on the first GPU.

With no GPU, `python -m tests.null_gpu python -m benchmarks.gpu` shows the memory, and judges no time.
"""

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
from benchmarks.finders import lightning_binary_search
from hpo_batch.memory.gpus import likely_context_bytes
from hpo_batch.units import GIB, MIB, format_bytes
from tests import null_gpu
from tests.gpu import recording, truth
from tests.workloads.full_size import CASES

BUDGETS, SMALL_BUDGETS = (8 * GIB, 24 * GIB), (512 * MIB,)
STEPS = 100
ON_THE_WHOLE_GPU = ("vit_bf16", "bert_bf16")
RACED = ("resnet50", "gpt2")
TRACED = ("resnet50", "gpt2_bf16", "lstm")
SECONDS_FOR_A_RUN = 45  # none is started with less left


@dataclass
class Run:
    case: str
    is_small: bool
    budget_bytes: int | None  # None is the whole GPU
    size: int
    eval_size: int
    attempts: int  # to find the training size
    limit: int  # 0 if training with validation ran out of memory
    peak_bytes: int | None  # of training alone, which is what the estimate predicts
    estimated_bytes: int
    held_bytes: int
    miss_ratio: float | None = None
    hit_ratio: float | None = None

    HEADING = f"{'case':24}{'budget':>10} max_batch eval_batch   limit  share attempts estimate"

    def __str__(self):
        budget = format_bytes(self.budget_bytes) if self.budget_bytes else "whole"
        share = f"{self.size / self.limit:.2f}" if self.limit else "OOM"
        error = f"{self.estimated_bytes / self.peak_bytes - 1:+.1%}" if self.peak_bytes else "OOM"
        race = f"  miss {self.miss_ratio:.1f}x, hit {self.hit_ratio:.1f}x" if self.miss_ratio else ""
        return (
            f"{self.case:24}{budget:>10}{self.size:10}{self.eval_size:11}{self.limit:8}{share:>7}"
            f"{self.attempts:9}{error:>9}{race}"
        )


def run(name, is_small, budget_bytes, is_raced):
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = CASES[name].cudnn_benchmark
    work, training = CASES[name].with_validation(is_small), CASES[name].training(is_small)
    free_before = truth.free_bytes()
    with tempfile.TemporaryDirectory() as folder:
        # Lightning's search sizes the training alone, so that is what is counted and timed.
        prober = hb.Prober(store=f"{folder}/training.db", device="cuda", budget=budget_bytes)
        alone, miss_s = timed(prober.probe, training)
        hit_s = timed(prober.probe, training)[1] if is_raced else None
        found = hb.Prober(store=f"{folder}/both.db", device="cuda", budget=budget_bytes).probe(work)
    held_bytes = max(free_before - torch.cuda.mem_get_info()[0], 0)
    size, eval_size = max(found.max_batch, 1), max(found.eval_batch, 1)
    trains = truth.peak_within(work, size, budget_bytes, STEPS, eval_size)
    gpu_name = torch.cuda.get_device_name()
    result = Run(
        name,
        is_small,
        budget_bytes,
        size,
        eval_size,
        attempts=len(alone.attempts),
        limit=truth.true_limit(work, size, budget_bytes, eval_size) if trains else 0,
        peak_bytes=truth.peak_within(training, size, budget_bytes),
        estimated_bytes=recording.estimated_bytes(training, size, budget_bytes or free_before, gpu_name),
        held_bytes=held_bytes,
    )
    if is_raced:
        with truth.capped(budget_bytes):
            rival_s = lightning_binary_search(training, None, "cuda").seconds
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


def allocator_traces(result):
    """With room to spare, at the limit, where the cache is released, and beyond it."""
    work, limit = CASES[result.case].training(result.is_small), result.limit or result.size
    return [
        {"case": f"{result.case} at {size}"} | recording.allocator_trace(work, size, result.budget_bytes)
        for size in (max(limit // 2, 2), max(limit, 2), limit * 3 // 2 + 2)
    ]


def verdicts(runs, traces, costs):
    """Each target with its figure, and whether it is met: None where only a real GPU can tell."""
    is_real = not null_gpu.active()
    shares = [one.size / one.limit for one in runs if one.limit]
    yield f"OOMs in {STEPS} steps with validation", len(runs) - len(shares), "0", len(runs) == len(shares)
    least, share = min(shares, default=0), statistics.median(shares or [0])
    yield "max_batch over the true limit, least", f"{least:.2f}", "0.85", least >= 0.85
    yield "max_batch over the true limit, median", f"{share:.2f}", "0.92", share >= 0.92
    attempts = statistics.median(one.attempts for one in runs)
    yield "real attempts, median", f"{attempts:g}", "2", attempts <= 2
    for what, target in (("miss", 3), ("hit", 20)):
        if ratios := [getattr(one, f"{what}_ratio") for one in runs if one.miss_ratio]:
            is_met = min(ratios) >= target if is_real else None
            yield f"a {what} beside Lightning, least", f"{min(ratios):.1f}x", f"{target}x", is_met
    same = sum(map(recording.is_modelled, traces))
    yield "traces with the model's peak and OOM", same, len(traces), same == len(traces) if traces else None
    errors = [abs(one.estimated_bytes / one.peak_bytes - 1) for one in runs if one.peak_bytes]
    error = statistics.median(errors or [1])
    yield "error of the estimate, median", f"{error:.1%}", "5%", error <= 0.05
    held = max(one.held_bytes for one in runs)
    yield "memory held after a probe", format_bytes(held), "0", not held
    context, allowed = costs["context_bytes"], likely_context_bytes(torch.cuda.get_device_capability())
    is_met = context <= allowed if is_real else None
    yield "a context after real steps", format_bytes(context), format_bytes(allowed), is_met


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--small", action="store_true", help="small models, under one small budget")
    parser.add_argument("--record", type=Path, metavar="DIR", help="save what the GPU did, for CI to replay")
    parser.add_argument("--minutes", type=float, default=8, help="leave out the runs that would end later")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no case is called {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if arguments.record and null_gpu.active():
        parser.error("--record needs a real GPU, and this is the null GPU.")
    if not torch.cuda.is_available():
        parser.error("there is no GPU. For the null GPU: python -m tests.null_gpu python -m benchmarks.gpu")
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    deadline, names = time.monotonic() + 60 * arguments.minutes, arguments.names or list(CASES)
    gpu = recording.gpu_replies()
    print("{name}, driver {driver}, torch {torch}, CUDA {cuda}, cuDNN {cudnn}".format(**gpu))
    if null_gpu.active():
        print("This is the null GPU, not a real one: times mean nothing, and contexts are constants.")
    measured = recording.costs_and_failures()
    for name, value in measured["costs"].items():
        print(f"{name:28}{format_bytes(value) if name.endswith('bytes') else f'{value:.2f}':>10}")

    budgets = SMALL_BUDGETS if arguments.small else BUDGETS
    plan = [(name, budget) for budget in budgets if budget < gpu["free_bytes"] - GIB for name in names]
    if not arguments.small:
        plan += [(name, None) for name in names if name in ON_THE_WHOLE_GPU]
    if not plan:
        sys.exit("The GPU has too little free memory for these cases.")
    # The first probe in a process starts the fork server. Lightning's import is not timed either.
    with tempfile.TemporaryDirectory() as folder:
        hb.Prober(store=f"{folder}/store.db", device="cuda").probe(CASES["gpt2"].training(True), up_to=2)

    print(f"\n{Run.HEADING}")
    runs, traces = [], []
    for name, budget in plan:
        if runs and time.monotonic() > deadline - SECONDS_FOR_A_RUN:
            break
        is_first = budget == budgets[0]
        runs.append(run_in_its_environment(name, arguments.small, budget, is_first and name in RACED))
        print(runs[-1], flush=True)
        if is_first and name in TRACED:
            traces += allocator_traces(runs[-1])

    rows = list(verdicts(runs, traces, measured["costs"]))
    rows.append(("runs done in time", len(runs), len(plan), len(runs) == len(plan)))
    print()
    for what, figure, target, is_met in rows:
        verdict = {True: "met", False: "MISSED", None: "not judged"}[is_met]
        print(f"{what:40}{figure:>10}  target {target!s:11}{verdict}")
    if arguments.record:
        peaks = [asdict(one) for one in runs if one.peak_bytes and one.budget_bytes == budgets[0]]
        found = {"gpu": gpu, "traces": traces, "peaks": peaks} | measured
        print(f"Recorded in {recording.save(found, arguments.record)}")
    return any(row[-1] is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
