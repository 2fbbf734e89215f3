"""`hb.estimate` against peaks that xMem's authors measured on real cards. It needs torchvision.

python -m benchmarks.xmem path/to/xmem_cnn.csv
"""

import argparse
import csv
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import hpo_batch as hb
from hpo_batch.units import MIB

IMAGE = (3, 86, 86)
MOST_MEDIAN_ERROR = 0.04
MOST_WRONG_VERDICTS = 1


def workload(row):
    import torchvision

    classes = int(row["classes"])
    return hb.Workload(
        partial(getattr(torchvision.models, row["model"]), num_classes=classes),
        lambda size: (torch.randn(size, *IMAGE), torch.randint(classes, (size,))),
        loss=lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        optimizer=partial(getattr(torch.optim, row["optimizer"]), lr=1e-3),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    table = parser.parse_args().table
    if not table.is_file():
        parser.error(f"{table} is missing. docs/estimate.md says where the measurements come from.")
    ours, theirs, wrong, rows = [], [], 0, list(csv.DictReader(table.read_text().splitlines()))
    without_workspaces = []
    print(f"{'model':20}{'optimizer':10}{'batch':>6}{'max_batch':>10}{'measured':>9}{'ours':>7}{'error':>8}")
    for row in rows:
        batch, is_oom = int(row["batch"]), row["oom"] == "1"
        guess = hb.estimate(workload(row), budget=int(row["capacity_mib"]) * MIB)
        mib, error = guess.bytes_at(batch) / MIB, ""
        if not is_oom:
            ours.append(mib / float(row["measured_mib"]) - 1)
            theirs.append(float(row["xmem_mib"]) / float(row["measured_mib"]) - 1)
            bare_bytes = guess._prediction.curve.bytes_at(batch, guess.budget_bytes)
            without_workspaces.append(abs(bare_bytes / MIB / float(row["measured_mib"]) - 1))
            error = f"{ours[-1]:+.1%}"
        is_wrong = (batch > guess.max_batch) != is_oom
        wrong += is_wrong
        print(
            f"{row['model']:20}{row['optimizer']:10}{batch:6}{guess.max_batch:10}"
            f"{row['measured_mib'] or 'OOM':>9}{mib:7.0f}{error:>8}{'  wrong verdict' * is_wrong}",
            flush=True,
        )
    median, xmem = (statistics.median(map(abs, errors)) for errors in (ours, theirs))
    print(f"Median error {median:.1%} (xMem {xmem:.1%}), from {min(ours):+.1%} to {max(ours):+.1%}.")
    print(f"With no workspace for convolutions it would be {statistics.median(without_workspaces):.1%}.")
    print(f"Fit or OOM right on {len(rows) - wrong} of {len(rows)}.")
    return not (median <= MOST_MEDIAN_ERROR and median < xmem and wrong <= MOST_WRONG_VERDICTS)


if __name__ == "__main__":
    sys.exit(main())
