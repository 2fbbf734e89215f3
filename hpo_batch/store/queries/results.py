"""The current answers: filtered, sorted and paged."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, RowMapping, Select, func, select, tuple_

from hpo_batch.store.queries import filters, order
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance, same_model
from hpo_batch.store.queries.late_ooms import late_ooms_by_model, ran_out_of_memory
from hpo_batch.store.queries.paging import Cursor, Page
from hpo_batch.store.queries.records import PROVENANCE_FIELDS, provenance, run_id
from hpo_batch.store.queries.search import searched_for
from hpo_batch.store.queries.stored_trials import run_id_of
from hpo_batch.store.queries.studies import studies_that_met
from hpo_batch.store.schema import (
    BREAKDOWN_COLUMNS,
    answers,
    environments,
    models,
    parameters,
    results,
)

LIMIT_FIELDS = ("max_batch", "bound", "eval_batch", "peak_bytes", "budget_bytes", "late_oom_batch", "message")
MODEL_FIELDS = ("model_class", "parameter_count", "optimizer", "autocast", "sample_shapes")
DEVICE_FIELDS = ("device", "kind", "capacity_bytes")
_OWN_FIELDS = ("signature", "name", *DEVICE_FIELDS, *LIMIT_FIELDS)
RESULT_FIELDS = (
    *_OWN_FIELDS,
    "breakdown",
    *MODEL_FIELDS,
    "params",
    *PROVENANCE_FIELDS,
    "environment",
    "run_id",
    "late_ooms",
)
_ASKED = ("study", "trial", "host", "username", "version", "params")
_ANSWERED = ("max_batch", "bound", "eval_batch", "peak_bytes", "message", *BREAKDOWN_COLUMNS.values())

# With fewer matches than this, it is faster to start from them than to walk the results in order.
_FEW_MATCHES = 5000


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The results that are wanted, and their order. ``Store.results`` explains the fields."""

    name: str | None = None
    gpu: str | None = None
    signature: str | None = None
    search: str | None = None
    late_oom: bool = False
    asked: Provenance = field(default_factory=Provenance)
    params: Mapping[str, object] | None = None
    sort: str = "-date"

    def __post_init__(self) -> None:
        order.sort_order(self.sort)

    def conditions(self, connection: Connection) -> list[Condition]:
        found = about_model(connection, results, gpu=self.gpu, signature=self.signature)
        found += searched_for(connection, self.search or "", self.asked)
        if self.name is not None:
            found.append(filters.matches(results.c.name, self.name))
        if self.late_oom:
            found.append(ran_out_of_memory(connection, self.asked))
        return found


def about_model(
    connection: Connection, table: FromClause, *, gpu: str | None, signature: str | None = None
) -> list[Condition]:
    found: list[Condition] = []
    if gpu is not None:
        found.append(table.c.environment.in_(filters.environments_of(connection, gpu)))
    if signature is not None:
        found.append(filters.starts_with(table.c.signature, signature))
    return found


def find(
    connection: Connection,
    wanted: Selection,
    *conditions: Condition,
    limit: int | None = None,
    offset: int = 0,
) -> list[AttrDict]:
    return _records(connection, _rows(connection, wanted, conditions, limit, offset), wanted)


def find_page(
    connection: Connection, wanted: Selection, size: int, offset: int = 0, written_cursor: str | None = None
) -> tuple[Page, list[list[AttrDict]]]:
    """The page at a cursor, or else at an offset, and for each of its rows the studies that met it."""
    cursor = Cursor.parse(written_cursor, order.sort_order(wanted.sort)[0].type.python_type)
    as_of_us = cursor.as_of_us if cursor else order.latest_us(connection)
    skipped, order_us = (0, as_of_us) if cursor else (offset, None)
    found = _rows(connection, wanted, (), size + 1, skipped, cursor, order_us)
    if not cursor and order.latest_us(connection) != as_of_us:
        # A study wrote meanwhile. This order is the one that later pages will have, but no index serves it.
        found = _rows(connection, wanted, (), size + 1, offset, None, as_of_us)
    rows, has_more = found[:size], len(found) > size
    has_previous, has_next = bool(cursor or offset), has_more
    if cursor and cursor.is_backward:
        rows, has_previous, has_next = rows[::-1], has_more, True
    places = [Cursor(row["rank"], row["id"], as_of_us) for row in rows]
    page = Page(
        _records(connection, rows, wanted),
        next=places[-1] if rows and has_next else None,
        previous=replace(places[0], is_backward=True) if rows and has_previous else None,
    )
    of_page = answers.c.result_id.in_([row["id"] for row in rows]), *wanted.asked.conditions(answers)
    studies = studies_that_met(connection, answers.c.result_id, *of_page)
    return page, [studies[row["id"]] for row in rows]


def _rows(
    connection: Connection,
    wanted: Selection,
    conditions: Sequence[Condition],
    limit: int | None,
    offset: int,
    cursor: Cursor | None = None,
    as_of_us: int | None = None,
) -> Sequence[RowMapping]:
    column, descending = order.sort_order(wanted.sort)
    plain = wanted.asked.conditions(answers)
    by_parameter = filters.parameter_conditions({} if wanted.params is None else wanted.params)
    of_answer = plain + [
        select(parameters.c.name).where(parameters.c.answer_id == answers.c.id, condition).exists()
        for condition in by_parameter
    ]
    of_study = [] if wanted.asked.study is None else of_answer
    key = order.sort_key(connection, column, of_study, as_of_us)
    if wanted.search and column is results.c.created_us and descending:
        key = order.with_study_first(connection, key, wanted.search.strip(), as_of_us)
    key = key.label("rank")
    # Page first, on as few tables as can be, and then join the rest to that page alone.
    paged = select(results.c.id, key).select_from(results).where(*conditions, *wanted.conditions(connection))
    if column.table is models:
        paged = paged.join(models, same_model(models, results))
    if cursor:
        descending ^= cursor.is_backward
        place, last = tuple_(key, results.c.id), (cursor.key, cursor.id)
        paged = paged.where(place < last if descending else place > last)
    elif as_of_us is not None:
        paged = paged.where(key.is_not(None))
    answer_id: ColumnElement[Any] = results.c.answer_id
    if of_answer:
        given = select(answers.c.id).where(answers.c.result_id == results.c.id, *of_answer).correlate(results)
        leads = [select(answers.c.result_id).where(condition) for condition in plain]
        leads += [select(parameters.c.result_id).where(condition) for condition in by_parameter]
        paged = paged.where(given.exists(), *_shortcut(connection, leads))
        latest = given.order_by(answers.c.created_us.desc(), answers.c.id).limit(1).scalar_subquery()
        answer_id = order.best_answer(answers.c.id, of_study) if of_study else latest
    page = paged.order_by(*_ordered(descending, key, results.c.id)).limit(limit).offset(offset).subquery()
    page = select(page, answer_id.label("answer_id")).join(results, results.c.id == page.c.id).subquery()
    query = (
        select(results, page.c.rank, answers.c.created_us.label("asked_us"))
        .add_columns(*(answers.c[name] for name in _ASKED), *(models.c[name] for name in MODEL_FIELDS))
        .add_columns(*(answers.c[name].label(f"answered_{name}") for name in _ANSWERED))
        .add_columns(*(environments.c[name] for name in DEVICE_FIELDS))
        .add_columns(run_id_of(connection, answers).label("run_id"))
        .select_from(page)
        .join(results, results.c.id == page.c.id)
        .join(environments, environments.c.id == results.c.environment)
        .join(models, same_model(models, results))
        .join(answers, answers.c.id == page.c.answer_id)
        .order_by(*_ordered(descending, page.c.rank, page.c.id))
    )
    return connection.execute(query).mappings().all()


def _shortcut(connection: Connection, leads: Sequence[Select[Any]]) -> list[Condition]:
    """A redundant condition that lets the database start from the first filter with few matches."""
    for lead in leads:
        sample = lead.limit(_FEW_MATCHES).subquery()
        if connection.scalar(select(func.count()).select_from(sample)) != _FEW_MATCHES:
            return [results.c.id.in_(lead)]
    return []


def _ordered(descending: bool, *columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
    return [column.desc() if descending else column for column in columns]


def _records(connection: Connection, rows: Sequence[RowMapping], wanted: Selection) -> list[AttrDict]:
    ooms = late_ooms_by_model(connection, {row["signature"] for row in rows})
    return [AttrDict(_record(row, wanted), late_ooms=ooms[row["signature"], row["device"]]) for row in rows]


def _record(row: Mapping[Any, Any], wanted: Selection) -> AttrDict:
    """A study's row shows the answer that this study got, unless a late OOM has since ruled that out."""
    is_ruled_out = row["late_oom_batch"] is not None and row["answered_max_batch"] > row["max_batch"]
    if wanted.asked.study is not None and not is_ruled_out:
        row = {**row, **{name: row[f"answered_{name}"] for name in _ANSWERED}}
    return AttrDict(
        {name: row[name] for name in _OWN_FIELDS},
        breakdown=AttrDict({part: row[column] for part, column in BREAKDOWN_COLUMNS.items()}),
        **{name: row[name] for name in MODEL_FIELDS},
        params=json.loads(row["params"]),
        **provenance({**row, "created_us": row["asked_us"]}),
        environment=row["environment"],
        run_id=run_id(row["run_id"]),
    )
