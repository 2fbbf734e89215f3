"""Trials share GPUs as their memory allows, and each gets the batch that it would get alone."""

import os
import time

import pytest
import torch

import hpo_batch as hb
from hpo_batch._torch.cuda import has_context
from tests import null_gpu
from tests.optimize.helpers import attrs, loss, meet, new_model, new_study, states, workload

pytestmark = [
    pytest.mark.null_gpu(mib=6144),
    pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning"),
]
TOO_LARGE = 16384


def train(trial, size, model=None):
    work = workload(model)
    plan = hb.check(trial, work, size, too_big="shrink")
    optimizer = torch.optim.AdamW(work.model.to(plan.device).parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss(work.model, work.data(plan.batch_size).to(plan.device)).backward()
        optimizer.step()
    trial.set_user_attr("pid", os.getpid())
    trial.set_user_attr("gpu", plan.device.index)
    return plan.batch_size


def test_small_trials_share_a_gpu_in_workers_that_last_and_have_expandable_segments():
    def objective(trial):
        size = train(trial, 64)
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        meet(trial, 3)
        return size

    hb.optimize(study := new_study(), objective, 6, workers=3)
    assert states(study) == ["COMPLETE"] * 6 and len(set(attrs(study, "pid"))) == 3
    assert hb.summary(study).at_once == 3 and not torch.cuda.is_initialized()


@pytest.mark.parametrize("is_early", [False, True])
def test_large_trials_get_the_batch_that_they_get_alone(is_early):
    def objective(trial, large):
        size = train(
            trial, TOO_LARGE if trial.number in large else 64, new_model().cuda() if is_early else None
        )
        if trial.number < 4 and len(large) > 1:
            meet(trial, 4)  # so all four workers have a context
        return size

    hb.optimize(alone := new_study(), lambda trial: objective(trial, [0]), 1)
    hb.optimize(study := new_study(), lambda trial: objective(trial, [4, 5]), 9, workers=4)
    assert [trial.value for trial in study.trials] == [64] * 4 + [alone.best_value] * 2 + [64] * 3
    assert alone.best_value > 3500


@pytest.mark.null_gpu(mib=3072)
def test_more_workers_than_the_gpu_has_room_for_contexts_lose_no_trial():
    hb.optimize(study := new_study(), lambda trial: train(trial, 64), 10, workers=6)
    assert [trial.value for trial in study.trials] == [64] * 10


@pytest.mark.null_gpu(count=2, mib=4096)
def test_trials_that_never_check_have_a_gpu_each():
    def objective(trial):
        assert not any(map(has_context, (0, 1))) if trial.number < 2 else True
        most = torch.empty(3 * 2**30, dtype=torch.uint8, device="cuda")
        meet(trial, 2)
        time.sleep(0.3)
        return most.device.index

    hb.optimize(study := new_study(), objective, 6, workers=4)
    assert states(study) == ["COMPLETE"] * 6 and {trial.value for trial in study.trials} == {0, 1}


@pytest.mark.null_gpu(count=2, mib=4096)
def test_trials_that_name_one_gpu_and_never_check_come_to_run_one_at_a_time():
    def objective(trial):
        held = torch.empty(1 if trial.number < 3 else 2**31, dtype=torch.uint8, device="cuda:0")
        meet(trial, 2)
        time.sleep(0.3)
        return len(held)

    hb.optimize(study := new_study(), objective, 7, workers=2)
    assert states(study) == ["COMPLETE"] * 7


@pytest.mark.null_gpu(count=2, mib=6144)
def test_models_that_are_on_a_gpu_before_the_check_spread_over_the_gpus():
    def objective(trial):
        size = train(trial, 64, new_model().cuda())
        meet(trial, 4)
        return size

    hb.optimize(study := new_study(), objective, 4, workers=4)
    assert sorted(attrs(study, "gpu")) == [0, 0, 1, 1]


def test_data_on_the_gpu_reaches_the_workers_and_a_lost_context_costs_one_trial():
    data = torch.tensor([3.0], device="cuda")

    def objective(trial):
        trial.set_user_attr("pid", os.getpid())
        if trial.number == 0:
            null_gpu.stage_device_assert()
            torch.cuda.synchronize()
        return data.is_cuda * data.item()

    hb.optimize(study := new_study(), objective, 2, workers=1)
    assert [trial.value for trial in study.trials] == [None, 3] and len(set(attrs(study, "pid"))) == 2
