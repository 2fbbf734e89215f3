"""Deadlines, outages and the backlog: what keeps a store in trouble from stopping a study.

Only a deadline on our side bounds a frozen server, so each transaction runs on a daemon thread that the
caller can walk away from. After a failure, callers no longer wait for the store. Each call then starts a
retry in the background, which sends the backlog and, once that works, ends the outage.
"""

import atexit
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection

from hpo_batch.errors import StoreError, tolerating, warn
from hpo_batch.store import migrations as migrations  # so that no deadline is spent importing Alembic
from hpo_batch.store import mounts, schema, upsert
from hpo_batch.store.database import Database, NoStore, Rejected, require_migrated
from hpo_batch.store.environments import under_stored_environment
from hpo_batch.store.rows import Rows
from hpo_batch.store.spool import Spool
from hpo_batch.store.threads import in_background
from hpo_batch.store.url import Address, cache_folder, temporary_folder

T = TypeVar("T")
Work = Callable[[Connection], T]

# At worst a dead store costs one deadline and four short waits: for a backlog, a retry, a read and the exit.
DEADLINE_S = 10.0
SHORT_WAIT_S = 1.0
# A failure that comes this fast, such as a refused connection, is cheap enough to wait for again.
_PROMPT_S = 0.25
_RETRY_GIVEN_UP_S = 60.0
# Each one that hangs holds a connection, which the server's other clients may need.
_MOST_LIVE_RETRIES = 2

_logger = logging.getLogger(__name__)
_databases: dict[tuple[Address, Path], "FailsafeDatabase"] = {}


def failsafe_for(database: Database) -> "FailsafeDatabase":
    key = (database.address, cache_folder())
    return _databases.get(key) or _databases.setdefault(key, FailsafeDatabase(database, key[1]))


class FailsafeDatabase:
    """A database for callers who cannot afford an error or a long wait. A process has one for each store."""

    def __init__(self, database: Database, cache: Path) -> None:
        self.database = database
        self.spool = Spool(str(database), [cache, temporary_folder()])
        self._can_write = True
        self._failed_read: Work[object] | None = None  # reads are off until this one works
        self._fails_promptly, self._has_hung = True, False
        self._is_mount_checked = False
        self._warnings: dict[str, str | None] = {}  # by topic; None once it has been given
        self._handled: set[str] = set()  # spooled reports that this process does not send again
        self._tries: Counter[str] = Counter()  # for each spooled report
        self.reset_threads()

    def reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._retries: list[Future[None]] = []
        self._retry_started = 0.0

    def read(self, work: Work[T]) -> T | None:
        """The result of ``work``, or ``None`` if the store is empty or in trouble."""
        self._catch_up()
        result = None
        if not self._failed_read:
            deadline_s = SHORT_WAIT_S if self._has_hung else DEADLINE_S
            try:
                result = self._within(deadline_s, partial(self._read, work))
            except StoreError as error:
                _logger.debug("Reading nothing from the store until it is back: %s", error)
                self._failed_read = work
        self._warn()
        return result

    def write(self, work: Work[T]) -> T | None:
        """The result of ``work`` as a transaction, or ``None`` if the store is in trouble."""
        result = None
        if self._can_write:
            with tolerating(StoreError, doing="writing to the store"):
                result = self._within(DEADLINE_S, partial(self.database.transact, work))
        self._warn()
        return result

    def save(self, rows: Rows) -> None:
        """Store a report's rows now, or else spool them."""
        is_saved, save = False, partial(_save, rows=rows)
        try:
            if self._can_write:
                with tolerating(StoreError, doing="saving a report"):
                    self._within(DEADLINE_S, partial(self.database.transact, save))
                    is_saved = True
        finally:
            if not is_saved:  # also on Ctrl-C
                self.spool.add(rows)
        self._catch_up()
        self._warn()

    def retry(self) -> "Future[None]":
        """The retry that is under way, or a new one."""
        with self._lock:
            self._retries = [retry for retry in self._retries if not retry.done()]
            is_due = time.monotonic() - self._retry_started > _RETRY_GIVEN_UP_S
            if not self._retries or (is_due and len(self._retries) < _MOST_LIVE_RETRIES):
                self._retries.append(in_background(self._send_backlog))
                self._retry_started = time.monotonic()
            return self._retries[-1]

    @property
    def sent_count(self) -> int:
        return len(self._handled)

    def has_backlog(self) -> bool:
        return any(self._backlog())

    def _backlog(self) -> Iterator[str]:
        return (name for name in self.spool.names() if name not in self._handled)

    def _catch_up(self) -> None:
        if self._can_write and not self._failed_read and not self.has_backlog():
            return
        earlier, retry = list(self._retries), self.retry()
        if retry not in earlier and self._fails_promptly:
            wait([retry], SHORT_WAIT_S)

    def _send_backlog(self) -> None:
        began = time.monotonic()
        try:
            if self._failed_read:
                self._read(self._failed_read)
                self._failed_read = None
            is_working = False
            while backlog := sorted(self._backlog(), key=lambda name: self._tries[name]):
                for name in backlog:
                    began = time.monotonic()
                    is_working |= self._send(name, is_working)
            # A locked store answers reads, so after a hang only a write proves it well.
            self._can_write = not self._has_hung
        except Exception as error:
            _logger.debug("The retry failed: %s", self._fail(error, time.monotonic() - began))

    def _send(self, name: str, is_working: bool) -> bool:
        """Send a spooled report, and tell if the store took it. One that is at fault itself is skipped."""
        faults: tuple[type[Exception], ...] = (Rejected, LookupError, TypeError, ValueError)
        if is_working and self._tries[name]:  # it failed before, and the store has since taken another
            faults += (StoreError,)
        self._tries[name] += 1
        is_sent = False
        with tolerating(*faults, doing=f"sending the report {name}"):
            if rows := self.spool.read(name):
                self.database.transact(partial(_save, rows=rows))
                self._can_write, self._has_hung, self._fails_promptly, is_sent = True, False, True, True
                self.spool.remove(name)
        self._handled.add(name)
        return is_sent

    def _read(self, work: Work[T]) -> T | None:
        self._check_mount()
        try:
            with self.database.reading() as connection:
                return work(connection)
        except NoStore:
            return None

    def _within(self, deadline_s: float, run: Callable[[], T]) -> T:
        began, future = time.monotonic(), in_background(run)
        wait([future], deadline_s)
        # SQLite has no queue, so in a crowd a writer can starve for long. Its own timeout bounds this.
        while not future.done() and not self._has_hung and self._was_written_within(deadline_s / 4):
            wait([future], deadline_s / 4)
        late = StoreError(f"The store {self.database} is locked or gave no answer in {deadline_s:g} s.")
        error = future.exception() if future.done() else late
        if error is None:
            return future.result()
        took_s = time.monotonic() - began
        self._has_hung |= took_s > SHORT_WAIT_S
        raise StoreError(self._fail(error, took_s))

    def _was_written_within(self, seconds: float) -> bool:
        if self.database.path:
            with tolerating(OSError, RuntimeError, doing="reading the store's time"):
                status = in_background(self.database.path.stat).result(_PROMPT_S)  # a dead mount hangs it
                return 0 <= time.time() - status.st_mtime < seconds
        return False

    def _fail(self, error: BaseException, took_s: float) -> str:
        """Begin an outage, unless only a value was rejected. Returns the reason, without passwords."""
        if not isinstance(error, Rejected):
            self._can_write, self._fails_promptly = False, took_s < _PROMPT_S
        reason = str(error)
        if not isinstance(error, StoreError):
            reason = f"The store {self.database} cannot be used: {self.database.address.mask(repr(error))}."
        sequel = "Probing goes on. New results are kept on this machine, and sent when the store takes them."
        self._warnings.setdefault("trouble", f"{reason} {sequel}")
        return reason

    def _check_mount(self) -> None:
        if self.database.path and not self._is_mount_checked:
            self._is_mount_checked = True
            if kind := mounts.network_file_system(self.database.path):
                self._warnings["mount"] = (
                    f"The store {self.database} is an SQLite file on a network file system ({kind}), where "
                    "writers on several nodes can corrupt it. Set HPO_BATCH_STORE to a PostgreSQL or MySQL "
                    "URL, or to a file on a local disk."
                )

    def _warn(self) -> None:
        """Warn on the caller's thread, once for each topic."""
        with self._lock:
            due = {topic: message for topic, message in list(self._warnings.items()) if message}
            self._warnings.update(dict.fromkeys(due))
        for message in due.values():
            warn(message)


def _save(connection: Connection, rows: Rows) -> None:
    if schema.trials.name in rows:
        require_migrated(connection)
        upsert.merge(connection, schema.trials, rows[schema.trials.name])
    else:
        upsert.save(connection, under_stored_environment(connection, rows))


def send_at_exit() -> None:
    """Wait briefly for the backlogs, and for longer only while they are going through."""
    waiting = [database for database in list(_databases.values()) if database.has_backlog()]
    sent, give_up = sum(database.sent_count for database in waiting), time.monotonic() + DEADLINE_S
    retries = [database.retry() for database in waiting]
    while wait(retries, SHORT_WAIT_S).not_done and time.monotonic() < give_up:
        earlier, sent = sent, sum(database.sent_count for database in waiting)
        if sent == earlier:
            return


def _after_fork() -> None:
    for database in _databases.values():
        database.reset_threads()


atexit.register(send_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
