import copy
import pickle
import random
import weakref
from dataclasses import replace

import numpy as np
import optuna
import pytest
import torch
from optuna.samplers import PartialFixedSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

import hpo_batch as hb
from hpo_batch.errors import UsageError
from tests.study import space
from tests.study.space import HUGE, SIZES, SMALL, TIGHT, all_really_fit, objective, outcomes, work, workload

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def study_with(prober, sampler=None, workload=workload, batch_size="batch_size", **options):
    wrapped = hb.MemorySampler(sampler or TPESampler(seed=0), workload, batch_size, prober)
    return optuna.create_study(sampler=wrapped, **options)


def test_a_conditional_space_with_closures_over_the_trial(prober):
    def shape(trial):
        kind = trial.suggest_categorical("kind", ["narrow", "wide"])
        return trial.suggest_int(f"{kind}_width", *{"narrow": (32, 64), "wide": (HUGE, 2 * HUGE)}[kind])

    def conditional(trial):
        shape(trial)
        return hb.Workload(
            lambda: space.mlp(shape(trial)), space.batch_of, loss=space.loss, optimizer=torch.optim.Adam
        )

    study = study_with(prober, workload=conditional, batch_size=8)
    study.optimize(shape, n_trials=3)
    assert [set(trial.params) for trial in study.trials] == [{"kind", "narrow_width"}] * 3
    assert hb.summary(study).redraws > 0


def test_a_step_that_depends_on_the_batch_size_is_confirmed_at_the_lowered_size(prober):
    def on_a_token_budget(trial):
        length = 4 if trial.suggest_categorical("batch_size", SIZES) == 64 else 1
        return replace(work(TIGHT), data=lambda size: space.batch_of(size * length))

    study = study_with(prober, FirstAnswers(batch_size=256), on_a_token_budget)
    study.optimize(lambda trial: trial.suggest_categorical("batch_size", SIZES), n_trials=1)
    assert space.really_fits(TIGHT, 64)
    assert not space.really_fits(TIGHT, 64 * 4)
    assert study.best_params == {"batch_size": 8}


def test_the_workload_may_read_its_study(prober):
    study = study_with(prober, workload=lambda trial: work(trial.study.user_attrs["width"]), batch_size=8)
    study.set_user_attr("width", HUGE)
    study.optimize(objective, n_trials=1)
    assert outcomes(study) == ["too_big"]


def test_threads_share_one_prober_and_its_workers(prober):
    study = study_with(prober, FirstAnswers(width=TIGHT))
    study.optimize(hb.guard(objective), n_trials=4, n_jobs=2)
    assert len(space.trained(study)) == 4
    assert all_really_fit(study)


class FirstAnswers(RandomSampler):
    """Proposes the same values every time, as TPE and GP can."""

    def __init__(self, **values):
        super().__init__(seed=0)
        self.values = values

    def sample_independent(self, study, trial, name, distribution):
        return self.values.get(name) or super().sample_independent(study, trial, name, distribution)


@pytest.mark.usefixtures("replayed")
class TestRedraws:
    def test_no_trial_is_wasted_where_half_is_too_big_and_the_optimum_at_the_limit_is_found(self, prober):
        study = study_with(prober)
        study.optimize(objective, n_trials=40)

        assert len(space.trained(study)) == 40
        assert all_really_fit(study)
        points = [(width, size) for width in range(SMALL, HUGE + 1, 256) for size in SIZES]
        feasible = [point for point in points if space.really_fits(*point, 0.95 * space.BUDGET)]
        assert len(feasible) <= len(points) / 2
        assert study.best_value == min(space.score(*point) for point in feasible)

    def test_a_sampler_that_repeats_itself_gets_seeded_random_redraws(self, prober):
        def params():
            study = study_with(prober, FirstAnswers(width=HUGE))
            study.optimize(objective, n_trials=6)
            assert all_really_fit(study)
            return [trial.params for trial in space.trained(study)]

        assert len({point["width"] for point in params()}) > 1
        assert params() == params()

    def test_the_batch_is_lowered_and_the_architecture_kept(self, prober, storage):
        study = study_with(prober, FirstAnswers(width=TIGHT, batch_size=256), storage=storage)
        trial = study.ask()
        assert trial.suggest_categorical("batch_size", SIZES) == 64
        assert space.suggest_width(trial) == TIGHT
        assert trial.user_attrs == study.trials[0].user_attrs
        assert outcomes(study) == ["shrunk"]

    def test_enqueued_values_are_kept(self, prober):
        study = study_with(prober)
        for params in ({"batch_size": 256}, {"width": TIGHT}, {"width": TIGHT, "batch_size": 256}):
            study.enqueue_trial(params)
        study.optimize(objective, n_trials=3)

        large_batch, tight, both = study.trials
        assert (large_batch.params["batch_size"], tight.params["width"]) == (256, TIGHT)
        assert [trial.state for trial in (large_batch, tight)] == [TrialState.COMPLETE] * 2
        assert all_really_fit(study)
        assert (both.state, both.params) == (TrialState.PRUNED, {"width": TIGHT, "batch_size": 256})

    @pytest.mark.parametrize("fixed_inside", [True, False])
    def test_partially_fixed_values_are_kept(self, prober, fixed_inside):
        fixed, stubborn = {"batch_size": 256}, FirstAnswers(width=HUGE)
        study = study_with(prober, PartialFixedSampler(fixed, stubborn) if fixed_inside else stubborn)
        if not fixed_inside:
            study.sampler = PartialFixedSampler(fixed, study.sampler)
        study.optimize(objective, n_trials=4)
        assert {trial.params["batch_size"] for trial in study.trials} == {256}
        assert all_really_fit(study)

    def test_when_they_run_out_the_trial_is_pruned_with_its_parameters(self, prober, storage):
        def too_wide(trial):
            return work(trial.suggest_categorical("width", [HUGE, HUGE - 256]))

        study = study_with(prober, workload=too_wide, batch_size=8, storage=storage)
        study.optimize(lambda trial: trial.suggest_float("lr", 0, 1), n_trials=1)
        (trial,) = study.trials
        assert (trial.state, list(trial.params)) == (TrialState.PRUNED, ["width"])
        assert "needs" in trial.user_attrs["hpo_batch:message"]

    @pytest.mark.parametrize("error", [optuna.TrialPruned(), torch.OutOfMemoryError("CUDA out of memory.")])
    def test_a_model_that_cannot_be_built_is_redrawn(self, prober, error):
        def picky(trial):
            if space.suggest_width(trial) > 512:
                raise error
            return workload(trial)

        study = study_with(prober, FirstAnswers(width=TIGHT), picky)
        study.optimize(objective, n_trials=2)
        assert [trial.params["width"] <= 512 for trial in space.trained(study)] == [True, True]

    def test_where_all_fits_the_study_is_the_one_without_the_plugin(self, roomy):
        plain = optuna.create_study(sampler=TPESampler(seed=0))
        wrapped = study_with(roomy, workload=lambda trial: work(space.suggest_width(trial)), batch_size=8)
        for study in (plain, wrapped):
            study.optimize(lambda t: space.score(space.suggest_width(t), 8, t.suggest_float("lr", 0, 1)), 15)
        assert [trial.params for trial in plain.trials] == [trial.params for trial in wrapped.trials]


def test_no_generator_moves_and_no_model_is_kept(prober):
    models = []

    def noisy(trial):
        random.random(), np.random.rand()
        built = workload(trial)
        built.model.cycle = [built.model] if trial.params["batch_size"] < 256 else None
        models.append(weakref.ref(built.model))
        return built

    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seeded(run):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        run()
        return draws()

    trial = study_with(prober, FirstAnswers(width=TIGHT, batch_size=256), noisy).ask()
    assert seeded(lambda: objective(trial)) == seeded(lambda: None)
    assert [model() for model in models] == [None, None]


@pytest.mark.usefixtures("replayed")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda study: pickle.loads(pickle.dumps(study))])
def test_a_study_whose_workload_is_a_lambda_pickles(prober, clone):
    study = study_with(prober, workload=lambda trial: workload(trial))
    study.optimize(objective, n_trials=2)
    twin = clone(study)
    for each in (study, twin):
        each.optimize(objective, n_trials=2)
    assert [trial.params for trial in twin.trials] == [trial.params for trial in study.trials]


@pytest.mark.usefixtures("replayed")
class TestMistakes:
    @pytest.mark.parametrize(
        ("arguments", "named"),
        [
            ((TPESampler, workload), "sampler"),
            ((TPESampler(), work(SMALL)), "function trial"),
            ((TPESampler(), workload, 0), "batch_size"),
            ((TPESampler(), workload, 8, "cuda"), "prober"),
        ],
    )
    def test_in_the_arguments(self, arguments, named):
        with pytest.raises(UsageError, match=named):
            hb.MemorySampler(*arguments)

    @pytest.mark.parametrize(
        ("mistaken", "named"),
        [
            (lambda trial: None, "must return"),
            (lambda trial: work(SMALL), "not the batch size"),
            (lambda trial: trial.suggest_float("batch_size", 1, 9) and work(SMALL), "suggest_int"),
            (lambda trial: trial.suggest_categorical("batch_size", [3, 5]) and work(SMALL), "same range"),
        ],
    )
    def test_in_the_workload(self, prober, mistaken, named):
        with pytest.raises(UsageError, match=named):
            study_with(prober, workload=mistaken).optimize(objective, n_trials=1)

    def test_a_bug_fails_the_trial_and_shows_its_parameters(self, prober):
        study = study_with(prober, workload=lambda trial: space.suggest_width(trial) / 0)
        study.optimize(objective, n_trials=1, catch=ZeroDivisionError)
        assert (study.trials[0].state, list(study.trials[0].params)) == (TrialState.FAIL, ["width"])
