"""The fork server starts when a prober is made, in the processes that are likely to need it."""

import multiprocessing
import pickle
import sys

import pytest

import hpo_batch as hb
from hpo_batch.worker import launch
from tests.models import classify, workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned")


@pytest.fixture
def starts(monkeypatch):
    calls = []
    monkeypatch.setattr(launch, "_starts_early", True)
    monkeypatch.setattr(launch, "warm_up", lambda: calls.append(True))
    return calls


def test_a_new_prober_starts_it_and_one_that_is_read_back_does_not(starts):
    pickle.loads(pickle.dumps(hb.Prober()))
    assert len(starts) == 1


def test_a_process_that_probes_inline_does_not_start_it(starts):
    hb.Prober(isolation="inline")
    hb.Prober()  # as the guard makes one
    assert not starts


def test_a_data_loaders_worker_does_not_start_it(starts, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "name", "SpawnProcess-1")
    hb.Prober()
    assert not starts


def test_a_prober_in_the_step_starts_no_server_in_our_worker():
    def loss(model, batch):
        hb.Prober()
        assert not launch._servers._started
        return classify(model, batch)

    assert hb.Prober(budget="16MiB").probe(workload(loss=loss), up_to=2).max_batch == 2
