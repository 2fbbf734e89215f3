"""Ordinary steps that are awkward to trace, and that should still be cache hits."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import hpo_batch as hb
from tests.workloads.cpu import ADAMW, branch_on_data, classifier, classify, labelled, mlp


def plain():
    return classifier(mlp(64, 1024, 10), labelled(64))


def with_validation():
    return replace(plain(), evaluate=classify)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 512)

    def forward(self, frames, lengths):
        packed = pack_padded_sequence(frames, lengths.cpu(), batch_first=True)
        return self.head(pad_packed_sequence(self.cells(packed)[0], batch_first=True)[0])


def recordings():
    def pad(rows):
        rows = sorted(rows, key=len, reverse=True)
        return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])

    return DataLoader([torch.randn(4 + index % 5, 8) for index in range(2000)], collate_fn=pad)


def packed_sequences():
    return hb.Workload(
        Tagger(), recordings(), loss=lambda model, batch: model(*batch).mean(), optimizer=ADAMW
    )


def ctc_loss():
    def loss(model, batch):
        frames, lengths = batch
        scores = model(frames).log_softmax(-1).transpose(0, 1)
        targets = torch.arange(1, 5, device=frames.device).expand(len(frames), 4)
        return F.ctc_loss(scores, targets, lengths.cpu(), lengths.cpu() // 2)

    return hb.Workload(mlp(8, 512), recordings(), loss=loss, optimizer=ADAMW)


def few_samples_that_branch():
    """One sample more does not fit, and much of the budget is left over."""
    return replace(branch_on_data(), data=labelled(300, 64), model=flat_mlp())


def flat_mlp():
    return nn.Sequential(mlp(64, 1024, 10), nn.Flatten())
