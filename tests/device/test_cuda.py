"""Probes on the null GPU, with neighbours and setups that a test cannot ask of a real one."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import UsageError
from hpo_batch.memory.gpus import CONTEXT_BYTES
from hpo_batch.units import GIB, MIB
from tests import null_gpu
from tests.gpu import truth
from tests.gpu.neighbour import Neighbour, call_neighbour, neighbours_on_call

pytestmark = pytest.mark.null_gpu(mib=8192)
shared = pytest.mark.null_gpu(shared=True)

WAIT_S = 2  # a prober's timeout also bounds its wait for memory
SLICE, OLD_STYLE_SLICE = "MIG-a0111111-1111-1111-1111-111111111111", "MIG-GPU-ab/1/0"


def mean_output(model, batch):
    return model(batch).relu().mean()


def workload(loss=mean_output):
    """A sample takes about 1 MiB."""
    return hb.Workload(
        lambda: nn.Linear(1, 1024),
        lambda size: torch.ones(size, 64, 1),
        loss=loss,
        optimizer=torch.optim.Adam,
    )


def is_real(batch):
    return type(batch) is torch.Tensor


def inline(**options):
    """It needs no worker, whose start takes seconds."""
    return hb.Prober(isolation="inline", **options)


def rows():
    path = os.environ["HPO_BATCH_STORE"]
    return hb.Store(path).results() if os.path.exists(path) else []


@shared
def test_a_miss_fills_the_budget_a_hit_runs_nothing_and_the_caller_needs_no_context():
    prober = hb.Prober(budget="256MiB")
    limit = prober.probe(workload())
    again = prober.probe(workload())
    assert (again.max_batch, again.attempts) == (limit.max_batch, ())
    assert 1 <= len(limit.attempts) <= 2
    assert [row.device for row in rows()] == ["Null RTX3090"]
    assert not torch._C._cuda_hasPrimaryContext(0)
    assert truth.free_bytes() == (8192 - 400) * MIB, "only this process's new context is on the GPU"
    assert limit.peak_bytes % (2 * MIB) == 0, "the peak is of whole segments"
    peak_bytes = truth.peak_within(workload(), limit.max_batch, limit.budget_bytes)
    assert 0.8 * 256 * MIB < peak_bytes <= 0.95 * 256 * MIB


@shared
@pytest.mark.parametrize("spills", [False, True])
def test_a_step_that_needs_more_than_its_trace_is_held_to_the_budget(spills):
    def unseen_by_the_trace(model, batch):
        if spills:  # then nothing throws, as where the driver spills to the host
            torch.cuda.set_per_process_memory_fraction(1.0)
        kept = [model(batch).relu() for _ in range(3 if is_real(batch) else 1)]
        return sum(part.mean() for part in kept)

    limit = hb.Prober(budget="128MiB").probe(workload(loss=unseen_by_the_trace))
    assert limit.attempts[0] > limit.max_batch > 0
    assert truth.peak_within(workload(loss=unseen_by_the_trace), limit.max_batch, None) <= 128 * MIB


@shared
@pytest.mark.parametrize("budget", [None, "128MiB"])
@pytest.mark.parametrize("left_mib", [100, 660])
def test_a_busy_gpu_is_waited_for_and_leaves_no_row(left_mib, budget):
    with Neighbour(leaving=left_mib * MIB), pytest.raises(hb.DeviceBusy, match="busy"):
        hb.Prober(budget=budget, timeout=WAIT_S).probe(workload())
    assert rows() == []


@shared
def test_the_wait_ends_when_the_neighbour_leaves():
    leaving = threading.Timer(0.5, Neighbour(leaving=0).leave)
    leaving.start()
    assert hb.Prober(budget="128MiB").probe(workload(), up_to=8).max_batch == 8
    leaving.join()


@pytest.fixture
def address():
    with neighbours_on_call() as found:
        yield found


@shared
def test_a_neighbour_that_comes_and_goes_during_an_attempt_is_not_taken_for_a_limit(address):
    def crowded_out(model, batch):
        if not is_real(batch):
            return mean_output(model, batch)
        with call_neighbour(address, leaving=0):
            return mean_output(model, batch)

    with pytest.raises(hb.DeviceBusy):
        hb.Prober(budget="128MiB", timeout=WAIT_S).probe(workload(loss=crowded_out))
    assert rows() == []


neighbours_of_the_worker = ExitStack()  # they end with it


@shared
@pytest.mark.parametrize(
    ("failure", "is_crowded", "is_about_the_model"),
    [
        (3 * GIB, True, True),  # the budget would have refused it on any GPU
        (GIB, True, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", True, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", False, True),
        ("FIND was unable to find an engine", True, False),
        ("DefaultCPUAllocator: can't allocate memory", False, False),
    ],
)
def test_whose_fault_a_failure_is(failure, is_crowded, is_about_the_model, address):
    def failing(model, batch):
        if is_real(batch):
            if is_crowded:
                neighbours_of_the_worker.enter_context(call_neighbour(address, leaving=256 * MIB))
            if isinstance(failure, str):
                raise RuntimeError(failure)
            torch.empty(failure, dtype=torch.uint8, device=batch.device)
        return mean_output(model, batch)

    prober = hb.Prober(budget="2GiB", timeout=WAIT_S)
    if is_about_the_model:
        assert prober.probe(workload(loss=failing), up_to=1).max_batch == 0
    else:
        with pytest.raises(hb.DeviceBusy):
            prober.probe(workload(loss=failing), up_to=1)
        assert rows() == []


@shared
def test_a_worker_that_would_get_another_gpu_refuses(monkeypatch):
    torch.cuda.init()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-of-no-machine")
    with pytest.raises(UsageError, match="CUDA_VISIBLE_DEVICES"):
        hb.Prober().probe(workload(), up_to=8)


@pytest.mark.null_gpu(mib=CONTEXT_BYTES // MIB + 128, reserve_mib=32)
def test_our_own_tracer_does_not_make_an_idle_gpu_busy():
    limit = hb.Prober().probe(workload())
    assert limit.max_batch > 0
    assert limit.budget_bytes == int(128 * MIB * 0.95), "what is free, less a context and the margin"


@pytest.mark.null_gpu(exclusive=True)
def test_a_gpu_that_admits_one_process_names_the_fix_and_the_fix_works():
    torch.cuda.synchronize()
    with pytest.raises(hb.DeviceBusy, match='isolation="inline"'):
        hb.Prober(budget="64MiB").probe(workload(), up_to=8)
    assert inline(budget="64MiB").probe(workload(), up_to=8).attempts == (8,)
    assert (torch.cuda.get_per_process_memory_fraction(), torch.cuda.memory_reserved()) == (1.0, 0)


@pytest.mark.parametrize("budget", [None, "4GiB"])
def test_the_users_own_cap_bounds_the_budget(budget):
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert inline(budget=budget, margin=0).probe(workload(), up_to=2).budget_bytes == 2 * GIB
    assert torch.cuda.get_per_process_memory_fraction() == 0.25


def test_a_budget_above_the_gpu_is_refused_and_all_of_the_gpu_is_what_is_free():
    with pytest.raises(UsageError, match=r"more than the Null RTX3090 has \(8.0 GiB\)"):
        inline(budget="9GiB").probe(workload())
    plan = hb.check(None, workload(), 65_536, "shrink", inline(budget="100%", margin=0, timeout=WAIT_S))
    assert 6.5 * GIB < plan.limit.peak_bytes <= plan.limit.budget_bytes <= truth.free_bytes()


@pytest.mark.parametrize(
    "visible",
    [
        pytest.param("0", id="whole"),
        pytest.param("0", marks=pytest.mark.null_gpu(mig=SLICE, slices=7), id="slice"),
        pytest.param(OLD_STYLE_SLICE, marks=pytest.mark.null_gpu(mig=OLD_STYLE_SLICE, slices=7)),
        pytest.param("0", marks=pytest.mark.null_gpu(slices=7), id="NVML knows only the slice's GPU"),
        pytest.param("0", marks=pytest.mark.null_gpu(nvml=False), id="no NVML"),
        pytest.param("1,0", marks=pytest.mark.null_gpu(count=2), id="reordered"),
    ],
)
def test_free_memory_is_that_of_the_device_that_torch_uses(visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with Neighbour(leaving=5 * GIB):
        budget_bytes = inline(margin=0).probe(workload(), up_to=2).budget_bytes
        assert truth.free_bytes() - GIB < budget_bytes <= truth.free_bytes() < 5 * GIB
    locks = list(Path(os.environ["HPO_BATCH_LOCK_DIR"]).iterdir())
    assert all(map(Path.is_file, locks)), "a slice's name has slashes, which must not make folders"


@pytest.mark.null_gpu(nvml=False)
def test_a_full_gpu_with_no_nvml_is_busy():
    with Neighbour(leaving=0), pytest.raises(hb.DeviceBusy, match="busy"):
        inline(timeout=0.1).probe(workload())


@pytest.mark.null_gpu(integrated=True, mib=2048)
def test_memory_that_the_host_shares_is_half_used():
    limit = inline(margin=0).probe(workload())
    assert limit.max_batch > 0 and 512 * MIB < limit.budget_bytes <= GIB


def is_hit(variables, device="cuda:0", cudnn_benchmark=False, allocator=""):
    os.environ.update(variables)
    torch.backends.cudnn.benchmark = cudnn_benchmark
    torch.cuda.init()
    torch.cuda.memory._set_allocator_settings(allocator)
    return not inline(device=device, budget="1GiB").probe(workload(), up_to=8).attempts


@pytest.mark.null_gpu(count=3)
def test_rows_are_shared_by_the_kind_of_gpu_and_its_settings_and_not_by_the_node():
    def in_a_new_process(variables, **options):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(is_hit, variables, **options).result()

    assert not in_a_new_process({})
    assert in_a_new_process({"CUDA_VISIBLE_DEVICES": "2,1"}, device="cuda:1")
    assert not in_a_new_process({"NULLGPU_NAME": "Null RTX3090 MIG 1g.5gb"})
    assert not in_a_new_process({"NULLGPU_MIB": "16384"})
    assert not in_a_new_process({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    assert not in_a_new_process({}, cudnn_benchmark=True)
    assert not in_a_new_process({}, allocator="max_split_size_mb:64")
    assert null_gpu.contexts_made() == 7


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_probe_of_the_cpu_and_an_estimate_make_no_cuda_context(isolation):
    prober = hb.Prober(device="cpu", budget="64MiB", isolation=isolation)
    assert hb.check(None, workload(), 8, prober=prober).batch_size == 8
    assert hb.estimate(workload(), "T4", up_to=8).max_batch == 8
    assert null_gpu.contexts_made() == 0


@pytest.mark.null_gpu(cc=60, name="Null P100")
@pytest.mark.filterwarnings("ignore:(?s).*(capability|compatible|CC ):UserWarning")
def test_a_gpu_that_is_too_old_for_the_build_of_torch_names_the_build_that_has_it():
    with pytest.raises(UsageError, match=r"no kernels for the Null P100.*cu126"):
        inline().probe(workload())


@pytest.mark.parametrize("device", ["cuda", "auto"])
@pytest.mark.null_gpu(env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, shared=True)
def test_a_guarded_study_runs_under_the_asynchronous_allocator(device):
    def objective(trial):
        model = nn.Linear(1, trial.suggest_int("width", 512, 1024)).cuda()
        plan = hb.check(trial, replace(workload(), model=model), 64, prober=hb.Prober(device=device))
        mean_output(model, torch.ones(plan.batch_size, 64, 1, device="cuda")).backward()
        if trial.number == 1:
            torch.empty(16 * GIB, dtype=torch.uint8, device="cuda")
        return 1.0

    study = optuna.create_study()
    study.optimize(hb.guard(objective), n_trials=3)
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    assert [trial.value == 1.0 for trial in study.trials[:3]] == [True, False, True]


@shared
def test_a_compiled_step_must_also_fit_when_it_is_loaded_from_the_cache(monkeypatch, tmp_path):
    """Inductor takes minutes, so this step stands in for one: it counts a compilation and fills the cache."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    compiled_here = set()

    def heavier_when_cached(model, batch):
        entry = tmp_path / f"graph-{len(batch)}"
        if is_real(batch) and not entry.exists():
            torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] += 1
            compiled_here.add(entry)
            entry.touch()
        is_loaded = is_real(batch) and entry not in compiled_here
        return sum(mean_output(model, batch) for _ in range(3 if is_loaded else 1))

    work = workload(loss=heavier_when_cached)
    limit = hb.Prober(budget="128MiB").probe(work)
    assert (tmp_path / f"graph-{limit.max_batch}").exists()
    assert truth.peak_within(work, limit.max_batch, 128 * MIB)
