"""A trace that takes its third step from the base trace must be the one that three steps give."""

from functools import partial

import pytest
import torch

from hpo_batch.device.cpu import Cpu
from hpo_batch.device.cuda import Cuda
from hpo_batch.trace.recorder import Recorder
from tests.models import classify, workload
from tests.trace.traces import trace_of
from tests.workloads import cuda

SIZE = 24


@pytest.fixture
def is_completed(monkeypatch):
    """Compares a trace with the whole one, and says whether it was spared a step."""
    complete_from = Recorder.complete_from

    def compare(work, target):
        spared = []
        monkeypatch.setattr(
            Recorder, "complete_from", lambda *both: spared.append(complete_from(*both)) or spared[-1]
        )
        quick = trace_of(work, SIZE, target)
        monkeypatch.setattr(Recorder, "complete_from", lambda *_: False)
        whole = trace_of(work, SIZE, target)
        for part in ("digest", "events", "step_ends", "optional", "repeats_a_step", "exact"):
            assert getattr(quick, part) == getattr(whole, part), part
        return any(spared)

    return compare


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.SGD, lr=1, momentum=0.9)])
def test_a_plain_step_is_spared_its_third_turn(is_completed, optimizer):
    assert is_completed(workload(optimizer=optimizer), Cpu())


@pytest.mark.null_gpu(gpu="H100", shared=True)
@pytest.mark.parametrize("name", ["convnet_fp16", "unet_fp32", "encoder_bf16"])
def test_so_it_is_on_a_gpu(is_completed, name):
    assert is_completed(cuda.workload(cuda.CASES[name]), Cuda(0))


def counts_its_samples(model, batch):
    model.seen = getattr(model, "seen", 0) + len(batch[0])
    return classify(model, batch) * (model(batch[0]).mean() if model.seen > 2 * SIZE else 1)


def remembers_samples(model, batch):
    model.memory = torch.cat([getattr(model, "memory", batch[0][:0]), batch[0]])[-2 * SIZE :]
    return classify(model, batch)


def loops_over_chunks(model, batch):
    return sum(model(part).mean() for part in batch[0].split(8))


@pytest.mark.parametrize("loss", [counts_its_samples, remembers_samples, loops_over_chunks])
def test_a_step_that_may_change_is_traced_whole(is_completed, loss):
    assert not is_completed(workload(loss=loss), Cpu())
