"""Workers on one device do not reserve the same bytes. tests/device/test_sharing.py has the GPU's cases."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import optuna
import pytest

import hpo_batch as hb
from hpo_batch.device.locks import locked_workers
from tests.models import MIB, workload


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr("hpo_batch.device.cpu.host_memory", lambda: (16 * MIB, 10 * MIB))


def largest_plan(prober, trial=None):
    return hb.check(trial, workload(), 65_536, too_big="shrink", prober=prober).limit


@contextmanager
def training_in_a_thread(prober, trial=None):
    limits, is_done = SimpleQueue(), threading.Event()
    thread = threading.Thread(target=lambda: (limits.put(largest_plan(prober, trial)), is_done.wait()))
    thread.start()
    try:
        yield limits.get(timeout=60)
    finally:
        is_done.set()
        thread.join()


def test_a_thread_does_not_wait_for_ever_for_another_whose_check_had_no_trial(small_host):
    refused = pytest.raises(hb.DeviceBusy, match="reserved by another thread")
    with training_in_a_thread(hb.Prober(budget="8MiB")) as first, refused:
        largest_plan(hb.Prober(budget="8MiB", timeout=0.5, isolation="inline"))
    assert largest_plan(hb.Prober(budget="8MiB")).max_batch == first.max_batch


def test_a_thread_waits_until_anothers_trial_is_over(small_host):
    study, prober = optuna.create_study(), hb.Prober(budget="8MiB")
    trial = study.ask()
    with training_in_a_thread(prober, trial) as first:
        ending = threading.Timer(2, study.tell, (trial, 0))
        ending.start()
        assert largest_plan(prober).max_batch == first.max_batch
        assert study.trials[0].state.is_finished()
    ending.join()


def test_with_no_guard_the_main_thread_and_an_idle_one_give_way_to_the_next_check(small_host):
    study, prober = optuna.create_study(), hb.Prober(budget="8MiB")
    first = largest_plan(prober, study.ask())
    with ThreadPoolExecutor(1) as other:
        assert other.submit(largest_plan, prober, study.ask()).result(60).max_batch == first.max_batch
        assert largest_plan(prober).max_batch == first.max_batch


def test_a_bare_probe_reserves_nothing(small_host):
    with ThreadPoolExecutor(1) as other:
        first = other.submit(hb.Prober(budget="8MiB").probe, workload()).result()
        assert largest_plan(hb.Prober(budget="8MiB", timeout=3)).max_batch == first.max_batch


def test_a_claim_ends_with_its_process_even_if_a_forked_child_lives_on():
    code = """
import os
from hpo_batch.device.locks import Claim, locked_workers
with locked_workers() as (own, *_):
    own.claims.append(Claim(0, 0, "cpu", 123))
if os.fork():
    print(flush=True)
input()
"""

    def claimed():
        with locked_workers() as (_, *others):
            return [claim.size_bytes for worker in others for claim in worker.claims]

    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert claimed() == [123]
        holder.kill()
        holder.wait()
        assert claimed() == []
        holder.stdin.write(b"\n")


def test_a_lock_folder_that_cannot_be_made_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path / "file" / "locks"))
    assert hb.Prober(budget="4MiB").probe(workload(), up_to=8).max_batch == 8
