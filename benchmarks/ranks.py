"""Compare the probe's one process with real ranks: `python -m benchmarks.ranks [MODEL...]`.

On the CPU, two gloo ranks on loopback train at the probe's answer, and the larger rank's peak is the truth.
On the null GPU, two gloo ranks, each on its own GPU, probe and then train under the budget as their cap.
"""

import sys
import tempfile
from contextlib import closing
from itertools import product

import torch

import hpo_batch as hb
from hpo_batch.units import MIB
from tests.parallel import on_gpus, workloads
from tests.parallel.ranks import RealRanks

CPU_BUDGET = 24 * MIB


def main(names):
    is_gpu = torch.cuda.is_available()
    budget = on_gpus.BUDGET if is_gpu else CPU_BUDGET
    print("| model | strategy | answer | attempts | ours (MiB) | ranks (MiB) | ours / real | of budget |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder, closing(RealRanks()) as ranks:
        store = f"{folder}/store.db"
        for name, strategy in product(names or workloads.MODELS, workloads.STRATEGIES):
            if (name, strategy) == ("convnet", "fsdp-bf16"):
                continue  # BatchNorm's buffers stay in float32, and torch refuses the mix
            if is_gpu:
                (limit, _), peaks = zip(*ranks(on_gpus.probe_and_train, name, strategy, store), strict=True)
            else:
                limit = hb.Prober(store=store, budget=budget).probe(workloads.workload(name, strategy))
                peaks = ranks(workloads.peak_of_rank, name, strategy, limit.max_batch)
            print(
                f"| {name} | {strategy} | {limit.max_batch} | {len(limit.attempts)} "
                f"| {limit.peak_bytes / MIB:.2f} | {', '.join(f'{peak / MIB:.2f}' for peak in peaks)} "
                f"| {limit.peak_bytes / max(peaks):.3f} | {max(peaks) / budget:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
