import os
import signal
import subprocess
import sys

import pytest
import sqlalchemy as sa

from hpo_batch.errors import StoreError
from hpo_batch.store import schema
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.database import Database, NoStore
from tests.store.processes import spawn
from tests.store.reports import report, stored
from tests.store.troubles import dead_server, read_only_login


def test_reading_creates_nothing(store_url):
    database = Database(store_url)
    with pytest.raises(NoStore), database.reading():
        pass
    if database.path:
        assert not database.path.exists()
    else:
        assert (
            sa.inspect(sa.create_engine(database.address.url, poolclass=sa.NullPool)).get_table_names() == []
        )


def test_reading_loads_no_heavy_library(tmp_path):
    ProbeCache(tmp_path / "store.db").save(report())
    program = f"""
import sys
from hpo_batch.store.database import Database
with Database({str(tmp_path / "store.db")!r}).reading():
    assert not {{"alembic", "tenacity", "torch", "optuna", "psycopg"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_read_only_login_reads_the_tables_and_the_view(server):
    url = server.new_database()
    ProbeCache(url).save(report())
    with Database(read_only_login(server, url)).reading() as connection:
        assert connection.scalar(sa.text(f"SELECT max_batch FROM {schema.VIEW}")) == 64


def test_an_error_in_the_block_undoes_it_and_passes_through(store_url):
    ProbeCache(store_url).save(report())
    with pytest.raises(ZeroDivisionError), Database(store_url).writing() as connection:
        connection.execute(schema.answers.delete())
        raise ZeroDivisionError
    assert len(stored(store_url, schema.answers)) == 1


def die_at(url, statement_start):
    def maybe_die(connection, cursor, statement, *_):
        if statement.strip().startswith(statement_start):
            os.kill(os.getpid(), signal.SIGKILL)

    sa.event.listen(sa.Engine, "after_cursor_execute", maybe_die)
    ProbeCache(url).save(report("dead"))


@pytest.mark.parametrize(
    "moment",
    ["CREATE INDEX hpo_batch_answers_host", "ALTER TABLE hpo_batch_trials", "INSERT INTO hpo_batch_answers"],
)
def test_a_writer_killed_halfway_leaves_nothing_in_the_way(store_url, moment):
    victim = spawn(die_at, store_url, moment)
    victim.join()
    assert victim.exitcode == -signal.SIGKILL

    ProbeCache(store_url).save(report("alive"))
    assert [row["signature"] for row in stored(store_url, schema.observations)] == ["alive"]


def test_a_folder_is_no_store(tmp_path):
    with pytest.raises(StoreError, match="is a folder"), Database(tmp_path).writing():
        pass


def test_an_unknown_option_is_named():
    with dead_server("mysql", is_silent=False) as url, pytest.raises(StoreError, match="colour"):
        stored(f"{url}?colour=red", schema.answers)


def test_a_mysql_query_may_take_longer_than_the_greeting(mariadb_server):
    """This rests on PyMySQL's private ``_read_timeout``."""
    url = mariadb_server.new_database()
    with Database(url).writing() as connection:
        driver = connection.connection.dbapi_connection
        connection.scalar(sa.select(1))
        assert driver._sock.gettimeout() > 60
