"""Real studies, with real probes, on a shared or a broken store."""

import json
import os
import resource
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import optuna
import pytest

from hpo_batch.store import cache, failsafe, schema
from hpo_batch.store.database import Database
from hpo_batch.units import KIB
from tests.lab.worker import WIDTHS, run_study
from tests.store.processes import UNNAMED_USER, until
from tests.store.reports import stored
from tests.store.troubles import dead_server, read_only_login

ROOT = Path(__file__).parents[2]
WORKER = [sys.executable, "-m", "tests.lab.worker"]


def run_workers(command, environment=None):
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def assert_each_model_was_probed_once(results):
    by_width = defaultdict(list)
    for width, batch_size, has_probed in results:
        by_width[width].append((batch_size, has_probed))
    assert set(by_width) == set(WIDTHS)
    for answers in by_width.values():
        (batch_size,) = {batch_size for batch_size, _ in answers}
        assert 64 < batch_size < 4096
        assert sum(has_probed for _, has_probed in answers) == 1


def assert_unharmed(outcome, warning):
    results, (warned,) = outcome
    assert warning in warned
    assert_each_model_was_probed_once(results)


def test_six_workers_on_postgresql_probe_each_model_once(postgresql_url, monkeypatch):
    storage = Database(postgresql_url).address.url.render_as_string(hide_password=False)
    optuna.storages.RDBStorage(storage).engine.dispose()
    monkeypatch.setenv("HPO_BATCH_STORE", postgresql_url)
    outcomes = run_workers([*WORKER, "--workers=6", f"--storage={storage}"])

    assert [warned for _, warned in outcomes] == [[]] * 6
    assert_each_model_was_probed_once([result for results, _ in outcomes for result in results])
    assert len(stored(postgresql_url, schema.answers)) == 6 * len(WIDTHS)


def test_another_worker_takes_over_from_one_killed_in_mid_probe(postgresql_url, tmp_path, monkeypatch):
    monkeypatch.setenv("HPO_BATCH_STORE", postgresql_url)
    stall = tmp_path / "stall"
    with subprocess.Popen([*WORKER, f"--stall={stall}"], cwd=ROOT) as victim:
        try:
            until(lambda: stall.exists() or victim.poll() is not None, 200)
        finally:
            victim.kill()
    stall.unlink()
    (lease,) = stored(postgresql_url, schema.leases)
    assert lease["token"]
    assert stored(postgresql_url, schema.observations) == stored(postgresql_url, schema.answers) == []

    # The wait for the expiry is tested on the store's layer. Here it is cut to a second.
    with Database(postgresql_url).writing() as connection:
        sooner = schema.leases.c.expires_ms - round(1000 * (cache.LEASE_S - 1))
        connection.execute(schema.leases.update().values(expires_ms=sooner))
    results, warned = run_study(postgresql_url)
    assert not warned
    assert_each_model_was_probed_once(results)
    assert lease["signature"] in {row["signature"] for row in stored(postgresql_url, schema.results)}


def test_a_study_outlives_a_restart_of_its_database(postgresql_server, postgresql_url):
    with ExitStack() as outage:
        events = {0: lambda: outage.enter_context(postgresql_server.stopped()), 1: outage.close}
        outcome = run_study(postgresql_url, callbacks=[lambda _, trial: events.get(trial.number, int)()])
    assert_unharmed(outcome, "Probing goes on")
    until(lambda: len(stored(postgresql_url, schema.answers)) == 2 * len(WIDTHS))


def test_a_study_outlives_a_server_that_never_answers(monkeypatch):
    monkeypatch.setattr(failsafe, "DEADLINE_S", 0.5)
    with dead_server("postgresql", is_silent=True) as url:
        assert_unharmed(run_study(url), "no answer")


def test_a_study_outlives_a_corrupt_file(tmp_path):
    (tmp_path / "store.db").write_text("no database " * 100)
    assert_unharmed(run_study(tmp_path / "store.db"), "corrupt")


def test_a_study_reads_a_read_only_store_and_probes_the_rest(postgresql_server, postgresql_url):
    first, _ = run_study(postgresql_url, WIDTHS[:1])
    results, warned = run_study(read_only_login(postgresql_server, postgresql_url))
    assert_unharmed((first + results, warned), "denied")


def test_a_study_outlives_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python 3.11 would keep a file that was cut short
    run_study(tmp_path / "other.db", WIDTHS[:1])  # so that the helper process does not inherit the limit
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * KIB, before[1]))
    try:
        outcome = run_study(tmp_path / "store.db")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_unharmed(outcome, "disk")


def test_a_study_runs_with_a_read_only_home_and_an_unnamed_user(tmp_path):
    as_a_guest = ["unshare", f"--map-user={UNNAMED_USER}", f"--map-group={UNNAMED_USER}"]
    if not shutil.which("unshare") or subprocess.run([*as_a_guest, "true"]).returncode:
        pytest.skip("The unnamed user is left out: this machine has no user namespaces")
    (tmp_path / "home").mkdir(mode=0o555)
    environment = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path), "HPO_BATCH_DEVICE": "cpu"}
    (outcome,) = run_workers([*as_a_guest, *WORKER], environment | {"PATH": os.environ["PATH"]})
    assert_unharmed(outcome, "Permission denied")
