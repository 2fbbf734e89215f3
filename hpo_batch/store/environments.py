"""The environments that share their rows. GPUs of one model report capacities that are a few MiB apart."""

import math
from typing import Any

from sqlalchemy import Connection, select

from hpo_batch.store.rows import Row, Rows, result_id
from hpo_batch.store.schema import answers, environments

# Sharing is safe at any distance, since each row is judged by the bytes that it was allowed.
_READ_TOLERANCE = 0.01
# Less, so that what one GPU saves under another's capacity is still read by all GPUs near its own.
_SAVE_TOLERANCE = _READ_TOLERANCE / 2


def is_same_gpu(left: Row, right: Row, tolerance: float = _READ_TOLERANCE) -> bool:
    is_near = math.isclose(left["capacity_bytes"], right["capacity_bytes"], rel_tol=tolerance)
    return is_near and left["device"] == right["device"]


def is_equivalent(left: Row, right: Row, tolerance: float = _READ_TOLERANCE) -> bool:
    return all(left[name] == right[name] for name in ("settings", "kind")) and is_same_gpu(
        left, right, tolerance
    )


def stored_environments(connection: Connection) -> list[Row]:
    return [dict(row) for row in connection.execute(select(environments)).mappings()]


def equivalent_keys(connection: Connection, key: str) -> list[str]:
    """The keys of a stored environment and of those that share its rows."""
    stored = {row["id"]: row for row in stored_environments(connection)}
    return (
        [other for other, row in stored.items() if is_equivalent(row, stored[key])]
        if key in stored
        else [key]
    )


def under_stored_environment(connection: Connection, rows: Rows) -> Rows:
    """A report's rows, moved to the smallest equivalent environment, so that an answer is listed once."""
    (own,) = rows[environments.name]
    near = [row for row in stored_environments(connection) if is_equivalent(row, own, _SAVE_TOLERANCE)]
    shared = min(near, key=lambda row: row["capacity_bytes"], default=own)
    moved: dict[str, list[Any]] = {
        table: [{**row, "environment": shared["id"]} for row in rows[table]] for table in rows
    }
    for answer in moved[answers.name]:
        answer["result_id"] = result_id(answer)
    return {**moved, environments.name: [shared]}
