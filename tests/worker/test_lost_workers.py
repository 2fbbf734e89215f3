"""A step may crash, hang or be killed: the caller lives, nothing false is stored, and no worker is left."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import psutil
import pytest

import hpo_batch as hb
from hpo_batch.worker import launch
from hpo_batch.worker.scratch import scratch_file, scratch_log
from tests.models import failing_above, workload
from tests.sandbox.escape import really_write
from tests.store.processes import finish, leave_root, public_folder, spawn


def segfault():
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (segfault, "SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(3), "code 3"),
    ],
)
def test_a_step_that_always_dies_is_an_error_and_no_row(fail, cause, tmp_path):
    with pytest.raises(hb.WorkloadError, match=cause):
        hb.Prober(store=tmp_path / "s.db", budget="4MiB").probe(failing_above(0, fail), up_to=8)
    assert hb.Store(tmp_path / "s.db").results() == []


def test_a_step_that_hangs_is_ended():
    hb.Prober(budget="4MiB").probe(workload(), up_to=2)
    with pytest.raises(hb.WorkloadError, match="timeout of 4 s"):
        hb.Prober(budget="4MiB", timeout=4).probe(failing_above(0, lambda: time.sleep(600)), up_to=1)


def test_a_crash_above_some_size_bounds_this_call_and_no_later_one():
    prober = hb.Prober(budget="4MiB")
    limit = prober.probe(failing_above(5, segfault), up_to=8)
    assert (limit.max_batch, limit.bound) == (5, "kernel")
    healthy = prober.probe(workload(), up_to=8)
    assert (healthy.signature, healthy.max_batch) == (limit.signature, 8)


def test_one_death_is_forgiven(tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            really_write(tmp_path / "died")
            os.kill(os.getpid(), signal.SIGKILL)

    limit = hb.Prober(budget="4MiB").probe(failing_above(0, die_once), up_to=8)
    assert (limit.max_batch, limit.attempts) == (8, (8, 8))


def test_a_fork_server_that_was_killed_is_started_again():
    launch._servers.start().process.kill()
    assert hb.Prober(budget="4MiB").probe(workload(), up_to=8).max_batch == 8


CALLER = """
import sys, time
import hpo_batch as hb
from tests.models import failing_above
from tests.sandbox.escape import really_write

def hang():
    really_write(sys.argv[1])
    time.sleep(600)

try:
    hb.Prober(budget="4MiB").probe(failing_above(0, hang), up_to=8)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_caller(sent, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, tmp_path / "hanging"],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as caller:
        try:
            wait_until((tmp_path / "hanging").exists)
            family = psutil.Process(caller.pid).children(recursive=True)
            caller.send_signal(sent)
            printed = caller.communicate(timeout=60)[0]
        finally:
            caller.kill()
    assert len(family) >= 2
    assert printed == (b"interrupted\n" if sent == signal.SIGINT else b"")
    wait_until(lambda: all(map(has_ended, family)), 20)
    assert list(tmp_path.glob("hpo-batch-*")) == []


def test_a_caller_with_thousands_of_open_files_can_probe():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.enter_context(open(os.devnull))
        launch._servers.stop()
        assert hb.Prober(budget="4MiB").probe(workload(), up_to=8).max_batch == 8


def test_a_fork_server_that_fails_shows_its_traceback():
    server = launch._servers.start()
    with scratch_log() as log:
        worker = launch.launch([], log)
        server.control.send(b"a request that is no JSON")
        server.process.wait()
        assert worker.finish() == -signal.SIGKILL
    assert "JSONDecodeError" in server.log_tail()


def test_an_import_that_crashes_the_fork_server_is_named(tmp_path, monkeypatch):
    (tmp_path / "broken_driver.py").write_text("import ctypes; ctypes.string_at(0)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "_servers", servers := launch._ForkServers())
    with scratch_log() as log, pytest.raises(hb.Error, match=r"(?s)Segmentation fault.*broken_driver\.py"):
        launch.Forked(["broken_driver"], log)
    servers.stop()


def test_a_print_needs_no_room_in_the_temporary_folder(monkeypatch):
    def full(*_, **__):
        return os.open("/dev/full", os.O_RDWR), "/no such file"

    monkeypatch.setattr(tempfile, "mkstemp", full)
    work = failing_above(0, lambda: print("a step", flush=True))
    assert hb.Prober(budget="4MiB").probe(work, up_to=8).max_batch == 8


def share_weights_as_another_user(folder):
    leave_root()
    tempfile.tempdir = str(folder)
    with scratch_file() as (file, path):
        file.write(b"weights")
        file.flush()
        assert subprocess.run(["cat", path], capture_output=True).stdout == b"weights"
    assert not list(folder.iterdir())


def test_a_caller_that_has_changed_its_user_can_hand_over_the_weights():
    with public_folder() as folder:
        finish(spawn(share_weights_as_another_user, folder))
