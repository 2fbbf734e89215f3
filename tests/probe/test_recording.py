"""Where kernels take other workspaces than our rules say, the real allocations set the curve right."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.device.cuda import Cuda
from hpo_batch.memory.epochs import fits_epochs
from hpo_batch.probe.actions import RunAttempt, RunRecording
from hpo_batch.probe.traces import Traces
from hpo_batch.probe.worker import open_worker
from hpo_batch.records import Candidate, Task
from tests.gpu import truth
from tests.gpu.test_probe import wide


class Recurrent(nn.LSTM):
    def forward(self, rows):
        return super().forward(rows)[0].mean(1)


def convnet():
    stem = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*stem, nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(64, 8, 2, 2))


def generator():
    layers = [nn.Unflatten(1, (100, 1, 1))]
    for inputs, outputs in pairwise((100, 512, 256, 128, 64)):
        stride, padding = (1, 0) if inputs == 100 else (2, 1)
        layers += [
            nn.ConvTranspose2d(inputs, outputs, 4, stride, padding),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1))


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
        on_an_h100(generator, (100,), conv_ws=2),
        on_an_h100(generator, (100,), conv_ws=6),
    ],
)
def test_three_attempts_reach_the_limit_and_the_next_probe_is_a_hit(model, sample_shape):
    def data(size):
        return [torch.zeros(size, *sample_shape)]

    work = hb.Workload(model, data, loss=energy, evaluate=energy, optimizer=torch.optim.Adam)
    limit = hb.Prober(budget="2GiB").probe(work)
    assert len(limit.attempts) <= 3
    assert truth.peak_within(work, limit.max_batch, 2**31, eval_size=limit.eval_batch)
    assert limit.max_batch >= 0.88 * truth.true_limit(work, limit.max_batch, limit.budget_bytes)
    again = hb.Prober(budget="2GiB").probe(work)
    assert (again.max_batch, again.eval_batch, again.attempts) == (limit.max_batch, limit.eval_batch, ())


@pytest.mark.null_gpu(gpu="H100", mib=16384)
def test_with_workspaces_as_an_h100_takes_them_the_replay_foresees_which_sizes_fail():
    """Near the limit, sizes pass and fail in turns, as workspaces find room or do not."""
    work = hb.Workload(
        generator, lambda size: [torch.zeros(size, 100)], loss=energy, optimizer=torch.optim.Adam
    )
    cap_bytes, real, foreseen = 2**31, [], []
    with open_worker(work, Cuda(0), inline=False, timeout_s=600) as worker:
        traces = Traces({size: worker.trace(Task(), size) for size in (2, 3, 1000)}, caching=True)
        most = traces.curve.largest(cap_bytes, 4096)
        for size in range(most, most * 4 // 5, -most // 50):
            attempt = RunAttempt(
                candidate=Candidate(size),
                task=Task(),
                training_key=("train", ""),
                allowed_bytes=cap_bytes,
                need_bytes=0,
            )
            real.append(worker.run(attempt, cap_bytes).failure is None)
            foreseen.append(fits_epochs(traces.steps, size, caps=(cap_bytes,)))
    assert foreseen == real
    assert len(set(real)) == 2


@pytest.mark.null_gpu(gpu="H100", mib=16384, rnn_ws=6)
def test_a_recording_under_autocast_can_be_replayed():
    """Autocast frees its copies of the weights in the order of their addresses."""

    def model():
        return nn.Sequential(Recurrent(64, 256, batch_first=True), *(nn.Linear(256, 256) for _ in range(12)))

    def data(size):
        return [torch.zeros(size, 100, 64)]

    work = hb.Workload(model, data, loss=energy, optimizer=torch.optim.Adam, autocast=torch.float16)
    with open_worker(work, Cuda(0), inline=False, timeout_s=600) as worker:
        traces = Traces({size: worker.trace(Task(), size) for size in (2, 3)}, caching=True)
        recorded = traces.add_recorded(worker.run(RunRecording((Task(),), 200, 1), 2**31)[Task()])
    assert recorded.steps and recorded.curve.live_bytes(200) > 2 * traces.curve.live_bytes(200)


@pytest.mark.null_gpu(gpu="H100", shared=True)
def test_a_cache_that_fragments_only_in_the_second_epoch_gets_room():
    work, budget_bytes = wide(), int(0.4 * 81079) * 2**20
    size = hb.Prober(budget=budget_bytes).probe(work, up_to=65536).max_batch
    for last_share in truth.LAST_SHARES:
        batches = (batch for steps in (3, 4, 2) for batch in truth._batches(work, size, steps, last_share))
        with truth.capped(budget_bytes):
            model = copy.deepcopy(work.model).cuda()
            truth._train_epoch(work, model, work.optimizer(model.parameters()), batches)
            assert torch.cuda.max_memory_reserved() > 0.7 * budget_bytes
            del model
