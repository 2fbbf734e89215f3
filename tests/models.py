"""Small workloads for the tests of the probe."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import hpo_batch as hb

MIB, GIB = 2**20, 2**30
ADAM = partial(torch.optim.Adam, lr=1e-3)


def mlp(*widths):
    layers = [part for pair in pairwise(widths or (16, 256, 4)) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def labelled(size, width=16):
    return torch.randn(size, width), torch.randint(4, (size,))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def workload(model=None, data=labelled, **options):
    if not options.keys() & {"step", "train"}:
        options.setdefault("loss", classify)
    return hb.Workload(mlp() if model is None else model, data, **{"optimizer": ADAM, **options})


def failing_above(size, fail):
    """A workload whose real steps call `fail` above a size. Traces pass, as they do for a real kernel."""

    def loss(model, batch):
        if len(batch[0]) > size and type(batch[0]) is torch.Tensor:
            fail()
        return classify(model, batch)

    return workload(loss=loss)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        return hidden + self.fc2(F.gelu(self.fc1(hidden)))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=2000, width=32, depth=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def predict_tokens(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def language_model(model=LanguageModel, **options):
    if not options.keys() & {"step", "train"}:
        options.setdefault("loss", predict_tokens)
    return workload(model, lambda size: torch.randint(8, (size, 16)), **options)


def uneven_tokens():
    """A mean over tokens, of which each sample has another number."""

    def batch(size):
        tokens = torch.randint(50, (size, 12))
        return tokens, tokens.masked_fill(torch.arange(12) > torch.randint(12, (size, 1)), -100)

    return hb.Workload(
        nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 50)),
        batch,
        loss=lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
        optimizer=torch.optim.Adam,
        weight=lambda batch: (batch[1] != -100).sum(),
    )
