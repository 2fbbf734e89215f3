"""Long work says so on a terminal, and nowhere else."""

import io
import sys
import threading
import time

import optuna
import pytest
import torch
from torch.utils.data import Dataset

import hpo_batch as hb
from hpo_batch import progress
from tests.models import classify, workload


class Terminal(io.StringIO):
    def isatty(self):
        return True


class SlowSamples(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(16), torch.tensor(1)


def slow_loss(model, batch):
    time.sleep(0.05)
    return classify(model, batch)


def shown_by_a_study(stream, monkeypatch):
    def objective(trial):
        work = workload(data=SlowSamples(), loss=slow_loss)
        return hb.check(trial, work, 4, prober=hb.Prober(budget="16MiB", isolation="inline")).batch_size

    monkeypatch.setattr(sys, "stderr", stream)
    optuna.create_study().optimize(objective, n_trials=1)
    return stream.getvalue()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_S", 0.05)


def test_a_long_scan_trace_and_attempt_each_show_a_line_and_wipe_it(impatient, monkeypatch):
    shown = shown_by_a_study(Terminal(), monkeypatch)
    for doing in ("scanning the data", "tracing the step at batch 2", "running real steps at batch 4"):
        assert f"\rhpo-batch: {doing}" in shown
    assert "\n" not in shown and shown.split("\r")[-2].isspace()


def test_a_log_gets_no_progress(impatient, monkeypatch):
    assert shown_by_a_study(io.StringIO(), monkeypatch) == ""


def test_quick_work_shows_nothing_and_leaves_no_thread(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    before = set(threading.enumerate())
    with progress.progress("working"):
        pass
    assert sys.stderr.getvalue() == "" and set(threading.enumerate()) <= before


def test_nested_work_shares_one_line_and_one_thread(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.progress("probing"):
        threads = threading.active_count()
        with progress.progress("scanning") as tell:
            tell("half done")
            while "probing, scanning, half done" not in sys.stderr.getvalue():
                time.sleep(0.01)
            assert threading.active_count() <= threads
