"""The row that the store keeps for each trial."""

import json

import optuna
import pytest
import torch

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.store import schema
from hpo_batch.store.queries.trials import trials_of
from tests.store.reports import stored
from tests.study import space
from tests.study.space import SMALL, TIGHT, work

pytestmark = pytest.mark.usefixtures("replayed", "no_leak_watch")


@pytest.fixture
def rows(tmp_path):
    return lambda: [
        row | {"params": json.loads(row["params"])} for row in stored(tmp_path / "store.db", schema.trials)
    ]


@pytest.mark.parametrize("wrap", [hb.guard, lambda objective: objective], ids=["guard", "bare"])
def test_a_row_holds_what_was_suggested_after_the_check(prober, storage, rows, wrap):
    def objective(trial):
        trial.suggest_float("before", 0, 1)
        hb.check(trial, work(SMALL), 64, prober=prober)
        trial.suggest_float("after", 0, 1)
        if trial.number == 1:
            raise optuna.TrialPruned
        return 0

    study = optuna.create_study(storage=storage)
    study.optimize(wrap(objective), n_trials=3)
    expected = [(study.study_name, trial.number, trial.params) for trial in study.trials]
    assert [(row["study"], row["trial"], row["params"]) for row in rows()] == expected


def test_a_row_says_what_was_asked_for_and_what_came_of_it(prober, rows, busy_card):
    plans = {}

    def objective(trial):
        too_big = ("prune", "prune", "shrink", "split", "shrink")[trial.number]
        plans[trial.number] = hb.check(trial, work(TIGHT), 256, too_big, prober)
        if trial.number == 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 0

    busy_card(1)
    study = optuna.create_study()
    with pytest.warns(HpoBatchWarning, match="did not train"):
        study.optimize(hb.guard(objective), n_trials=5)
    small, micro = plans[2].batch_size, plans[3].micro_batch_size
    sizes = [
        (row["outcome"], row["asked_batch"], row["batch_size"], row["micro_batch_size"]) for row in rows()
    ]
    assert sizes == [
        ("device_busy", None, None, None),
        ("too_big", 256, 0, 0),
        ("shrunk", 256, small, small),
        ("split", 256, 256, micro),
        ("late_oom", 256, small, small),
    ]
    assert [row["message"] for row in rows()] == [t.user_attrs["hpo_batch:message"] for t in study.trials[:5]]
    assert [row["retry_of"] for row in rows()] == [None, 0, None, None, None]
    assert all(row["asked_bytes"] > row["budget_bytes"] >= row["peak_bytes"] for row in rows()[1:])


@pytest.mark.parametrize("wrap", [hb.guard, lambda objective: objective], ids=["guard", "bare"])
def test_a_row_says_how_its_trial_ended_and_holds_each_check(prober, storage, tmp_path, wrap):
    def objective(trial):
        hb.check(trial, work(TIGHT), 256, "shrink", prober)
        hb.check(trial, work(SMALL), 8, prober=prober)
        return [lambda: 0, prune, lambda: {}["secret"], lambda: float("nan")][trial.number]()

    def prune():
        raise optuna.TrialPruned

    study = optuna.create_study(storage=storage)
    study.optimize(wrap(objective), n_trials=4, catch=KeyError)
    hb.check(untold := study.ask(), work(SMALL), 8, prober=prober)
    hb.check(told := study.ask(), work(SMALL), 8, prober=prober)
    try:
        raise ZeroDivisionError
    except ZeroDivisionError:
        study.tell(told, state=optuna.trial.TrialState.FAIL)
    with hb.Store(tmp_path / "store.db").database.reading() as connection:
        trials = trials_of(connection, study.study_name)
    study.tell(untold, 0)
    assert [(one.outcome, one.state, one.error) for one in trials] == [
        ("shrunk", "complete", None),
        ("shrunk", "pruned", None),
        ("failed", "failed", "KeyError"),
        ("failed", "failed", None),
        ("fits", None, None),
        ("failed", "failed", "ZeroDivisionError"),
    ]
    for one in trials[:4]:
        teacher, student = one.checks
        assert (teacher.outcome, student.outcome, student.message) == ("shrunk", "fits", "")
        assert (one.name, one.batch_size) == (teacher.name, teacher.batch_size)
        assert teacher.began_at < teacher.answered_at <= student.began_at < student.answered_at < one.ended_at


def test_a_samplers_redraws_leave_one_row_with_the_values_that_trained(prober, rows):
    sampler = hb.MemorySampler(optuna.samplers.RandomSampler(0), space.workload, prober=prober)
    study = optuna.create_study(sampler=sampler)
    study.optimize(space.objective, n_trials=4)
    assert hb.summary(study).redraws
    assert [row["params"] for row in rows()] == [trial.params for trial in study.trials]
    assert [row["batch_size"] for row in rows()] == [trial.params["batch_size"] for trial in study.trials]
    assert all((row["asked_batch"] > row["batch_size"]) == (row["outcome"] == "shrunk") for row in rows())


def test_a_study_is_one_run_in_every_worker_until_its_name_is_used_again(prober, storage, tmp_path):
    for size in (16, 64):
        optuna.create_study(study_name="sweep", storage=storage).enqueue_trial({})
        for _worker in range(2):
            trial = optuna.load_study(study_name="sweep", storage=storage).ask()
            hb.check(trial, work(SMALL), size, prober=prober)
        optuna.delete_study(study_name="sweep", storage=storage)
    with hb.Store(tmp_path / "store.db").database.reading() as connection:
        found = [(trial.run, trial.trial, trial.batch_size) for trial in trials_of(connection, "sweep")]
    assert found == [(1, 0, 16), (1, 1, 16), (2, 0, 64), (2, 1, 64)]
