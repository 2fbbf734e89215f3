"""Reads the store for a request, and says in bounded time what is wrong with it and what to do."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Literal, TypeVar

from sqlalchemy import Connection

from hpo_batch.errors import StoreError
from hpo_batch.store.database import Database, NoStore
from hpo_batch.store.failsafe import in_background

T = TypeVar("T")
State = Literal["empty", "missing", "vanished", "frozen", "unreadable"]

DEADLINE_S = 10.0
# A driver gives up on a server that does not greet it after 5 s.
_SLOW_FAILURE_S = 4.5
# Each query that hangs holds a thread and a connection, so beyond these, requests are refused at once.
_MOST_OVERDUE = 4

_WHERE = "If it is elsewhere, restart `hpo-batch serve` with --store or HPO_BATCH_STORE naming it."
_FIXES: dict[State, str] = {
    "empty": f"The first study or `hpo-batch probe` that uses it makes its tables. {_WHERE}",
    "missing": f"The first study or `hpo-batch probe` that uses it makes it. {_WHERE}",
    "vanished": "Look for a disk that was unmounted or a file that was moved, or restore it with "
    "`hpo-batch import`. A study that goes on starts an empty one.",
    "frozen": "Look for a server or disk that hangs, or a client that holds a lock, and end or restart it. "
    "Studies go on, and send their results once it answers.",
    "unreadable": "Check that its server runs and that this login may read it. `hpo-batch doctor` tests it.",
}


class StoreDown(StoreError):
    """The store cannot answer any question."""

    def __init__(self, state: State, cause: str) -> None:
        super().__init__(f"{cause} {_FIXES[state]}")
        self.state, self.cause, self.fix = state, cause, _FIXES[state]


class Reader:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._has_existed = False
        self._overdue: list[tuple[float, Future[Any]]] = []

    def ask(self, query: Callable[[Connection], T]) -> T:
        """The result of ``query``. Only a deadline on our side bounds a frozen server or a dead mount."""
        began = time.monotonic()
        # One that never ends must not keep us from trying again.
        self._overdue = [(at, one) for at, one in self._overdue if not one.done() and began - at < DEADLINE_S]
        if len(self._overdue) < _MOST_OVERDUE:
            answer = in_background(lambda: self._read(query, began))
            if wait([answer], DEADLINE_S).done:
                return answer.result()
            self._overdue.append((time.monotonic(), answer))
        raise StoreDown("frozen", f"The store {self.database} gave no answer in {DEADLINE_S:g} s.")

    def _read(self, query: Callable[[Connection], T], began: float) -> T:
        refusal = None
        try:
            with self.database.reading() as connection:
                self._has_existed = True
                try:
                    return query(connection)
                except StoreError as error:  # such as an unknown name, which is no fault of the store
                    refusal = error
        except NoStore as error:
            if self._has_existed:
                raise StoreDown("vanished", f"The store {self.database} was here, and is gone.") from None
            is_missing = self.database.path and not self.database.path.exists()
            raise StoreDown("missing" if is_missing else "empty", str(error)) from None
        except StoreError as error:
            is_slow = time.monotonic() - began > _SLOW_FAILURE_S
            raise StoreDown("frozen" if is_slow else "unreadable", str(error)) from None
        raise refusal
