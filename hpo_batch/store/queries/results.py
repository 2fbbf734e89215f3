"""The current answers: filtered, sorted and paged."""

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Select, and_, func, or_, select

from hpo_batch.errors import UsageError
from hpo_batch.store.queries import filters
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance
from hpo_batch.store.schema import BREAKDOWN_COLUMNS, answers, environments, models, parameters, results

LIMIT_FIELDS = ("max_batch", "bound", "eval_batch", "peak_bytes", "budget_bytes", "late_oom_batch", "message")
MODEL_FIELDS = ("model_class", "parameter_count", "optimizer", "autocast", "sample_shapes")
DEVICE_FIELDS = ("device", "kind", "capacity_bytes")
_OWN_FIELDS = ("signature", "name", *DEVICE_FIELDS, *LIMIT_FIELDS)
PROVENANCE_FIELDS = ("study", "trial", "host", "user", "version", "created_at")
RESULT_FIELDS = (*_OWN_FIELDS, "breakdown", *MODEL_FIELDS, "params", *PROVENANCE_FIELDS, "environment")
_ASKED = ("study", "trial", "host", "username", "version", "params")

SORT_KEYS = {
    "date": results.c.created_us,
    "name": results.c.name,
    "signature": results.c.signature,
    "device": environments.c.device,
    "max_batch": results.c.max_batch,
    "peak": results.c.peak_bytes,
    "budget": results.c.budget_bytes,
    "parameters": models.c.parameter_count,
}
# A record's own field names work too.
_SYNONYMS = {"created_at": "date", "gpu": "device", "batch": "max_batch", "parameter_count": "parameters"}
# With fewer matches than this, it is faster to start from them than to walk the results in order.
_FEW_MATCHES = 5000
_MOST_WORDS = 16


def same_model(left: FromClause, right: FromClause) -> Condition:
    return and_(left.c.signature == right.c.signature, left.c.environment == right.c.environment)


def sort_order(sort: str) -> tuple[ColumnElement[Any], bool]:
    """The column for a key such as ``"peak"`` or ``"-date"``, and whether it descends."""
    key = str(sort).lower().removeprefix("-").replace("-", "_").removesuffix("_bytes")
    column = SORT_KEYS.get(_SYNONYMS.get(key, key))
    if column is None:
        raise UsageError(f"Cannot sort by {sort!r}. Choose from {', '.join(SORT_KEYS)}; a minus reverses.")
    return column, str(sort).startswith("-")


def about_model(
    connection: Connection, table: FromClause, *, gpu: str | None, signature: str | None = None
) -> list[Condition]:
    found: list[Condition] = []
    if gpu is not None:
        found.append(table.c.environment.in_(filters.environments_of(connection, gpu)))
    if signature is not None:
        found.append(filters.starts_with(table.c.signature, signature))
    return found


def searched_for(connection: Connection, search: str) -> list[Condition]:
    """A condition for each word: it is in the name or the class, names the GPU, or starts the signature."""
    return [
        or_(
            filters.matches(results.c.name, f"*{word}*"),
            filters.starts_with(results.c.signature, word),
            results.c.environment.in_(filters.environments_of(connection, word)),
            select(models.c.signature)
            .where(same_model(models, results), filters.matches(models.c.model_class, f"*{word}*"))
            .correlate(results)
            .exists(),
        )
        for word in search.split()[:_MOST_WORDS]
    ]


def find(
    connection: Connection,
    conditions: Sequence[Condition],
    *,
    asked: Provenance | None = None,
    params: Mapping[str, object] | None = None,
    sort: str = "-date",
    limit: int | None = None,
    offset: int = 0,
) -> list[AttrDict]:
    """The results that meet the conditions, and that some call got as ``asked`` and with ``params``."""
    column, descending = sort_order(sort)
    plain = asked.conditions(answers) if asked else []
    by_parameter = filters.parameter_conditions({} if params is None else params)
    of_answer = plain + [
        select(parameters.c.name).where(parameters.c.answer_id == answers.c.id, condition).exists()
        for condition in by_parameter
    ]
    # Page first, on as few tables as can be, and then join the rest to that page alone.
    paged = select(results.c.id, column.label("rank")).select_from(results).where(*conditions)
    if column.table is not results:
        is_joined = environments.c.id == results.c.environment
        paged = paged.join(column.table, same_model(models, results) if column.table is models else is_joined)
    answer_id: ColumnElement[Any] = results.c.answer_id
    if of_answer:
        given = select(answers.c.id).where(answers.c.result_id == results.c.id, *of_answer).correlate(results)
        leads = [select(answers.c.result_id).where(condition) for condition in plain]
        leads += [select(parameters.c.result_id).where(condition) for condition in by_parameter]
        paged = paged.where(given.exists(), *_shortcut(connection, leads))
        answer_id = given.order_by(answers.c.created_us.desc(), answers.c.id).limit(1).scalar_subquery()
    page = paged.order_by(*_ordered(descending, column, results.c.id)).limit(limit).offset(offset).subquery()
    chosen = select(page, answer_id.label("answer_id")).join(results, results.c.id == page.c.id)
    page = chosen.subquery()
    query = (
        select(results, answers.c.created_us.label("asked_us"))
        .add_columns(*(answers.c[field] for field in _ASKED), *(models.c[field] for field in MODEL_FIELDS))
        .add_columns(*(environments.c[field] for field in DEVICE_FIELDS))
        .select_from(page)
        .join(results, results.c.id == page.c.id)
        .join(environments, environments.c.id == results.c.environment)
        .join(models, same_model(models, results))
        .join(answers, answers.c.id == page.c.answer_id)
        .order_by(*_ordered(descending, page.c.rank, page.c.id))
    )
    return [_record(row) for row in connection.execute(query).mappings()]


def provenance(row: Mapping[Any, Any]) -> dict[str, Any]:
    labels = [row[column] for column in ("study", "trial", "host", "username", "version")]
    return dict(zip(PROVENANCE_FIELDS, [*labels, timestamp(row["created_us"])], strict=True))


def timestamp(microseconds: int) -> str:
    return (filters.EPOCH + timedelta(microseconds=microseconds)).isoformat(timespec="seconds")


def _shortcut(connection: Connection, leads: Sequence[Select[Any]]) -> list[Condition]:
    """A redundant condition that lets the database start from the first filter with few matches."""
    for lead in leads:
        sample = lead.limit(_FEW_MATCHES).subquery()
        if connection.scalar(select(func.count()).select_from(sample)) != _FEW_MATCHES:
            return [results.c.id.in_(lead)]
    return []


def _ordered(descending: bool, *columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    return [column.desc() if descending else column for column in columns]


def _record(row: Mapping[Any, Any]) -> AttrDict:
    return AttrDict(
        {field: row[field] for field in _OWN_FIELDS},
        breakdown=AttrDict({part: row[column] for part, column in BREAKDOWN_COLUMNS.items()}),
        **{field: row[field] for field in MODEL_FIELDS},
        params=json.loads(row["params"]),
        **provenance({**row, "created_us": row["asked_us"]}),
        environment=row["environment"],
    )
