"""Every OOM in training, once. Its trial's row has it, and an observation too if it lowered the answer."""

import json
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, literal, select

from hpo_batch.store.database import has_trials_table
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Provenance, same_model
from hpo_batch.store.queries.paging import Page, page_of
from hpo_batch.store.queries.studies import WHO, model_columns, record_of
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import answers, environments, models, observations, trials

_SHARED = (*WHO, "id", "created_us", "signature")
_its_trial = itemgetter(*WHO)


def late_ooms(connection: Connection, asked: Provenance) -> list[Row]:
    unpaired: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for row in _on_trials(connection, asked):
        unpaired[_its_trial(row)].append(row)
    found: list[Row] = []
    for seen in _observed(connection, asked):
        # A study's name can be used again, and its numbers with it.
        if namesakes := unpaired[_its_trial(seen)]:
            gaps = [abs(row["created_us"] - seen["created_us"]) for row in namesakes]
            trial = namesakes.pop(gaps.index(min(gaps)))
            seen.update({name: trial[name] for name in ("name", "params", "message")})
        found.append(seen | {"lowered": True})
    return found + [row | {"lowered": False} for rows in unpaired.values() for row in rows]


def late_oom_page(connection: Connection, asked: Provenance, *, cursor: str | None = None, size: int) -> Page:
    """Newest first, with their trials' parameters and messages."""
    page = page_of(late_ooms(connection, asked), itemgetter("created_us", "id"), cursor, size)
    records = [AttrDict(record_of(row), params=json.loads(row["params"] or "{}")) for row in page.records]
    return replace(page, records=records)


def _observed(connection: Connection, asked: Provenance) -> list[dict[str, Any]]:
    its_answer = [answers.c[name] == observations.c[name] for name in (*WHO, "signature", "environment")]
    query = (
        select(*(observations.c[name] for name in (*_SHARED, "batch_size")), environments.c.device)
        .add_columns(*(models.c[name] for name in ("name", "model_class", "parameter_count")))
        .add_columns(observations.c.allowed_bytes.label("budget_bytes"), literal("").label("message"))
        .add_columns(select(answers.c.params).where(*its_answer).limit(1).label("params"))
        .join_from(observations, models, same_model(models, observations))
        .join(environments, environments.c.id == observations.c.environment)
        .where(observations.c.outcome == "late_oom", *asked.conditions(observations))
    )
    return list(map(dict, connection.execute(query).mappings()))


def _on_trials(connection: Connection, asked: Provenance) -> list[dict[str, Any]]:
    if not has_trials_table(connection):
        return []
    names = (*_SHARED, "device", "name", "budget_bytes", "message", "params")
    query = (
        select(*(trials.c[name] for name in names), trials.c.micro_batch_size.label("batch_size"))
        .add_columns(*model_columns(trials))
        .where(trials.c.outcome == "late_oom", *asked.conditions(trials))
    )
    return list(map(dict, connection.execute(query).mappings()))
