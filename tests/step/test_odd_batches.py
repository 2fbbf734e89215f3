"""Batches that cannot be sliced like a dense tensor, and loaders that make one sample at a time."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hpo_batch as hb


def inline(budget="1GiB"):
    return hb.Prober(budget=budget, isolation="inline")


def jagged(rows):
    inputs = torch.nested.nested_tensor(rows, layout=torch.jagged)
    return inputs, torch.nested.nested_tensor_from_jagged(inputs.values().sum(1, True), inputs.offsets())


def jagged_loss(model, batch):
    return (model(batch[0]) - batch[1]).to_padded_tensor(0.0).square().sum(1).mean()


def dense_loss(model, batch):
    dense = batch.to_padded_tensor(0.0) if batch.is_nested else batch.to_dense()
    return model(dense).square().mean()


@pytest.mark.parametrize(
    ("collate", "loss", "lengths"),
    [
        (jagged, jagged_loss, (6, 12)),
        (torch.nested.nested_tensor, dense_loss, (12,)),
        (lambda rows: torch.stack(rows).relu().to_sparse(), dense_loss, (12,)),
    ],
    ids=["jagged", "nested", "sparse"],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_split_gives_the_whole_batchs_gradients(collate, loss, lengths):
    torch.manual_seed(0)
    loader = DataLoader(
        [torch.randn(lengths[i % len(lengths)], 4) for i in range(64)], 64, collate_fn=collate
    )
    model, batch = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 1)), next(iter(loader))
    whole = torch.autograd.grad(loss(model, batch), model.parameters())
    work = hb.Workload(model, loader, loss=loss, optimizer=torch.optim.SGD)

    plan = hb.check(None, work, 64, too_big="split", prober=inline("1MiB"))
    plan.backward(model, batch)
    assert plan.accumulation_steps > 1
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(whole))


def test_bags_with_offsets_are_refused_with_the_line_to_write():
    def bags(size):
        return torch.zeros(size), torch.arange(size) * 3, torch.zeros(3 * size, dtype=torch.long)

    def loss(model, batch):
        return model(batch[2], batch[1]).tanh().mean()

    work = hb.Workload(nn.EmbeddingBag(2, 4096), bags, loss=loss, optimizer=torch.optim.SGD)
    with pytest.raises(hb.Error, match="split=lambda batch, size") as raised:
        hb.check(None, work, 64, too_big="split", prober=inline("1MiB"))
    assert "Traceback" not in str(raised.value)


def test_a_loader_of_single_samples_is_never_asked_for_two():
    def loss(model, batch):
        (sample,) = batch
        return model(sample).mean()

    loader = DataLoader([torch.randn(8 + extra, 4) for extra in range(10)], batch_size=1)
    options = {"loss": loss, "evaluate": loss, "eval_data": loader, "optimizer": torch.optim.SGD}
    work = hb.Workload(nn.Linear(4, 4), loader, **options)
    first, again = (hb.check(None, work, 1, prober=inline()) for _ in range(2))
    assert (first.batch_size, first.eval_batch_size, again.limit.attempts) == (1, 1, ())
