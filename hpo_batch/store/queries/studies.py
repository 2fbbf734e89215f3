"""Studies, their trials, and the trials that ran out of memory in training."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Subquery,
    Table,
    case,
    func,
    literal,
    null,
    select,
    union_all,
)

from hpo_batch.errors import StoreError
from hpo_batch.formatting import printable
from hpo_batch.records import TrialOutcome
from hpo_batch.store import text
from hpo_batch.store.database import has_trials_table
from hpo_batch.store.queries import lookup
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition, Provenance, same_model
from hpo_batch.store.queries.paging import Page, page_of
from hpo_batch.store.queries.results import provenance, timestamp
from hpo_batch.store.schema import answers, environments, models, observations, trials

# The last is for a trial of an earlier release, which left no word of whether it shrank, split or pruned.
OUTCOMES = (*get_args(TrialOutcome), "over_limit")
_WHO = ("study", "trial", "host", "username", "version")
_NOT_IN_RECORDS = {*_WHO, "created_us", "max_batch"}


class UnknownStudy(StoreError):
    """No stored trial belongs to a study of this name."""


def studies(connection: Connection, search: str = "", *, cursor: str | None = None, size: int) -> Page:
    """The studies with each word in their name or their users', the one that wrote last first."""
    users: dict[str, set[str]] = defaultdict(set)
    times: dict[str, list[int]] = defaultdict(list)
    for table in trial_tables(connection):
        span = func.min(table.c.created_us), func.max(table.c.created_us)
        query = select(table.c.study, table.c.username, *span).where(table.c.study.is_not(None))
        for study, user, *first_and_last in connection.execute(
            query.group_by(table.c.study, table.c.username)
        ):
            users[study].add(user)
            times[study] += first_and_last
    shown = {study: " ".join([study, *users[study]]) for study in users}
    words = [word.removesuffix(",") for word in search.casefold().split()]
    found = [
        study
        for study, line in shown.items()
        if all(word in f"{line} {printable(line)}".casefold() for word in words)
    ]
    page = page_of(found, lambda study: (max(times[study]), study), cursor, size)
    counts = {study: AttrDict(dict.fromkeys(OUTCOMES, 0)) for study in page.records}
    rows = _trials(connection, lambda table: [table.c.study.in_(counts)])
    counted = select(rows.c.study, rows.c.outcome, func.count()).group_by(rows.c.study, rows.c.outcome)
    for study, outcome, count in connection.execute(counted):
        counts[study][outcome] = count
    records = [
        AttrDict(
            study=study,
            trials=sum(outcomes.values()),
            outcomes=outcomes,
            users=sorted(users[study]),
            first_at=timestamp(min(times[study])),
            last_at=timestamp(max(times[study])),
        )
        for study, outcomes in counts.items()
    ]
    return replace(page, records=records)


def trials_of(connection: Connection, study: str) -> list[AttrDict]:
    """A study's trials by their number. The name is exact."""
    found = _records(connection, _trials(connection, lambda table: [table.c.study == text.label(study)]))
    if not found:
        advice = lookup.suggestion(connection, answers.c.study, study)
        raise UnknownStudy(f"No study has the name {study!r}. {advice}".strip())
    return found


def late_ooms(connection: Connection, asked: Provenance) -> Subquery:
    """Every OOM in training. One that did not lower the model's answer is on its trial alone."""
    is_late = observations.c.outcome == "late_oom"
    lowering = (
        select(*(observations.c[name] for name in (*_WHO, "id", "created_us", "signature", "batch_size")))
        .add_columns(observations.c.allowed_bytes.label("budget_bytes"), environments.c.device, models.c.name)
        .add_columns(literal(1).label("lowered"))
        .join_from(observations, models, same_model(models, observations))
        .join(environments, environments.c.id == observations.c.environment)
        .where(is_late, *asked.conditions(observations))
    )
    if not has_trials_table(connection):
        return lowering.subquery()
    its_observation = select(observations.c.id).where(
        is_late, observations.c.signature == trials.c.signature, *_same_trial(observations, trials)
    )
    names = (*_WHO, "id", "created_us", "signature", "micro_batch_size", "budget_bytes", "device", "name")
    others = select(*(trials.c[name] for name in names), literal(0)).where(
        trials.c.outcome == "late_oom", ~its_observation.exists(), *asked.conditions(trials)
    )
    return union_all(lowering, others).subquery()


def late_oom_page(connection: Connection, asked: Provenance, *, cursor: str | None = None, size: int) -> Page:
    """OOMs in training, newest first, with their trials' parameters and messages."""
    page = page_of(
        _select(connection, late_ooms(connection, asked)),
        lambda row: (row["created_us"], row["id"]),
        cursor,
        size,
    )

    def among_them(table: Table) -> list[Condition]:
        return [
            table.c[name].in_({row[name] for row in page.records} - {None}) for name in ("study", "trial")
        ]

    its_trial = {
        (trial.study, trial.trial, trial.host): {name: trial[name] for name in ("name", "params", "message")}
        for trial in _records(connection, _trials(connection, among_them))
        if trial.outcome == "late_oom"
    }
    records = [
        AttrDict(_record(row), lowered=bool(row["lowered"]), params={}, message="") for row in page.records
    ]
    for record in records:
        record.update(its_trial.get((record.study, record.trial, record.host), {}))
    return replace(page, records=records)


def trial_tables(connection: Connection) -> Iterator[Table]:
    yield answers
    if has_trials_table(connection):
        yield trials


def _trials(connection: Connection, wanted: Callable[[Table], Sequence[Condition]]) -> Subquery:
    """The rows of ``trials``, and for a trial that has none, as much as its last answer tells."""
    is_unrecorded: list[Condition] = [answers.c.trial.is_not(None), *wanted(answers)]
    if has_trials := has_trials_table(connection):
        is_unrecorded.append(~select(trials.c.id).where(*_same_trial(trials, answers)).exists())
    age = func.row_number().over(
        partition_by=[answers.c[name] for name in _WHO], order_by=answers.c.created_us.desc()
    )
    last = select(answers, age.label("age")).where(*is_unrecorded).subquery()
    failed_batch = select(func.max(observations.c.batch_size)).where(
        observations.c.signature == last.c.signature,
        observations.c.outcome == "late_oom",
        *_same_trial(observations, last),
    )
    failed, fits, none_fits = failed_batch.scalar_subquery(), last.c.bound == "ceiling", last.c.max_batch == 0
    outcome = case(
        (failed.is_not(None), "late_oom"), (none_fits, "too_big"), (fits, "fits"), else_="over_limit"
    )
    size = case((none_fits, 0), (fits, last.c.max_batch))
    told: dict[str, ColumnElement[Any]] = {
        **{
            name: last.c[name]
            for name in (*_WHO, "id", "created_us", "params", "message", "signature", "name")
        },
        "outcome": outcome,
        "device": select(environments.c.device)
        .where(environments.c.id == last.c.environment)
        .scalar_subquery(),
        "asked_batch": case((fits, last.c.max_batch)),
        "batch_size": size,
        "micro_batch_size": func.coalesce(failed, size),
        "asked_bytes": case((fits | none_fits, last.c.peak_bytes)),
        "peak_bytes": case((none_fits, 0), else_=last.c.peak_bytes),
        "budget_bytes": last.c.budget_bytes,
    }
    columns = [told.get(name, null()).label(name) for name in trials.c.keys()]  # noqa: SIM118
    from_answers = select(*columns, last.c.max_batch).where(last.c.age == 1)
    if not has_trials:
        return from_answers.subquery()
    return union_all(
        select(trials, null().label("max_batch")).where(*wanted(trials)), from_answers
    ).subquery()


def _same_trial(left: FromClause, right: FromClause) -> list[Condition]:
    return [left.c[name] == right.c[name] for name in _WHO]


def _select(connection: Connection, rows: Subquery) -> list[Any]:
    """Rows with a signature, and the words for their model."""
    described = [
        select(models.c[name]).where(models.c.signature == rows.c.signature).limit(1).label(name)
        for name in ("model_class", "parameter_count")
    ]
    query = select(rows, *described).order_by(rows.c.trial, rows.c.created_us)
    return list(connection.execute(query).mappings())


def _records(connection: Connection, rows: Subquery) -> list[AttrDict]:
    records = []
    for row in _select(connection, rows):
        record = AttrDict(_record(row), params=json.loads(row["params"]))
        if row["outcome"] == "over_limit":
            unknown = "What the trial made of that was not recorded."
            record["message"] = f"At most {row['max_batch']} fits. {unknown} {row['message']}".strip()
        records.append(record)
    return records


def _record(row: Any) -> dict[str, Any]:
    return provenance(row) | {name: value for name, value in row.items() if name not in _NOT_IN_RECORDS}
