"""The worst batch decides."""

import functools
import random
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import hpo_batch as hb
from hpo_batch.data import scan
from hpo_batch.data.batches import batch_source
from tests.models import ADAM, MIB, mlp, workload
from tests.oracle import peak_of, training_peak

SEQUENCES = [torch.randn(10, 16) for _ in range(299)] + [torch.randn(100, 16)]


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def mean_output(model, batch):
    return model(batch).mean()


def epoch_peak(work, batch_size):
    def run():
        model = mlp()
        optimizer = ADAM(model.parameters())
        for batch in DataLoader(work.data.dataset, batch_size, collate_fn=work.data.collate_fn):
            loss = work.loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return peak_of(run)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(SEQUENCES, collate_fn=pad),
        DataLoader(SEQUENCES[::-1][-150:] + SEQUENCES[-150:][::-1], collate_fn=pad),
        DataLoader(Stream(SEQUENCES), collate_fn=pad),
        DataLoader(range(300), collate_fn=lambda rows: pad([SEQUENCES[row] for row in rows])),
    ],
    ids=["last", "middle", "stream", "looked up by the collate function"],
)
def test_one_long_sequence_decides_and_a_whole_epoch_runs(loader):
    work = workload(data=loader, loss=mean_output)
    limit = hb.Prober(budget="6MiB").probe(work)
    assert limit.max_batch <= 20
    assert epoch_peak(work, limit.max_batch) <= 6 * MIB


def test_one_image_with_many_labels_counts_once():
    samples = [(torch.randn(3, 8, 8), torch.randn(400 if index == 77 else 4, 16)) for index in range(600)]

    def collate(samples):
        return torch.stack([image for image, _ in samples]), torch.cat([boxes for _, boxes in samples])

    work = workload(
        data=DataLoader(samples, collate_fn=collate), loss=lambda model, batch: model(batch[1]).mean()
    )
    limit = hb.Prober(budget="4MiB").probe(work)
    assert 0.85 <= epoch_peak(work, limit.max_batch) / (4 * MIB) <= 1


def test_the_longest_of_each_part_is_in_the_batch_though_they_lie_in_different_samples():
    samples = [(torch.ones(a), torch.ones(b)) for a, b in [(20, 20)] * 50 + [(30, 1), (1, 25)]]
    source = batch_source(
        DataLoader(samples, collate_fn=lambda rows: [pad(part) for part in zip(*rows, strict=True)])
    )
    assert [part.shape for part in source.batch(2)] == [(2, 30), (2, 25)]
    assert min(int(row.sum()) for row in source.batches(8)[-1][1]) == 1


class Counted(Dataset):
    reads = 0

    def __init__(self):
        self.longest = 30

    def __len__(self):
        return 500

    def __getitem__(self, index):
        Counted.reads += 1
        return torch.ones(min(index % 97 + 1, self.longest))


def test_a_data_set_is_scanned_once_and_again_when_it_changes():
    dataset = Counted()
    batch_source(DataLoader(dataset, 4, collate_fn=pad))
    Counted.reads = 0
    assert batch_source(DataLoader(dataset, 8, collate_fn=pad)).batch(2).shape == (2, 30)
    assert Counted.reads < 20
    dataset.longest = 60
    assert batch_source(DataLoader(dataset, 8, collate_fn=pad)).batch(2).shape == (2, 60)


def test_a_scan_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(scan, "MOST_SAMPLES", 50)
    with pytest.warns(UserWarning, match="stopped after 50 of 300, which differ in size"):
        assert batch_source(DataLoader(SEQUENCES[::-1], collate_fn=pad)).batch(2).shape == (2, 100, 16)


def test_a_stream_that_a_scan_would_use_up_is_refused_and_left_whole():
    stream = Stream(sample for sample in SEQUENCES)
    with pytest.raises(hb.Error, match="use up"):
        batch_source(stream)
    assert len(list(stream)) == 300


def test_samples_do_not_drag_their_data_set_along():
    source = batch_source(torch.utils.data.TensorDataset(torch.randn(100_000, 16)))
    assert {sample[0].untyped_storage().nbytes() for sample in source.orders[0][0][1]} == {64}


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Graph:
    def __init__(self, size):
        self.nodes = torch.randn(5 * size, 16)
        self.edges = torch.randint(5 * size, (2, 9 * size))


def pass_messages(model, graph):
    states = model(graph.nodes)
    return torch.zeros_like(states).index_add(0, graph.edges[0], states[graph.edges[1]]).mean()


@pytest.mark.parametrize(
    ("model", "data", "loss"),
    [
        (mlp(), lambda n: UserDict(x=torch.randn(n, 16), ids=["a"] * n), lambda m, b: m(b["x"]).mean()),
        (mlp(), lambda n: Frozen(torch.randn(n, 16)), lambda m, b: m(b.x).mean()),
        (mlp(), lambda n: torch.randn(n, 16).numpy(), lambda m, b: m(torch.from_numpy(b)).mean()),
        (mlp(), Graph, pass_messages),
        (nn.GRU(16, 64), lambda n: pack_sequence([torch.randn(3, 16)] * n), lambda m, b: m(b)[1].mean()),
    ],
    ids=["mapping", "dataclass", "numpy", "graph", "packed"],
)
def test_batches_of_any_make(model, data, loss):
    work = workload(model, data, loss=loss)
    limit = hb.Prober(budget="2MiB").probe(work)
    assert 0.85 <= training_peak(work, limit.max_batch) / (2 * MIB) <= 1


def test_a_collate_function_that_changes_its_samples_leaves_the_data_set_alone():
    def collate(rows):
        labels = torch.tensor([row.pop("label") for row in rows])
        for row in rows:
            row["ids"].append(0)
            row["pixels"] /= 255
        return torch.tensor([row["ids"] for row in rows]), labels

    samples = [{"ids": [1, 2], "label": 1, "pixels": np.full(2, 255.0)} for _ in range(5)]
    source = batch_source(DataLoader(samples, collate_fn=collate))
    assert [source.batch(9)[0].shape for _ in range(2)] == [(9, 3)] * 2
    assert [(row["ids"], row["label"], row["pixels"][0]) for row in samples] == [([1, 2], 1, 255)] * 5


class Forgetful(Dataset):
    def __init__(self):
        self.cache, self.transforms = {}, [functools.partial(np.random.default_rng(0).random, 3)]
        self.noise = random.Random(0).random

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.cache.setdefault(index, self.transforms[0]() + self.noise())


def test_caches_and_generators_under_many_wrappers_are_put_back():
    dataset = Forgetful()
    batch_source(Subset(Subset(ConcatDataset([Subset(dataset, range(10))]), range(10)), range(10)))
    assert dataset.cache == {}
    assert dataset[0].tolist() == Forgetful()[0].tolist()


def test_a_size_that_the_collate_function_draws_is_drawn_many_times():
    def collate(rows):
        return torch.stack(rows).repeat(1, random.choice([1, 1, 1, 8]), 1)

    source = batch_source(DataLoader([torch.ones(1, 16)] * 50, collate_fn=collate))
    random.seed(0)
    assert source.draws_sizes
    assert {batch.shape for batch in source.batches(4)} == {(4, 8, 16)}


def test_each_part_that_is_concatenated_gets_its_own_heaviest_batch():
    graphs = [(torch.ones(40), torch.ones(10))] * 30 + [(torch.ones(5), torch.ones(900))] * 30
    loader = DataLoader(graphs, collate_fn=lambda rows: [torch.cat(part) for part in zip(*rows, strict=True)])
    batches = batch_source(loader).batches(20)
    assert max(len(nodes) for nodes, _ in batches) >= 19 * 40
    assert max(len(edges) for _, edges in batches) >= 19 * 900


def test_with_replacement_the_heaviest_sample_may_fill_the_batch():
    sampler = torch.utils.data.WeightedRandomSampler([1] * 300, 300)
    batches = batch_source(DataLoader(SEQUENCES, sampler=sampler, collate_fn=torch.cat)).batches(5)
    assert max(map(len, batches)) == 500


def test_a_data_set_that_fetches_whole_batches():
    class Table(Dataset):
        def __len__(self):
            return 10

        def __getitems__(self, rows):
            return torch.ones(len(rows), 16)

    source = batch_source(DataLoader(Table(), collate_fn=lambda batch: batch))
    assert (source.batch(25).shape, source.length) == ((25, 16), 10)
