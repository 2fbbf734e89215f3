from dataclasses import replace

import pytest

import hpo_batch as hb
from hpo_batch.memory.gpus import GPUS
from hpo_batch.units import GIB, MIB
from tests.store import lab
from tests.store.lab import BERT, LONG_GPU, RESNET, TINY, probed, save
from tests.store.reports import A100, CPU, T4


@pytest.fixture
def store(tmp_path):
    return hb.Store(tmp_path / "store.db")


def ran(gpus):
    return [(gpu.device, gpu.basis, gpu.measured_batch) for gpu in gpus if gpu.basis != "estimated"]


def test_gpus_come_smallest_first_and_only_real_runs_are_measured(store):
    gpus = lab.fill(store).fits("resnet", 12)
    assert ran(gpus) == [("T4", "measured", 12), ("A100-80GB", "measured", 64)]
    assert [gpu.capacity_bytes for gpu in gpus] == sorted(gpu.capacity_bytes for gpu in gpus)
    assert all(12 * GIB < gpu.peak_bytes < gpu.capacity_bytes for gpu in gpus)
    by_name = {gpu.device: gpu for gpu in gpus}
    assert len(by_name) == len(gpus)
    assert by_name["T4"].peak_bytes == 12 * GIB + MIB
    # The lab's own GPU, on which only another model ran, stands in for the catalogue's.
    assert by_name[LONG_GPU.device].basis == "estimated"
    assert "A100-40GB" not in by_name


def test_a_gpu_that_is_too_small_is_left_out(store):
    lab.fill(store)
    gpus = store.fits("resnet", 50)
    assert ran(gpus) == [("A100-80GB", "measured", 64)]
    assert min(gpu.capacity_bytes for gpu in gpus) > 50 * GIB
    assert store.fits("resnet", 10**6) == store.fits("resnet", 10**40) == []


def test_above_a_ceiling_there_is_only_an_estimate(store):
    save(store, probed(BERT, LONG_GPU, 8, "ceiling", budget_gib=37, name="bert"))
    gpus = store.fits("bert", 16)
    assert ran(gpus) == []
    assert LONG_GPU.device in [gpu.device for gpu in gpus]


def test_a_probe_on_the_cpu_gives_only_estimates_for_gpus(store):
    save(store, probed(TINY, CPU, 3, budget_gib=4))
    cpu, *gpus = store.fits("net", 2)
    assert ran([cpu]) == [("cpu", "measured", 3)]
    assert {(gpu.basis, gpu.source) for gpu in gpus} == {("estimated", "cpu")}
    assert {gpu.device for gpu in gpus} == {gpu.name for gpu in GPUS}
    assert "cpu" not in [gpu.device for gpu in store.fits("net", 4)]


def test_an_inexact_run_is_a_hint(store):
    save(store, probed(RESNET, A100, 64, exact=False))
    assert ran(store.fits("net", 64)) == [("A100-80GB", "hint", 64)]


def test_a_late_oom_overrides_a_run_and_the_curve(store):
    save(store, probed(RESNET, A100, 16, "ceiling", name="resnet"))
    save(store, probed(RESNET, A100, 64, name="resnet"))
    save(store, lab.late_oom(32))
    assert ran(store.fits("resnet", 16)) == [("A100-80GB", "measured", 16)]
    assert ran(store.fits("resnet", 25)) == [("A100-80GB", "measured", 64)]  # what a probe now answers
    assert ran(store.fits("resnet", 26)) == []
    for size in (31, 32, 64):
        assert all(gpu.capacity_bytes > 85 * GIB for gpu in store.fits("resnet", size))


def test_a_run_just_below_a_late_oom_is_not_safe(store):
    save(store, probed(RESNET, A100, 60, "ceiling", name="resnet"))
    save(store, lab.late_oom(64))
    assert ran(store.fits("resnet", 60)) == []


def test_a_late_oom_under_a_small_budget_leaves_a_run_under_a_large_one(store):
    save(store, probed(RESNET, A100, 64, name="resnet"))
    save(store, lab.late_oom(9, budget_gib=10))
    assert ran(store.fits("resnet", 32)) == [("A100-80GB", "measured", 64)]


def test_a_size_that_also_failed_on_the_gpu_is_not_measured_as_safe(store):
    save(store, probed(RESNET, A100, 64))
    save(store, probed(RESNET, replace(A100, settings={"torch": "2.14.0"}), 59))
    assert ran(store.fits("net", 59)) == [("A100-80GB", "measured", 59)]
    assert ran(store.fits("net", 62)) == ran(store.fits("net", 64)) == []


def test_a_failure_under_a_small_budget_does_not_rule_the_gpu_out(store):
    save(store, probed(RESNET, A100, 4, budget_gib=5))
    assert ("A100-80GB", "estimated") in [(gpu.device, gpu.basis) for gpu in store.fits("net", 32)]


def test_no_gpu_is_promised_a_size_beyond_a_kernels_limit(store):
    save(store, probed(RESNET, A100, 8, "kernel"))
    assert ran(store.fits("net", 8)) == [("A100-80GB", "measured", 8)]
    assert store.fits("net", 9) == []


def test_one_name_may_span_devices_but_not_architectures(store):
    save(store, probed(RESNET, T4, 12, budget_gib=13))
    save(store, probed(TINY, CPU, 3, budget_gib=4))
    assert ran(store.fits("net", 2)) == [("cpu", "measured", 3), ("T4", "measured", 12)]
    save(store, probed(BERT, T4, 1, budget_gib=13))
    with pytest.raises(hb.Error, match=f"(?s)Several different models.*{BERT[:8]}"):
        store.fits("net", 2)
    assert ran(store.fits(BERT[:8], 2)) == []


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", True])
def test_a_bad_size_is_named(store, size):
    with pytest.raises(hb.Error, match="batch_size must be"):
        store.fits("net", size)
