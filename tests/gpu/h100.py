"""Our predictions beside what an H100 allocated, as `tests/recordings/h100/` has it."""

import json
from pathlib import Path

import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.device.cuda_kernels.recurrent import RecurrentLayer
from tests.workloads.h100 import CASES

FOLDER = Path(__file__).parents[1] / "recordings" / "h100"
BUDGET = "8.5GiB"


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
