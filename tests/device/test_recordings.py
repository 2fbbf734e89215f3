"""Hold the allocator model, the kinds of failure, the context's size and the estimate to what GPUs did.

Each test replays every recording of a real GPU, and also one that is made on the spot and not kept.
"""

import json
import statistics

import pytest
import torch
from torch import nn

from hpo_batch.device.failures import classify
from hpo_batch.memory.gpus import find_gpu, likely_context_bytes
from hpo_batch.units import MIB
from tests.gpu import h100, recording, truth
from tests.workloads.full_size import CASES

ON_THE_SPOT = pytest.param(None, marks=pytest.mark.null_gpu(shared=True, conv_ws=1), id="on the spot")


def record_now(case="unet", budget_bytes=256 * MIB):
    work = CASES[case].training(True)
    limit = truth.true_limit(work, 2, budget_bytes)
    traces = [
        {"case": f"{case} at {size}"} | recording.allocator_trace(work, size, budget_bytes)
        for size in (2, limit, 2 * limit)
    ]
    found = {"gpu": recording.gpu_replies(), "traces": traces} | recording.costs_and_failures()
    work, size = CASES["gpt2"].training(True), 128
    peak = {"case": "gpt2", "is_small": True, "size": size, "budget_bytes": budget_bytes}
    return found | {"peaks": [peak | {"peak_bytes": truth.peak_within(work, size, budget_bytes)}]}


@pytest.fixture(
    scope="module",
    params=[ON_THE_SPOT, *sorted(recording.FOLDER.glob("*.json.gz"))],
    ids=lambda path: path.name,
)
def recorded(request):
    return recording.load(request.param) if request.param else json.loads(json.dumps(record_now()))


def test_the_allocator_model_meets_the_same_peak_and_the_same_oom(recorded):
    traces = recorded["traces"]
    assert any(trace["refused"] for trace in traces) and any(trace["retries"] for trace in traces)
    assert [trace["case"] for trace in traces if not recording.is_modelled(trace)] == []
    # The product assumes rising addresses. On the H100 that is exact on five traces, and 16 MiB off on one.
    for trace in traces:
        assert recording.replayed(trace, 1) == (
            pytest.approx(trace["peak_bytes"], rel=0.005),
            trace["refused"],
        )


def test_real_exceptions_are_told_apart(recorded):
    kinds = [classify(recording.rebuilt(failure)).name for failure in recorded["failures"]]
    assert kinds == ["OUT_OF_MEMORY", "OUT_OF_MEMORY", "STICKY"]
    assert recorded["failures"][0]["message"].startswith("CUDA out of memory. Tried to allocate 2.00 GiB.")


def test_nvml_knew_the_gpu_and_agreed_with_cuda(recorded):
    gpu = recorded["gpu"]
    assert gpu["nvml"]["free_bytes"] == pytest.approx(gpu["free_bytes"], abs=64 * MIB)


def test_a_context_is_no_larger_than_we_allow_before_one_is_measured(recorded):
    gpu = find_gpu(recorded["gpu"]["name"].removeprefix("Null "))
    assert 0 < recorded["costs"]["context_bytes"] <= likely_context_bytes(gpu.capability)


def test_nor_was_any_of_the_h100s():
    largest_mib = max(row["after_steps_mib"] for row in h100.measured("contexts"))
    assert largest_mib * MIB <= likely_context_bytes(find_gpu("H100").capability)


@pytest.mark.parametrize(
    "case", ["lstm", "fourier", "small_cnn", "generator", "temporal_convolutions", "pde", "recommender"]
)
def test_allocated_bytes_are_those_of_the_h100(case):
    assert max(map(abs, h100.peak_errors(case).values())) <= 0.02


def test_recurrent_layers_take_what_they_took_on_the_h100():
    errors = map(h100.layer_errors, h100.measured("recurrent_layers"))
    training, inference = (sorted(map(abs, found)) for found in zip(*errors, strict=True))
    assert statistics.median(training) <= 0.005 and training[-5] <= 0.05 and training[-1] <= 0.1
    assert inference[-1] <= 0.02


@pytest.mark.null_gpu(gpu="H100")
def test_the_null_h100_has_the_real_ones_context_and_workspaces():
    real = recording.load(next(recording.FOLDER.glob("nvidia-h100-*")))["costs"]
    lstm, convolution = nn.LSTM(256, 256, 2).cuda(), nn.Conv2d(128, 256, 3, padding=1).cuda()
    scratch_bytes = recording.scratch_bytes(lstm, torch.ones(128, 32, 256, device="cuda"))
    assert scratch_bytes == pytest.approx(real["lstm_scratch_bytes"], rel=0.05)
    scratch_bytes = recording.scratch_bytes(convolution, torch.ones(1393, 128, 8, 8, device="cuda"))
    assert scratch_bytes == pytest.approx(131.7 * MIB, rel=0.02)  # the last convolution of `small_cnn`
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    context_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
    assert context_bytes == pytest.approx(real["context_bytes"], rel=0.01)


def test_estimates_are_near_the_measured_peaks(recorded):
    errors = []
    for peak in recorded["peaks"]:
        work = CASES[peak["case"]].training(peak["is_small"])
        guess = recording.estimated_bytes(work, peak["size"], peak["budget_bytes"], recorded["gpu"]["name"])
        errors.append(abs(guess / peak["peak_bytes"] - 1))
    assert statistics.median(errors) <= 0.05


def test_the_replay_tells_a_history_that_follows_the_rules_from_one_that_does_not():
    """This history is made up, in the form that torch documents."""
    history = [
        {"action": "free_completed", "addr": 9, "size": 512},
        {"action": "segment_alloc", "addr": 1, "size": 30 * MIB},
        {"action": "alloc", "addr": 1, "size": 30 * MIB},
        {"action": "oom", "size": 20 * MIB},
        {"action": "free_requested", "addr": 1, "size": 30 * MIB},
        {"action": "free_completed", "addr": 1, "size": 30 * MIB},
        {"action": "alloc", "addr": 1, "size": 40 * MIB},
    ]
    events, refused = recording.events_of(history)
    assert (events, refused) == ([30 * MIB, 20 * MIB, ~0, 40 * MIB], [1])
    trace = {"cap_bytes": 44 * MIB, "events": events, "refused": refused, "peak_bytes": 40 * MIB}
    assert recording.is_modelled(trace)
    assert not recording.is_modelled(trace | {"peak_bytes": 42 * MIB})
    assert not recording.is_modelled(trace | {"refused": []})


def test_a_recording_is_named_after_its_gpu_and_reads_back(tmp_path):
    made_up = {"gpu": {"name": "No GPU", "torch": "0.1"}, "traces": []}
    saved = recording.save(made_up, tmp_path)
    assert (saved.name, recording.load(saved)) == ("no-gpu-torch-0-1.json.gz", made_up)
