"""The store never stops a study: one warning, a bounded wait, and nothing lost."""

import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hpo_batch.errors import HpoBatchWarning
from hpo_batch.store import failsafe, schema, upsert
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements
from hpo_batch.store.url import cache_folder
from tests.store.processes import finish, leave_root, public_folder, spawn, until
from tests.store.reports import A100, SIGNATURE, T4, curve, hit, measured, report, stored
from tests.store.troubles import PASSWORD, dead_server, locked, read_only_login, set_revision

KEYS = ["a1", "a2", "a3"]


def study(url, keys=KEYS):
    """What a prober does for each model, twice over. Returns the models that it had to probe."""
    probed = []
    for key in keys * 2:
        cache = ProbeCache(url)
        if cache.lookup(key, A100) == report().learned:
            cache.save(hit(signature=key))
            continue
        with cache.lease(key, A100, 60):
            assert cache.lookup(key, A100) == cache.elsewhere(key, A100) == Measurements()
            probed.append(key)
            cache.save(report(key))
    return probed


@contextmanager
def one_warning(match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (warning,) = [warning for warning in caught if warning.category is HpoBatchWarning]
    message = str(warning.message)
    assert warning.filename == __file__
    assert match in message
    assert not any(piece in message for piece in PASSWORD.split("@"))


def wait_for_delivery(url, answers):
    def is_delivered():
        ProbeCache(url).lookup(SIGNATURE, A100)
        # Not rglob, which raises if the sender removes a folder meanwhile.
        return not any(name.endswith(".json") for _, _, names in os.walk(cache_folder()) for name in names)

    until(is_delivered)
    assert len(stored(url, schema.answers)) == answers


@pytest.fixture
def waits(monkeypatch):
    """Shortens the deadline, and lists the timeouts that callers sat out in full."""
    sat_out, real_wait = [], failsafe.wait

    def wait(futures, timeout):
        outcome = real_wait(futures, timeout)
        sat_out.extend([timeout] if outcome.not_done else [])
        return outcome

    def shorten():
        monkeypatch.setattr(failsafe, "DEADLINE_S", 1.0)
        monkeypatch.setattr(failsafe, "SHORT_WAIT_S", 0.5)

    monkeypatch.setattr(failsafe, "wait", wait)
    return SimpleNamespace(sat_out=sat_out, shorten=shorten)


def test_the_limits_add_up_to_less_than_15_seconds():
    assert failsafe.DEADLINE_S + 4 * failsafe.SHORT_WAIT_S < 15


@pytest.mark.parametrize("scheme", ["postgres", "mysql"])
def test_a_server_that_is_down(scheme):
    with dead_server(scheme, is_silent=False) as url, one_warning("refused"):
        assert study(url) == KEYS
        assert ProbeCache(url).elsewhere("a1", T4) == report().learned


@pytest.mark.parametrize("scheme", ["postgresql", "mariadb"])
def test_a_server_that_never_answers_is_waited_for_once(scheme, waits):
    waits.shorten()
    with dead_server(scheme, is_silent=True) as url, one_warning("no answer"):
        assert study(url) == KEYS
    assert waits.sat_out == [failsafe.DEADLINE_S]


@pytest.mark.parametrize("against_readers", [True, False])
def test_a_locked_store_is_waited_for_once_and_catches_up(store_url, against_readers, waits):
    ProbeCache(store_url).save(report())
    waits.shorten()
    with one_warning("locked"):
        with locked(store_url, against_readers=against_readers):
            assert study(store_url) == KEYS
            assert waits.sat_out.count(failsafe.DEADLINE_S) == 1
            assert len(waits.sat_out) <= 3
        wait_for_delivery(store_url, 1 + 2 * len(KEYS))


def test_a_crowded_sqlite_file_is_not_taken_for_a_dead_one(tmp_path, waits, monkeypatch, recwarn):
    path = tmp_path / "store.db"
    ProbeCache(path).save(report())
    waits.shorten()
    monkeypatch.setattr(failsafe.time, "time", lambda: path.stat().st_mtime)  # as if others kept committing
    saver = threading.Thread(target=ProbeCache(path).save, args=[hit()])
    with locked(path, against_readers=True):
        saver.start()
        until(lambda: len(waits.sat_out) > 1 or not saver.is_alive())
    saver.join()
    assert not recwarn
    assert len(stored(path, schema.answers)) == 2


def test_a_crash_and_restart_in_mid_study_loses_nothing(server):
    url = server.new_database()
    with one_warning("cannot be written"):
        assert study(url, ["b1"]) == ["b1"]
        with ProbeCache(url).lease("b2", A100, 0), server.stopped():
            ProbeCache(url).save(report("b2"))
            assert study(url) == KEYS
        wait_for_delivery(url, 2 + 1 + 2 * len(KEYS))
        assert study(url, ["b1", "b2", *KEYS, "b3"]) == ["b3"]
    assert len(stored(url, schema.observations)) == 3 + len(KEYS)


def test_a_corrupt_file_is_left_as_it_is_and_a_later_process_sends_the_backlog(tmp_path):
    path, content = tmp_path / "store.db", b"These are somebody's notes.\n" * 500
    path.write_bytes(content)
    with one_warning("corrupt"):
        assert study(path) == KEYS
    until(failsafe.failsafe_for(ProbeCache(path).database).retry().done)
    assert path.read_bytes() == content

    path.unlink()
    (damaged := next(cache_folder().glob("*/hits")) / "0-torn.0001.json").write_text('{"hpo_batch_')
    program = "import sys; from hpo_batch.store.cache import ProbeCache; from tests.store.reports import *; "
    program += "from hpo_batch.store import failsafe; failsafe.SHORT_WAIT_S = 60; "
    program += "ProbeCache(sys.argv[1]).lookup('a', A100)"
    subprocess.run([sys.executable, "-W", "error", "-c", program, path], check=True)
    assert len(stored(path, schema.answers)) == 2 * len(KEYS)
    assert [file.name for file in cache_folder().rglob("*-*.*")] == [damaged.with_suffix(".damaged").name]


def test_at_exit_a_backlog_is_waited_for_as_long_as_it_moves(tmp_path, monkeypatch):
    (path := tmp_path / "store.db").write_text("no database " * 100)
    with one_warning("corrupt"):
        study(path)
    until(failsafe.failsafe_for(ProbeCache(path).database).retry().done)
    path.unlink()
    store, turn, real_save = (
        failsafe.failsafe_for(ProbeCache(path).database),
        threading.Semaphore(0),
        upsert.save,
    )

    def wait_for_one_report(futures, timeout):
        before = store.sent_count
        turn.release()
        until(lambda: store.sent_count > before or futures[0].done())
        return SimpleNamespace(not_done=not futures[0].done())

    monkeypatch.setattr(
        upsert, "save", lambda connection, rows: turn.acquire() and real_save(connection, rows)
    )
    monkeypatch.setattr(failsafe, "wait", wait_for_one_report)
    monkeypatch.setattr(failsafe, "DEADLINE_S", 120)
    failsafe.send_at_exit()
    assert len(stored(path, schema.answers)) == 2 * len(KEYS)


def test_a_file_that_is_damaged_in_the_middle(tmp_path):
    path = tmp_path / "store.db"
    study(path)
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        (page,) = connection.execute(query, [schema.observations.name]).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    content = path.read_bytes()
    with one_warning("corrupt"):
        assert study(path) == KEYS
    assert path.read_bytes() == content


def test_a_read_only_login_still_serves_hits(server):
    url = server.new_database()
    study(url, ["b1"])
    with one_warning("denied"):
        assert study(read_only_login(server, url), ["b1", *KEYS, "b1"]) == KEYS
    assert len(stored(url, schema.answers)) == 2


def test_an_sqlite_url_can_ask_for_read_only(tmp_path):
    study(tmp_path / "store.db", ["b1"])
    with one_warning("readonly"):
        assert study(f"sqlite:///file:{tmp_path}/store.db?mode=ro&uri=true", [*KEYS, "b1"]) == KEYS


def as_a_guest(folder, store, expected, warning):
    leave_root()
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME", "XDG_CACHE_HOME", "HPO_BATCH_STORE"):
        os.environ.pop(name, None)
    os.environ["HOME"], tempfile.tempdir = str(folder / "home"), str(folder)
    with one_warning(warning):
        assert study(store, [*KEYS, "b1"]) == expected


def test_a_read_only_file_serves_hits_to_an_unnamed_user():
    with public_folder() as folder:
        study(folder / "store.db", ["b1"])
        (folder / "store.db").chmod(0o444)
        finish(spawn(as_a_guest, folder, folder / "store.db", KEYS, "readonly"))


def test_with_a_read_only_home_the_temporary_folder_remembers():
    with public_folder() as folder:
        (folder / "home").mkdir(mode=0o555)
        finish(spawn(as_a_guest, folder, None, [*KEYS, "b1"], "Permission denied"))
        finish(spawn(as_a_guest, folder, None, [], "Permission denied"))


def on_a_full_disk(path):
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    with one_warning("disk"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
        try:
            probed = study(path, [*KEYS, "b1"])
            until(failsafe.failsafe_for(ProbeCache(path).database).retry().done)
            litter = list(cache_folder().rglob("*-*.*"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        assert (probed, litter) == (KEYS, [])
        until(lambda: ProbeCache(path).lookup("b1", A100) and len(stored(path, schema.answers)) == 2 + 8)


def test_on_a_full_disk_memory_holds_the_backlog(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    study(tmp_path / "store.db", ["b1"])
    finish(spawn(on_a_full_disk, tmp_path / "store.db"))


def test_a_newer_schema_is_left_alone(store_url):
    study(store_url, ["b1"])
    set_revision(store_url, "9999")
    with one_warning("newer schema"):
        assert study(store_url, ["b1"]) == ["b1"]
    until(failsafe.failsafe_for(ProbeCache(store_url).database).retry().done)
    set_revision(store_url, schema.REVISIONS[-1])
    assert len(stored(store_url, schema.answers)) == 2


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with dead_server("postgresql", is_silent=False) as url, one_warning("pip install 'hpo-batch[postgres]'"):
        assert study(url) == KEYS


def test_a_report_that_the_server_rejects_holds_up_no_other(postgresql_server):
    postgresql_server.execute("CREATE DATABASE narrow ENCODING 'LATIN1' TEMPLATE template0")
    url = postgresql_server.url("narrow")
    with one_warning("LATIN1"):
        ProbeCache(url).save(report(name="🙂"))
        assert study(url, [SIGNATURE, "b1"]) == ["b1"]
    assert {row["signature"] for row in stored(url, schema.observations)} == {"b1"}


def test_a_spool_folder_that_is_a_link_is_not_trusted(tmp_path):
    (tmp_path / "store.db").write_text("no database " * 100)
    with one_warning("corrupt"):
        study(tmp_path / "store.db")
    (folder,) = cache_folder().glob("spool-*")
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert ProbeCache(tmp_path / "store.db").lookup("a1", A100) == Measurements()


@pytest.mark.parametrize(("kind", "is_warned"), [("nfs4", True), ("fuse.sshfs", True), ("ext4", False)])
def test_sqlite_on_a_network_file_system(tmp_path, monkeypatch, recwarn, kind, is_warned):
    mounts = {"/": "nfs", str(tmp_path): kind, str(tmp_path / "store"): "lustre"}
    listed = [SimpleNamespace(mountpoint=point, fstype=fstype) for point, fstype in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)
    assert study(tmp_path / "store.db") == KEYS
    assert [f"network file system ({kind})" in str(w.message) for w in recwarn] == [True] * is_warned
    assert len(stored(tmp_path / "store.db", schema.observations)) == len(KEYS)


@pytest.mark.parametrize("server_name", ["mariadb_server", "mysql_server"])
def test_a_curve_above_the_packet_limit_holds_up_no_other(request, server_name):
    server = request.getfixturevalue(server_name)
    url, large = server.new_database(), replace(curve(), events=(0, 1) * 400_000)
    server.execute("SET GLOBAL max_allowed_packet = 1048576")
    try:
        with one_warning("max_allowed_packet is 1.0 MiB"):
            ProbeCache(url).save(report(learned=Measurements(curves={("train", ""): large})))
            assert_the_store_takes_the_rest(url)
    finally:
        server.execute("SET GLOBAL max_allowed_packet = DEFAULT")


def test_a_report_that_fails_for_any_reason_of_its_own_holds_up_no_other(tmp_path):
    ProbeCache(path := tmp_path / "store.db").save(measured(signature="00"))
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(
            f"CREATE TRIGGER veto BEFORE INSERT ON {schema.answers.name} WHEN new.name = 'vetoed' "
            "BEGIN SELECT RAISE(ABORT, 'vetoed'); END"
        )
    with one_warning("vetoed"):
        ProbeCache(path).save(report(name="vetoed"))
        assert_the_store_takes_the_rest(path)


def assert_the_store_takes_the_rest(url):
    database = failsafe.failsafe_for(ProbeCache(url).database)
    for key in KEYS:
        until(database.retry().done)
        ProbeCache(url).save(report(key))
    until(database.retry().done)
    assert sorted(row["signature"] for row in stored(url, schema.answers)) == KEYS
    with ProbeCache(url).lease("ff", A100, 0) as is_held:
        assert is_held
