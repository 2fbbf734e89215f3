"""What earlier traces have learned must never show in a later one."""

import pytest
import torch
from torch import nn

from hpo_batch.trace import op_cache
from tests.models import mlp, workload
from tests.trace.traces import trace_of


def images(channels, layout):
    model = nn.Sequential(nn.Conv2d(channels, 1, 1), nn.Tanh(), nn.Conv2d(1, 4, 3)).to(memory_format=layout)
    return workload(
        model,
        lambda size: torch.ones(size, channels, 3, 3).contiguous(memory_format=layout),
        loss=lambda model, batch: (model(batch).transpose(0, 1) * 0.5).sum(),
    )


def with_default_dtype(dtype):
    def loss(model, batch):
        torch.set_default_dtype(dtype)
        table = torch.ones(100)
        torch.set_default_dtype(torch.float32)
        return model(batch[0]).sum() + table.sum()

    return workload(mlp(16, 1), loss=loss)


def with_range(step):
    return workload(mlp(16, 1), loss=lambda model, b: model(b[0]).sum() + torch.arange(0.0, 1.0, step).sum())


@pytest.mark.parametrize(
    "works",
    [
        [workload(mlp(16, 8, 4)), workload(mlp(16, 1, 4))],
        [images(3, torch.contiguous_format), images(1, torch.channels_last), images(5, torch.channels_last)],
        [with_default_dtype(torch.float32), with_default_dtype(torch.float64)],
        [with_range(0.5), with_range(0.01)],
    ],
    ids=["widths", "layouts", "default dtype", "a float that sets a length"],
)
def test_a_trace_is_the_same_with_and_without_shortcuts(works, monkeypatch):
    monkeypatch.setattr(op_cache, "_shared", {})  # one that earlier tests have filled drops its oldest
    after_the_others = [trace_of(work) for work in works]
    assert len({found.digest for found in after_the_others}) == len(works)
    assert not trace_of(works[-1]).shortcuts
    monkeypatch.setattr(op_cache, "_may_skip", lambda *_: False)
    for work, found in zip(works, after_the_others, strict=True):
        plain = trace_of(work)
        assert (found.digest, found.events, found.error) == (plain.digest, plain.events, "")
