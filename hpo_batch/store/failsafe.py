"""One process's dealings with one store: deadlines, outages and the backlog.

Only a deadline on our side bounds a frozen server, so each transaction runs on a daemon thread that the
caller can walk away from. After a failure, callers no longer wait for the store. Each call then starts a
retry in the background, which sends the backlog and, once that works, ends the outage.
"""

import atexit
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from sqlalchemy import Connection

from hpo_batch.errors import StoreError, warn
from hpo_batch.store import migrations as migrations  # so that no deadline is spent importing Alembic
from hpo_batch.store import mounts, upsert
from hpo_batch.store.database import Conflict, Database, NoStore, OlderSchema, Rejected
from hpo_batch.store.rows import Rows
from hpo_batch.store.spool import Spool
from hpo_batch.store.url import Address, cache_folder, temporary_folder

T = TypeVar("T")
Work = Callable[[Connection], T]

# At worst a dead store costs one deadline and four short waits: for a backlog, a retry, a read and the exit.
DEADLINE_S = 10.0
SHORT_WAIT_S = 1.0
# A failure that comes this fast, such as a refused connection, is cheap enough to wait for again.
_PROMPT_S = 0.25
_RETRY_GIVEN_UP_S = 60.0

_links: dict[tuple[Address, Path], "Link"] = {}


def link_to(database: Database) -> "Link":
    key = (database.address, cache_folder())
    return _links.get(key) or _links.setdefault(key, Link(database, key[1]))


def jitter(seconds: float) -> float:
    # The global generator belongs to the user's training.
    return seconds * random.SystemRandom().uniform(0.5, 1.5)


def start(work: Callable[[], T]) -> "Future[T]":
    """Run ``work`` on a thread that does not keep the interpreter alive, as an executor's would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="hpo-batch store", daemon=True).start()
    except RuntimeError as error:  # out of threads, or the interpreter is exiting
        future.set_exception(error)
    return future


class Link:
    """Runs transactions for callers who cannot afford an error or a long wait."""

    def __init__(self, database: Database, cache: Path) -> None:
        self.database = database
        self.spool = Spool(str(database), [cache, temporary_folder()])
        self._can_write = True
        self._failed_read: Work[object] | None = None  # reads are off until this one works
        self._fails_promptly, self._has_hung = True, False
        self._mount_is_checked = False
        self._notices: dict[str, str | None] = {}  # by topic; None once it has been given
        self._handled: set[str] = set()  # spooled reports that this process does not send again
        self.reset_threads()

    def reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._retry: Future[None] | None = None
        self._retry_started = 0.0

    def read(self, work: Work[T]) -> T | None:
        """The result of ``work``, or ``None`` if the store is empty or in trouble."""
        self._catch_up()
        result = None
        if not self._failed_read:
            try:
                result = self._within(SHORT_WAIT_S if self._has_hung else DEADLINE_S, self._read, work)
            except StoreError:
                self._failed_read = work
        self._give_notices()
        return result

    def write(self, work: Work[T]) -> T | None:
        """The result of ``work`` as a transaction, or ``None`` if the store is in trouble."""
        result = None
        if self._can_write:
            with suppress(StoreError):
                result = self._within(DEADLINE_S, self.transact, work)
        self._give_notices()
        return result

    def save(self, rows: Rows) -> None:
        """Store a report's rows now, or else spool them."""
        is_saved = False
        try:
            if self._can_write:
                with suppress(StoreError):
                    self._within(DEADLINE_S, self.transact, partial(upsert.save, rows=rows))
                    is_saved = True
        finally:
            if not is_saved:  # also on Ctrl-C
                self.spool.add(rows)
        self._catch_up()
        self._give_notices()

    def transact(self, work: Work[T]) -> T:
        """Run a transaction on this thread, with no deadline."""

        def once() -> T:
            with self.database.writing() as connection:
                return work(connection)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Conflict),
            wait=lambda state: jitter(0.02 * state.attempt_number),
            stop=tenacity.stop_after_attempt(10),
            reraise=True,
        )(once)

    def retry(self) -> "Future[None]":
        """The retry that is under way, or a new one."""
        with self._lock:
            now = time.monotonic()
            if not self._retry or self._retry.done() or now - self._retry_started > _RETRY_GIVEN_UP_S:
                self._retry, self._retry_started = start(self._send_backlog), now
            return self._retry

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
        earlier, retry = self._retry, self.retry()
        if retry is not earlier and self._fails_promptly:
            wait([retry], SHORT_WAIT_S)

    def _send_backlog(self) -> None:
        began = time.monotonic()
        try:
            if self._failed_read:
                self._read(self._failed_read)
                self._failed_read = None
            while self.has_backlog():
                for name in self._backlog():
                    began = time.monotonic()
                    self._send(name)
            # A locked store answers reads, so after a hang only a write proves it well.
            self._can_write = not self._has_hung
        except Exception as error:
            self._fail(error, time.monotonic() - began)

    def _send(self, name: str) -> None:
        try:
            if rows := self.spool.read(name):
                self.transact(partial(upsert.save, rows=rows))
                self._can_write, self._has_hung, self._fails_promptly = True, False, True
                self.spool.remove(name)
        except (Rejected, LookupError, TypeError, ValueError):
            pass  # the fault is this report's, and must not hold up the others
        self._handled.add(name)

    def _read(self, work: Work[T]) -> T | None:
        self._check_mount()
        try:
            with self.database.reading() as connection:
                return work(connection)
        except NoStore:
            return None
        except OlderSchema:
            return self.transact(work)

    def _within(self, deadline_s: float, run: Callable[[Work[Any]], Any], work: Work[T]) -> T | None:
        began = time.monotonic()
        future: Future[T | None] = start(partial(run, work))
        error: BaseException | None
        wait([future], deadline_s)
        # SQLite has no queue, so in a crowd one can be unlucky for long. Its own timeout bounds this.
        while not future.done() and not self._has_hung and self._was_written_within(deadline_s / 4):
            wait([future], deadline_s / 4)
        if future.done():
            error = future.exception()
        else:
            error = StoreError(f"The store {self.database} is locked or gave no answer in {deadline_s:g} s.")
        if error is None:
            return future.result()
        took_s = time.monotonic() - began
        self._has_hung |= took_s > SHORT_WAIT_S
        self._fail(error, took_s)
        raise StoreError

    def _was_written_within(self, seconds: float) -> bool:
        if not self.database.path:
            return False
        try:  # on a thread, since a dead network mount hangs this too
            return 0 <= time.time() - start(self.database.path.stat).result(_PROMPT_S).st_mtime < seconds
        except (OSError, RuntimeError):
            return False

    def _fail(self, error: BaseException, took_s: float) -> None:
        if not isinstance(error, Rejected):
            self._can_write, self._fails_promptly = False, took_s < _PROMPT_S
        reason = str(error)
        if not isinstance(error, StoreError):
            reason = f"The store {self.database} cannot be used: {self.database.address.mask(repr(error))}."
        sequel = "Probing goes on. New results are kept on this machine, and sent when the store takes them."
        self._notices.setdefault("trouble", f"{reason} {sequel}")

    def _check_mount(self) -> None:
        if self.database.path and not self._mount_is_checked:
            self._mount_is_checked = True
            if kind := mounts.network_file_system(self.database.path):
                self._notices["mount"] = (
                    f"The store {self.database} is an SQLite file on a network file system ({kind}), where "
                    "writers on several nodes can corrupt it. Set HPO_BATCH_STORE to a PostgreSQL or MySQL "
                    "URL, or to a file on a local disk."
                )

    def _give_notices(self) -> None:
        """Warn on the caller's thread, once for each topic."""
        with self._lock:
            due = {topic: notice for topic, notice in list(self._notices.items()) if notice}
            self._notices.update(dict.fromkeys(due))
        for notice in due.values():
            warn(notice)


def _send_at_exit() -> None:
    """Wait briefly for the backlogs, and for longer only while they are going through."""
    links = [link for link in list(_links.values()) if link.has_backlog()]
    sent, give_up = sum(link.sent_count for link in links), time.monotonic() + DEADLINE_S
    retries = [link.retry() for link in links]
    while wait(retries, SHORT_WAIT_S).not_done and time.monotonic() < give_up:
        earlier, sent = sent, sum(link.sent_count for link in links)
        if sent == earlier:
            return


def _after_fork() -> None:
    for link in _links.values():
        link.reset_threads()


atexit.register(_send_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
