"""A writer that is stuck uses up neither the server's locks nor its connections."""

import threading

import pytest

from hpo_batch.errors import StoreError
from hpo_batch.store import engines, failsafe, schema
from hpo_batch.store.cache import ProbeCache
from tests.store.processes import until
from tests.store.reports import report, stored
from tests.store.troubles import locked


def test_a_deadlock_is_retried_in_silence(server, recwarn):
    deadlock = {
        "postgresql": "DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '40P01'; END $$",
        "mysql": "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213",
    }[server.scheme]
    statements = ["SELECT 7", deadlock, deadlock]
    store = failsafe.failsafe_for(ProbeCache(server.new_database()).database)
    assert store.write(lambda connection: connection.exec_driver_sql(statements.pop()).scalar()) == 7
    assert not recwarn


def test_retries_against_a_frozen_store_do_not_pile_up(tmp_path, monkeypatch):
    database, thaw = failsafe.failsafe_for(ProbeCache(tmp_path / "store.db").database), threading.Event()
    monkeypatch.setattr(failsafe, "_RETRY_GIVEN_UP_S", -1)
    monkeypatch.setattr(database, "_send_backlog", thaw.wait)
    retries = {database.retry() for _ in range(20)}
    thaw.set()
    assert len(retries) == 2
    until(lambda: database.retry() not in retries)


def test_a_wait_for_a_lock_ends_on_the_server_too(server, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_S", 1)
    ProbeCache(url := server.new_database()).save(report())
    with locked(url, against_readers=True), pytest.raises(StoreError, match=r"(?i)lock (wait )?timeout"):
        stored(url, schema.observations)


def test_a_frozen_writer_loses_its_locks(server, monkeypatch):
    database = ProbeCache(url := server.new_database()).database
    ProbeCache(url).save(report())
    with pytest.raises(StoreError), monkeypatch.context() as impatient:
        impatient.setattr(engines, "IDLE_WRITER_S", 1)
        with database.writing() as frozen:
            impatient.undo()
            frozen.execute(schema.models.update().values(name="frozen"))
            database.transact(lambda other: other.execute(schema.models.update().values(name="other")))
    assert [row["name"] for row in stored(url, schema.models)] == ["other"]
