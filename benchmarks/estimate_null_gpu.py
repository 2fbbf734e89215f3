"""`hb.estimate` against the peaks of a plain loop on the null GPU, which is not a GPU.

python -m benchmarks.estimate_null_gpu [--gpu A100] [--budget 4GiB] [case ...]

Each workload is estimated once. Then the loop runs under the same cap at a tenth, a third and two thirds of
the estimate's `max_batch`, none of which the estimate traced, and at `max_batch` itself.
The null GPU's cuDNN takes no workspace for a convolution, so our guess of one is left out of the comparison,
and shown beside it. The null GPU's sizes for an LSTM are invented, and ours are reasoned.
"""

import argparse
import dataclasses
import gc
import statistics
import subprocess
import sys
import tempfile

import torch

import hpo_batch as hb
from benchmarks.cuda_workloads import CASES
from tests import null_gpu

SHARES = (1 / 10, 1 / 3, 2 / 3)
MOST_MEDIAN_ERROR = 0.01
MOST_ERROR = 0.10


def train(case, size):
    model = case.model().cuda()
    optimizer = case.optimizer(model.parameters())
    for _ in range(3):
        batch = [tensor.cuda() for tensor in case.data(size)]
        with torch.autocast("cuda", case.autocast, enabled=case.autocast is not None):
            loss = case.loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def real_peaks(case, size, cap_bytes):
    """The most bytes that are allocated and reserved, or None if the loop runs out of memory."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        train(case, size)
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def workload(case):
    """`train` lets the model's outputs go."""
    options = {"loss": case.loss, "optimizer": case.optimizer, "autocast": case.autocast}
    return hb.Workload(case.model, case.data, keeps_outputs=False, **options)


def without_workspaces(guess):
    return dataclasses.replace(
        guess, _prediction=dataclasses.replace(guess._prediction, optional=frozenset())
    )


def errors(guess, peaks):
    """Of allocated and of reserved bytes, at each size."""
    allocated = [guess.allocated_at(size) / real[0] - 1 for size, real in peaks.items()]
    return allocated, [guess.bytes_at(size) / real[1] - 1 for size, real in peaks.items()]


def summary(name, found):
    median, worst = statistics.median(map(abs, found)), max(found, key=abs)
    print(f"{name}: median error {median:.2%}, worst {worst:+.1%}, of {len(found)}.")
    return median <= MOST_MEDIAN_ERROR and abs(worst) <= MOST_ERROR


def compare(cases, gpu, budget):
    allocated, reserved, guessed, runs = [], [], [], 0
    print(f"{'workload':16}{'max_batch':>10}{'runs':>6}{'allocated':>24}{'reserved':>24}")
    for case in cases:
        guess = hb.estimate(workload(case), gpu, budget)
        sizes = [max(int(guess.max_batch * share), 2) for share in SHARES]
        peaks = {size: real_peaks(case, size, guess.budget_bytes) for size in sizes}
        ours = errors(without_workspaces(guess), peaks)
        does_run = real_peaks(case, guess.max_batch, guess.budget_bytes) is not None
        allocated += ours[0]
        reserved += ours[1]
        guessed += errors(guess, peaks)[1]
        runs += does_run
        figures = "".join(f"{error:+8.1%}" for error in (*ours[0], *ours[1]))
        print(f"{case.name:16}{guess.max_batch:10}{'yes' if does_run else 'no':>6}{figures}", flush=True)
    is_met = [summary("allocated_at", allocated), summary("bytes_at", reserved)]
    summary("bytes_at, with our guess of cuDNN's workspaces", guessed)
    print(f"max_batch ran on {runs} of {len(cases)}.")
    return all(is_met)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", choices=null_gpu.GPUS, default="A100")
    parser.add_argument("--budget", default="4GiB")
    parser.add_argument("cases", nargs="*", metavar="case", help=f"default: all of {', '.join(CASES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}. Choose among {', '.join(CASES)}.")
    if null_gpu.active():
        return not compare(
            [CASES[name] for name in arguments.cases or CASES], arguments.gpu, arguments.budget
        )
    if reason := null_gpu.missing():
        parser.error(f"the null GPU needs {reason}.")
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call(sys.orig_argv, env=null_gpu.environment(folder, arguments.gpu))


if __name__ == "__main__":
    sys.exit(main())
