"""The guard watches the real training on a GPU, and the study allows for what its workloads leave out."""

import warnings
from functools import partial

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from tests.gpu import truth
from tests.models import MIB
from tests.study.space import outcomes
from tests.workloads import undescribed
from tests.workloads.undescribed import build, data, loss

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


def test_each_trial_has_its_own_peak_and_torchs_counters_are_left_unwrapped():
    read, prober, functions = [], hb.Prober(), dict(vars(torch._C))

    def objective(trial):
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        train(trial, 1024, [512, 64, 256][trial.number], prober=prober)
        read.append(torch.cuda.max_memory_allocated())
        return 0

    with warnings.catch_warnings(action="error", category=HpoBatchWarning):
        study = run(objective, 3)
    large, small, middle = (trial.user_attrs[PEAK] for trial in study.trials)
    assert read == [large, small, middle]
    assert all(getattr(torch._C, name) is function for name, function in functions.items() if "Stats" in name)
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


@pytest.mark.null_gpu(gpu="H100", mib=8192)
def test_a_workspace_that_a_convolution_finds_room_for_is_no_excess():
    def convolutions():
        layers = nn.Conv1d(8, 96, 9, padding=4), nn.Tanh(), nn.Conv1d(96, 96, 5, padding=2), nn.Tanh()
        return nn.Sequential(*layers, nn.Conv1d(96, 2, 1))

    def objective(trial):
        signals = hb.Workload(
            convolutions,
            lambda count: [torch.zeros(count, 8, 700)],
            loss=lambda model, batch: model(batch[0]).square().mean(),
            optimizer=torch.optim.Adam,
        )
        plan = hb.check(trial, signals, 4096, "shrink", hb.Prober(budget="2GiB"))
        truth.train(signals, plan.batch_size, steps=3)
        return plan.batch_size

    with warnings.catch_warnings(action="error", category=HpoBatchWarning):
        first, second = run(objective, 2).trials
    assert first.value == second.value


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


def fill_the_gpu():
    features = []
    while True:
        features.append(torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"))


@pytest.mark.parametrize("too_big", ["prune", "shrink", "split"])
def test_a_trial_that_fills_the_gpu_refuses_no_later_one_also_after_a_resume(too_big, tmp_path):
    options = {"storage": f"sqlite:///{tmp_path / 'optuna.db'}", "study_name": "s"}
    run(
        lambda trial: (train(trial, 512, 8, too_big="prune"), fill_the_gpu()),
        1,
        optuna.create_study(**options),
    )
    resumed = run(lambda trial: train(trial, 2048, 256, too_big=too_big), 1, optuna.load_study(**options))
    assert outcomes(resumed) == ["late_oom", "fits"]


def test_a_point_that_no_smaller_batch_can_save_is_tried_only_once_more():
    study = run(lambda trial: (train(trial, 512, 64), fill_the_gpu()), 2)
    assert outcomes(study) == ["late_oom", "late_oom"]


def test_a_measured_excess_refuses_no_trial_either():
    study = run(lambda trial: train(trial, 1024, 64, 2000 * MIB))
    assert run(lambda trial: train(trial, 1024, 1536, too_big="prune"), 1, study).trials[1].value == 1536


def plot(size_bytes):
    torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("odd", "later"),
    [
        (fill_the_gpu, hb.guard),
        (partial(plot, 2**40), hb.guard),
        (partial(plot, 3900 * MIB), hb.guard),
        (fill_the_gpu, lambda objective: objective),
    ],
)
def test_one_odd_trial_is_forgotten_within_five(odd, later):
    def objective(trial):
        size = train(trial, 1024, 1536)
        if trial.number == 0:
            odd()
        return size

    study = run(objective)
    study.optimize(later(objective), 5)
    assert study.trials[1].value < study.trials[5].value == 1536


def test_what_every_trial_holds_outlasts_an_odd_one():
    def objective(trial):
        held_bytes = (2400 if trial.number == 1 else 1000) * MIB
        return train(trial, 1024, 4096 if trial.number > 1 else 8, held_bytes)

    study = run(objective, 9)
    sizes = [trial.value for trial in study.trials]
    assert "late_oom" not in outcomes(study)
    assert 2 * sizes[2] < sizes[6] == sizes[8] < inline().probe(work()).max_batch


def test_a_retry_that_waited_behind_other_trials_is_still_lowered():
    study = optuna.create_study()
    for extra in (900, 0, 0, 0, 0):
        study.enqueue_trial({"extra": extra})
    run(lambda trial: train(trial, 1024, 4096, trial.suggest_int("extra", 0, 900) * MIB), 6, study)
    assert outcomes(study) == ["late_oom", *["shrunk"] * 5]
    assert study.trials[5].params == {"extra": 900}


def test_an_excess_that_an_earlier_release_stored_is_allowed_for():
    study = optuna.create_study()
    stored = {
        "described_bytes": 2**28,
        "weight_bytes": 2**23,
        "excess_bytes": 2**30,
        "failed_bytes": 0,
        "is_capped": False,
    }
    study.add_trial(optuna.create_trial(value=0, system_attrs={"hpo_batch:overrun": stored}))
    assert run(lambda trial: train(trial, 1024, 4096, 2**30), 1, study).trials[1].value > 1000


def test_a_function_that_tells_the_study_still_teaches_it(storage):
    study = optuna.create_study(storage=storage)

    @hb.guard
    def run_trial(trial, size):
        study.tell(trial, train(trial, 1024, size, 1000 * MIB))

    for size in (64, 4096):
        run_trial(study.ask(), size)
    assert outcomes(study) == ["fits", "shrunk"]
    assert study.trials[1].value > 1000


def test_a_trial_that_outgrows_its_reservation_runs_again_with_more():
    study = run(lambda trial: train(trial, 1024, 64, 1000 * MIB, inline(device="auto"), "prune"), 3)
    assert [trial.value for trial in study.trials] == [None, 64, 64]


@pytest.mark.parametrize("kind", ["60% of the step", "2 copies of the weights"])
def test_a_study_loses_no_point(kind, tmp_path):
    ooms, lost, shares = undescribed.run_study(kind, "guard", tmp_path / "store.db", count=8)
    assert ooms <= 2 and lost == 0 and min(shares) >= 0.7
