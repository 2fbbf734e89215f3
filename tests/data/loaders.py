"""Samples and loaders that several tests of batches use."""

import random

import cloudpickle
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from hpo_batch.data.batches import batch_source
from hpo_batch.data.containers import tensors_of

TEXTS = [torch.ones(90 if index == 37 else 4 + index % 5, 16) for index in range(60)]


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def shapes_at(data, size):
    """Of a copy, as a worker gets one."""
    source = cloudpickle.loads(cloudpickle.dumps(batch_source(data)))
    return {tuple(tensors_of(batch)[0].shape) for batch in source.batches(size)}


class Mapped:
    """As in the tutorial of `torch.nn`."""

    def __init__(self, loader, function):
        self.loader, self.function = loader, function

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return map(self.function, self.loader)


class Sized(Dataset):
    """A key may carry the size."""

    length = 8

    def __len__(self):
        return 60

    def __getitem__(self, key):
        return torch.ones(key[1] if isinstance(key, tuple) else self.length, 16)


class Scales:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        for _ in range(12):
            length = random.choice([8, 16, 24, 40])
            yield [(index, length) for index in range(self.size)]


class PadsWhenFetched(Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitems__(self, rows):
        return list(pad([TEXTS[row] for row in rows]))


class TwoViews(DataLoader):
    def __iter__(self):
        return (torch.cat([batch, batch.flip(1)]) for batch in super().__iter__())
