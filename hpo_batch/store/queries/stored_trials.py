"""The table of trials as a query can read it, also in a store that an earlier release wrote."""

from contextlib import nullcontext
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    case,
    cast,
    false,
    null,
    select,
    text,
    type_coerce,
)
from sqlalchemy.exc import DBAPIError

from hpo_batch.errors import warn
from hpo_batch.store.database import advice_on_grants, is_denied, is_missing_table
from hpo_batch.store.schema import REVISIONS, trials


def stored_trials(connection: Connection) -> FromClause:
    """``trials`` with all of today's columns. It is empty if there is none that this login may read."""
    if "trials" not in connection.get_execution_options():
        connection.execution_options(trials=_with_all_columns(_stored_columns(connection)))
    found: FromClause = connection.get_execution_options()["trials"]
    return found


def why_trials_are_missing(connection: Connection) -> str:
    """Advice, if :func:`stored_trials` has found that this login may not read them."""
    return str(connection.get_execution_options().get("trials_denied", ""))


def run_id_of(connection: Connection, rows: FromClause) -> ColumnElement[str]:
    """For answers or observations, the id of their trial's run. A trial's row is written after them."""
    its = stored_trials(connection).alias()
    is_same = [its.c[name] == rows.c[name] for name in ("study", "trial", "username", "version")]
    later = select(its.c.id).where(*is_same, its.c.created_us >= rows.c.created_us).correlate(rows)
    first = later.order_by(its.c.created_us).limit(1).scalar_subquery()
    return case((rows.c.trial.is_not(None), first))


def _stored_columns(connection: Connection) -> list[str]:
    try:
        # On PostgreSQL, an error ends the transaction.
        with connection.begin_nested() if connection.dialect.name == "postgresql" else nullcontext():
            return list(connection.execute(text(f"SELECT * FROM {trials.name} WHERE 1 = 0")).keys())
    except DBAPIError as error:
        if not is_denied(error) and not is_missing_table(error):
            raise
        # MySQL also denies a table that is not there, and at the first revision it need not be.
        if is_denied(error) and connection.get_execution_options()["revision"] != REVISIONS[0]:
            advice = advice_on_grants(connection.engine.url, "SELECT")
            message = f"This login may not read the store's trials, so they are left out. {advice}"
            connection.execution_options(trials_denied=message)
            warn(message)
        return []


def _with_all_columns(present: list[str]) -> FromClause:
    if set(trials.c.keys()) <= set(present):
        return trials
    # PostgreSQL takes a bare NULL for text.
    columns: dict[str, ColumnElement[Any]] = {
        name: type_coerce(null(), column.type)
        if column.type.python_type is str
        else cast(null(), column.type)
        for name, column in trials.c.items()
    }
    columns |= {name: trials.c[name] for name in present if name in columns}
    columns["first_us"] = columns["created_us"]
    query = select(*(column.label(name) for name, column in columns.items()))
    return (query if present else query.where(false())).subquery()
