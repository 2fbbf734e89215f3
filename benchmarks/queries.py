"""How fast `hpo-batch list` answers from a large store, and how much memory `export` takes.

Targets: `list` takes at most half the time of `python -c "import torch"`, and `export` takes no more memory
for a million observations than for a tenth of that.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpo_batch.units import MIB

COMMAND = [sys.executable, "-m", "hpo_batch"]
BASELINE = 'python -c "import torch"'
LISTS = [
    "list",
    "list --format json",
    "list --name net-7",
    "list --gpu A100 --sort -max_batch",
    "list --study study-7 --param width=256",
    "list --version * --since 30d --page 20",
    "list --host node-7 --sort peak",
    "list --name nte-7",
    "list --until 60d",
    "list no-such-word",
]
# Resident memory differs by about this much from one run to the next.
MEMORY_NOISE = 0.02


def run(command: list[str]) -> tuple[float, int]:
    """A process's seconds and its peak of resident bytes."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{messages}")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def filled(folder: Path, observations: int) -> str:
    path = folder / f"{observations}.db"
    if not path.exists():
        print(f"Storing {observations:,} observations", file=sys.stderr)
        # In a process of its own: a child's peak of memory starts from its parent's.
        script = "import sys, benchmarks.big_store as big; big.fill(sys.argv[1], int(sys.argv[2]))"
        run([sys.executable, "-c", script, str(path.with_suffix(".partial")), str(observations)])
        path.with_suffix(".partial").rename(path)
    return str(path)


def time_lists(store: str, repeats: int) -> bool:
    commands = {BASELINE: [sys.executable, "-c", "import torch"]}
    commands |= {line: [*COMMAND, *line.split(), "--store", store] for line in LISTS}
    # In turns, so that a busy machine slows them all alike. The first round only warms the caches.
    rounds = [{line: run(command)[0] for line, command in commands.items()} for _ in range(repeats + 1)][1:]
    medians = {line: statistics.median(seconds[line] for seconds in rounds) for line in commands}
    print(f"{'median of ' + str(repeats):42} seconds  ratio")
    for line, seconds in medians.items():
        print(f"{line:42} {seconds:7.2f}  {seconds / medians[BASELINE]:5.2f}")
    return all(medians[line] <= medians[BASELINE] / 2 for line in LISTS)


def weigh_exports(stores: dict[int, str], folder: Path) -> bool:
    print(f"\n{'export':42} seconds  peak MiB")
    peaks = []
    for observations, store in stores.items():
        seconds, peak_bytes = run([*COMMAND, "export", str(folder / "export.jsonl"), "--store", store])
        print(f"{f'{observations:,} observations':42} {seconds:7.2f}  {peak_bytes / MIB:8.1f}")
        peaks.append(peak_bytes)
    (folder / "export.jsonl").unlink()
    print(f"{'ratio':42} {'':7}  {peaks[1] / peaks[0]:8.3f}")
    return peaks[1] <= peaks[0] * (1 + MEMORY_NOISE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the stores here for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        stores = {
            count: filled(folder, count) for count in (arguments.observations // 10, arguments.observations)
        }
        met = {
            "list": time_lists(stores[arguments.observations], arguments.repeats),
            "export": weigh_exports(stores, folder),
        }
    print("", *(f"{name}: target {'met' if is_met else 'MISSED'}" for name, is_met in met.items()), sep="\n")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
