"""The `run` command. `python -m tests.lab.slurm` runs it on a real Slurm."""

import os
import signal
import subprocess
import sys

import optuna
import pytest

from hpo_batch import cli
from hpo_batch.study.optimize import lost_trials
from tests.optimize.helpers import attrs, new_study, states, until

TRAIN = """
import os, sys, time

def objective(trial):
    assert sys.argv == ["train.py:objective"]
    x = trial.suggest_float("x", 0, 1)
    trial.set_user_attr("has_begun", True)
    time.sleep(float(os.environ.get("PAUSE_S", 0)))
    return x
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("HPO_BATCH_STORAGE", "")
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(options):
    with pytest.raises(SystemExit) as ending:
        cli.main(["run", "train.py:objective", "--study", "s", *options.split()])
    return ending.value.code


def test_a_study_is_run_and_resumed_up_to_its_number_of_trials(tmp_path, capsys):
    for trials in (3, 5, 5):
        assert run(f"--trials {trials} --workers 2 --direction maximize") == 0
    journal = optuna.storages.journal.JournalFileBackend("hpo-batch-runs/trials.log")
    study = optuna.load_study(study_name="s", storage=optuna.storages.JournalStorage(journal))
    assert states(study) == ["COMPLETE"] * 5
    assert f"with {max(trial.value for trial in study.trials):.6g} at" in capsys.readouterr().out


def test_a_study_keeps_its_direction_and_another_is_refused(tmp_path, capsys):
    study = new_study("sqlite", tmp_path, study_name="s", direction="maximize")
    assert run("--trials 1 --storage study.db --direction minimize")
    assert "was created to maximize" in capsys.readouterr().err and not study.trials
    assert run("--trials 1 --storage study.db") == 0 and states(study) == ["COMPLETE"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_trials_of_a_job_that_was_ended_are_run_again(ending, tmp_path):
    study, options = (
        new_study("sqlite", tmp_path, study_name="s"),
        "--trials 2 --workers 2 --storage study.db",
    )
    command = [sys.executable, "-m", "hpo_batch", "run", "train.py:objective", "--study=s", *options.split()]
    with subprocess.Popen(command, env=os.environ | {"PAUSE_S": "600"}) as job:
        try:
            until(lambda: attrs(study, "has_begun") == [True, True])
            assert run(options) == 0 and states(study) == ["RUNNING"] * 2  # a live job's are left alone
        finally:
            job.send_signal(ending)
    assert run(options) == 0
    assert states(study) == ["FAIL", "FAIL", "COMPLETE", "COMPLETE"]
    assert {trial.params["x"] for trial in study.trials[:2]} == {trial.value for trial in study.trials[2:]}


def test_jobs_go_through_submitit_and_no_password_reaches_their_folder(tmp_path, capsys):
    store = "--store postgresql://lab:hunter2@/lab?host=" + str(tmp_path)
    assert run(f"--trials 2 --storage study.db {store} --slurm cluster=local nodes=1 timeout_min=5") == 0
    assert states(optuna.load_study(study_name="s", storage="sqlite:///study.db")) == ["COMPLETE"] * 2
    written = [path.read_bytes() for path in (tmp_path / "hpo-batch-runs").iterdir() if path.is_file()]
    assert written and b"hunter2" not in b"".join(written) + str(capsys.readouterr()).encode()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workers none", "--workers takes"),
        ("--slurm nodes", "KEY=VALUE"),
        ("--slurm nodes=two", "whole number"),
        ("nodes=2", "follow --slurm"),
        ("--storage postgresql://lab:hunter2@/lab?host={folder}", "cannot be opened"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path, capsys):
    assert run(f"--trials 1 {options.format(folder=tmp_path)}")
    error = capsys.readouterr().err
    assert message in error and "hunter2" not in error


@pytest.mark.parametrize(
    ("cluster_name", "queue", "state"),
    [
        ("lab", "7 5 0 RUNNING", "RUNNING"),
        ("lab", "7 5 0 SUSPENDED", "RUNNING"),
        ("lab", "7 5 1 COMPLETING", "RUNNING"),
        ("lab", "7 5 1 RUNNING", "FAIL"),
        ("lab", "8 5 0 RUNNING", "FAIL"),
        ("lab", "", "FAIL"),
        ("lab", None, "RUNNING"),
        ("another", "", "RUNNING"),
    ],
)
def test_a_trial_on_another_node_is_failed_only_on_slurms_word(monkeypatch, cluster_name, queue, state):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CLUSTER_NAME", cluster_name)
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    monkeypatch.setattr(lost_trials, "_cluster", lambda: "lab")
    monkeypatch.setattr(lost_trials, "_slurm", lambda *command: queue)
    study = optuna.create_study()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        lost_trials.name_this_process(study.ask())
    lost_trials.queue_lost_trials(study)
    assert states(study) == ([state] if state == "RUNNING" else [state, "WAITING"])
