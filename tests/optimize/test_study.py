"""`hb.optimize` does to a study what `study.optimize` does."""

import logging
import os
import random
import sqlite3
import warnings

import numpy as np
import optuna
import pytest
import torch
from optuna import pruners, samplers
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import UsageError
from tests.optimize.helpers import attrs, meet, new_study, states, workload

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def learning_curve(trial):
    x, y = trial.suggest_float("x", -1, 1), trial.suggest_int("y", 0, 9)
    for step in range(6):
        trial.report(x * x + y / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return torch.tensor(x * x + y, dtype=torch.float64, requires_grad=True).detach()


@pytest.mark.parametrize(
    ("sampler", "pruner"),
    [
        (lambda: samplers.TPESampler(seed=1, n_startup_trials=3), lambda: pruners.HyperbandPruner(1, 6)),
        (lambda: samplers.CmaEsSampler(seed=1), lambda: pruners.MedianPruner(2)),
    ],
)
def test_one_worker_gives_the_very_trials_that_optuna_gives(sampler, pruner):
    ours, theirs = (new_study(study_name="same", sampler=sampler(), pruner=pruner()) for _ in range(2))
    hb.optimize(ours, learning_curve, 20, workers=1)
    theirs.optimize(learning_curve, 20)
    seen = [[(t.params, t.state, t.value, t.intermediate_values) for t in s.trials] for s in (ours, theirs)]
    assert seen[0] == seen[1]
    assert set(states(ours)) == {"COMPLETE", "PRUNED"}


@pytest.mark.parametrize("storage", ["memory", "sqlite", "journal"])
def test_a_grids_cells_and_enqueued_trials_run_once_each_and_at_the_same_time(storage, tmp_path):
    study = new_study(storage, tmp_path, sampler=samplers.GridSampler({"x": list(range(7))}))
    for x in (20, 21):
        study.enqueue_trial({"x": x})

    def objective(trial):
        meet(trial, 4)
        return trial.suggest_int("x", 0, 30)

    hb.optimize(study, objective, workers=4)
    hb.optimize(study, objective, 3, workers=4)
    assert sorted(trial.value for trial in study.trials) == [*range(7), 20, 21]
    assert hb.summary(study).at_once == 4


def test_brute_force_visits_each_point_of_a_conditional_space_once():
    study = new_study(sampler=samplers.BruteForceSampler(seed=0))

    def objective(trial):
        x = trial.suggest_int("x", 0, 3)
        return 10 * x + (trial.suggest_int("y", 0, 2) if x else 0)

    hb.optimize(study, objective, workers=4)
    assert sorted(trial.value for trial in study.trials) == [0, 10, 11, 12, 20, 21, 22, 30, 31, 32]


def test_seeded_workers_draw_different_points_and_numbers_for_several_objectives():
    study = new_study(sampler=samplers.RandomSampler(0), directions=["minimize"] * 4)

    def objective(trial):
        meet(trial, 3)
        return trial.suggest_float("x", 0, 1), torch.rand(()), np.random.rand(), random.random()

    hb.optimize(study, objective, 6, workers=3)
    assert len({value for trial in study.trials for value in trial.values}) == 24


def test_callbacks_run_in_the_caller_and_a_stop_or_the_timeout_ends_the_study():
    study, seen = new_study(), []

    def callback(study, trial):
        seen.append(trial.number)
        if len(seen) == 5:
            study.stop()

    hb.optimize(study, lambda trial: 0, workers=2, callbacks=[callback])
    assert sorted(seen) == list(range(len(study.trials))) and len(seen) in (5, 6)

    hb.optimize(study, lambda trial: study.stop() or 1, workers=1)  # the closure's study is the live one
    assert len(study.trials) == len(seen) + 1
    hb.optimize(study, lambda trial: 2, workers=2, timeout=0.5)
    assert set(states(study)) == {"COMPLETE"} and study.trials[-1].value == 2


def test_a_callback_may_use_what_belongs_to_the_callers_thread_and_ends_before_the_next_trial():
    study, results = new_study(), sqlite3.connect(":memory:")
    results.execute("CREATE TABLE results (value)")
    study.enqueue_trial({"x": 0})

    def callback(study, trial):
        results.execute("INSERT INTO results VALUES (?)", (trial.value,))
        study.enqueue_trial({"x": trial.params["x"] + 1})

    hb.optimize(study, lambda trial: trial.suggest_int("x", 0, 999), 4, workers=1, callbacks=[callback])
    assert results.execute("SELECT value FROM results").fetchall() == [(0,), (1,), (2,), (3,)]
    results.close()


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_callbacks_error_ends_the_study_and_leaves_no_trial_running(kind):
    def callback(study, trial):
        raise kind

    with pytest.raises(kind):
        hb.optimize(study := new_study(), lambda trial: 0, workers=2, callbacks=callback)
    assert len(study.trials) <= 2 and "RUNNING" not in states(study)


def test_a_value_that_is_no_number_fails_only_its_own_trial():
    values = [np.array([1.0, 2.0]), torch.ones(2), {"loss": 1}, [{"loss": 1}], None, 1]
    hb.optimize(study := new_study(), lambda trial: values[trial.number], len(values), workers=1)
    assert states(study) == ["FAIL"] * 5 + ["COMPLETE"]


def test_an_error_keeps_its_class_and_traceback_and_the_running_trials_finish():
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"{loss} at step {step}")
            self.unsendable = (step for _ in ())

    def objective(trial):
        meet(trial, 2)
        if trial.number % 2:
            raise Diverged(3, "nan")
        return 0

    study = new_study()
    with pytest.raises(Diverged, match="nan at step 3") as raised:
        hb.optimize(study, objective, workers=2)
    assert 'raise Diverged(3, "nan")' in str(raised.value.__cause__)
    assert states(study) == [["COMPLETE", "FAIL"][trial.number % 2] for trial in study.trials]
    before = len(study.trials)
    hb.optimize(study, objective, 4, workers=2, catch=Diverged)
    assert sorted(states(study)[before:]) == ["COMPLETE", "COMPLETE", "FAIL", "FAIL"]


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_choices_that_are_the_users_own_objects_keep_their_identity():
    choices = [lambda x: x + 1, nn.ReLU(), abs]
    study = new_study(sampler=samplers.RandomSampler(0))
    hb.optimize(study, lambda t: t.suggest_categorical("f", choices)(torch.ones(())), 12, workers=2)
    assert all(trial.params["f"](torch.ones(())) == trial.value for trial in study.trials)
    assert all(trial.params["f"] in choices for trial in study.get_trials(deepcopy=False))


def test_prints_warnings_and_logs_reach_the_caller(capsys, caplog):
    def objective(trial):
        print("printed")
        os.write(2, b"written by a library\n")
        warnings.warn("warned", FutureWarning, stacklevel=1)
        logging.getLogger("mine").info("logged %d", 3)
        return 0

    with caplog.at_level(logging.INFO), pytest.warns(FutureWarning, match="warned"):
        hb.optimize(new_study(), objective, 1)
    out, err = capsys.readouterr()
    assert out == "printed\n" and "written by a library\n" in err and "logged 3" in caplog.text


def test_the_memory_sampler_and_pruner_probe_in_the_workers(tmp_path):
    prober = hb.Prober(budget="16MiB")

    def make(trial):
        trial.suggest_int("batch_size", 100, 200)
        return workload()

    def objective(trial):
        make(trial)
        if trial.should_prune():
            raise optuna.TrialPruned
        return trial.params["batch_size"]

    sampled = new_study(
        "sqlite", tmp_path, sampler=hb.MemorySampler(samplers.TPESampler(), make, prober=prober)
    )
    pruned = new_study(pruner=hb.MemoryPruner(pruners.HyperbandPruner(), make, prober=prober))
    for study in (sampled, pruned):
        hb.optimize(study, objective, 2, workers=2)
        assert states(study) == ["PRUNED"] * 2 and attrs(study, "hpo_batch:outcome") == ["too_big"] * 2


def test_the_memory_sampler_lowers_a_batch_before_the_objective_sees_it(tmp_path):
    def make(trial):
        trial.suggest_int("batch_size", 1, 4096)
        return workload()

    sampler = hb.MemorySampler(samplers.TPESampler(seed=0), make, prober=hb.Prober(budget="16MiB"))
    study = new_study("sqlite", tmp_path, sampler=sampler)
    hb.optimize(study, lambda trial: trial.suggest_int("batch_size", 1, 4096), 2, workers=2)
    assert all(8 < trial.value == trial.params["batch_size"] < 24 for trial in study.trials)
    assert study.sampler is sampler


def test_a_trial_that_runs_out_of_memory_is_retried_with_a_smaller_batch_also_as_a_grids_last_cell(tmp_path):
    def objective(trial):
        plan = hb.suggest_batch(trial, workload(), choices=[4, 8, 16])
        if plan.batch_size == 16:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return plan.batch_size

    study = new_study("sqlite", tmp_path, sampler=samplers.GridSampler({"batch_size_request": [16]}))
    hb.optimize(study, objective, workers=2)
    assert (
        states(study) == ["PRUNED", "COMPLETE"] and study.best_params["batch_size"] == study.best_value == 8
    )
    assert attrs(study, "hpo_batch:outcome")[0] == "late_oom"


@pytest.mark.parametrize(
    "wrong",
    [{"n_trials": -1}, {"workers": 0}, {"workers": "8"}, {"timeout": "1h"}, {"catch": [1]}, {"retries": -1}],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        hb.optimize(new_study(), lambda trial: 0, **wrong)


def test_sqlite_in_memory_is_refused_with_what_to_use_instead():
    with pytest.raises(UsageError, match="Leave out storage="):
        hb.optimize(optuna.create_study(storage="sqlite:///:memory:"), lambda trial: 0, 1)
