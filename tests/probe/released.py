"""A dozen workloads, and what a probe answers for each. It uses public names alone, so any release runs it.

`released.json` holds the answers of release 0.2.0. To record them, from a checkout of that release:

    python -m tests.probe.released cpu
    python -m tests.null_gpu --gpu T4 --mib 4096 python -m tests.probe.released cuda
"""

import json
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.models import classify, labelled, language_model, mlp, workload

RECORDED = Path(__file__).with_suffix(".json")
BUDGETS = {"cpu": "16MiB", "cuda": "512MiB"}
wide = partial(mlp, 16, 4096, 4)


def images(size):
    return torch.randn(size, 3, 32, 32), torch.randint(4, (size,))


def sequences(size):
    return torch.randn(size, 64, 16), torch.randint(4, (size,))


def convnet():
    stem = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(16, 2, 256, batch_first=True), nn.Flatten())


def contrastive(model, batch):
    embedded = model(batch[0])
    return F.cross_entropy(embedded @ embedded.T, torch.arange(len(embedded), device=embedded.device))


def clipped_step(model, batch, optimizer):
    classify(model, batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def own_loop(model, loader, optimizer):
    device = next(model.parameters()).device
    for inputs, labels in loader:
        optimizer.zero_grad()
        classify(model, (inputs.to(device), labels.to(device))).backward()
        optimizer.step()


def steered(model, batch):
    loss = classify(model, batch)
    return loss if loss < 1e6 else 2 * loss


def uneven_texts():
    texts = [torch.arange(length) % 16 for length in range(64, 192)] * 16
    loader = DataLoader(texts, 2, collate_fn=nn.utils.rnn.pad_sequence)
    return workload(nn.Embedding(16, 512), loader, loss=lambda model, batch: model(batch).tanh().mean())


def validated():
    data = DataLoader(TensorDataset(*labelled(512)), 128)
    return workload(wide, evaluate=classify, eval_data=data)


# For each, the workload and the arguments of `hb.check`. With none, it is probed for its limit.
CASES = {
    "mlp": (lambda: workload(wide), None),
    "bfloat16": (lambda: workload(wide, autocast=torch.bfloat16), None),
    "convnet": (lambda: workload(convnet, images), None),
    "encoder": (lambda: workload(encoder, sequences), None),
    "contrastive": (lambda: workload(loss=contrastive), None),
    "step": (lambda: workload(wide, step=clipped_step, evaluate=classify), None),
    "own_loop": (lambda: workload(wide, train=own_loop), None),
    "steered": (lambda: workload(wide, loss=steered), None),
    "uneven_texts": (uneven_texts, None),
    "fits": (validated, (32, "prune")),
    "shrink": (validated, (60_000, "shrink")),
    "split": (language_model, (2048, "split")),
}


def answers(name, device, store):
    """What a miss gives, and the attempts of the same call once more."""
    build, request = CASES[name]
    prober = hb.Prober(device=device, budget=BUDGETS[device], store=store)

    def ask():
        if request is None:
            limit = prober.probe(build())
            return limit, [limit.max_batch, limit.eval_batch or 0]
        plan = hb.check(None, build(), *request, prober=prober)
        return plan.limit, [plan.micro_batch_size, plan.eval_batch_size or 0]

    with warnings.catch_warnings(action="ignore"):
        (miss, sizes), (hit, sizes_again) = ask(), ask()
    assert sizes_again == sizes
    return {
        "signature": miss.signature[:16],
        "sizes": sizes,
        "attempts": [len(miss.attempts), len(hit.attempts)],
    }


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            recorded[f"{name}-{sys.argv[1]}"] = answers(name, sys.argv[1], f"{folder}/{name}.db")
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
