"""The probe beside real training."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.device.cuda import Cuda
from hpo_batch.units import GIB, MIB
from tests import null_gpu
from tests.gpu import truth
from tests.gpu.neighbour import Neighbour
from tests.workloads.cpu import SGD, classifier, classify, mlp
from tests.workloads.full_size import CASES, copies

pytestmark = pytest.mark.null_gpu(gpu="H100", shared=True, imports=["transformers.modeling_utils"])


def sized_for_this_gpu():
    """Whether to take the small models, and their budget. The null GPU has to be quick."""
    return (True, 512 * MIB) if null_gpu.active() else (False, 4 * GIB)


def wide(model=None):
    """Much memory for little arithmetic, and for little data on the host."""
    model = model or nn.Sequential(mlp(4, 4096, 1), nn.Flatten())
    return classifier(model, copies(torch.randn(512, 4), torch.tensor(1)), SGD)


def rows():
    path = os.environ["HPO_BATCH_STORE"]
    return hb.Store(path).results() if os.path.exists(path) else []


def assert_safe_and_near_the_limit(work, limit, budget_bytes, steps=3):
    assert truth.peak_within(work, limit.max_batch, budget_bytes, steps, limit.eval_batch)
    true_limit = truth.true_limit(work, limit.max_batch, budget_bytes, limit.eval_batch)
    assert limit.max_batch >= min(0.85 * true_limit, true_limit - 1)  # the margin can cost a whole sample


def test_a_transformer_whose_kernels_differ_by_gpu_is_sized_on_each(gpu):
    assert_trains_validates_and_is_remembered("gpt2_bf16")


@pytest.mark.parametrize("name", ["resnet50", "lstm"])
def test_the_answer_trains_and_validates_is_near_the_limit_and_is_remembered(name):
    assert_trains_validates_and_is_remembered(name)


def assert_trains_validates_and_is_remembered(name):
    is_small, budget_bytes = sized_for_this_gpu()
    work, prober = CASES[name].with_validation(is_small), hb.Prober(budget=budget_bytes)
    limit, again = prober.probe(work), prober.probe(work)
    assert (again.max_batch, again.eval_batch, again.attempts) == (limit.max_batch, limit.eval_batch, ())
    assert_safe_and_near_the_limit(work, limit, budget_bytes, steps=100)


def test_the_whole_gpu_is_used_by_default(gpu):
    free_bytes = truth.free_bytes()
    limit = hb.Prober().probe(wide())
    assert limit.budget_bytes >= 0.9 * (free_bytes - Cuda(0).worker_bytes)
    assert truth.peak_within(wide(), limit.max_batch, None, steps=10)


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_probe_keeps_nothing_on_the_gpu_and_leaves_its_generator(isolation):
    truth.peak_within(wide(), 2, GIB)  # kernels that are loaded stay in the context
    free_bytes, generator = truth.free_bytes(), torch.cuda.get_rng_state()
    assert hb.Prober(budget=GIB, isolation=isolation).probe(wide()).attempts
    assert torch.cuda.memory_reserved() == 0
    assert isolation == "inline" or torch.cuda.mem_get_info()[0] >= free_bytes
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert torch.equal(torch.cuda.get_rng_state(), generator)


def test_a_neighbour_survives_and_leaves_no_false_row():
    free_bytes = truth.free_bytes()
    with Neighbour(leaving=free_bytes // 2):
        with pytest.raises(hb.DeviceBusy):
            hb.Prober(budget=free_bytes * 3 // 4, timeout=5).probe(wide())
        assert rows() == []
        beside = hb.Prober().probe(wide())
        assert truth.peak_within(wide(), beside.max_batch, None)
    alone = hb.Prober(budget=free_bytes * 3 // 4).probe(wide())
    assert_safe_and_near_the_limit(wide(), alone, free_bytes * 3 // 4)
    assert alone.max_batch > 1.3 * beside.max_batch


def test_a_model_that_is_on_the_gpu_already_counts_as_free_and_comes_back_unchanged():
    work, budget_bytes = wide(), 512 * MIB
    work.model.register_buffer("table", torch.zeros(128 * MIB, dtype=torch.uint8))
    before = {name: tensor.clone() for name, tensor in work.model.state_dict().items()}
    work.model.cuda()
    # There is room for the budget and a worker's context, but not for the model twice.
    with Neighbour(leaving=budget_bytes + Cuda(0).worker_bytes - 96 * MIB):
        limit = hb.Prober(budget=budget_bytes).probe(work)
    assert limit.breakdown.weights > 128 * MIB
    assert all(tensor.is_cuda for tensor in work.model.state_dict().values())
    torch.testing.assert_close(work.model.cpu().state_dict(), before, rtol=0, atol=0)
    assert_safe_and_near_the_limit(work, limit, budget_bytes)


def test_a_study_goes_on_after_a_device_side_assert():
    def objective(trial):
        is_broken = trial.number == 0

        def loss(model, batch):
            if is_broken and null_gpu.active() and type(batch[0]) is torch.Tensor:
                null_gpu.stage_device_assert()  # its kernels check no index
            return classify(model, batch)

        data = copies(torch.tensor(99 if is_broken else 1), torch.tensor(1))
        work = hb.Workload(nn.Embedding(10, 4), data, loss=loss, optimizer=SGD)
        plan = hb.check(trial, work, batch_size=8, prober=hb.Prober(budget=GIB))
        return len(torch.ones(plan.batch_size, device="cuda").cpu())

    study = optuna.create_study()
    study.optimize(hb.guard(objective), n_trials=2, catch=hb.WorkloadError)
    assert [trial.value for trial in study.trials] == [None, 8]
    assert [row.max_batch for row in rows()] == [8]


def test_a_step_with_a_triton_kernel_is_sized():
    from tests.gpu.triton_layer import Doubled

    work = wide(nn.Sequential(nn.Linear(4, 4096), Doubled(), nn.Linear(4096, 1), nn.Flatten()))
    assert_safe_and_near_the_limit(work, hb.Prober(budget=GIB).probe(work), GIB)


def test_a_compiled_model_is_sized():
    is_small, budget_bytes = sized_for_this_gpu()
    work = CASES["mlp_compiled"].training(is_small)
    assert_safe_and_near_the_limit(work, hb.Prober(budget=budget_bytes).probe(work), budget_bytes)


def run_a_worker(both_have_a_size):
    """Its trial trains while the other worker's does."""

    def objective(trial):
        plan = hb.check(trial, wide(), batch_size=65536, too_big="shrink", prober=hb.Prober(budget="40%"))
        both_have_a_size.wait(timeout=200)
        truth.train(wide(), plan.batch_size, steps=3)
        both_have_a_size.wait(timeout=200)  # its cache is still full
        return torch.cuda.memory_reserved() / torch.cuda.get_device_properties().total_memory

    study = optuna.create_study()
    study.optimize(objective, n_trials=1)
    return study.best_value


def test_two_workers_share_the_gpu():
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        shares = list(pool.map(run_a_worker, [manager.Barrier(2)] * 2))
    assert min(shares) > 0.28  # of 0.4: this model's cache fragments at larger sizes
