"""The statements of a lease. Expiry is by the database's clock, so the nodes' clocks need not agree."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, literal_column, select

from hpo_batch.store.results import Model, is_model
from hpo_batch.store.schema import leases
from hpo_batch.store.upsert import merge

_CLOCK_SLACK_MS = 1000
_NOW_MS = {
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)",
    "mysql": "(timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(6)) DIV 1000)",
}


def is_taken(connection: Connection, model: Model, lifetime_s: float) -> bool:
    live = select(leases.c.token).where(*is_model(leases, model), _is_live(connection, lifetime_s))
    return connection.scalar(live) is not None


def claim(connection: Connection, model: Model, token: str, lifetime_s: float) -> bool:
    # The row counts of an insert cannot pick a winner on every database; those of an update can.
    merge(
        connection, leases, [{"signature": model[0], "environment": model[1], "token": "", "expires_ms": 0}]
    )
    return _extend(connection, model, token, lifetime_s, ~_is_live(connection, lifetime_s))


def renew(connection: Connection, model: Model, token: str, lifetime_s: float) -> bool:
    return _extend(connection, model, token, lifetime_s, leases.c.token == token)


def release(connection: Connection, model: Model, token: str) -> None:
    ours = leases.update().where(*is_model(leases, model), leases.c.token == token)
    connection.execute(ours.values(token="", expires_ms=0))


def _extend(connection: Connection, model: Model, token: str, lifetime_s: float, condition: Any) -> bool:
    expires_ms = _now_ms(connection) + round(lifetime_s * 1000)
    update = leases.update().where(*is_model(leases, model), condition)
    return connection.execute(update.values(token=token, expires_ms=expires_ms)).rowcount == 1


def _is_live(connection: Connection, lifetime_s: float) -> ColumnElement[bool]:
    """Whether a lease still runs. One that ends too far ahead was written before the clock was set back."""
    now_ms = _now_ms(connection)
    return leases.c.expires_ms.between(now_ms, now_ms + round(lifetime_s * 1000) + _CLOCK_SLACK_MS)


def _now_ms(connection: Connection) -> ColumnElement[int]:
    return literal_column(_NOW_MS[connection.dialect.name], BigInteger)
