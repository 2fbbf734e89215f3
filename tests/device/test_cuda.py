"""The CUDA back end against tests/fake_gpu.py. Only tests/gpu shows that a card replies as the fake does."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.device.cuda import Cuda
from hpo_batch.errors import UsageError
from hpo_batch.units import GIB, MIB
from tests.fake_gpu import UUID, FakeCuda, FakeGpu, out_of_memory_message
from tests.oracle import training_peak


@pytest.fixture
def card(tmp_path, monkeypatch):
    def install(**options):
        folder = tmp_path / "card"
        folder.mkdir(exist_ok=True)
        gpu = FakeGpu(folder, **{"nvml_names": {f"GPU-{UUID}": 1}} | options)
        gpu.install(monkeypatch.setattr)
        monkeypatch.setattr("hpo_batch.probe.session.open_device", lambda name: FakeCuda(gpu))
        return gpu

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("hpo_batch.probe.session._LONGEST_WAIT_FOR_MEMORY_S", 0.2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield install
    torch.set_num_threads(threads)


def workload(model=None, loss=lambda model, batch: model(batch).relu().mean()):
    """A sample takes about 1 MiB, and little arithmetic."""
    model = model or (lambda: nn.Linear(1, 1024))
    return hb.Workload(model, lambda size: torch.ones(size, 64, 1), loss=loss, optimizer=torch.optim.Adam)


def rows():
    path = os.environ["HPO_BATCH_STORE"]
    return hb.Store(path).results() if os.path.exists(path) else []


def test_a_miss_fills_the_budget_a_hit_runs_nothing_and_nothing_stays_on_the_card(card):
    gpu, prober = card(), hb.Prober(budget="128MiB")
    limit = prober.probe(workload())
    assert limit.peak_bytes % (2 * MIB) == 0, "the peak is of whole segments"
    assert (
        0.6 * 128 * MIB < training_peak(workload(), limit.max_batch) <= limit.peak_bytes <= 0.95 * 128 * MIB
    )
    assert len(limit.attempts) <= 2
    again = prober.probe(workload())
    assert (again.max_batch, again.attempts) == (limit.max_batch, ())
    assert gpu.holdings() == {}
    assert [row.device for row in rows()] == ["Fake GPU"]


def test_our_own_tracer_does_not_make_an_idle_card_busy(card):
    card(capacity_bytes=768 * MIB)
    limit = hb.Prober().probe(workload())
    assert limit.max_batch > 0
    assert limit.budget_bytes == int(128 * MIB * 0.95), "what is free, less a context and the margin"


def test_a_device_that_spills_is_held_to_the_budget(card):
    def unseen_by_the_trace(model, batch):
        kept = [model(batch).relu() for _ in range(3 if type(batch) is torch.Tensor else 1)]
        return sum(part.mean() for part in kept)

    card(spills=True)
    limit = hb.Prober(budget="64MiB").probe(workload(loss=unseen_by_the_trace))
    assert limit.attempts[0] > limit.max_batch > 0
    assert training_peak(workload(loss=unseen_by_the_trace), limit.max_batch) <= 64 * MIB


@pytest.mark.parametrize(
    ("left_mib", "budget"), [(100, None), (100, "128MiB"), (660, None), (660, "128MiB")], ids=str
)
def test_a_busy_card_is_waited_for_and_leaves_no_row(card, left_mib, budget):
    card().hold("neighbour", 8 * GIB - left_mib * MIB)
    with pytest.raises(hb.DeviceBusy, match="busy"):
        hb.Prober(budget=budget).probe(workload())
    assert rows() == []


def test_the_wait_ends_when_the_neighbour_leaves(card, monkeypatch):
    monkeypatch.setattr("hpo_batch.probe.session._LONGEST_WAIT_FOR_MEMORY_S", 60)
    gpu = card()
    gpu.hold("neighbour", 8 * GIB)
    threading.Timer(0.2, gpu.hold, ["neighbour", 0]).start()
    assert hb.Prober(budget="128MiB").probe(workload(), up_to=8).max_batch == 8


def test_a_neighbour_that_comes_and_goes_during_an_attempt_is_not_taken_for_a_limit(card):
    gpu = card()

    def crowded_out(model, batch):
        if type(batch) is not torch.Tensor:
            return model(batch).relu().mean()
        gpu.hold("neighbour", 8 * GIB)
        try:
            return model(batch).relu().mean()
        finally:
            gpu.hold("neighbour", 0)

    with pytest.raises(hb.DeviceBusy, match="was full"):
        hb.Prober(budget="128MiB").probe(workload(loss=crowded_out))
    assert rows() == []


@pytest.mark.parametrize(
    ("message", "neighbour_gib", "is_ours"),
    [
        (out_of_memory_message(3 * GIB), 7, True),  # the cap would have refused it on any card
        (out_of_memory_message(GIB), 7, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", 7, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", 0, True),
        ("FIND was unable to find an engine", 7, False),
        ("DefaultCPUAllocator: can't allocate memory", 0, False),
    ],
)
def test_whose_fault_a_failure_is(card, message, neighbour_gib, is_ours):
    card().hold("neighbour", neighbour_gib * GIB)
    with (
        pytest.raises(RuntimeError if is_ours else hb.DeviceBusy),
        Cuda(0).enforce(2 * GIB, own_process=True),
    ):
        raise RuntimeError(message)


def test_a_card_that_admits_one_process_names_the_cure_and_the_cure_works(card):
    gpu = card(exclusive=True)
    gpu.process.start()
    with pytest.raises(hb.DeviceBusy, match='isolation="inline"'):
        hb.Prober(budget="64MiB").probe(workload(), up_to=8)
    assert hb.Prober(budget="64MiB", isolation="inline").probe(workload(), up_to=8).attempts == (8,)
    assert (gpu.process.fraction, gpu.process.allocator.reserved) == (1.0, 0)


def test_two_workers_are_not_promised_the_same_bytes(card):
    card(capacity_bytes=1536 * MIB)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        one, other = (pool.submit(hb.Prober().probe, workload(), 8).result() for pool in (first, second))
    assert one.max_batch == other.max_batch == 8
    assert one.peak_bytes + other.budget_bytes + 2 * Cuda.worker_bytes <= 1536 * MIB < 2 * one.budget_bytes


def test_a_model_on_the_card_counts_as_free_and_comes_back_whole(card):
    gpu = card(capacity_bytes=1172 * MIB)
    model = nn.Linear(1, 1024)
    model.register_buffer("table", torch.arange(12 * MIB, dtype=torch.float32))
    for tensor in model.state_dict().values():
        gpu.process.book(tensor.untyped_storage())
    limit = hb.Prober().probe(workload(model))
    assert limit.budget_bytes == int(128 * MIB * 0.95)
    assert limit.breakdown.weights > 48 * MIB and limit.max_batch > 0
    assert not gpu.process.has(model.table), "it left the card for the attempt"
    assert torch.equal(model.table, torch.arange(12 * MIB, dtype=torch.float32))


def test_the_users_own_cap_bounds_the_budget(card):
    card().process.set_fraction(0.25)
    assert Cuda(0).default_budget(7 * GIB) == Cuda(0).usable_budget(4 * GIB, 7 * GIB) == 2 * GIB


def test_a_budget_above_the_card_is_refused_and_all_of_the_card_is_what_is_free(card):
    card()
    with pytest.raises(UsageError, match=r"more than the Fake GPU has \(8.0 GiB\)"):
        Cuda(0).usable_budget(9 * GIB, 7 * GIB)
    assert Cuda(0).usable_budget(8 * GIB, 7 * GIB) == 7 * GIB


@pytest.mark.parametrize(
    ("names", "visible", "makes_a_context"),
    [
        ({f"GPU-{UUID}": 1}, "3", False),
        ({f"MIG-{UUID}": 1}, None, False),
        ({f"GPU-{UUID}": 7, "MIG-GPU-ab/1/0": 1}, "MIG-GPU-ab/1/0", False),
        ({f"GPU-{UUID}": 7}, None, True),  # only the card that the slice is cut from
        (None, None, True),
    ],
)
def test_free_memory_is_that_of_the_device_that_torch_uses(
    card, monkeypatch, names, visible, makes_a_context
):
    gpu = card(nvml_names=names)
    gpu.hold("neighbour", 3 * GIB)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Cuda(0).free_bytes() == 5 * GIB - makes_a_context * gpu.context_bytes
    assert "/" not in Cuda(0).identity(), "it names lock files"


def test_a_full_card_with_no_nvml_has_nothing_free(card):
    card(nvml_names=None).hold("neighbour", 8 * GIB)
    assert Cuda(0).free_bytes() == 0


def test_a_worker_that_would_get_another_card_refuses(card, monkeypatch):
    card()
    device = Cuda(0)
    device.identity()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-another")
    with pytest.raises(UsageError, match="CUDA_VISIBLE_DEVICES"), device.enforce(GIB, own_process=True):
        pass


def test_memory_that_the_host_shares_is_half_used_and_not_always_crowded(card, monkeypatch):
    card(integrated=True)
    monkeypatch.setattr("hpo_batch.device.cuda.host_memory", lambda: (8 * GIB, 6 * GIB))
    room_bytes = Cuda(0).free_bytes()
    assert (room_bytes, Cuda(0).default_budget(room_bytes)) == (6 * GIB, 3 * GIB)
    assert not Cuda(0).is_crowded(room_bytes)


def test_the_key_is_the_kind_of_card_and_its_settings_and_not_the_node(card, monkeypatch):
    card()
    key = Cuda(0).environment().key
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert Cuda(1).environment().key == key

    keys = {key}
    changes = [
        lambda: card(model="Fake GPU MIG 1g.5gb"),
        lambda: card(capacity_bytes=16 * GIB),
        lambda: monkeypatch.setattr(torch.backends.cudnn, "benchmark", True),
        lambda: monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),
        lambda: monkeypatch.setattr(
            "hpo_batch.device.cuda.allocator_settings", lambda: "max_split_size_mb:64"
        ),
    ]
    for change in changes:
        change()
        keys.add(Cuda(0).environment().key)
    assert len(keys) == 1 + len(changes)
