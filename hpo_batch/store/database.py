"""A store's database: connections for reading and for writing, and the errors that they raise."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, column, inspect, select, table
from sqlalchemy.exc import DataError, DBAPIError, SQLAlchemyError

from hpo_batch.errors import StoreError, tolerating
from hpo_batch.store import engines
from hpo_batch.store.schema import REVISIONS, VERSION_TABLE, trials
from hpo_batch.store.url import Address

T = TypeVar("T")

_ATTEMPTS_IN_CONFLICT = 10
_PAUSE_AFTER_CONFLICT_S = 0.02
_EXTRAS = {"postgresql": "postgres", "mysql": "mysql"}
_REVISION = select(table(VERSION_TABLE, column("version_num")))
# PostgreSQL's deadlock and serialization failure; MySQL's deadlock.
_CONFLICT_CODES = ("40P01", "40001", 1213)
_DENIED_CODES = ("42501", 1142)  # a privilege is missing, on PostgreSQL and on MySQL
_NO_TABLE_CODES = ("42P01", 1146)
_MYSQL_PACKET_TOO_LARGE = 1153


class NoStore(StoreError):
    """Nothing has been stored at this address yet."""


class NewerSchema(StoreError):
    """A later release has migrated the store."""


class Conflict(StoreError):
    """The server undid the transaction in favour of another. It can be run again."""


class Rejected(StoreError):
    """The server works, but cannot hold one of the values, or has no table for it."""


class Database:
    """A store's database. It is cheap to make, pickles, and is safe across threads and forks."""

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self.address = Address.parse(location)

    @property
    def backend(self) -> str:
        return self.address.backend

    @property
    def path(self) -> Path | None:
        return self.address.path

    def __str__(self) -> str:
        return str(self.address)

    def __repr__(self) -> str:
        return f"Database({str(self)!r})"

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection that creates and migrates nothing, so the store may be at an earlier revision.

        Raises :class:`NoStore` if there are no tables.
        """
        with self._connection(writing=False) as connection:
            self._require_known(revision := _revision(connection))
            yield connection.execution_options(revision=revision)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, which commits at the end of the block. The store is created or migrated first."""
        with self._connection(writing=True) as connection:
            revision = _revision(connection)
            if revision is None or revision in REVISIONS[:-1]:
                _migrate(connection, is_new=revision is None)
                revision = _revision(connection)
            self._require_known(revision)
            yield connection.execution_options(revision=revision)
            connection.commit()

    def transact(self, work: Callable[[Connection], T]) -> T:
        """Run ``work`` in one transaction, and again if the server undoes that in favour of another."""
        for attempt in range(1, _ATTEMPTS_IN_CONFLICT):
            with tolerating(Conflict, doing="writing to the store"), self.writing() as connection:
                return work(connection)
            time.sleep(jitter(_PAUSE_AFTER_CONFLICT_S * attempt))
        with self.writing() as connection:
            return work(connection)

    @contextmanager
    def _connection(self, *, writing: bool) -> Iterator[Connection]:
        try:
            if self.path and self.path.is_dir():
                raise StoreError(f"The store {self} is a folder. Name a file, as in {self}{os.sep}store.db.")
            if self.path and writing:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            elif self.path and not self.path.exists():
                raise NoStore(f"There is no store at {self} yet.")
            connection = engines.connect(self.address, writing=writing)
        except StoreError:
            raise
        except Exception as error:  # a driver raises what it likes for an option that it does not know
            raise self._explain(error, writing) from None
        try:
            with connection:
                yield connection
        except SQLAlchemyError as error:
            raise self._explain(error, writing) from None

    def _require_known(self, revision: str | None) -> None:
        if revision is None:
            raise NoStore(f"There is no store at {self} yet.")
        if revision not in REVISIONS:
            raise NewerSchema(
                f"The store {self} has a newer schema ({revision!r}) than this release knows "
                f"({REVISIONS[-1]!r}), and is left alone. Upgrade with `pip install -U hpo-batch`."
            )

    def _explain(self, error: Exception, writing: bool) -> StoreError:
        if isinstance(error, ImportError) and self.backend in _EXTRAS:
            driver = self.address.url.get_driver_name()
            extra = f"'hpo-batch[{_EXTRAS[self.backend]}]'"
            package = {"psycopg2": "psycopg2", "mysqldb": "mysqlclient"}.get(driver, extra)
            return StoreError(f"The store {self} needs the driver {driver}. Run `pip install {package}`.")
        # SQLAlchemy's own text adds the statement and a link to the driver's.
        cause = getattr(error, "orig", None) or error
        code = _code(error)
        reason = self.address.mask(str(cause)).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        if getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            reason += ". The file is corrupt or no store, and is left as it is: move it away or name another"
        message = f"The store {self} cannot be {'written' if writing else 'read'}: {reason}."
        if code in _CONFLICT_CODES:
            return Conflict(message)
        if writing and is_denied(error) and trials.name in reason:  # its other tables still take results
            return Rejected(f"{message} {advice_on_grants(self.address.url, 'SELECT, INSERT, UPDATE')}")
        is_rejected = isinstance(error, DataError) or code == _MYSQL_PACKET_TOO_LARGE
        return Rejected(message) if is_rejected else StoreError(message)


def is_denied(error: Exception) -> bool:
    return _code(error) in _DENIED_CODES


def is_missing_table(error: DBAPIError) -> bool:
    return _code(error) in _NO_TABLE_CODES or str(error.orig).startswith("no such table")


def advice_on_grants(url: URL, privileges: str) -> str:
    """The statement that lets a login use the table of trials, which a migration has added."""
    table = f"{url.database}.{trials.name}" if url.get_backend_name() == "mysql" else trials.name
    return f"Ask the database's administrator to run `GRANT {privileges} ON {table} TO {url.username}`."


def require_migrated(connection: Connection) -> None:
    """Call this before writing trials. All else that is written fits the tables of every revision."""
    if reason := connection.get_execution_options().get("not_migrated"):
        raise Rejected(
            f"The store cannot take trials until it is migrated, and this login could not do that: {reason}. "
            "Run one probe or import with the login that owns the store's tables."
        )


def _migrate(connection: Connection, *, is_new: bool) -> None:
    """A login that may not change the tables goes on with those that are there."""
    from hpo_batch.store import migrations  # Alembic is slow to import

    connection.rollback()
    try:
        migrations.upgrade(connection)
    except DBAPIError as error:
        if is_new or not is_denied(error):
            raise
        connection.rollback()
        connection.execution_options(not_migrated=str(error.orig).partition("\n")[0])


def _code(error: Exception) -> object:
    """The server's code for an error."""
    cause = getattr(error, "orig", None) or error
    if cause.args and isinstance(cause.args[0], int):  # MySQL's, whose SQLSTATE is too coarse
        return cause.args[0]
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def jitter(seconds: float) -> float:
    # The global generator belongs to the user's training.
    return seconds * random.SystemRandom().uniform(0.5, 1.5)


def _revision(connection: Connection) -> str | None:
    try:
        revision: str | None = connection.scalar(_REVISION)
    except DBAPIError as error:
        if error.connection_invalidated or getattr(error.orig, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise
        connection.rollback()
        # Either there is no such table, or it was made a moment ago, or the same error comes again.
        revision = connection.scalar(_REVISION) if inspect(connection).has_table(VERSION_TABLE) else None
    return revision
