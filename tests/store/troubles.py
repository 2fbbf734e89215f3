"""Stores that are broken in each way that a lab meets."""

import socket
import sqlite3
from contextlib import closing, contextmanager

import sqlalchemy as sa

from hpo_batch.store import schema
from hpo_batch.store.database import Database

PASSWORD = "s3%cr@t/9q"


@contextmanager
def dead_server(scheme, *, is_silent):
    """The URL of a port of ours that refuses connections, or that accepts them and never answers."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if is_silent:
            listener.listen(64)
        yield f"{scheme}://lab:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}/lab"


@contextmanager
def locked(url, *, against_readers):
    """Another client holds a lock, and sits idle."""
    database = Database(url)
    if database.path:
        with closing(sqlite3.connect(database.path, isolation_level=None)) as connection:
            connection.execute("BEGIN EXCLUSIVE" if against_readers else "BEGIN IMMEDIATE")
            yield
        return
    tables = [schema.observations.name, schema.leases.name]
    if database.backend == "postgresql":
        lock = f"LOCK TABLE {', '.join(tables)} IN {'ACCESS' if against_readers else ''} EXCLUSIVE MODE"
    else:
        lock = "LOCK TABLES " + ", ".join(
            f"{name} {'WRITE' if against_readers else 'READ'}" for name in tables
        )
    with sa.create_engine(database.address.url, poolclass=sa.NullPool).connect() as connection:
        connection.execute(sa.text(lock))
        yield


def read_only_login(server, url, privileges="SELECT"):
    """The URL of a new login that may only select from the tables at ``url``, or use ``privileges``."""
    name = sa.make_url(url).database
    if server.scheme == "postgresql":
        create = f"CREATE ROLE r{name} LOGIN PASSWORD '{server.password}'"
        grant = f"GRANT {privileges} ON ALL TABLES IN SCHEMA public TO r{name}"
    else:
        create = f"CREATE USER r{name} IDENTIFIED BY '{server.password}'"
        grant = f"GRANT {privileges} ON {name}.* TO r{name}"
    server.execute(create, grant, database=name)
    return server.url(name, user=f"r{name}")


def revision_of(url):
    with Database(url).reading() as connection:
        return connection.scalar(sa.text(f"SELECT version_num FROM {schema.VERSION_TABLE}"))


def set_revision(url, revision):
    address = Database(url).address.url
    with sa.create_engine(address, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '{revision}'"))
