"""Workers on one device take turns, and do not reserve the same bytes."""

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


def largest_plan(prober):
    return hb.check(None, workload(), 65_536, too_big="shrink", prober=prober).limit


def test_a_second_thread_gets_what_the_first_left_and_all_of_it_once_that_ends(small_host):
    with ThreadPoolExecutor(1) as other:
        first = other.submit(largest_plan, hb.Prober(budget="8MiB")).result()
        second = hb.Prober().probe(workload())
        assert 0 < second.peak_bytes <= 10 * MIB - first.peak_bytes
        with pytest.raises(hb.DeviceBusy, match="reserved by another"):
            largest_plan(hb.Prober(budget="8MiB", timeout=3))
    assert largest_plan(hb.Prober(budget="8MiB")).max_batch == first.max_batch


def test_a_bare_probe_reserves_nothing(small_host):
    with ThreadPoolExecutor(1) as other:
        first = other.submit(hb.Prober(budget="8MiB").probe, workload()).result()
        assert largest_plan(hb.Prober(budget="8MiB", timeout=3)).max_batch == first.max_batch


def test_a_process_holds_its_turn_and_its_reservation_until_it_is_killed(small_host):
    code = """
from hpo_batch.device.cpu import Cpu
from hpo_batch.device.locks import DeviceLock
lock = DeviceLock(Cpu())
lock.reserve(2**20)
with lock.turn(1):
    print(flush=True)
    input()
"""
    lock = DeviceLock(Cpu())
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(hb.DeviceBusy), lock.turn(0.1):
                pass
            assert len(list(lock._folder.glob("*.json"))) == 1
        finally:
            holder.kill()
    with lock.turn(5):
        assert lock.room_bytes() == 10 * MIB
    assert list(lock._folder.glob("*.json")) == []


def test_a_lock_folder_that_cannot_be_made_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path / "file" / "locks"))
    assert hb.Prober(budget="4MiB").probe(workload(), up_to=8).max_batch == 8
