"""Does each whole script stay within the budget over two epochs, and how much of it does it use?

    python -m benchmarks.scripts [NAME...]
    python -m tests.null_gpu --mib 4096 python -m benchmarks.scripts [NAME...]

On the CPU, the profiler measures the script from its first line to its last. On a GPU, the script trains
under a cap of the budget, and the allocator gives its peak. Each script then asks again, to show a cache hit.
It needs the `benchmarks` extra.
"""

import contextlib
import gc
import io
import os
import sys
import tempfile
import traceback
import warnings

import optuna  # noqa: F401  (it keeps its ImportErrors, and so the locals of a function that imports it)
import torch

import hpo_batch as hb
from benchmarks.cuda_loops import clear_gpu
from benchmarks.scripts import (  # noqa: F401  (each module registers its scripts)
    SAMPLES,
    SCRIPTS,
    VALIDATION_SAMPLES,
    hugging_face,
    libraries,
    plain,
    with_pyg,
    with_skorch,
)
from hpo_batch.errors import HpoBatchWarning
from tests import null_gpu
from tests.oracle import peak_of

BUDGET_BYTES = {"cpu": 16 * 2**20, "cuda": 512 * 2**20}
LEAST_SHARE = 0.8


def run_on_cpu(script):
    """The plan, and the peak bytes."""
    plans = []
    peak_bytes = peak_of(lambda: plans.extend(script))
    return plans[0], peak_bytes


def run_on_gpu(script):
    """The plan, and the peak reserved bytes: infinite if the script ran out of memory under the cap."""
    if held_bytes := torch.cuda.memory_reserved():
        raise RuntimeError(f"An earlier script still holds {held_bytes:,} bytes. Run this one alone.")
    plan = next(script)
    torch.cuda.set_per_process_memory_fraction(BUDGET_BYTES["cuda"] / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    try:
        next(script, None)
        return plan, torch.cuda.max_memory_reserved()
    except torch.OutOfMemoryError:
        return plan, float("inf")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def judge(name, device):
    """The share of the budget that the script used, and its row of the table."""
    function, make_samples = SCRIPTS[name]
    run, clear = (run_on_gpu, clear_gpu) if device.type == "cuda" else (run_on_cpu, gc.collect)
    torch.manual_seed(0)
    data = make_samples(SAMPLES), make_samples(VALIDATION_SAMPLES)
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        warnings.simplefilter("always", HpoBatchWarning)
        clear()
        plan, peak_bytes = run(function(*data, device))
        clear()
        again = next(function(*data, device))
    share = peak_bytes / BUDGET_BYTES[device.type]
    row = (
        f"{name:20} {plan.batch_size:5} {plan.eval_batch_size or '-':>5} {share:6.1%} "
        f"{len(plan.limit.attempts):8} {'miss' if again.limit.attempts else 'hit':>5}"
    )
    ours = dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, HpoBatchWarning))
    return share, "\n    warning: ".join([row, *ours])


def main(names):
    if unknown := set(names) - SCRIPTS.keys():
        sys.exit(f"There is no script {min(unknown)!r}. There are: {', '.join(SCRIPTS)}.")
    device = hb.Prober().device
    os.environ |= {"HPO_BATCH_BUDGET": str(BUDGET_BYTES[device.type]), "HPO_BATCH_STORE": "store.db"}
    print("On the null GPU, which is not a GPU." if null_gpu.active() else f"On {device}.")
    print(f"{'script':20} {'batch':>5} {'eval':>5} {'used':>6} {'attempts':>8} {'again':>5}")
    names, shares = names or list(SCRIPTS), []
    for name in names:
        try:
            share, row = judge(name, device)
            shares.append(share)
        except Exception:
            row = f"{name:20} did not run:\n{traceback.format_exc(limit=-6)}"
        print(row, flush=True)
    over, under = sum(share > 1 for share in shares), sum(share < LEAST_SHARE for share in shares)
    print(f"{len(shares)} of {len(names)} ran: {over} over the budget, {under} under {LEAST_SHARE:.0%} of it")
    return int(over > 0 or len(shares) < len(names))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):  # for the store, logs and checkpoints
        status = main(sys.argv[1:])
    sys.exit(status)
