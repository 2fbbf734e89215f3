"""Alembic migrations to this release's schema, which are safe when many processes run them at once.

A revision's ``upgrade`` takes its ``Operations`` as an argument: ``alembic.op`` is global to the process,
and Optuna uses it too.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select

from hpo_batch.errors import StoreError
from hpo_batch.store.schema import REVISIONS, VERSION_TABLE

_LOCK_WAIT_S = 60


def scripts() -> ScriptDirectory:
    return ScriptDirectory(str(Path(__file__).parent))


def upgrade(connection: Connection) -> None:
    """Run the missing revisions and commit. A store at a revision that we do not know is left alone."""
    directory = scripts()
    with _migration_lock(connection):
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        current = context.get_current_revision()
        if current is None or current in REVISIONS:
            for script in reversed(list(directory.iterate_revisions("head", current))):
                script.module.upgrade(Operations(context))
                context.stamp(directory, script.revision)
        connection.commit()


@contextmanager
def _migration_lock(connection: Connection) -> Iterator[None]:
    number = zlib.crc32(f"{VERSION_TABLE} {connection.engine.url.database}".encode())
    if connection.dialect.name == "sqlite":
        connection.begin()  # BEGIN IMMEDIATE
        yield
    elif connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(number >> 1)))
        yield
    else:
        name = f"{VERSION_TABLE}_{number}"
        if connection.scalar(select(func.get_lock(name, _LOCK_WAIT_S))) != 1:
            raise StoreError(f"Another process has been creating the store's tables for {_LOCK_WAIT_S} s.")
        try:
            yield
        finally:
            # The lock belongs to the session, so ending that frees it whatever state it is in.
            connection.invalidate()
