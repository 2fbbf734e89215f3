"""The parts that the records of several queries share."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, FromClause, select

from hpo_batch.store.queries.filters import EPOCH
from hpo_batch.store.schema import NO_RUN, models

PROVENANCE_FIELDS = ("study", "trial", "host", "user", "version", "created_at")


def provenance(row: Mapping[Any, Any]) -> dict[str, Any]:
    labels = [row[column] for column in ("study", "trial", "host", "username", "version")]
    return dict(zip(PROVENANCE_FIELDS, [*labels, timestamp(row["created_us"])], strict=True))


def timestamp(microseconds: int, precision: str = "seconds") -> str:
    return (EPOCH + timedelta(microseconds=microseconds)).isoformat(timespec=precision)


def run_id(stored_id: str | None) -> str | None:
    """The id of a trial's run, which a link needs, or ``None`` if the trial was told from its answers."""
    return None if stored_id is None or stored_id.startswith(NO_RUN) else stored_id


def model_columns(rows: FromClause) -> list[ColumnElement[Any]]:
    """The words for the model of rows that have a signature. They are NULL once it has been forgotten."""
    return [
        select(models.c[name]).where(models.c.signature == rows.c.signature).limit(1).label(name)
        for name in ("model_class", "parameter_count")
    ]
