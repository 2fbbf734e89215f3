"""Optuna's importances credit the batch size that trained, and samplers do not model it."""

import optuna
import pytest
from optuna import importance, samplers
from optuna.distributions import IntDistribution

import hpo_batch as hb
from tests.study.space import SIZES, SMALL, TIGHT, work

pytestmark = [
    pytest.mark.usefixtures("replayed"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:Constraints have been set"),
]
RANGE, CHOICES = {"low": 16, "high": 256, "step": 48}, {"choices": SIZES}
EVALUATORS = [
    lambda: importance.FanovaImportanceEvaluator(n_trees=16, seed=0),
    lambda: importance.MeanDecreaseImpurityImportanceEvaluator(n_trees=16, seed=0),
    importance.PedAnovaImportanceEvaluator,
]


def suggest_model(trial):
    trial.suggest_float("lr", 0, 1)
    return work(trial.suggest_categorical("width", [SMALL, TIGHT]))


def suggesting(prober, allowed):
    return lambda trial: (
        1 / hb.suggest_batch(trial, suggest_model(trial), **allowed, prober=prober).batch_size
    )


def assert_credited(study):
    for evaluator in EVALUATORS:
        found = importance.get_param_importances(study, evaluator=evaluator())
        assert found["batch_size"] > max(0.2, found["lr"]), found


@pytest.mark.parametrize("allowed", [RANGE, CHOICES])
@pytest.mark.parametrize("enqueued", [{}, {"batch_size": 20}, {"batch_size": 4}])
def test_under_suggest_batch(prober, allowed, enqueued):
    study = optuna.create_study(sampler=samplers.RandomSampler(0))
    study.enqueue_trial(enqueued)
    study.optimize(suggesting(prober, allowed), n_trials=40)
    assert_credited(study)


@pytest.mark.parametrize(
    "suggest",
    [
        lambda trial: trial.suggest_int("batch_size", **RANGE),
        lambda trial: trial.suggest_categorical("batch_size", SIZES),
    ],
)
def test_under_a_memory_sampler(prober, suggest):
    def workload(trial):
        suggest(trial)
        return suggest_model(trial)

    study = optuna.create_study(sampler=hb.MemorySampler(samplers.RandomSampler(0), workload, prober=prober))
    study.optimize(lambda trial: (workload(trial), 1 / suggest(trial))[1], n_trials=40)
    assert "shrunk" in hb.summary(study).outcomes
    assert_credited(study)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: samplers.TPESampler(seed=0, n_startup_trials=3, multivariate=True),
        lambda: samplers.GPSampler(seed=0, n_startup_trials=5),
        lambda: samplers.NSGAIISampler(seed=0, population_size=3),
    ],
)
def test_samplers_model_the_request_alone(prober, sampler):
    study = optuna.create_study(sampler=sampler())
    study.optimize(suggesting(prober, CHOICES), n_trials=5)
    assert set(study.ask().relative_params) == {"lr", "width", "batch_size_request"}


def test_guard_hides_it_from_the_first_trial_of_a_resumed_study(prober):
    study = optuna.create_study()
    study.optimize(suggesting(prober, CHOICES), n_trials=3)
    study.sampler = samplers.TPESampler(n_startup_trials=3, multivariate=True)
    trial = study.ask()
    hb.guard(suggesting(prober, CHOICES))(trial)
    assert set(trial.relative_params) == {"lr", "width", "batch_size_request"}


def test_brute_force_repeats_no_point_with_a_process_for_each_trial(prober):
    storage = optuna.storages.InMemoryStorage()

    def objective(trial):
        model = work(trial.suggest_categorical("width", [SMALL, TIGHT]))
        return hb.suggest_batch(trial, model, **CHOICES, prober=prober).batch_size

    for seed in range(6):
        sampler = samplers.BruteForceSampler(seed)
        study = optuna.create_study(storage=storage, study_name="s", load_if_exists=True, sampler=sampler)
        study.optimize(objective, n_trials=1)
    assert len({repr(trial.params) for trial in study.trials}) == 6


@pytest.mark.parametrize("allowed", [RANGE, CHOICES])
def test_a_study_of_an_earlier_release_goes_on(prober, storage, allowed):
    study = optuna.create_study(storage=storage)
    study.optimize(lambda trial: trial.suggest_int("batch_size", 64, 64), n_trials=1)  # as it recorded a size
    study.optimize(suggesting(prober, allowed), n_trials=3)
    assert {trial.distributions["batch_size"] for trial in study.trials[1:]} == {
        IntDistribution(allowed.get("low", 8), 256)
    }
