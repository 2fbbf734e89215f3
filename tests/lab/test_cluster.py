import math
import multiprocessing
import re
import signal

import optuna
import pytest

from hpo_batch.store import schema
from studies import cluster, lost_trials
from tests.store.reports import stored


def test_without_slurm_the_study_runs_on_local_workers(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(cluster, "POLL_S", 0.2)
    store = tmp_path / "store.db"
    options = ["--workers=1", "--trials=2", "--epochs=1", "--cpu", f"--folder={tmp_path}", f"--store={store}"]
    assert cluster.main(options) == 0

    output = capsys.readouterr().out
    assert "(local)" in output
    assert re.search(r"Worker \d+: 2 trials", output)
    assert re.findall(r"^trial +(\d)", output, re.M) == ["0", "1"]
    assert {answer["trial"] for answer in stored(store, schema.answers)} == {0, 1}


@pytest.mark.parametrize(
    ("visible", "options", "expected"),
    [
        ("GPU-b,GPU-a", [], ["GPU-b", "GPU-a"]),
        ("", ["--workers=3"], ["0", "1", "0"]),
        ("", ["--workers-per-gpu=4"], ["0", "1"]),
        ("", ["--workers=6", "--workers-per-gpu=2"], ["0", "1", "0"]),
        ("3,4", ["--cpu"], ["", ""]),
    ],
)
def test_each_local_worker_is_given_a_card(tmp_path, monkeypatch, visible, options, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("submitit.AutoExecutor.map_array", lambda self, work, cards: cards)
    assert (
        cluster.submit(cluster.parse_arguments([*options, "--executor=local", f"--folder={tmp_path}"]))
        == expected
    )


def test_a_killed_workers_trial_is_failed_and_run_again_and_a_live_ones_is_not(tmp_path):
    arguments = cluster.parse_arguments([f"--folder={tmp_path}"])
    study = cluster.open_study(arguments)
    study.optimize(lost_trials.naming_its_worker(lambda trial: math.nan), n_trials=1)  # fails, and counts
    started, worker_end = multiprocessing.Pipe()

    def train_for_ever():
        objective = lost_trials.naming_its_worker(lambda trial: (worker_end.send(1), signal.pause()))
        cluster.open_study(arguments).optimize(objective)

    worker = multiprocessing.get_context("fork").Process(target=train_for_ever)
    worker.start()
    try:
        assert started.poll(60)
        assert not lost_trials.needs_a_trial(study, 2)
        assert study.trials[1].state.name == "RUNNING"
    finally:
        worker.kill()
        worker.join()
    assert lost_trials.needs_a_trial(study, 2)
    assert (study.trials[1].state.name, lost_trials.count_trials(study)) == ("FAIL", 1)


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
    study.ask().set_user_attr(lost_trials.WORKER, lost_trials._this_worker() | {"host": "another-node"})
    lost_trials.fail_lost_trials(study)
    assert study.trials[0].state.name == state
