"""The guard watches the real training on a GPU, and the study allows for what its workloads leave out."""

import warnings

import optuna
import pytest
import torch

import hpo_batch as hb
from benchmarks import undescribed
from benchmarks.undescribed import build, data, loss
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.units import MIB

pytestmark = [pytest.mark.null_gpu(mib=4096), pytest.mark.filterwarnings("ignore:Trial . needed")]
PEAK = "hpo_batch:peak_bytes"


def inline(**options):
    return hb.Prober(isolation="inline", **options)


def work(width=1024):
    return hb.Workload(build(width, 2), data, loss=loss, optimizer=torch.optim.AdamW)


def train(trial, width, size, extra_bytes=0, prober=None, too_big="shrink"):
    described = work(width)
    size = hb.check(trial, described, size, too_big, prober or inline()).batch_size
    optimizer = torch.optim.AdamW(described.model.parameters())
    held = torch.empty(extra_bytes, dtype=torch.uint8, device="cuda")
    for _ in range(3):
        value = loss(described.model, data(size).cuda())
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    del held
    return size


def run(objective, n_trials=1, study=None):
    study = study or optuna.create_study()
    study.optimize(hb.guard(objective), n_trials)
    return study


def test_each_trial_has_its_own_peak_and_the_users_counters_read_as_without_us():
    read, prober = [], hb.Prober()

    def objective(trial):
        train(trial, 1024, [512, 64, 256][trial.number], prober=prober)
        read.append(torch.cuda.max_memory_allocated())
        if hasattr(torch.accelerator, "max_memory_allocated"):
            assert torch.accelerator.max_memory_allocated() == read[-1]
        if trial.number == 2:
            torch.cuda.reset_peak_memory_stats()
            assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        return 0

    with warnings.catch_warnings(action="error", category=HpoBatchWarning):
        study = run(objective, 3)
    large, small, middle = (trial.user_attrs[PEAK] for trial in study.trials)
    assert read == [large] * 3
    assert (middle - small) / (large - small) == pytest.approx((256 - 64) / (512 - 64), rel=0.05)
    assert hb.summary(study).peak_bytes == {0: large, 1: small, 2: middle}
    assert "Peak memory" in repr(hb.summary(study))


def test_an_excess_is_told_once_and_holds_for_other_models_after_a_resume_but_for_nobody_else(tmp_path):
    url, alone = f"sqlite:///{tmp_path / 'optuna.db'}", inline().probe(work(2048)).max_batch
    with pytest.warns(HpoBatchWarning, match=r"needed 1\.\d+ GiB, and its workload describes") as told:
        run(
            lambda trial: train(trial, 1024, 64, 1000 * MIB),
            2,
            optuna.create_study(storage=url, study_name="s"),
        )
    resumed = run(
        lambda trial: train(trial, 2048, 4096, 1000 * MIB), 1, optuna.load_study(study_name="s", storage=url)
    )
    assert len(told) == 1
    assert 0.7 * alone < resumed.trials[-1].value < 0.9 * alone
    assert "hold beyond their workloads" in resumed.trials[-1].user_attrs["hpo_batch:message"]
    assert run(lambda trial: train(trial, 2048, 4096)).best_value >= 0.9 * alone


def test_an_oom_from_an_excess_is_retried_and_lowers_nobody_elses_answer():
    study = run(lambda trial: train(trial, 1024, 4096, 900 * MIB), 2)
    assert [trial.user_attrs["hpo_batch:outcome"] for trial in study.trials] == ["late_oom", "shrunk"]
    assert inline().probe(work()).max_batch > 1.35 * study.best_value


def test_a_copy_of_the_weights_is_named():
    weight_bytes = sum(parameter.nbytes for parameter in build(4096, 2).parameters())
    with pytest.warns(HpoBatchWarning, match="a copy of the weights: an EMA"):
        run(lambda trial: train(trial, 4096, 8, weight_bytes))


@pytest.mark.parametrize("request_bytes", [3900 * MIB, 2**40])
def test_one_outsized_request_does_not_refuse_the_later_trials(request_bytes):
    study = run(lambda trial: train(trial, 1024, 64, request_bytes, too_big="prune"))
    assert run(lambda trial: train(trial, 2048, 512, too_big="prune"), 1, study).best_value == 512


def test_a_trial_that_outgrows_its_reservation_runs_again_with_more():
    study = run(lambda trial: train(trial, 1024, 64, 1000 * MIB, inline(device="auto"), "prune"), 3)
    assert [trial.value for trial in study.trials] == [None, 64, 64]


@pytest.mark.parametrize("kind", ["60% of the step", "2 copies of the weights"])
def test_a_study_loses_no_point(kind, tmp_path):
    ooms, lost, shares = undescribed.run_study(kind, "guard", tmp_path / "store.db", count=8)
    assert ooms <= 2 and lost == 0 and min(shares) >= 0.7
