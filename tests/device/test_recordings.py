"""Hold the allocator model, the kinds of failure, the fake GPU and the estimate to what real cards did."""

import statistics

import pytest

import hpo_batch as hb
from benchmarks.card_workloads import CASES
from hpo_batch.device.cuda import Cuda
from hpo_batch.device.failures import classify
from hpo_batch.units import GIB, MIB
from tests.fake_gpu import FakeGpu, out_of_memory_message
from tests.gpu import recording

NONE = pytest.mark.skip(reason="no card has been recorded yet; see docs/gpu.md")
PATHS = sorted(recording.FOLDER.glob("*.json.gz")) or [pytest.param(None, marks=NONE)]


@pytest.fixture(params=PATHS, ids=lambda path: path and path.name)
def recorded(request):
    return recording.load(request.param)


@pytest.fixture
def fake_of_the_card(recorded, tmp_path, monkeypatch):
    card, nvml = recorded["card"], recorded["card"]["nvml"]
    names = nvml and {nvml["uuid"]: nvml["total_bytes"] / card["total_bytes"]}
    gpu = FakeGpu(tmp_path, card["total_bytes"], 0, card["name"], names, uuid=card["uuid"])
    gpu.install(monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpu


def test_the_allocator_model_meets_the_same_peak_and_the_same_oom(recorded):
    traces = recorded["traces"]
    assert any(trace["refused"] for trace in traces) and any(trace["retries"] for trace in traces)
    assert [trace["case"] for trace in traces if not recording.is_modelled(trace)] == []


def test_real_exceptions_are_told_apart_and_the_fake_words_them_alike(recorded, fake_of_the_card):
    failures = {failure["cause"]: failure for failure in recorded["failures"]}
    assert [classify(recording.rebuilt(one)).name for one in failures.values()] == [
        one["kind"] for one in failures.values()
    ]
    assert failures["over_the_cap"]["message"].startswith(out_of_memory_message(2 * GIB))
    with pytest.raises(hb.DeviceBusy), Cuda(0).enforce(3 * GIB, own_process=True):
        raise recording.rebuilt(failures["over_the_cap"])  # under this cap, only the card can have refused it


def test_nvml_knew_the_card_and_agreed_with_cuda(recorded, fake_of_the_card):
    card = recorded["card"]
    assert card["nvml"]["free_bytes"] == pytest.approx(card["free_bytes"], abs=64 * MIB)
    assert Cuda(0).free_bytes() > 0 and not fake_of_the_card.process.has_context


def test_estimates_are_near_the_measured_peaks(recorded):
    errors = []
    for peak in recorded["peaks"]:
        guess = hb.estimate(CASES[peak["case"]].build(False), budget=peak["budget_bytes"], up_to=peak["size"])
        errors.append(abs(guess.bytes_at(peak["size"]) / peak["peak_bytes"] - 1))
    assert statistics.median(errors) <= 0.05


def test_the_replay_tells_a_history_that_follows_the_rules_from_one_that_does_not(tmp_path):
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
    saved = recording.save({"card": {"name": "No card", "torch": "0"}, "traces": [trace]}, tmp_path)
    assert recording.is_modelled(recording.load(saved)["traces"][0])
    assert not recording.is_modelled(trace | {"peak_bytes": 42 * MIB})
    assert not recording.is_modelled(trace | {"refused": []})
