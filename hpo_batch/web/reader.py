"""Reads the store for a request, and says in bounded time what is wrong with it and what to do."""

import re
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Literal, TypeVar

from sqlalchemy import Connection

from hpo_batch.errors import StoreError
from hpo_batch.store.database import Database, NoStore
from hpo_batch.store.failsafe import in_background

T = TypeVar("T")
State = Literal["empty", "missing", "vanished", "frozen", "unreadable"]

DEADLINE_S = 10.0
# A driver gives up on a server that does not greet it after 5 s.
_SLOW_FAILURE_S = 4.5

# PostgreSQL gives no code for a connection that it refuses.
_NO_DATABASE = re.compile(r'database ".*" does not exist|Unknown database')

_WHERE = "If it is elsewhere, restart `hpo-batch serve` with --store or HPO_BATCH_STORE naming it."
_FIXES: dict[State, str] = {
    "empty": f"The first study or `hpo-batch probe` that uses it makes its tables. {_WHERE}",
    "missing": "The first study or `hpo-batch probe` that uses a file makes it. "
    f"On a server, run `CREATE DATABASE` first. {_WHERE}",
    "vanished": "Look for a disk that was unmounted, a file that was moved or a database that was dropped, "
    "and put it back, or restore an export with `hpo-batch import`.",
    "frozen": "Look for a server or disk that hangs, or a client that holds a lock, and end or restart it. "
    "Studies go on, and send their results once it answers.",
    "unreadable": "Check that its server runs and that this login may read it. `hpo-batch doctor` tests it.",
}


class StoreDown(StoreError):
    """The store cannot answer any question."""

    def __init__(self, state: State, cause: str) -> None:
        super().__init__(f"{cause} {_FIXES[state]}")
        self.state, self.cause, self.fix = state, cause, _FIXES[state]


@dataclass
class StoreHistory:
    """What earlier requests have seen of the store."""

    database: Database
    has_existed: bool = False
    last_frozen: tuple[float, str] | None = None  # when it was found so, and the cause


class Reader:
    """One request's access to the store. Make it as the request arrives."""

    def __init__(self, history: StoreHistory) -> None:
        self.database, self._history, self._arrived = history.database, history, time.monotonic()

    def ask(self, query: Callable[[Connection], T]) -> T:
        """The result of ``query``. Only a deadline on our side bounds a frozen server or a dead mount."""
        # This request has queued for a thread behind others that met a frozen store, and has waited enough.
        if (frozen := self._history.last_frozen) and frozen[0] > self._arrived:
            raise StoreDown("frozen", frozen[1])
        answer = in_background(lambda: self._read(query))
        try:
            if not wait([answer], DEADLINE_S).done:
                raise StoreDown("frozen", f"The store {self.database} gave no answer in {DEADLINE_S:g} s.")
            return answer.result()
        except StoreDown as down:
            if down.state == "frozen":
                self._history.last_frozen = time.monotonic(), down.cause
            raise

    def _read(self, query: Callable[[Connection], T]) -> T:
        began, refusal = time.monotonic(), None
        try:
            with self.database.reading() as connection:
                self._history.has_existed = True
                try:
                    return query(connection)
                except StoreError as error:  # such as an unknown name, which is no fault of the store
                    refusal = error
        except StoreError as error:
            raise self._diagnose(error, time.monotonic() - began) from None
        raise refusal

    def _diagnose(self, error: StoreError, seconds: float) -> StoreDown:
        if not isinstance(error, NoStore) and not _NO_DATABASE.search(str(error)):
            return StoreDown("frozen" if seconds > _SLOW_FAILURE_S else "unreadable", str(error))
        if self._history.has_existed:
            return StoreDown("vanished", f"The store {self.database} was here, and is gone.")
        is_empty = isinstance(error, NoStore) and (not self.database.path or self.database.path.exists())
        return StoreDown("empty" if is_empty else "missing", str(error))
