"""Studies and their trials. Studies that have had the same name are its runs, numbered from 1."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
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
from hpo_batch.store.queries.filters import Condition
from hpo_batch.store.queries.paging import Page, page_of
from hpo_batch.store.queries.results import provenance, timestamp
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import answers, environments, models, observations, trials

# The last is for a trial of an earlier release, which left no word of whether it shrank, split or pruned.
OUTCOMES = (*get_args(TrialOutcome), "over_limit")
WHO = ("study", "trial", "host", "username", "version")
_NOT_IN_RECORDS = {*WHO, "id", "created_us", "max_batch"}
# Without the host, since the ranks of one trial may be on several.
_TRIAL = ("study", "trial", "username", "version")
_COUNTED = ("study", "id", "trial", "outcome", "username", "created_us")


class UnknownStudy(StoreError):
    """No stored trial belongs to a study of this name."""


def studies(connection: Connection, search: str = "", *, cursor: str | None = None, size: int) -> Page:
    """The studies with each word in their name or their users', the one that wrote last first.

    The counts and times are those of a name's last run.
    """
    users: dict[str, set[str]] = defaultdict(set)
    last_us: dict[str, int] = defaultdict(int)
    for table in trial_tables(connection):
        query = select(table.c.study, table.c.username, func.max(table.c.created_us))
        query = query.where(table.c.trial.is_not(None), table.c.study.is_not(None))
        for study, user, created_us in connection.execute(query.group_by(table.c.study, table.c.username)):
            users[study].add(user)
            last_us[study] = max(last_us[study], created_us)
    shown = {study: " ".join([study, *users[study]]) for study in users}
    words = [word.removesuffix(",") for word in search.casefold().split()]
    found = [
        study
        for study, line in shown.items()
        if all(word in f"{line} {printable(line)}".casefold() for word in words)
    ]
    page = page_of(found, lambda study: (last_us[study], study), cursor, size)
    rows, by_study = _trials(connection, lambda table: [table.c.study.in_(page.records)]), defaultdict(list)
    for row in _select(connection, *(rows.c[name] for name in _COUNTED)):
        by_study[row["study"]].append(row)
    return replace(page, records=[_summary(by_study[study]) for study in page.records if by_study[study]])


def trials_of(connection: Connection, study: str) -> list[AttrDict]:
    """A study's trials, by their run and their number. The name is exact."""
    rows = _trials(connection, lambda table: [table.c.study == text.label(study)])
    if not (found := _select(connection, rows, *model_columns(rows))):
        advice = lookup.suggestion(connection, answers.c.study, study)
        raise UnknownStudy(f"No study has the name {study!r}. {advice}".strip())
    return [
        AttrDict(record_of(row), run=number, params=json.loads(row["params"]), message=_message(row))
        for number, run in enumerate(_runs(found), start=1)
        for row in sorted(run, key=itemgetter("trial", "created_us"))
    ]


def studies_of(connection: Connection, signatures: Iterable[str]) -> list[str]:
    """The studies that met a model, the latest first."""
    met = select(answers.c.study).where(answers.c.signature.in_(signatures), answers.c.study.is_not(None))
    latest_first = met.group_by(answers.c.study).order_by(func.max(answers.c.created_us).desc())
    return list(connection.scalars(latest_first))


def trial_tables(connection: Connection) -> Iterator[Table]:
    yield answers
    if has_trials_table(connection):
        yield trials


def model_columns(rows: FromClause) -> list[ColumnElement[Any]]:
    """The words for the model of rows that have a signature."""
    return [
        select(models.c[name]).where(models.c.signature == rows.c.signature).limit(1).label(name)
        for name in ("model_class", "parameter_count")
    ]


def record_of(row: Row) -> dict[str, Any]:
    return provenance(row) | {name: value for name, value in row.items() if name not in _NOT_IN_RECORDS}


def _summary(rows: Sequence[Row]) -> AttrDict:
    *earlier, run = _runs(rows)
    counts, times = Counter(row["outcome"] for row in run), [row["created_us"] for row in run]
    return AttrDict(
        study=run[0]["study"],
        run=len(earlier) + 1,
        trials=len(run),
        outcomes=AttrDict({outcome: counts[outcome] for outcome in OUTCOMES}),
        users=sorted({row["username"] for row in run}),
        first_at=timestamp(min(times)),
        last_at=timestamp(max(times)),
    )


def _runs(rows: Iterable[Row]) -> list[list[Row]]:
    """One name's trials by their run, the oldest first."""
    by_id = defaultdict(list)
    for row in sorted(rows, key=itemgetter("created_us")):
        by_id[row["id"]].append(row)
    numbers = {row["trial"] for run_id, run in by_id.items() if run_id for row in run}
    # Answers name no run. They are one of their own if numbers repeat, and else from a study that went on.
    if numbers and numbers.isdisjoint(row["trial"] for row in by_id.get("", ())):
        for row in by_id.pop("", ()):
            begun = [run for run in by_id.values() if run[0]["created_us"] <= row["created_us"]]
            (begun[-1] if begun else next(iter(by_id.values()))).append(row)
    return list(by_id.values())


def _trials(connection: Connection, wanted: Callable[[Table], Sequence[Condition]]) -> Subquery:
    """The rows of ``trials``, and for a trial that has none, as much as its last answer tells."""
    is_unrecorded: list[Condition] = [answers.c.trial.is_not(None), *wanted(answers)]
    if has_trials := has_trials_table(connection):
        is_unrecorded.append(~select(trials.c.id).where(*_same_trial(trials, answers)).exists())
    age = func.row_number().over(
        partition_by=[answers.c[name] for name in _TRIAL], order_by=answers.c.created_us.desc()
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
        **{name: last.c[name] for name in (*WHO, "created_us", "params", "message", "signature", "name")},
        "id": literal(""),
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
    return [left.c[name] == right.c[name] for name in _TRIAL]


def _select(connection: Connection, *columns: Any) -> list[Row]:
    return list(map(dict, connection.execute(select(*columns)).mappings()))


def _message(row: Row) -> str:
    if row["outcome"] != "over_limit":
        return str(row["message"])
    unknown = "What the trial made of that was not recorded."
    return f"At most {row['max_batch']} fits. {unknown} {row['message']}".strip()
