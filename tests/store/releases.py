"""Puts the store that a release wrote on any of the databases."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext

from hpo_batch.store import migrations, schema
from hpo_batch.store.database import Database

FROZEN = Path(__file__).parent / "frozen"
# Both stamped the store "0001".
REVISIONS_RUN = {"0.1.0": ["0001"], "0.2.0": ["0001", "0002"]}


def restore(release, url):
    database = Database(url)
    with closing(sqlite3.connect(database.path or ":memory:")) as dump:
        dump.executescript((FROZEN / release / "store.sql").read_text())
        if not database.path:
            with sa.create_engine(database.address.url, poolclass=sa.NullPool).begin() as connection:
                _make_tables(connection, release)
                _copy_rows(dump, connection)
    return url


def _make_tables(connection, release):
    context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
    for revision in REVISIONS_RUN[release]:
        migrations.scripts().get_revision(revision).module.upgrade(Operations(context))
    context.stamp(migrations.scripts(), "0001")


def _copy_rows(dump, connection):
    dump.row_factory, tables = sqlite3.Row, sa.MetaData()
    tables.reflect(connection)
    for name, table in tables.tables.items():
        rows = [dict(row) for row in dump.execute(f"SELECT * FROM {name}")]
        if rows and name != schema.VERSION_TABLE:
            connection.execute(table.insert(), rows)
