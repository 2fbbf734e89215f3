"""Batches come through the user's real loader: its samplers, its fetcher and its workers."""

import copy
import itertools
import random
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import hpo_batch as hb
from hpo_batch.data.batches import batch_source
from tests.data.loaders import TEXTS, PadsWhenFetched, Scales, Sized, TwoViews, pad, shapes_at
from tests.models import ADAM, MIB, mlp, workload
from tests.oracle import peak_of


def share_of_budget(loader_at, budget=4 * MIB):
    """What two epochs of the user's own loader need, at the size that the probe gives for it."""
    work = workload(data=loader_at(8), loss=lambda model, batch: model(batch).square().mean())
    loader = loader_at(hb.Prober(budget=budget).probe(work).max_batch)

    def train():
        model = mlp()
        optimizer = ADAM(model.parameters())
        for batch in itertools.chain(loader, loader):
            loss = work.loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return peak_of(train) / budget


@pytest.mark.parametrize(
    "loader_at",
    [
        lambda size: DataLoader(Sized(), batch_sampler=Scales(size)),
        lambda size: DataLoader(PadsWhenFetched(), size, drop_last=True, sampler=range(30, 60)),
        lambda size: TwoViews([torch.ones(20, 16)] * 200, size),
    ],
    ids=["keys carry a size", "__getitems__ pads", "__iter__ doubles"],
)
def test_real_epochs_fill_the_budget_and_stay_within_it(loader_at):
    random.seed(0)
    assert 0.8 <= share_of_budget(loader_at) <= 1


def test_a_batch_samplers_batches_are_measured_as_they_are_and_scaled_by_its_longest():
    rows = [torch.ones(length) for length in [8] * 128 + [128] * 8]
    batches = [range(64), range(64, 128), torch.arange(128, 132), np.arange(132, 136)]
    loader = DataLoader(rows, batch_sampler=batches, collate_fn=pad)
    assert shapes_at(loader, 64) == {(64, 8), (4, 128)}
    assert shapes_at(loader, 48) == {(48, 8), (3, 128)}
    assert shapes_at(loader, 160) == {(160, 8), (10, 128)}
    assert shapes_at(loader, 2) == {(2, 8), (2, 128)}


def test_a_batch_that_is_cut_keeps_its_heaviest_samples():
    loader = DataLoader(TEXTS, batch_sampler=[list(range(40))], collate_fn=torch.cat)
    assert shapes_at(loader, 40) == {(sum(map(len, TEXTS[:40])), 16)}
    assert shapes_at(loader, 3) == {(90 + 8 + 8, 16)}


@pytest.mark.parametrize("how", ["batch_sampler", "sampler"])
def test_samples_of_unlike_shapes_are_not_mixed_where_the_loader_keeps_them_apart(how):
    shapes = [(24, 24), (16, 32), (32, 16)]
    images = [torch.ones(shapes[index % 3]) for index in range(48)]
    order = sorted(range(48), key=lambda index: index % 3)
    options = {"sampler": order, "batch_size": 8}
    if how == "batch_sampler":
        options = {"batch_sampler": list(BatchSampler(order, 8, False))}
    assert shapes_at(DataLoader(images, **options), 8) == {(8, *shape) for shape in shapes}


def test_a_batch_sampler_with_a_schedule_or_that_resizes_the_data_set():
    class Progressive:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            size, length = [(8, 10), (8, 20), (4, 50)][self.epoch]
            yield [(index, length) for index in range(size)]

    class Resizing:
        def __iter__(self):
            for start, dataset.length in [(0, 10), (4, 70), (8, 30)]:
                yield list(range(start, start + 4))

    dataset, progressive = Sized(), Progressive()
    assert (4, 50, 16) in shapes_at(DataLoader(dataset, batch_sampler=progressive), 8)
    assert shapes_at(DataLoader(dataset, batch_sampler=Resizing()), 4) == {(4, 70, 16)}
    assert (progressive.epoch, dataset.length) == (0, 8)


class TokenBudget(Sampler):
    def __init__(self):
        self.order, self.generator, self.epoch = np.arange(len(TEXTS)), torch.Generator().manual_seed(0), 0

    def __iter__(self):
        self.epoch += 1
        self.order[:] = self.order[torch.randperm(len(TEXTS), generator=self.generator)]
        batch = []
        for index in self.order.tolist():
            if max(len(TEXTS[other]) for other in (*batch, index)) * (len(batch) + 1) > 200:
                yield batch
                batch = []
            batch.append(index)
        yield batch


def test_a_random_batch_sampler_keeps_its_place_and_no_later_batch_is_heavier():
    sampler = TokenBudget()
    untouched = copy.deepcopy(sampler)
    source = batch_source(DataLoader(TEXTS, batch_sampler=sampler, collate_fn=pad))
    assert sampler.epoch == 0
    for _ in range(5):
        epoch = list(sampler)
        assert epoch == list(untouched)
        heaviest = max(pad([TEXTS[index] for index in batch]).numel() for batch in epoch)
        assert heaviest <= max(batch.numel() for batch in source.batches(max(map(len, epoch))))


class Shuffled:
    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return iter(torch.randperm(200).split(self.lengths))


def test_a_batch_sampler_whose_heaviest_batch_is_left_to_chance():
    rows = [torch.ones(int(1.04**index) + 1) for index in range(200)]
    with warnings.catch_warnings(action="error"):
        shapes = shapes_at(DataLoader(rows, batch_sampler=Shuffled(8), collate_fn=torch.cat), 8)
    assert max(shapes) == (sum(map(len, rows[-8:])),)
    with pytest.warns(UserWarning, match="may be heavier still"):
        batch_source(
            DataLoader(rows, batch_sampler=Shuffled([7] * 23 + [8] + [1] * 31), collate_fn=torch.cat)
        )


def test_a_sampler_that_gives_the_data_set_lists_of_keys():
    batches = BatchSampler(range(60), 4, drop_last=False)
    assert shapes_at(DataLoader(TensorDataset(torch.ones(60, 7)), None, sampler=batches), 5) == {(5, 7)}


def test_a_batch_sampler_that_a_probe_would_use_up_is_refused_and_left_whole():
    loader = DataLoader(TEXTS, batch_sampler=([index] for index in range(60)))
    with pytest.raises(hb.Error, match="batch sampler reads from an open generator"):
        batch_source(loader)
    assert len([batch for batch in loader]) == 60  # noqa: C416, it has no length


class SomeEachEpoch(Sampler):
    def __iter__(self):
        return iter(random.sample(range(60), 2))


@pytest.mark.parametrize(
    ("sampler", "longest"),
    [
        (SubsetRandomSampler(range(30)), 8),
        (SubsetRandomSampler(range(30, 60)), 90),
        (WeightedRandomSampler([index != 37 for index in range(60)], 60), 8),
        (WeightedRandomSampler([1e-9 if index == 37 else 1 for index in range(60)], 60), 90),
        (SomeEachEpoch(), 90),
        ((index for index in range(60)), 90),
    ],
)
def test_only_samples_that_the_sampler_can_give_count(sampler, longest):
    assert shapes_at(DataLoader(TEXTS, 4, sampler=sampler, collate_fn=pad), 4) == {(4, longest, 16)}


def test_a_sample_counts_as_often_as_the_sampler_repeats_it():
    loader = DataLoader(TEXTS, 4, sampler=[37, 0, 37, 5, 37, 10], collate_fn=torch.cat)
    assert max(shapes_at(loader, 4)) == (3 * 90 + 4, 16)


def test_keys_that_are_not_integers():
    table = {f"text {index}": text for index, text in enumerate(TEXTS)}
    loader = DataLoader(table, 4, sampler=SubsetRandomSampler(list(table)), collate_fn=pad)
    assert shapes_at(loader, 5) == {(5, 90, 16)}


def test_whole_batches_are_fetched_for_the_heaviest_keys():
    class Table(Dataset):
        def __len__(self):
            return 60

        def __getitems__(self, rows):
            return {"tokens": pad([TEXTS[row] for row in rows])}

    assert shapes_at(DataLoader(Table(), 4, collate_fn=lambda batch: batch), 5) == {(5, 90, 16)}
    batches = [[0, 1, 2, 3], [36, 37, 38, 39]]
    assert shapes_at(DataLoader(Table(), batch_sampler=batches, collate_fn=dict), 2) == {(2, 90, 16)}


def test_a_transform_of_hugging_faces_data_sets_that_pads():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"length": [len(text) for text in TEXTS]})
    table = table.with_transform(lambda rows: {"ids": pad([torch.ones(n) for n in rows["length"]])})
    assert shapes_at(DataLoader(table, 4), 5) == shapes_at(table, 5) == {(5, 90)}


class OpenedInWorkers(Dataset):
    texts = None

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.texts[index]


class Sharded(IterableDataset):
    def __iter__(self):
        return iter(TEXTS[get_worker_info().id :: 2])


def open_texts(_):
    get_worker_info().dataset.texts = TEXTS


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "dataset", "options", "rows"),
    [
        (DataLoader, OpenedInWorkers(), {"worker_init_fn": open_texts}, 5),
        (DataLoader, OpenedInWorkers(), {"worker_init_fn": open_texts, "batch_sampler": [[0], [37]]}, 5),
        (TwoViews, OpenedInWorkers(), {"worker_init_fn": open_texts}, 10),
        (DataLoader, Sharded(), {}, 5),
    ],
)
def test_a_data_set_that_needs_its_workers_is_read_in_them(kind, dataset, options, rows):
    assert shapes_at(kind(dataset, collate_fn=pad, num_workers=2, **options), 5) == {(rows, 90, 16)}
    assert not vars(dataset)


@pytest.mark.parametrize(("failures", "is_raised"), [(1, False), (2, True)])
def test_an_error_in_reading_is_retried_and_is_never_a_limit(failures, is_raised):
    errors = deque([OSError("Stale file handle")] * failures)

    def data(size):
        if errors:
            raise errors.pop()
        return torch.ones(size)

    if is_raised:
        with pytest.raises(hb.WorkloadError, match="Stale file handle"):
            batch_source(data).batches(8)
    assert len(batch_source(data).batch(8)) == 8
