"""The store as a probe uses it. Trouble there costs a warning and a bounded wait, never an error."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy import Connection, select, type_coerce
from sqlalchemy.types import NullType

from hpo_batch.errors import StoreError, tolerating
from hpo_batch.records import Environment
from hpo_batch.store import leases
from hpo_batch.store.database import jitter
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.store.failsafe import FailsafeDatabase, failsafe_for, in_background
from hpo_batch.store.results import Model, is_model
from hpo_batch.store.rows import Row, Rows, measurements_from, rows_of
from hpo_batch.store.schema import curves, environments, observations
from hpo_batch.store.store import Store

LEASE_S = 9.0
_RENEWALS_IN_A_LEASE = 4
_FIRST_POLL_S, _LONGEST_POLL_S = 0.05, 0.5


class ProbeCache:
    """A prober's store. It is cheap to make, pickles, and is safe across threads and forks.

    Raises:
        UsageError: The URL is malformed.
    """

    def __init__(self, store: str | os.PathLike[str] | Store | None = None) -> None:
        self.database = Store(store).database

    def __repr__(self) -> str:
        return f"ProbeCache({str(self.database)!r})"

    def lookup(self, signature: str, environment: Environment) -> Measurements:
        """What is known about a model, in the store or waiting to be sent to it."""
        return self._lookup((signature, environment.key))

    def elsewhere(self, signature: str, environment: Environment) -> Measurements:
        """What is known about a model in the other environment of this kind that has its newest curve."""
        dated = [
            (curve["created_us"], curve["environment"])
            for rows in self._spooled(signature)
            for curve in rows[curves.name]
            if rows[environments.name][0]["kind"] == environment.kind
        ]
        query = (
            select(curves.c.created_us, curves.c.environment)
            .join(environments, environments.c.id == curves.c.environment)
            .where(curves.c.signature == signature, environments.c.kind == environment.kind)
        )
        dated += (
            self._failsafe.read(lambda connection: [tuple(row) for row in connection.execute(query)]) or []
        )
        newest_first = sorted((pair for pair in dated if isinstance(pair[0], int)), reverse=True)
        for key in dict.fromkeys(key for _, key in newest_first if key != environment.key):
            if (known := self._lookup((signature, key))).curves:
                return known
        return Measurements()

    @contextmanager
    def lease(self, signature: str, environment: Environment, wait_s: float) -> Iterator[bool]:
        """The sole right to probe a model. Look it up again inside: the last holder may have done the work.

        It yields whether the lease is held: after ``wait_s``, or at once if the store is in trouble, the
        block runs without it. A measurement is true whoever made it, so saving needs no lease.
        """
        failsafe, model, token = self._failsafe, (signature, environment.key), uuid.uuid4().hex
        if not _acquire(failsafe, model, token, wait_s):
            yield False
            return
        finished, holder = threading.Event(), os.getpid()
        in_background(partial(_keep_renewing, failsafe, model, token, finished))
        try:
            yield True
        finally:
            if os.getpid() == holder:
                finished.set()
                failsafe.write(partial(leases.release, model=model, token=token))

    def save(self, report: ProbeReport) -> None:
        """Store a report, whole. If the store cannot take it now, it waits on this machine."""
        self._failsafe.save(rows_of(report))

    @property
    def _failsafe(self) -> FailsafeDatabase:
        return failsafe_for(self.database)

    def _lookup(self, model: Model) -> Measurements:
        # The spool first: a report leaves it only after it has reached the store.
        waiting = [rows for rows in self._spooled(model[0]) if rows[environments.name][0]["id"] == model[1]]
        found = [*waiting, *filter(None, [self._failsafe.read(partial(_select, model=model))])]
        return measurements_from(
            (row for rows in found for row in rows[curves.name]),
            (row for rows in found for row in rows[observations.name]),
        )

    def _spooled(self, signature: str) -> Iterator[Rows]:
        spool = self._failsafe.spool
        return filter(None, map(spool.read, spool.names(signature)))


def _select(connection: Connection, model: Model) -> Rows:
    found: dict[str, list[Row]] = {}
    for table in (curves, observations):
        # Unconverted, or a damaged flag would read as true.
        raw = select(*(type_coerce(column, NullType()).label(column.name) for column in table.c))
        rows = connection.execute(raw.where(*is_model(table, model))).mappings()
        found[table.name] = [dict(row) for row in rows]
    return found


def _acquire(failsafe: FailsafeDatabase, model: Model, token: str, wait_s: float) -> bool:
    give_up, pause_s = time.monotonic() + wait_s, _FIRST_POLL_S
    while True:
        # Waiters only read, which leaves SQLite's one write lock to those who have work to save.
        if not failsafe.read(partial(leases.is_taken, model=model)):
            is_ours = failsafe.write(partial(leases.claim, model=model, token=token, lifetime_s=LEASE_S))
            if is_ours is not False:
                return bool(is_ours)
        left_s = give_up - time.monotonic()
        if left_s <= 0:
            return False
        time.sleep(min(jitter(pause_s), left_s))
        pause_s = min(pause_s * 1.5, _LONGEST_POLL_S)


def _keep_renewing(failsafe: FailsafeDatabase, model: Model, token: str, finished: threading.Event) -> None:
    while not finished.wait(LEASE_S / _RENEWALS_IN_A_LEASE):
        renew = partial(leases.renew, model=model, token=token, lifetime_s=LEASE_S)
        with tolerating(StoreError, doing="renewing a lease"):  # the store may be back before it runs out
            if not failsafe.database.transact(renew):
                return
