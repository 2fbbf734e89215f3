"""Where kernels take other workspaces than our rules say, the real allocations set the curve right."""

import pytest
import torch
from torch import nn

import hpo_batch as hb
from tests.gpu import truth


class Recurrent(nn.LSTM):
    def forward(self, rows):
        return super().forward(rows)[0].mean(1)


def convnet():
    stem = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*stem, nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(64, 8, 2, 2))


def energy(model, batch):
    return model(batch[0]).square().mean()


def on_an_h100(model, sample_shape, **settings):
    mark = pytest.mark.null_gpu(gpu="H100", mib=16384, **settings)
    return pytest.param(model, sample_shape, marks=mark, id=str(settings))


@pytest.mark.parametrize(
    ("model", "sample_shape"),
    [
        on_an_h100(lambda: Recurrent(64, 256, 2, batch_first=True), (100, 64), rnn_ws=0),
        on_an_h100(lambda: Recurrent(64, 256, 2, batch_first=True), (100, 64), rnn_ws=6),
        on_an_h100(convnet, (3, 64, 64), conv_ws=4),
    ],
)
def test_three_attempts_reach_the_limit_and_the_next_probe_is_a_hit(model, sample_shape):
    def data(size):
        return [torch.zeros(size, *sample_shape)]

    work = hb.Workload(model, data, loss=energy, evaluate=energy, optimizer=torch.optim.Adam)
    limit = hb.Prober(budget="2GiB").probe(work)
    assert len(limit.attempts) == 3
    assert truth.peak_within(work, limit.max_batch, 2**31, eval_size=limit.eval_batch)
    assert limit.max_batch >= 0.88 * truth.true_limit(work, limit.max_batch, limit.budget_bytes)
    again = hb.Prober(budget="2GiB").probe(work)
    assert (again.max_batch, again.eval_batch, again.attempts) == (limit.max_batch, limit.eval_batch, ())
