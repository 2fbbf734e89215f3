"""When a reservation begins and ends, on the CPU. test_sharing.py has the cases that need a GPU."""

import logging
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
from optuna.storages import InMemoryStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FixedTrial, TrialState

import hpo_batch as hb
from hpo_batch.device.cpu import Cpu
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.scheduler import ledger, monitor, policy
from hpo_batch.scheduler.placement import Placement
from hpo_batch.scheduler.rules import BudgetRules
from hpo_batch.units import Budget
from tests import fork_server
from tests.models import MIB, failing_above, workload

pytestmark = pytest.mark.filterwarnings(
    "ignore::optuna.exceptions.ExperimentalWarning", "ignore::FutureWarning"
)
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
PATIENCE_S = 60


@pytest.fixture(autouse=True)
def small_host(monkeypatch):
    """It has room for one plan at a time."""
    monkeypatch.setattr("hpo_batch.device.cpu.host_memory", lambda: (16 * MIB, 10 * MIB))
    monkeypatch.setattr(monitor, "_INTERVAL_S", 0.1)


@pytest.fixture(params=["memory", "sql", "journal"])
def storage(request, tmp_path):
    if request.param == "journal":
        return optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "journal.log")))
    return f"sqlite:///{tmp_path / 'optuna.db'}" if request.param == "sql" else None


def prober(budget="8MiB"):
    return hb.Prober(budget=budget, isolation="inline")


def check(trial=None, size=65_536):
    return hb.check(trial, workload(), size, too_big="shrink", prober=prober())


def reserved_bytes():
    """As other processes see it."""
    ledger.join()
    return sum(entry.size_bytes for entry in policy.live_entries(ledger.processes()))


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(PATIENCE_S)


@pytest.mark.parametrize("ending", [None, optuna.TrialPruned, ZeroDivisionError])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_reservation_ends_with_its_trial_and_leaves_optuna_as_it_was(ending, n_jobs):
    during, method = [], InMemoryStorage.set_trial_state_values

    def objective(trial):
        plan = check(trial, 64)
        during.append(reserved_bytes() >= plan.reserved_bytes > 0)
        pickle.dumps(trial.study.sampler)
        if ending:
            raise ending
        return 0

    sampler = optuna.samplers.RandomSampler()
    study = optuna.create_study(sampler=sampler)
    study.optimize(objective, n_trials=2, n_jobs=n_jobs, catch=ZeroDivisionError)
    assert during == [True, True] and reserved_bytes() == 0
    assert study.sampler is sampler and InMemoryStorage.set_trial_state_values is method


def test_trials_that_one_thread_has_asked_for_keep_their_bytes_until_each_is_told(storage):
    study = optuna.create_study(storage=storage)
    first, second = study.ask(), study.ask()
    large, small = check(first), check(second, 8)
    assert reserved_bytes() == large.reserved_bytes > small.reserved_bytes
    study.tell(first.number, 0)
    assert reserved_bytes() == small.reserved_bytes
    study.tell(second, state=TrialState.FAIL)
    assert reserved_bytes() == 0


def test_a_plan_ends_its_reservation_by_with_or_release_and_else_at_the_next_check():
    with check() as outer:
        with check(size=8):
            assert reserved_bytes() == outer.reserved_bytes
        assert reserved_bytes() == outer.reserved_bytes
    assert reserved_bytes() == 0
    check()
    latest = in_a_thread(check, None, 8)
    outer.release()
    assert reserved_bytes() == latest.reserved_bytes
    latest.release()
    assert reserved_bytes() == 0


def test_a_trial_without_a_study_shares_one_reservation_until_it_is_dropped():
    trial = FixedTrial({})
    large, _ = check(trial), check(trial, 8)
    assert reserved_bytes() == large.reserved_bytes
    del trial
    assert reserved_bytes() == 0


def test_a_probe_and_a_samplers_look_ahead_reserve_nothing():
    prober().probe(workload(), up_to=8)
    sampler = hb.MemorySampler(optuna.samplers.RandomSampler(), lambda trial: workload(), 8, prober())
    trial = optuna.create_study(sampler=sampler).ask()
    trial.suggest_int("x", 0, 9)
    assert trial.user_attrs["hpo_batch:outcome"] == "fits" and reserved_bytes() == 0


def test_a_trial_checks_again_from_a_thread_and_each_check_is_recorded(storage):
    study = optuna.create_study(storage=storage)
    trial = study.ask()
    plans = [check(trial), in_a_thread(check, trial), check(trial, 8)]
    assert reserved_bytes() == plans[0].reserved_bytes
    attrs = study.tell(trial, 0).user_attrs
    assert [(each["outcome"], each["batch_size"]) for each in attrs["hpo_batch:checks"]] == [
        ("shrunk", plans[0].batch_size),
        ("shrunk", plans[0].batch_size),
        ("fits", 8),
    ]
    assert attrs["hpo_batch:outcome"] == "shrunk"


def suggest(trial, budget):
    return hb.suggest_batch(trial, workload(), 8, 65_536, prober=prober(budget)).batch_size


def test_a_later_check_and_optunas_retry_lower_a_size_that_we_chose(storage):
    study = optuna.create_study(storage=storage)
    study.enqueue_trial({"batch_size_request": 65_536})
    trial = study.ask()
    sizes = [suggest(trial, budget) for budget in ("8MiB", "4MiB", "8MiB")]
    assert sizes[0] > sizes[1] == sizes[2]
    optuna.storages.RetryFailedTrialCallback()(study, study.tell(trial, state=TrialState.FAIL))
    study.optimize(lambda retried: suggest(retried, "2MiB"), n_trials=1)
    assert [each.params["batch_size"] for each in study.trials] == [sizes[1], study.best_value]
    assert study.best_value < sizes[1] and len(study.best_trial.user_attrs["hpo_batch:checks"]) == 1


def test_under_guard_the_sampler_lowers_the_size_that_optunas_retry_inherits(storage):
    def space(trial):
        trial.suggest_int("batch_size", 8, 65_536)
        return workload()

    study = optuna.create_study(storage=storage)
    study.sampler = hb.MemorySampler(optuna.samplers.RandomSampler(0), space, prober=prober("8MiB"))
    space(trial := study.ask())
    optuna.storages.RetryFailedTrialCallback()(study, study.tell(trial, state=TrialState.FAIL))
    study.sampler = hb.MemorySampler(optuna.samplers.RandomSampler(0), space, prober=prober("2MiB"))
    study.optimize(hb.guard(lambda retried: retried.suggest_int("batch_size", 8, 65_536)), n_trials=1)
    assert study.best_params["batch_size"] == study.best_value < trial.params["batch_size"]


def test_a_size_that_the_user_fixed_is_not_lowered_by_a_later_check():
    study = optuna.create_study()
    study.enqueue_trial({"batch_size": check().batch_size})
    study.optimize(lambda trial: suggest(trial, "8MiB") + suggest(trial, "2MiB"), n_trials=1)
    assert "was fixed for this trial" in study.trials[0].user_attrs["hpo_batch:message"]


def test_a_thread_waits_for_a_trial_that_trains_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(policy, "IDLE_S", 1)
    monkeypatch.setattr("hpo_batch.scheduler.waiting._named", set())
    study = optuna.create_study(study_name="busy")
    first = check(trial := study.ask())
    with ThreadPoolExecutor(1) as pool, caplog.at_level(logging.WARNING):
        second, until = pool.submit(check, study.ask()), time.monotonic() + 2.5
        while time.monotonic() < until or "waiting" not in caplog.text:
            assert not second.done()
        study.tell(trial, 0)
        assert second.result(PATIENCE_S).batch_size == first.batch_size
    (message,) = (each for each in caplog.messages if "waiting" in each)
    assert f"behind trial 0 of study 'busy' in process {os.getpid()}" in message


def test_nobody_waits_for_an_inline_check_that_stands_at_a_breakpoint(monkeypatch):
    monkeypatch.setattr(policy, "IDLE_S", 1)
    stands, breakpoint_ = queue.SimpleQueue(), threading.Lock()

    def stand():
        stands.put(None)
        with breakpoint_:
            pass

    with ThreadPoolExecutor(1) as pool, breakpoint_:
        stuck = pool.submit(prober("9MiB").probe, failing_above(0, stand))
        stands.get(timeout=PATIENCE_S)
        reserved = reserved_bytes()
        with Placement(
            [Cpu()],
            BudgetRules(given=Budget(9 * MIB), margin=0),
            held=[],
            stop_worker=bool,
            timeout_s=PATIENCE_S,
        ) as other:
            assert other.hold(other.choose(), reserved, is_sure=True)
            assert reserved_bytes() == reserved > 5 * MIB and not stuck.done()


def test_a_trial_that_another_process_has_told_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "IDLE_S", 10 * PATIENCE_S)
    study = optuna.create_study(storage=f"sqlite:///{tmp_path / 'optuna.db'}")
    first = check(study.ask())
    optuna.storages.RDBStorage(f"sqlite:///{tmp_path / 'optuna.db'}").set_trial_state_values(
        1, TrialState.FAIL
    )
    assert in_a_thread(check).batch_size == first.batch_size


@pytest.fixture
def holder():
    """Starts a process that checks and then sleeps. A fork of it lives on, as a data loader's may."""
    context, started = multiprocessing.get_context("fork"), []
    (ours, theirs), server = context.Pipe(), fork_server.start()

    def hold(before):
        before()
        fork_server.borrow(server)  # a fork cannot run autograd itself
        with hb.check(None, workload(), 65_536, "shrink", hb.Prober(budget="8MiB")):
            if os.fork():
                theirs.send("holding")
            ours.close()
            theirs.poll(PATIENCE_S)
            os._exit(0)

    def start(before=lambda: None):
        started.append(context.Process(target=hold, args=(before,)))
        started[-1].start()
        assert ours.poll(PATIENCE_S) and reserved_bytes()
        return started[-1]

    yield start
    ours.close()
    for process in started:
        process.kill()
        process.join()


@forks
@pytest.mark.parametrize("fate", ["idle", "SIGSTOP", "SIGKILL"])
def test_nobody_waits_for_a_process_that_is_idle_stopped_or_dead(holder, monkeypatch, fate):
    monkeypatch.setattr(policy, "IDLE_S", 1 if fate == "idle" else 10 * PATIENCE_S)
    process = holder()
    if fate != "idle":
        os.kill(process.pid, getattr(signal, fate))
    with check() as plan:
        assert reserved_bytes() == plan.reserved_bytes > 4 * MIB


@forks
@pytest.mark.parametrize("has_run_lock", [True, False])
def test_jobs_with_private_temporary_folders_see_each_other(holder, tmp_path, monkeypatch, has_run_lock):
    def enter_job(name):
        monkeypatch.setattr(ledger, "_TEMPORARY", tmp_path / name / "tmp")
        monkeypatch.setattr(ledger, "_LASTING", tmp_path / name / "var-tmp")
        monkeypatch.setenv("SLURM_JOB_ID", name)

    monkeypatch.delenv("HPO_BATCH_LOCK_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ledger, "_FOR_LOCKS", tmp_path if has_run_lock else tmp_path / "absent")
    enter_job("1")
    holder(before=lambda: enter_job("2"))
    assert reserved_bytes() > 4 * MIB


def test_a_lock_folder_that_cannot_be_used_gets_a_warning_and_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path / "file" / "locks"))
    with pytest.warns(HpoBatchWarning, match="locks cannot be used .*Set HPO_BATCH_LOCK_DIR"):
        assert check(size=8).batch_size == 8


def test_damaged_files_in_the_lock_folder_are_passed_over(tmp_path):
    (tmp_path / "locks").mkdir()
    for name, text in enumerate(["", "[]", '{"entries": {"a": {}}}', '{"entries": 1}']):
        (tmp_path / "locks" / f"{name}.json").write_text(text)
    assert check(size=8).batch_size == 8
