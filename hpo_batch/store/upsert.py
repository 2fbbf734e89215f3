"""Upserts whose outcome depends neither on the order of the rows nor on repeats."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Table, case, literal_column, select

from hpo_batch.store import results, schema, text
from hpo_batch.store.database import Rejected
from hpo_batch.store.rows import MEASUREMENTS, Row, Rows
from hpo_batch.units import format_bytes

# What a probe's report consists of, in the order in which to write it. All else but `trials` follows from it.
DATA_TABLES = (schema.environments, schema.models, schema.curves, schema.observations, schema.answers)


def save(connection: Connection, rows: Rows) -> None:
    """Merge one report's rows, and bring its model's results up to date."""
    (environment,), (model,) = rows[schema.environments.name], rows[schema.models.name]
    # On MySQL even an idle upsert locks its row, and all workers share this one.
    is_known = select(schema.environments.c.id).where(schema.environments.c.id == environment["id"])
    if not connection.scalar(is_known):
        merge(connection, schema.environments, [environment])
    # Merging the model locks its row, so the writers of one model take turns from here on.
    for table in DATA_TABLES[1:]:
        merge(connection, table, rows[table.name])
    results.update(connection, (model["signature"], model["environment"]), rows[schema.answers.name])


def merge(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Upsert whole rows by their table's rule. Answers bring their parameters along.

    After answers or observations, call :func:`hpo_batch.store.results.rebuild` for their models.
    """
    if table is schema.curves and rows and connection.dialect.name == "mysql":
        _require_room_in_a_packet(connection, max(len(row["curve"]) for row in rows))
    key_of = itemgetter(*table.primary_key.c.keys())
    # Sorted, or two writers deadlock. PostgreSQL refuses one key twice in a statement, so repeats wait.
    repeats = [list(same) for _, same in groupby(sorted(rows, key=key_of), key_of)]
    for batch in zip_longest(*repeats):
        connection.execute(_upsert(connection.dialect.name, table), [dict(row) for row in batch if row])
    if table is schema.answers:
        merge(connection, schema.parameters, list(_parameters_of(rows)))


def _require_room_in_a_packet(connection: Connection, size_bytes: int) -> None:
    """The server would hang up in mid-statement, which looks like an outage."""
    most: int = connection.execute(select(literal_column("@@max_allowed_packet"))).scalar_one()
    if size_bytes > most:
        raise Rejected(
            f"A memory curve of {format_bytes(size_bytes)} cannot be written: the server's "
            f"max_allowed_packet is {format_bytes(most)}. Raise that."
        )


def _parameters_of(answers: Iterable[Row]) -> Iterator[Row]:
    for answer in answers:
        for name, given in json.loads(answer["params"]).items():
            value, number = text.parameter_value(given)
            owner = {"answer_id": answer["id"], "result_id": answer["result_id"]}
            yield owner | {"name": text.label(name), "value": value, "number": number}


@cache
def _upsert(dialect: str, table: Table) -> Any:
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    changes = _changes(table, insert.inserted if dialect == "mysql" else insert.excluded)
    if dialect == "mysql":
        key = table.primary_key.c[0]
        return insert.on_duplicate_key_update(changes or [(key.name, key)])
    if changes:
        return insert.on_conflict_do_update(index_elements=table.primary_key.c, set_=dict(changes))
    return insert.on_conflict_do_nothing()


def _changes(table: Table, new: Any) -> list[tuple[str, Any]]:
    """What a row whose key is taken does to the row that is there."""
    old = table.c
    # MySQL assigns from left to right, so the time, which the other columns consult, comes last.
    names = [column.name for column in old if not column.primary_key and column.name != "created_us"]
    if table is schema.observations:
        wins = {name: new[name] > old[name] for name in (*MEASUREMENTS, "created_us")}
    elif table in (schema.curves, schema.trials):
        wins = dict.fromkeys([*names, "created_us"], new.created_us > old.created_us)
        if table is schema.trials:
            wins["first_us"] = new.first_us < old.first_us
    elif table is schema.models:
        wins = dict.fromkeys([*names, "created_us"], new.created_us < old.created_us)
    else:
        return []
    return [(name, case((when, new[name]), else_=old[name])) for name, when in wins.items()]
