"""Batches come through the user's real loader: its samplers, its fetcher, its `__iter__` and its workers."""

import copy
import itertools
import math
import random
import threading
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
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
from hpo_batch.workload.batches import batch_source
from hpo_batch.workload.containers import copy_to, map_tensors, shapes_of, tensors_of
from tests.models import ADAM, MIB, mlp, workload
from tests.oracle import peak_of

TEXTS = [torch.ones(90 if index == 37 else 4 + index % 5, 16) for index in range(60)]


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def shapes_at(data, size):
    """Of a copy, as a worker gets one."""
    source = cloudpickle.loads(cloudpickle.dumps(batch_source(data)))
    return {tuple(tensors_of(batch)[0].shape) for batch in source.batches(size)}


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


class Mapped:
    """As in the tutorial of `torch.nn`."""

    def __init__(self, loader, function):
        self.loader, self.function = loader, function

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return map(self.function, self.loader)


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


class Callable:
    def __init__(self, x):
        self.x, self.me = x, self

    def __call__(self):
        return self.x


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class MoreSlots(Slotted):
    __slots__ = ("unset",)


class AttributeDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Pair(tuple):
    def __new__(cls, x):
        return super().__new__(cls, (x, 0))

    x = property(lambda self: self[0])


@pytest.mark.parametrize("kind", [Callable, MoreSlots, AttributeDict, Pair])
def test_a_batch_of_any_class_is_weighed_and_moved(kind):
    batch = deque([kind(torch.ones(3, 5))])
    (moved,) = copy_to(batch, "meta")
    assert (type(moved), moved.x.device.type, batch[0].x.device.type) == (kind, "meta", "cpu")
    assert set(shapes_of(batch).values()) == {(3, 5)}


def test_a_sparse_sample_is_weighed_by_its_entries():
    matrices = (
        [torch.eye(9).to_sparse()] * 5 + [torch.ones(9, 9).to_sparse()] + [torch.eye(9).to_sparse()] * 5
    )
    (batch, _) = batch_source(DataLoader(matrices, collate_fn=torch.stack)).batches(2)
    assert len(batch.coalesce().values()) == 81 + 9


def test_graphs_are_weighed_and_moved():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=x, edge_index=torch.zeros(2, 3 * len(x), dtype=int)) for x in TEXTS]
    batch = batch_source(geometric.loader.DataLoader(graphs, 4)).batch(3)
    moved = map_tensors(batch, lambda tensor: tensor.to("meta"))
    assert batch.x.is_cpu
    del batch
    assert (moved.num_graphs, moved.num_nodes, moved.num_edges) == (3, 106, 318)
    assert {tensor.device.type for _, tensor in moved} == {"meta"}


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_loss_with_its_own_generator_is_probed_and_leaves_it_alone(isolation):
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()

    def loss(model, batch):
        return model(batch + torch.randn(batch.shape, generator=generator)).mean()

    work = workload(nn.Linear(8, 8), lambda size: torch.zeros(size, 8), loss=loss)
    prober = hb.Prober(budget="16MiB", isolation=isolation)
    assert [prober.probe(work, up_to=8).attempts for _ in range(2)] == [(8,), ()]
    assert torch.equal(generator.get_state(), before)


@pytest.mark.null_gpu(mib=1024)
def test_batches_end_up_on_the_host_and_draws_on_the_gpu_leave_no_trace():
    table = torch.ones(60, 16, device="cuda")
    before = torch.cuda.get_rng_state()
    noisy = Mapped(DataLoader(TensorDataset(table), 4), lambda batch: torch.rand_like(batch[0].cuda()))
    with ThreadPoolExecutor(1) as other:
        other.submit(int)
        for data in (lambda size: table[:size], TensorDataset(table), noisy):
            (tensor,) = tensors_of(batch_source(data).batch(5))
            assert (tensor.shape, tensor.device.type) == ((5, 16), "cpu")
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.null_gpu(mib=2048)
@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_loss_with_a_generator_on_the_gpu(isolation):
    generator = torch.Generator("cuda").manual_seed(3)
    before = generator.get_state()

    def loss(model, batch):
        return model(batch + torch.randn(batch.shape, generator=generator, device="cuda")).mean()

    data = Mapped(DataLoader([torch.ones(8)] * 20, 4), lambda batch: batch.cuda().repeat(2, 1))
    prober = hb.Prober(budget="256MiB", isolation=isolation)
    work = workload(nn.Linear(8, 8), data, loss=loss)
    assert [prober.probe(work, up_to=8).attempts for _ in range(2)] == [(8,), ()]
    assert torch.equal(generator.get_state(), before)
