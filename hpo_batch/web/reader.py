"""Reads the store for a request, and says in bounded time what is wrong with it and what to do."""

import re
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Literal, TypeVar

from sqlalchemy import Connection

from hpo_batch.errors import StoreError
from hpo_batch.store.database import Database, NewerSchema, NoStore
from hpo_batch.store.queries.stored_trials import why_trials_are_missing
from hpo_batch.store.threads import in_background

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
    "missing": f"Run `CREATE DATABASE` on its server. The first study then makes its tables. {_WHERE}",
    "vanished": "Look for a disk that was unmounted, a file that was moved or a database that was dropped, "
    "and put it back, or restore an export with `hpo-batch import`.",
    "frozen": "Look for a server or disk that hangs, or a client that holds a lock, and end or restart it. "
    "Studies go on, and send their results once it answers.",
    "unreadable": "Check that its server runs and that this login may read it. `hpo-batch doctor` tests it.",
}
_FIXES_FOR_A_FILE: dict[State, str] = _FIXES | {
    "missing": f"The first study or `hpo-batch probe` that uses the file makes it. {_WHERE}",
    "frozen": "Look for a disk that hangs, or a process that holds a lock on the file, and end it. "
    "Studies go on, and send their results once it answers.",
    "unreadable": "Check that this user may read the file. If it is corrupt, move it away and restore an "
    "export with `hpo-batch import`; without one, the next study starts a new store.",
}
_FIX_FOR_A_NEWER_SCHEMA = "Restart `hpo-batch serve` after the upgrade."


class StoreDown(StoreError):
    """The store cannot answer any question."""

    def __init__(self, state: State, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.state, self.cause, self.fix = state, cause, fix


@dataclass
class StoreHistory:
    """What earlier requests have seen of the store."""

    database: Database
    has_existed: bool = False
    last_frozen: tuple[float, str] | None = None  # when it was found so, and the cause


class StoreReader:
    """One request's access to the store. Make it as the request arrives."""

    def __init__(self, history: StoreHistory) -> None:
        self.database, self._history, self._arrived = history.database, history, time.monotonic()
        self.notices: list[str] = []  # what its answers leave out

    def ask(self, query: Callable[[Connection], T]) -> T:
        """The result of ``query``. Only a deadline on our side bounds a frozen server or a dead mount."""
        # This request has queued for a thread behind others that met a frozen store, and has waited enough.
        if (frozen := self._history.last_frozen) and frozen[0] > self._arrived:
            raise self._down("frozen", frozen[1])
        answer = in_background(lambda: self._read(query))
        try:
            if not wait([answer], DEADLINE_S).done:
                raise self._down("frozen", f"The store {self.database} gave no answer in {DEADLINE_S:g} s.")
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
                finally:
                    self.notices += filter(None, [why_trials_are_missing(connection)])
        except StoreError as error:
            raise self._diagnose(error, time.monotonic() - began) from None
        raise refusal

    def _down(self, state: State, cause: str) -> StoreDown:
        return StoreDown(state, cause, (_FIXES_FOR_A_FILE if self.database.path else _FIXES)[state])

    def _diagnose(self, error: StoreError, seconds: float) -> StoreDown:
        if isinstance(error, NewerSchema):
            return StoreDown("unreadable", str(error), _FIX_FOR_A_NEWER_SCHEMA)
        if not isinstance(error, NoStore) and not _NO_DATABASE.search(str(error)):
            return self._down("frozen" if seconds > _SLOW_FAILURE_S else "unreadable", str(error))
        if self._history.has_existed:
            return self._down("vanished", f"The store {self.database} was here, and is gone.")
        is_empty = isinstance(error, NoStore) and (not self.database.path or self.database.path.exists())
        return self._down("empty" if is_empty else "missing", str(error))
