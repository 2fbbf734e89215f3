"""Workers on one device take turns, and are not promised the same bytes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import hpo_batch as hb
from hpo_batch.device.cpu import Cpu
from hpo_batch.device.locks import DeviceLock
from tests.models import MIB, workload


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr("hpo_batch.device.cpu.host_memory", lambda: (16 * MIB, 10 * MIB))


def test_a_second_thread_gets_what_the_first_left_and_all_of_it_once_that_ends(small_host):
    with ThreadPoolExecutor(1) as other:
        first = other.submit(hb.Prober(budget="8MiB").probe, workload()).result()
        second = hb.Prober().probe(workload())
        assert 0 < second.peak_bytes <= 10 * MIB - first.peak_bytes
        with pytest.raises(hb.DeviceBusy, match="promised to another"):
            hb.Prober(budget="8MiB", timeout=3).probe(workload())
    assert hb.Prober(budget="8MiB").probe(workload()).max_batch == first.max_batch


def test_a_process_holds_its_turn_and_its_promise_until_it_is_killed(small_host):
    code = """
from hpo_batch.device.cpu import Cpu
from hpo_batch.device.locks import DeviceLock
seat = DeviceLock(Cpu())
seat.promise(2**20)
with seat.turn(1):
    print(flush=True)
    input()
"""
    seat = DeviceLock(Cpu())
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(hb.DeviceBusy), seat.turn(0.1):
                pass
            assert len(list(seat._folder.glob("*.json"))) == 1
        finally:
            holder.kill()
    with seat.turn(5):
        assert seat.room_bytes() == 10 * MIB
    assert list(seat._folder.glob("*.json")) == []


def test_a_lock_folder_that_cannot_be_made_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path / "file" / "locks"))
    assert hb.Prober(budget="4MiB").probe(workload(), up_to=8).max_batch == 8
