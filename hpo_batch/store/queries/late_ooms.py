"""Every OOM in training, once. Its trial's row has it, and an observation too if it lowered the answer."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, FromClause, literal, select, tuple_, union

from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance, same_model
from hpo_batch.store.queries.paging import Page, page_of
from hpo_batch.store.queries.records import model_columns, provenance, run_id
from hpo_batch.store.queries.stored_trials import run_id_of, stored_trials
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import answers, environments, models, observations, results

_WHO = ("study", "trial", "host", "username", "version")
_SHARED = (*_WHO, "id", "created_us", "signature")
_OF_MODEL = ("signature", "name", "model_class", "parameter_count", "device")
_its_trial = itemgetter(*_WHO)
_newest = itemgetter("created_us", "id")
# For more, it is faster to read every OOM than to name the signatures.
_MOST_NAMED = 500


def late_ooms(
    connection: Connection, asked: Provenance, signatures: Collection[str] | None = None
) -> list[Row]:
    def wanted(table: FromClause) -> list[Condition]:
        of_models = [] if signatures is None else [table.c.signature.in_(signatures)]
        return [table.c.outcome == "late_oom", *asked.conditions(table), *of_models]

    unpaired: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for row in _on_trials(connection, wanted(stored_trials(connection))):
        unpaired[_its_trial(row)].append(row)
    found: list[Row] = []
    for seen in _observed(connection, wanted(observations)):
        # A study's name can be used again, and its numbers with it.
        namesakes = unpaired[_its_trial(seen)]
        if same := [row for row in namesakes if seen["run_id"] in (None, row["run_id"])]:
            trial = min(same, key=lambda row: abs(row["created_us"] - seen["created_us"]))
            namesakes.remove(trial)
            seen.update({name: trial[name] for name in ("name", "params", "message", "run_id")})
        found.append(seen | {"lowered": True})
    return found + [row | {"lowered": False} for rows in unpaired.values() for row in rows]


def late_oom_page(connection: Connection, asked: Provenance, *, cursor: str | None = None, size: int) -> Page:
    """Newest first, with their models, and their trials' parameters and messages."""
    page = page_of(late_ooms(connection, asked), _newest, cursor, size)
    records = [
        AttrDict(
            _record(row),
            **{name: row[name] for name in (*_OF_MODEL, "message")},
            params=json.loads(row["params"] or "{}"),
        )
        for row in page.records
    ]
    return replace(page, records=records)


def late_ooms_by_model(
    connection: Connection, signatures: Collection[str]
) -> dict[tuple[str, str], list[AttrDict]]:
    """For each signature and device, the OOMs that stand beside its answers, newest first."""
    found = defaultdict(list)
    rows = late_ooms(connection, Provenance(), signatures if len(signatures) <= _MOST_NAMED else None)
    for row in sorted(rows, key=_newest, reverse=True):
        found[row["signature"], row["device"]].append(_record(row))
    return found


def ran_out_of_memory(connection: Connection, asked: Provenance, size: int | None = None) -> Condition:
    """A condition on ``results``: its model ran out of memory in training on its kind of GPU."""
    trials, seen_on, alike = stored_trials(connection).alias(), environments.alias(), environments.alias()
    on_trials = select(trials.c.signature, alike.c.id).join_from(
        trials, alike, alike.c.device == trials.c.device
    )
    observed = (
        select(observations.c.signature, alike.c.id)
        .join_from(observations, seen_on, seen_on.c.id == observations.c.environment)
        .join(alike, alike.c.device == seen_on.c.device)
    )
    queries = [
        query.where(
            table.c.outcome == "late_oom", *asked.conditions(table), *([batch == size] if size else [])
        )
        for query, table, batch in (
            (on_trials, trials, trials.c.micro_batch_size),
            (observed, observations, observations.c.batch_size),
        )
    ]
    return tuple_(results.c.signature, results.c.environment).in_(select(union(*queries).subquery()))


def _record(row: Row) -> AttrDict:
    facts = {name: row[name] for name in ("batch_size", "budget_bytes", "lowered")}
    return AttrDict(provenance(row), run_id=run_id(row["run_id"]), **facts)


def _observed(connection: Connection, conditions: list[Condition]) -> list[dict[str, Any]]:
    its_answer = [answers.c[name] == observations.c[name] for name in (*_WHO, "signature", "environment")]
    query = (
        select(*(observations.c[name] for name in (*_SHARED, "batch_size")), environments.c.device)
        .add_columns(*(models.c[name] for name in ("name", "model_class", "parameter_count")))
        .add_columns(observations.c.allowed_bytes.label("budget_bytes"), literal("").label("message"))
        .add_columns(select(answers.c.params).where(*its_answer).limit(1).label("params"))
        .add_columns(run_id_of(connection, observations).label("run_id"))
        .join_from(observations, models, same_model(models, observations))
        .join(environments, environments.c.id == observations.c.environment)
        .where(*conditions)
    )
    return list(map(dict, connection.execute(query).mappings()))


def _on_trials(connection: Connection, conditions: list[Condition]) -> list[dict[str, Any]]:
    trials = stored_trials(connection)
    names = (*_SHARED, "device", "name", "budget_bytes", "message", "params")
    query = (
        select(*(trials.c[name] for name in names), trials.c.micro_batch_size.label("batch_size"))
        .add_columns(trials.c.id.label("run_id"), *model_columns(trials))
        .where(*conditions)
    )
    return list(map(dict, connection.execute(query).mappings()))
