"""Batches pass through subclasses of `DataLoader`, and through what wraps one."""

import itertools
import math
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
)

import hpo_batch as hb
from hpo_batch.data.batches import batch_source
from tests.data.loaders import TEXTS, Mapped, PadsWhenFetched, Scales, Sized, TwoViews, pad, shapes_at
from tests.models import workload


class Unsendable(Dataset):
    def __init__(self):
        self.lock = threading.Lock()

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return TEXTS[index]


class Repeating(DataLoader):
    """Keeps one iterator for all epochs, as YOLO's loader does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterator = super().__iter__()

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self)))


class Resizes(DataLoader):
    def __iter__(self):
        self.dataset.length = 50
        return super().__iter__()


class Slices(DataLoader):
    def __iter__(self):
        return iter(self.dataset.tensors[0].split(self.batch_size))


class Pads(DataLoader):
    def __iter__(self):
        for start in range(0, len(self.dataset), self.batch_size):
            yield pad([self.dataset[index] for index in range(start, start + self.batch_size)])


class Grows(DataLoader):
    def __iter__(self):
        return (batch.repeat(1, 1 + step // 10, 1) for step, batch in enumerate(super().__iter__()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


def sometimes_longer(batch):
    return F.pad(batch, (0, 0, 0, 100)) if random.random() < 0.02 else batch


@pytest.mark.parametrize(
    ("data", "shape"),
    [
        (Mapped(DataLoader(Unsendable(), 4, collate_fn=pad), lambda b: b.repeat(1, 2, 1)), (5, 180, 16)),
        (Mapped(Mapped(TwoViews(TEXTS, 4, collate_fn=pad), torch.relu), lambda b: b[..., :3]), (10, 90, 3)),
        (Mapped(DataLoader(Sized(), 4), sometimes_longer), (5, 108, 16)),
        (Mapped(DataLoader(Sized(), batch_sampler=Scales(4)), lambda b: b.repeat(1, 2, 1)), (5, 80, 16)),
        (TwoViews(Stream(), 4, collate_fn=pad), (10, 90, 16)),
        (TwoViews(PadsWhenFetched(), 4), (10, 90, 16)),
        (Resizes(Sized(), 4), (5, 50, 16)),
        (Slices(TensorDataset(torch.ones(60, 7)), 4), (5, 7)),
        (Pads(TEXTS, 4), (5, 90, 16)),
        (Grows(Sized(), 1), (5, 48, 16)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_batches_pass_through_subclasses_and_wrappers(data, shape):
    workload(data=data)
    assert max(shapes_at(data, 5), key=math.prod) == shape


def test_a_loader_that_keeps_its_iterator_keeps_its_place():
    loader = Repeating(torch.arange(12), 4)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    assert shapes_at(loader, 5) == {(5,)}
    assert next(iter(loader)).tolist() == [4, 5, 6, 7]


def test_a_wrapper_that_changes_only_values_is_kept_and_one_that_changes_nothing_is_not_sent():
    loader = DataLoader([torch.ones(3)] * 9, 4)
    assert batch_source(Mapped(loader, torch.neg)).batch(2).tolist() == [[-1] * 3] * 2
    locked = Mapped(loader, lambda batch: batch.to("cpu"))
    locked.lock = threading.Lock()
    assert shapes_at(locked, 5) == {(5, 3)}


def test_a_loader_that_ignores_its_size_or_would_be_used_up_is_refused():
    class Packs(DataLoader):
        def __iter__(self):
            yield torch.cat([self.dataset[0]] * 7)

    with pytest.raises(hb.Error, match="Packs that chooses its own samples"):
        batch_source(Packs(Sized(), 4))
    cycling = Mapped(DataLoader(Sized(), 4), torch.relu)
    cycling.batches = itertools.cycle(cycling.loader)
    with pytest.raises(hb.Error, match="Mapped with an open cycle"):
        batch_source(cycling)
