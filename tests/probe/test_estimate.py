import copy
import os
import pickle
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import hpo_batch as hb
from tests.models import GIB, MIB
from tests.oracle import training_peak
from tests.workloads import cuda
from tests.workloads.cuda import ADAM, Case


def mlp():
    return nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 8))


def workload(model=mlp, data=lambda size: torch.randn(size, 64, 8), **options):
    if "step" not in options:
        options.setdefault("loss", lambda model, batch: model(batch).mean())
    return hb.Workload(model, data, **{"optimizer": torch.optim.Adam} | options)


def has_caveat(guess, words):
    return any(words in caveat for caveat in guess.caveats)


def test_the_figures_of_an_estimate_agree():
    guess = hb.estimate(workload(), budget="4GiB")
    tensors = training_peak(workload(), 1024)
    assert tensors + 16 * MIB <= guess.allocated_at(1024) <= guess.bytes_at(1024)
    assert guess.bytes_at(guess.max_batch) <= guess.budget_bytes == 4 * GIB
    assert guess.bytes_at(int(guess.max_batch * 1.1)) > 4 * GIB
    assert guess.max_batch > 0.7 * 1024 * 4 * GIB / tensors
    assert sum(guess.breakdown.values()) == guess.bytes_at(guess.max_batch)
    assert (guess.bound, guess.eval_batch) == ("memory", None)
    assert not isinstance(guess, hb.Limit)
    assert pickle.loads(pickle.dumps(guess)).bytes_at(7) == guess.bytes_at(7)
    assert guess.allocated_at(2 * guess.max_batch) > 4 * GIB
    for figure in (guess.bytes_at, guess.allocated_at):
        with pytest.raises(hb.Error, match="batch_size"):
            figure(0)


@pytest.mark.null_gpu(gpu="A100")
def test_the_figures_are_those_of_a_plain_loop_at_sizes_that_were_never_traced():
    case = Case("mlp", mlp, lambda n: (torch.zeros(n, 64, 8),), lambda m, b: m(b[0]).mean(), ADAM, None)
    guess = hb.estimate(cuda.workload(case), "A100", "4GiB")
    for size in (10, 1100, 5000):
        allocated, reserved = cuda.real_peaks(case, size, 4 * GIB)
        assert guess.allocated_at(size) == pytest.approx(allocated, rel=0.03)
        assert guess.bytes_at(size) == pytest.approx(reserved, rel=0.03)
    assert cuda.real_peaks(case, guess.max_batch, 4 * GIB)
    assert not cuda.real_peaks(case, int(guess.max_batch * 1.02), 4 * GIB)


def test_a_gpu_leaves_room_for_a_context_and_the_margin():
    work = workload(data=lambda size: torch.randn(size, 512, 8), evaluate=lambda model, batch: model(batch))
    small, half = hb.estimate(work, gpu="Tesla T4"), hb.estimate(work, "A100-80GB", "50%")
    assert 12.5 * GIB < small.budget_bytes < 13.5 * GIB and 39 * GIB < half.budget_bytes < 40 * GIB
    assert 2.7 < half.max_batch / small.max_batch < 3.3
    assert small.eval_batch > small.max_batch
    assert str(small).startswith(f"Estimate for T4: about {small.max_batch} in a batch, using ")
    assert all(caveat in str(small) for caveat in small.caveats) and has_caveat(small, "Nothing ran")


def test_it_leaves_no_trace_and_touches_no_store():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    optimizer, data = torch.optim.Adam(model.parameters()), TensorDataset(torch.randn(10, 8))
    work = workload(model, data, loss=lambda model, batch: model(batch[0]).mean(), optimizer=optimizer)
    weights, generators = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    guess = hb.estimate(work, budget="1GiB")
    assert (guess.max_batch, guess.bound) == (10, "ceiling")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert not (model.training or optimizer.state or model[0].weight.grad)
    assert not os.path.exists(os.environ["HPO_BATCH_STORE"])


def test_a_model_far_larger_than_this_host_costs_no_memory_and_does_not_fit():
    guess = hb.estimate(
        workload(lambda: nn.Linear(2**17, 2**17).cuda(), lambda n: torch.ones(n, 2**17)), "H200"
    )
    assert guess.max_batch == 0
    assert [guess.breakdown[part] // GIB for part in ("weights", "gradients", "optimizer")] == [64, 64, 128]
    assert guess.bytes_at(1) // GIB == 5 * 64, "the multi-tensor Adam takes one more copy"
    assert "no batch fits" in str(guess)


def test_a_step_written_for_cuda_gives_what_the_same_step_gives_without_naming_it():
    def step_on(device):
        def step(model, batch, optimizer):
            def forward(x):
                return model(x.to(device, non_blocking=True) + torch.ones(1, device=device))

            batch = batch.pin_memory().cuda() if device == "cuda" else batch
            if device == "cuda":
                with torch.cuda.device(0):
                    torch.cuda.reset_peak_memory_stats()
            with torch.autocast(device, torch.float16):
                loss = checkpoint(forward, batch, use_reentrant=False).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            getattr(torch, device).synchronize()

        return workload(lambda: mlp().to(device), lambda n: torch.randn(n, 64, 8, device=device), step=step)

    named, plain = (hb.estimate(step_on(device), budget="2GiB") for device in ("cuda", "cpu"))
    assert (named.max_batch, named.caveats) == (plain.max_batch, plain.caveats)
    assert not has_caveat(named, "differently")
    assert named.max_batch > 1.5 * hb.estimate(workload(), budget="2GiB").max_batch, "autocast halves it"


def test_a_quadratic_loss_is_followed_also_beyond_the_ceiling():
    def loss(model, batch):
        return F.cross_entropy(model(batch) @ model(batch).T, torch.arange(len(batch)))

    guess = hb.estimate(workload(data=lambda size: torch.randn(size, 8), loss=loss), budget="80GiB", up_to=64)
    assert 3.8 < guess.allocated_at(40_000) / guess.allocated_at(20_000) < 4.1


def test_an_lstm_counts_what_cudnn_keeps_for_backward():
    work = workload(lambda: nn.LSTM(8, 64, 2, batch_first=True), loss=lambda model, x: model(x)[0].mean())
    gates_and_cells = 2 * 5 * 64 * 64 * 4
    assert hb.estimate(work, budget="8GiB").bytes_at(4096) > 4096 * gates_and_cells


def test_a_convolution_takes_a_workspace_where_there_is_room_and_needs_none():
    work = workload(lambda: nn.Conv2d(16, 16, 3, padding=1), lambda size: torch.randn(size, 16, 128, 128))
    with_tensor_cores, without = (hb.estimate(work, gpu, "8GiB") for gpu in ("A100", "P100"))
    assert with_tensor_cores.bytes_at(512) >= without.bytes_at(512) + 512 * MIB
    assert with_tensor_cores.max_batch == without.max_batch
    assert with_tensor_cores.bytes_at(without.max_batch) <= 8 * GIB


def test_a_data_function_that_runs_out_lowers_the_ceiling():
    samples = torch.randn(50, 8)
    guess = hb.estimate(workload(data=lambda size: samples[:size]), budget="1GiB")
    assert (guess.max_batch, guess.bound) == (50, "ceiling")


def test_what_makes_it_unsure_is_said(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    work = workload(
        loss=lambda model, batch: model(batch).mean() * batch.max().item(), autocast=torch.bfloat16
    )
    unsure = hb.estimate(work, gpu="V100")
    monkeypatch.undo()
    plain = hb.estimate(workload(), gpu="A100")
    for words in (".item()", "no bfloat16", "cudnn.benchmark"):
        assert has_caveat(unsure, words) and not has_caveat(plain, words)
    assert unsure.breakdown.optimizer > 0


def test_a_step_that_fakes_cannot_follow_is_run_on_the_cpu():
    def loss(model, batch):
        return model(torch.from_numpy(batch.cpu().numpy() * 2).cuda()).mean()

    rough = hb.estimate(workload(loss=loss), budget="2GiB")
    assert has_caveat(rough, "cannot follow")
    assert rough.bytes_at(512) == pytest.approx(training_peak(workload(), 512), rel=0.05)


def test_a_bug_is_an_error_and_no_estimate():
    with pytest.raises(hb.WorkloadError, match="shapes cannot be multiplied"):
        hb.estimate(workload(data=lambda size: torch.randn(size, 9)), gpu="T4")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "Name a GPU or a budget"),
        ({"gpu": "Voodoo"}, "not in the catalogue"),
        ({"budget": "80%"}, "share of no GPU"),
        ({"budget": 24}, "24GiB"),
        ({"gpu": "T4", "budget": "24GiB"}, "more than the T4 has"),
        ({"gpu": "T4", "up_to": 0}, "up_to"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, words):
    with pytest.raises(hb.Error, match=words):
        hb.estimate(workload(), **arguments)


def test_a_detector_is_traced_and_not_run(caplog):
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    def detector():
        backbone = nn.Conv2d(3, 8, 3, stride=4)
        backbone.out_channels = 8
        anchors = AnchorGenerator(((32,),), ((0.5, 1, 2),))
        return FasterRCNN(backbone, 3, min_size=128, max_size=128, rpn_anchor_generator=anchors)

    def detect(model, batch):
        targets = [{"boxes": boxes, "labels": labels} for boxes, labels in zip(*batch[1:], strict=True)]
        return sum(model(list(batch[0]), targets).values())

    def images(size):
        boxes = torch.tensor([0.0, 0, 32, 32]).repeat(size, 1, 1)
        return torch.rand(size, 3, 128, 128), boxes, torch.ones(size, 1, dtype=torch.int64)

    with caplog.at_level("INFO", "hpo_batch.probe"):
        found = hb.estimate(hb.Workload(detector, images, loss=detect, optimizer=torch.optim.SGD), gpu="H100")
    assert found.max_batch > 1000 and "Running" not in caplog.text
    assert max(map(int, re.findall(r"Tracing train at batch (\d+)", caplog.text))) < 100
