"""A signature is a store's key. If one of these changes, every lab's stored rows for the CPU stop hitting."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import hpo_batch as hb
from tests.models import classify, mlp, workload


def encoder():
    return nn.Sequential(
        nn.Unflatten(1, (2, 8)), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten()
    )


def clipped_step(model, batch, optimizer):
    classify(model, batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def uneven_texts():
    texts = [torch.arange(length) for length in range(3, 11)]
    loader = torch.utils.data.DataLoader(texts, 2, collate_fn=nn.utils.rnn.pad_sequence)
    return workload(nn.Embedding(16, 8), loader, loss=lambda model, batch: model(batch).mean())


WORKLOADS = {
    "mlp": (workload, "751f7137d4744dcf"),
    "bfloat16": (lambda: workload(mlp, autocast=torch.bfloat16), "b2378abfb51cc069"),
    "encoder": (lambda: workload(encoder()), "0fcbbc2fb4ad202e"),
    "step": (lambda: workload(step=clipped_step, evaluate=classify), "bb455672acd693c7"),
    "loader": (uneven_texts, "559fa3bca265b4fc"),
}


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the signatures are of torch 2.14")
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_signature_is_the_released_one(name):
    build, released = WORKLOADS[name]
    work = replace(build(), keeps_outputs=False)  # the released loop let the outputs go
    assert hb.Prober(budget="16MiB").probe(work, up_to=4).signature[:16] == released
