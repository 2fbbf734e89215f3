"""Workers get the objective and its data, may die, and never outlive the call."""

import ctypes
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from hpo_batch.errors import UsageError
from hpo_batch.units import MIB
from hpo_batch.worker import launch
from tests.optimize.helpers import attrs, meet, new_study, states, until

SCRIPT = """
import functools, os, subprocess, sys, time, optuna, torch, hpo_batch as hb
from torch import nn

class Net(nn.Linear):
    pass

@functools.cache
def samples():
    return torch.ones(4, 4)

def objective(trial):
    data, loss = lambda size: samples()[:size], lambda model, x: model(x).sum()
    work = hb.Workload(Net(4, 4), data, loss=loss, optimizer=torch.optim.Adam)
    hb.check(trial, work, 4)
    torch.save(work.model, f"{trial.number}.pt")
    if trial.number:
        subprocess.Popen(["sleep", "600"])
        trial.set_user_attr("is_training", True)
        time.sleep(600)
    return 0.25

hb.optimize(optuna.load_study(study_name="s", storage="sqlite:///study.db"), objective, 9, workers=2)
"""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_what_cannot_be_sent_is_named_before_any_trial_starts():
    study, results_lock = new_study(), threading.Lock()
    with pytest.raises(UsageError, match=r"'results_lock', a _thread\.lock"):
        hb.optimize(study, lambda trial: results_lock.locked(), 1)

    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(UsageError, match=r"(?s)cannot load.*no number"):
        hb.optimize(study, lambda trial, item=Unloadable(): 0, 1)  # noqa: B008
    assert not study.trials


def test_a_file_that_is_open_for_writing_is_not_silently_replaced(tmp_path):
    with open(tmp_path / "log.txt", "w") as log, pytest.raises(UsageError, match="'log', a _io"):
        hb.optimize(new_study(), lambda trial: log.write("0"), 1)


def test_workers_share_one_copy_of_the_data_and_may_use_a_loader_with_workers(tmp_path):
    tensor, array = torch.ones(128 * MIB, dtype=torch.uint8), np.ones(128 * MIB, np.uint8)
    np.save(tmp_path / "mapped.npy", np.arange(100).reshape(10, 10))
    mapped, first_half = np.load(tmp_path / "mapped.npy", mmap_mode="r")[3:, 2], tensor[: 64 * MIB]

    def objective(trial):
        assert int(tensor.max()) == array.max() == 1 and first_half.data_ptr() == tensor.data_ptr()
        assert list(mapped[:2]) == [32, 42] and not mapped.flags.writeable
        meet(trial, 2)
        trial.set_user_attr("own_bytes", psutil.Process().memory_full_info().uss)
        return sum(batch.sum() for (batch,) in DataLoader(TensorDataset(tensor[:8]), 2, num_workers=2))

    hb.optimize(study := new_study(), objective, 2, workers=2)
    assert [trial.value for trial in study.trials] == [8, 8]
    assert max(attrs(study, "own_bytes")) < 100 * MIB


def test_a_worker_that_dies_fails_its_own_trial_and_is_replaced(caplog):
    def kill_the_template():
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()

    deaths = {1: lambda: ctypes.string_at(0), 3: lambda: os.kill(os.getpid(), signal.SIGKILL), 4: sys.exit}

    def objective(trial):
        trial.set_user_attr("child", subprocess.Popen(["sleep", "600"]).pid)
        return deaths.get(trial.number, int)()

    hb.optimize(study := new_study(), objective, 7, workers=2)
    assert states(study) == ["FAIL" if number in deaths else "COMPLETE" for number in range(7)]
    for pid in attrs(study, "child"):
        with suppress(psutil.NoSuchProcess):
            until(lambda: is_gone(psutil.Process(pid)))  # noqa: B023

    hb.optimize(study := new_study(), lambda trial: trial.number or kill_the_template(), 2, workers=1)
    assert states(study) == ["FAIL", "COMPLETE"]


def test_many_calls_and_trials_leave_no_process_thread_or_descriptor():
    def counts():
        this = psutil.Process()
        return len(this.children(recursive=True)), this.num_fds(), threading.active_count()

    hb.optimize(new_study(), lambda trial: 0, 2, workers=2)
    before = counts()
    hb.optimize(new_study(), lambda trial: os._exit(0) if trial.number % 9 else 0, 20, workers=3)
    until(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)))


def test_where_there_is_no_fork_workers_are_spawned(monkeypatch, capsys):
    monkeypatch.setattr(launch, "_can_fork", False)
    hb.optimize(study := new_study(), lambda trial: print("hi") or trial.suggest_int("x", 3, 4), 2, workers=1)
    assert capsys.readouterr().out == "hi\nhi\n"
    assert {trial.value for trial in study.trials} <= {3, 4} and states(study) == ["COMPLETE"] * 2


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_script_shows_its_progress_and_a_signal_leaves_no_process(ending, tmp_path):
    study, shown = new_study("sqlite", tmp_path, study_name="s"), bytearray()
    (tmp_path / "script.py").write_text(SCRIPT)
    screen, terminal = pty.openpty()
    environ = os.environ | {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stderr=terminal,
        env=environ,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    os.close(terminal)

    def read_the_screen():
        with suppress(OSError), open(screen, "rb", buffering=0) as file:
            while text := file.read(4096):
                shown.extend(text)

    threading.Thread(target=read_the_screen, daemon=True).start()
    try:
        until(lambda: script.poll() is not None or attrs(study, "is_training").count(True) == 2)
        assert script.poll() is None, shown.decode()
        until(lambda: b"1 of 9 done, best 0.25 (trial 0), about" in shown and b"B), trial" in shown)
        family = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(ending)
        assert script.wait(60) == -ending
    finally:
        script.kill()
    until(lambda: all(map(is_gone, family)))
    if ending != signal.SIGKILL:
        assert states(study) == ["COMPLETE", "FAIL", "FAIL"]
