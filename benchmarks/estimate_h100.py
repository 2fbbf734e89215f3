"""`hb.estimate` against what a real H100 allocated. It needs no GPU.

python -m benchmarks.estimate_h100 [case ...]

The measurements are in `tests/recordings/h100/`. The case `layers` is 220 single recurrent layers.
"""

import argparse
import json
import statistics
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

import hpo_batch as hb
from benchmarks.h100_workloads import CASES
from hpo_batch.device.cuda_kernels.recurrent import RecurrentLayer

FOLDER = Path(__file__).parents[1] / "tests" / "recordings" / "h100"
BUDGET = "8.5GiB"
MOST_ERROR = 0.05
# In other versions their attention takes another kernel.
MEASURED_ON = {"t5_small": ("transformers", "5.17"), "llama_fp32": ("torch", "2.11")}


def measured(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]


def peak_errors(case):
    """The error of `allocated_at` at each batch size that was measured."""
    guess = hb.estimate(CASES[case], "H100", BUDGET)
    rows = [row for row in measured("peaks") if row["case"] == case]
    return {row["batch"]: guess.allocated_at(row["batch"]) / row["allocated"] - 1 for row in rows}


def layer_errors(row):
    """Of the most that a layer's forward pass holds beyond its arguments, in training and in inference."""
    dtype, directions = getattr(torch, row["dtype"]), 1 + row["both"]
    module = getattr(nn, row["kind"])(
        row["inputs"], row["hidden"], row["layers"], bidirectional=row["both"], device="meta", dtype=dtype
    )
    layer = RecurrentLayer(
        kind={"RNN": "rnn_tanh"}.get(row["kind"], row["kind"].lower()),
        dtype=dtype,
        rows=row["length"] * row["batch"],
        batch_size=row["batch"],
        input_size=row["inputs"],
        hidden_size=row["hidden"],
        layers=row["layers"],
        directions=directions,
        weight_bytes=sum(weight.nbytes for weight in module.parameters()),
        has_dropout=bool(row["dropout"]),
    )
    states = row["layers"] * row["batch"] * (2 if row["kind"] == "LSTM" else 1)
    # The batch came first, so torch made a copy with the time steps first.
    elements = (layer.rows + states) * directions * row["hidden"] + layer.rows * row["inputs"]
    tensor_bytes = elements * dtype.itemsize + (layer.weight_bytes if dtype is torch.bfloat16 else 0)
    training_bytes = tensor_bytes + layer.workspace_bytes(is_training=True) + layer.reserve_bytes()
    inference_bytes = tensor_bytes + layer.workspace_bytes(is_training=False)
    return training_bytes / sum(row["forward"]) - 1, inference_bytes / sum(row["inference"]) - 1


def is_installed(package, version):
    return import_module(package).__version__.startswith(f"{version}.")


def summary(errors):
    median, near = statistics.median(map(abs, errors)), sum(abs(error) <= MOST_ERROR for error in errors)
    extremes = f"from {min(errors):+.1%} to {max(errors):+.1%}"
    return f"median {median:.1%}, {extremes}; {near} of {len(errors)} within 5%"


def compare_layers():
    rows = measured("recurrent_layers")
    for name, is_held_out in (("that the rules come from", False), ("held out", True)):
        errors = [layer_errors(row) for number, row in enumerate(rows) if (number % 4 == 3) == is_held_out]
        for mode, found in zip(("training", "inference"), zip(*errors, strict=True), strict=True):
            print(f"Layers {name}, {mode}: {summary(found)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = ["layers", *CASES]
    parser.add_argument("cases", nargs="*", metavar="case", help=f"default: all of {', '.join(known)}")
    cases, errors = parser.parse_args().cases or known, []
    if unknown := set(cases) - set(known):
        parser.error(f"there is no case {min(unknown)!r}. Choose among {', '.join(known)}.")
    for case in cases:
        if case == "layers":
            compare_layers()
            continue
        found = peak_errors(case)
        figures = "".join(f"{error:+8.1%} at {size:<6}" for size, error in found.items())
        if case in MEASURED_ON and not is_installed(*MEASURED_ON[case]):
            figures += "  not judged: measured on {} {}".format(*MEASURED_ON[case])
        else:
            errors += found.values()
        print(f"{case:24}{figures}", flush=True)
    if errors:
        print(f"allocated_at: {summary(errors)}.")
    return any(abs(error) > MOST_ERROR for error in errors)


if __name__ == "__main__":
    sys.exit(main())
