"""Batches of any class are weighed and moved, and drawing them leaves the user's generators alone."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    TensorDataset,
)

import hpo_batch as hb
from hpo_batch.data.batches import batch_source
from hpo_batch.data.containers import copy_to, map_tensors, shapes_of, tensors_of
from tests.data.loaders import TEXTS, Mapped
from tests.models import workload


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
