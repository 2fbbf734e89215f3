"""Compare the probe's one process with real ranks: `python -m benchmarks.ranks [MODEL...]`.

On the CPU, two gloo ranks on loopback train at the probe's answer, and the larger rank's peak is the truth.
On the null GPU, two gloo ranks, each on its own GPU, train there under the budget as their cap.
"""

import sys
import tempfile
from contextlib import closing
from functools import partial
from itertools import product

import torch

import hpo_batch as hb
from hpo_batch.units import MIB
from tests.gpu import truth
from tests.parallel import workloads
from tests.parallel.ranks import RealRanks

CPU_BUDGET, GPU_BUDGET = 24 * MIB, 512 * MIB
WIDER_ON_A_GPU = 8


def reserved_in_training(rank, name, strategy, limit, build):
    """Two epochs, each with a short last batch. It raises if they run out of memory."""
    torch.cuda.set_device(rank)
    with truth.capped(GPU_BUDGET):
        sizes = [*[limit.max_batch] * 4, max(limit.max_batch // 3, 2)] * 2
        workloads.train(name, strategy, sizes, "cuda", build=build)
        return torch.cuda.max_memory_reserved()


def main(names):
    is_gpu = torch.cuda.is_available()
    budget = GPU_BUDGET if is_gpu else CPU_BUDGET
    print("| model | strategy | answer | attempts | ours (MiB) | ranks (MiB) | ours / real | of budget |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder, closing(RealRanks()) as ranks:
        prober = hb.Prober(store=f"{folder}/store.db", budget=budget)
        for name, strategy in product(names or workloads.MODELS, workloads.STRATEGIES):
            if (name, strategy) == ("convnet", "fsdp-bf16"):
                continue  # BatchNorm's buffers stay in float32, and torch refuses the mix
            build = workloads.MODELS[name][0]
            if is_gpu:
                build = partial(build, WIDER_ON_A_GPU * build.__defaults__[0])
            limit = prober.probe(workloads.workload(name, strategy, model=build))
            if is_gpu:
                peaks = ranks(reserved_in_training, name, strategy, limit, build)
            else:
                peaks = ranks(workloads.peak_of_rank, name, strategy, limit.max_batch)
            print(
                f"| {name} | {strategy} | {limit.max_batch} | {len(limit.attempts)} "
                f"| {limit.peak_bytes / MIB:.2f} | {', '.join(f'{peak / MIB:.2f}' for peak in peaks)} "
                f"| {limit.peak_bytes / max(peaks):.3f} | {max(peaks) / budget:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
