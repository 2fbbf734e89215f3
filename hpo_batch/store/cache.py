"""The store as a probe uses it. Trouble there costs a warning and a bounded wait, never an error."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection, select

from hpo_batch.errors import StoreError, tolerating
from hpo_batch.records import Environment
from hpo_batch.store import leases
from hpo_batch.store.database import jitter
from hpo_batch.store.environments import is_equivalent, stored_environments
from hpo_batch.store.exchange import Measurements, ProbeReport, TrialRecord
from hpo_batch.store.failsafe import FailsafeDatabase, failsafe_for
from hpo_batch.store.results import Model
from hpo_batch.store.rows import (
    Row,
    Rows,
    environment_row,
    measurements_from,
    rows_of,
    rows_of_trial,
    select_rows,
)
from hpo_batch.store.schema import curves, environments, observations
from hpo_batch.store.store import Store
from hpo_batch.store.threads import in_background

LEASE_S = 9.0
_RENEWALS_IN_A_LEASE = 4
_FIRST_POLL_S, _LONGEST_POLL_S = 0.05, 0.5


class ProbeCache:
    """A prober's store. It is cheap to make, pickles, and is safe across threads and forks."""

    def __init__(self, store: str | os.PathLike[str] | Store | None = None) -> None:
        self.database = Store(store).database

    def __repr__(self) -> str:
        return f"ProbeCache({str(self.database)!r})"

    def lookup(self, signature: str, environment: Environment) -> Measurements:
        """What is known about a model, in the store or waiting to be sent to it."""
        return self._lookup(signature, environment_row(environment))

    def elsewhere(self, signature: str, environment: Environment) -> Measurements:
        """What is known about a model in the other environment of this kind that has its newest curve."""
        dated = self._failsafe.read(partial(_environments_with_curves, signature=signature)) or []
        for rows in self._spooled(signature):
            dated += [{**curve, **rows[environments.name][0]} for curve in rows[curves.name]]
        own = environment_row(environment)
        others = [row for row in dated if row["kind"] == environment.kind and not is_equivalent(row, own)]
        sound = [row for row in others if isinstance(row["created_us"], int)]
        for other in sorted(sound, key=lambda row: -row["created_us"]):
            if (known := self._lookup(signature, other)).curves:
                return known
        return Measurements()

    @contextmanager
    def lease(self, signature: str, environment: Environment, wait_s: float) -> Iterator[bool]:
        """The sole right to probe a model. Look it up again inside: the last holder may have done the work.

        It yields whether the lease is held: after ``wait_s``, or at once if the store is in trouble, the
        block runs without it. A measurement is true whoever made it, so saving needs no lease.
        """
        # Whatever the capacity, so that GPUs of one model take turns even before any of them is stored.
        model = (signature, replace(environment, capacity_bytes=0).key)
        failsafe, token = self._failsafe, uuid.uuid4().hex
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

    def save_trial(self, record: TrialRecord) -> None:
        """Store how a trial stands, or keep that on this machine likewise."""
        self._failsafe.save(rows_of_trial(record))

    @property
    def _failsafe(self) -> FailsafeDatabase:
        return failsafe_for(self.database)

    def _lookup(self, signature: str, environment: Row) -> Measurements:
        # The spool first: a report leaves it only after it has reached the store.
        spooled = self._spooled(signature)
        found = [rows for rows in spooled if is_equivalent(rows[environments.name][0], environment)]
        if stored := self._failsafe.read(partial(_select, signature=signature, environment=environment)):
            found.append(stored)
        return measurements_from(
            (row for rows in found for row in rows[curves.name]),
            (_with_doubts(row) for rows in found for row in rows[observations.name]),
        )

    def _spooled(self, signature: str) -> Iterator[Rows]:
        spool = self._failsafe.spool
        return filter(None, map(spool.read, spool.names(signature)))


def _with_doubts(observation: Row) -> Row:
    """Version 0.1.0 also stored failures that a bad sample, a passing error or a ulimit had caused."""
    is_doubtful = observation["version"] == "0.1.0" and observation["outcome"] in ("oom", "kernel")
    return {**observation, "exact": False} if is_doubtful else observation


def _select(connection: Connection, signature: str, environment: Row) -> Rows:
    keys = [row["id"] for row in stored_environments(connection) if is_equivalent(row, environment)]
    return {table.name: select_rows(connection, table, signature, keys) for table in (curves, observations)}


def _environments_with_curves(connection: Connection, signature: str) -> list[Row]:
    query = select(environments, curves.c.created_us).join(curves, curves.c.environment == environments.c.id)
    return [dict(row) for row in connection.execute(query.where(curves.c.signature == signature)).mappings()]


def _acquire(failsafe: FailsafeDatabase, model: Model, token: str, wait_s: float) -> bool:
    give_up, pause_s = time.monotonic() + wait_s, _FIRST_POLL_S
    while True:
        # Waiters only read, which leaves SQLite's one write lock to those who have work to save.
        if not failsafe.read(partial(leases.is_taken, model=model, lifetime_s=LEASE_S)):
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
