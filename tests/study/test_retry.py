"""A point that ran out of memory is queued again, wherever it may be smaller."""

import enum
import multiprocessing

import optuna
import pytest
import sqlalchemy
import torch
from optuna import samplers
from optuna.trial import TrialState

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.study.attrs import TrialReport
from tests.study.space import BUDGET, SIZES, SMALL, outcomes, work

pytestmark = pytest.mark.usefixtures("no_leak_watch")


@pytest.fixture
def prober(tmp_path):
    return hb.Prober(store=tmp_path / "store.db", budget=BUDGET, isolation="inline")


def train(size, most=60):
    if size > most:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return size


def run(objective, n_trials, enqueued=None, retries=2, **options):
    study = optuna.create_study(**options)
    if enqueued:
        study.enqueue_trial(enqueued, user_attrs={"mine": 1})
    study.optimize(hb.guard(objective, retries=retries), n_trials=n_trials)
    return study


def checking(prober, too_big="shrink", most=60):
    def objective(trial):
        trial.suggest_categorical("lr", [0.1, 0.2])
        return train(hb.check(trial, work(SMALL), 64, too_big, prober).micro_batch_size, most)

    return objective


@pytest.mark.parametrize(
    "sampler", [samplers.TPESampler, samplers.RandomSampler, samplers.NSGAIISampler, samplers.QMCSampler]
)
def test_a_retry_keeps_what_was_sampled_and_derives_its_batch_anew(prober, sampler):
    def objective(trial):
        trial.suggest_float("lr", 0, 1)
        return train(hb.suggest_batch(trial, work(SMALL), 8, 64, prober=prober).batch_size)

    failed, again = run(objective, 2, {"batch_size_request": 64}, sampler=sampler()).trials
    assert (failed.state, again.state) == (TrialState.PRUNED, TrialState.COMPLETE)
    assert failed.params | {"batch_size": 51} == again.params
    assert (again.user_attrs["hpo_batch:retry_of"], again.user_attrs["mine"]) == (0, 1)
    assert not TrialReport.of(failed).is_fact, "or TPE would shun the point"


def test_under_a_memory_sampler_it_asks_for_the_same_batch(prober, storage):
    def workload(trial):
        trial.suggest_int("depth", 1, 9)
        trial.suggest_int("batch_size", 8, 64)
        return work(SMALL)

    class Largest(samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            return distribution.high if trial.number == 0 else distribution.low

    def objective(trial):
        workload(trial)
        return train(trial.params["batch_size"])

    study = run(objective, 2, sampler=hb.MemorySampler(Largest(), workload, prober=prober), storage=storage)
    assert [trial.params for trial in study.trials] == [{"depth": 9, "batch_size": n} for n in (64, 51)]
    assert hb.summary(study).retries == 1


Depth = enum.IntEnum("Depth", ["SHALLOW", "MEDIUM", "DEEP"])


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "choices",
    [
        [(0.9, n) for n in range(50)],
        [{"sizes": (n, [n])} for n in range(50)],
        list(Depth),
        [object() for _ in range(50)],
    ],
    ids=["tuples", "dicts", "enums", "objects"],
)
def test_a_retry_gets_the_very_choice_whatever_its_type(prober, storage, choices, is_wrapped):
    def suggest(trial):
        return trial.suggest_categorical("choice", choices)

    def workload(trial):
        suggest(trial)
        return work(SMALL)

    try:
        optuna.create_study(storage=storage).optimize(lambda trial: (suggest(trial), 0)[1], n_trials=2)
    except (TypeError, ValueError):
        pytest.skip("Optuna itself cannot keep such choices in this storage")
    chosen = []

    def objective(trial):
        chosen.append(suggest(trial))
        return checking(prober, most=45)(trial)

    study = optuna.create_study(storage=storage)
    for seed in range(3):  # each try is in a new process, as far as the sampler can tell
        sampler = samplers.TPESampler(seed=seed)
        study.sampler = hb.MemorySampler(sampler, workload, 8, prober) if is_wrapped else sampler
        study.optimize(hb.guard(objective), n_trials=1)
    assert outcomes(study) == ["late_oom", "late_oom", "shrunk"]
    assert chosen[0] is chosen[1] is chosen[2]


def take_a_trial(url, all_have_read, taken):
    """A worker that has run none of our code, and writes only once all have seen the retry waiting."""
    storage, turns = optuna.storages.RDBStorage(url), iter([all_have_read])

    @sqlalchemy.event.listens_for(storage.engine, "before_cursor_execute")
    def wait_for_the_others(connection, cursor, statement, *_):
        if statement.startswith("UPDATE trials") and (barrier := next(turns, None)):
            barrier.wait(60)

    taken.put(optuna.load_study(study_name="s", storage=storage).ask().number)


def test_workers_on_sqlite_never_take_the_same_retry(prober, tmp_path):
    url, context = f"sqlite:///{tmp_path / 'optuna.db'}", multiprocessing.get_context("fork")
    run(checking(prober), 1, storage=url, study_name="s")
    all_have_read, taken = context.Barrier(3), context.Queue()
    workers = [context.Process(target=take_a_trial, args=(url, all_have_read, taken)) for _ in range(3)]
    for worker in workers:
        worker.start()
    numbers = sorted(taken.get(timeout=90) for _ in workers)
    for worker in workers:
        worker.join()
    assert numbers == [1, 2, 3]


@pytest.mark.parametrize(("told", "retries"), [(TrialState.COMPLETE, 0), (TrialState.FAIL, 1)])
def test_an_oom_after_tell_retries_only_a_point_without_a_result(prober, storage, told, retries):
    study = optuna.create_study(storage=storage)

    @hb.guard
    def run_trial(trial):
        try:
            checking(prober)(trial)
        finally:
            study.tell(trial, 1.0 if told == TrialState.COMPLETE else None, told)

    with pytest.warns(HpoBatchWarning, match="stays as the study was told. Training ran out of memory"):
        run_trial(study.ask())
    assert [trial.state for trial in study.trials] == [told, *[TrialState.WAITING] * retries]


def test_a_split_is_retried_with_smaller_micro_batches(prober):
    study = run(checking(prober, "split"), 2)
    assert (outcomes(study), study.best_value) == (["late_oom", "split"], 32)


def test_a_grid_runs_the_retry_of_its_last_cell_and_then_stops(prober):
    study = run(checking(prober), 9, sampler=samplers.GridSampler({"lr": [0.1]}))
    assert outcomes(study) == ["late_oom", "shrunk"]


def test_brute_force_takes_no_retry_and_goes_on(prober):
    study = run(checking(prober), 9, sampler=samplers.BruteForceSampler())
    assert sorted(trial.params["lr"] for trial in study.trials) == [0.1, 0.2]


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_a_point_is_queued_only_so_often(prober, retries):
    study = run(checking(prober, most=0), retries + 1, retries=retries)
    assert outcomes(study) == ["late_oom"] * (retries + 1)
    assert TrialReport.of(study.trials[-1]).is_fact


@pytest.mark.parametrize("enqueued", [None, {"batch_size": 64}, {"batch_size_request": SIZES[0]}])
def test_nothing_is_queued_that_cannot_be_smaller(prober, enqueued):
    def objective(trial):
        too_big = "shrink" if enqueued else "prune"
        return train(
            hb.suggest_batch(trial, work(SMALL), choices=SIZES, too_big=too_big, prober=prober).batch_size, 0
        )

    assert outcomes(run(objective, 1, enqueued)) == ["late_oom"]


@pytest.mark.parametrize("retries", [-1, 1.5, "2", True, None])
def test_retries_must_be_a_count(retries):
    with pytest.raises(hb.Error, match="retries must be a whole number"):
        hb.guard(train, retries=retries)
