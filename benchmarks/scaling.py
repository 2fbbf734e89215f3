"""Time and memory of a miss with ten times the layers, and with ten times the samples.

Each case runs in a process of its own. Memory is the growth of the caller and its workers, sampled.
"""

import multiprocessing
import tempfile
import threading
import time
from contextlib import suppress

import psutil
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import hpo_batch as hb
from benchmarks.workloads import ADAMW, mlp
from hpo_batch.units import format_bytes


class Sequences(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.ones(index % 50 + 1, 128)


def workload(layers, samples):
    loader = DataLoader(Sequences(samples), collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    return hb.Workload(mlp(*[128] * (layers + 1)), loader, loss=lambda m, b: m(b).mean(), optimizer=ADAMW)


def family_bytes():
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(layers, samples):
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget="1GiB")
        prober.probe(workload(1, 10), up_to=2)  # start-up would hide the growth
        before, readings, done = family_bytes(), [], threading.Event()

        def watch():
            while not done.wait(0.1):
                readings.append(family_bytes())

        threading.Thread(target=watch).start()
        started = time.perf_counter()
        prober.probe(workload(layers, samples), up_to=32)
        done.set()
        return time.perf_counter() - started, max(readings) - before


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, cases in (("layers", [(20, 100), (200, 100)]), ("samples", [(2, 10_000), (2, 100_000)])):
            (seconds, size), (more_seconds, more_size) = (pool.apply(measure, case) for case in cases)
            times = f"{seconds:.1f} s to {more_seconds:.1f} s ({more_seconds / seconds:.1f}x)"
            sizes = f"{format_bytes(size)} to {format_bytes(more_size)} ({more_size / size:.1f}x)"
            print(f"ten times the {name}: time {times}, memory {sizes}; target at most 10x")


if __name__ == "__main__":
    main()
