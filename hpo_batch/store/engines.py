"""SQLAlchemy engines, set up for each database, and kept apart for each process."""

import atexit
import os
import sqlite3
from typing import Any
from urllib.parse import urlencode

from sqlalchemy import Connection, Engine, NullPool, create_engine, event

from hpo_batch.store.url import Address

_CONNECT_S = 5
# A transaction that its caller has given up on must end too, or such connections fill the server.
LOCK_WAIT_S = 30
# A writer that is frozen in mid-transaction holds its locks for this long.
IDLE_WRITER_S = 60
_MYSQL_ANSWER_S = 600

_engines: dict[tuple[Address, bool], Engine] = {}
# A forked child must neither use nor close its parent's sockets, so it keeps them from the collector.
_inherited: list[Engine] = []


def connect(address: Address, *, writing: bool) -> Connection:
    key = (address, writing and address.path is not None)
    if key not in _engines:
        _engines.setdefault(key, _sqlite(address, writing) if address.path else _server(address))
    return _engines[key].connect().execution_options(is_writer=writing)


def dispose() -> None:
    """Close the idle connections."""
    for engine in list(_engines.values()):
        engine.dispose()


def _sqlite(address: Address, writing: bool) -> Engine:
    assert address.path
    # "rw" makes no file and opens a protected one. Unlike "ro", it can roll back what a killed writer left.
    options = {"mode": "rwc" if writing else "rw"} | dict(address.url.query)
    if not writing and options["mode"] == "rwc":
        options["mode"] = "rw"
    uri = f"{address.path.as_uri()}?{urlencode(options)}"

    def open_file() -> sqlite3.Connection:
        connection = sqlite3.connect(
            uri, uri=True, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False
        )
        connection.text_factory = lambda raw: raw.decode(errors="replace")  # one bad row spoils no query
        if not writing:
            connection.execute("PRAGMA query_only = ON")
        return connection

    # With no pool, no file stays open across a fork, and a file that was replaced is noticed.
    engine = create_engine("sqlite://", creator=open_file, poolclass=NullPool, hide_parameters=True)
    begin = "BEGIN IMMEDIATE" if writing else "BEGIN"
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


def _server(address: Address) -> Engine:
    defaults: dict[str, Any] = {"connect_timeout": _CONNECT_S}
    if address.backend == "mysql":
        limits = f"SET lock_wait_timeout = {LOCK_WAIT_S}, innodb_lock_wait_timeout = {LOCK_WAIT_S}"
        defaults |= {"charset": "utf8mb4", "read_timeout": _CONNECT_S, "init_command": limits}
    else:
        defaults |= {"client_encoding": "utf8", "application_name": "hpo-batch"}
    if address.url.get_driver_name() == "psycopg":
        defaults["prepare_threshold"] = None  # poolers such as PgBouncer lose prepared statements
    engine = create_engine(
        address.url,
        connect_args={key: value for key, value in defaults.items() if key not in address.url.query},
        isolation_level="READ COMMITTED",
        pool_size=1,  # a lab has many workers, and its server few connections
        max_overflow=-1,
        pool_pre_ping=True,
        hide_parameters=True,
    )
    if address.url.get_driver_name() == "pymysql" and "read_timeout" not in address.url.query:
        event.listen(engine, "connect", _allow_slow_answers)
    event.listen(engine, "begin", _bound_waits if address.backend == "postgresql" else _bound_idle_writer)
    return engine


def _bound_waits(connection: Connection) -> None:
    # For the transaction alone, since a pooler lends the session to others.
    limits = [f"set_config('lock_timeout', '{LOCK_WAIT_S}s', true)"]
    if connection.get_execution_options()["is_writer"]:  # an export may idle behind a slow pipe
        limits.append(f"set_config('idle_in_transaction_session_timeout', '{IDLE_WRITER_S}s', true)")
    connection.exec_driver_sql(f"SELECT {', '.join(limits)}")


def _bound_idle_writer(connection: Connection) -> None:
    # MySQL has a limit only for the session, so there it also closes the pooled connection after a write.
    name = "idle_transaction_timeout" if getattr(connection.dialect, "is_mariadb", False) else "wait_timeout"
    limit = IDLE_WRITER_S if connection.get_execution_options()["is_writer"] else "DEFAULT"
    connection.exec_driver_sql(f"SET SESSION {name} = {limit}")


def _allow_slow_answers(connection: Any, _record: object) -> None:
    # PyMySQL has one timeout for the greeting, which must be short, and for queries, which may be long.
    connection._read_timeout = _MYSQL_ANSWER_S


def _after_fork() -> None:
    _inherited.extend(_engines.values())
    _engines.clear()


atexit.register(dispose)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
