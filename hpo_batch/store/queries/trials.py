"""A study's trials. Studies that have had the same name are its runs, numbered from 1."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from operator import itemgetter
from typing import Any, get_args

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Subquery,
    case,
    func,
    literal,
    null,
    select,
    union_all,
)

from hpo_batch.errors import StoreError
from hpo_batch.records import ADMITTED, TrialOutcome
from hpo_batch.store import text
from hpo_batch.store.exchange import Grant
from hpo_batch.store.queries import lookup
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition
from hpo_batch.store.queries.records import model_columns, provenance, run_id, timestamp
from hpo_batch.store.queries.stored_trials import stored_trials
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import (
    CHECK_COLUMNS,
    NO_RUN,
    OVER_LIMIT,
    answers,
    environments,
    models,
    observations,
    trials,
)

OUTCOMES = (*get_args(TrialOutcome), "failed", OVER_LIMIT)
_GRANT = tuple(field.name for field in fields(Grant))
_AS_STORED = (*_GRANT, "model_class", "parameter_count", "state", "error", "retry_of")
# Without the host, since the ranks of one trial may be on several.
_TRIAL = ("study", "trial", "username", "version")
_SIGNATURES_AT_ONCE = 500

Wanted = Callable[[FromClause], Sequence[Condition]]


class UnknownStudy(StoreError):
    """No stored trial belongs to a study of this name."""


def trials_of(connection: Connection, study: str) -> list[AttrDict]:
    """A study's trials, by their run and their number. The name is exact."""
    rows = all_trials(connection, lambda table: [table.c.study == text.label(study)])
    if not (found := list(map(dict, connection.execute(select(rows, *model_columns(rows))).mappings()))):
        advice = lookup.suggestion(connection, answers.c.study, study)
        raise UnknownStudy(f"No study has the name {study!r}. {advice}".strip())
    checks = {id(row): json.loads(row["checks"] or "[]") for row in found}
    described = _described(connection, {one.get("signature") for its in checks.values() for one in its})
    return [
        _record(row, number, [_check(one, described) for one in checks[id(row)]])
        for number, run in enumerate(runs_of(found), start=1)
        for row in sorted(run, key=itemgetter("trial", "created_us"))
    ]


def one_run(stored: Sequence[AttrDict], run: str = "", user: str = "", trial: int | None = None) -> int:
    """The number of the run that is meant: by its number or id, else the last with this user and trial."""
    found = [one for one in stored if run in ("", str(one.run), one.run_id) and user in ("", one.user)]
    if not found:
        wanted = " by ".join(filter(None, [f"run {run}".strip(), user and repr(user)]))
        raise UnknownStudy(f"The study {stored[0].study!r} has no {wanted}. Its last is {stored[-1].run}.")
    if user and not run:  # a link from an answer that no stored trial belongs to
        found = [one for one in found if one.run_id is None] or found
    return int(([one for one in found if one.trial == trial] or found)[-1].run)


def outcome_of(row: Row) -> str:
    """A trial that passed its checks and then raised has failed, whatever they said."""
    return "failed" if row["state"] == "failed" and row["outcome"] in ADMITTED else str(row["outcome"])


def runs_of(rows: Iterable[Row]) -> list[list[Row]]:
    """One name's trials by their run, the oldest first."""
    by_id: dict[str, list[Row]] = defaultdict(list)
    by_user: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=itemgetter("first_us")):
        (by_id[row["id"]] if run_id(row["id"]) else by_user[row["username"]]).append(row)
    runs = list(by_id.values())
    # Answers name no run. A user's answers belong to one that lacks their numbers, or else are their own.
    for theirs in by_user.values():
        numbers = {row["trial"] for row in theirs}
        begun = [run for run in runs if run[0]["first_us"] <= theirs[0]["first_us"]]
        nearest = begun[-1] if begun else next(iter(runs), None)
        if nearest and numbers.isdisjoint(row["trial"] for row in nearest):
            nearest += theirs
        else:
            runs.append(theirs)
        runs.sort(key=lambda run: min(row["first_us"] for row in run))
    return runs


def all_trials(connection: Connection, wanted: Wanted) -> Subquery:
    """The stored trials, and those of which there are only answers."""
    table = stored_trials(connection)
    recorded = select(table, null().label("max_batch")).where(*wanted(table))
    return union_all(recorded, trials_from_answers(connection, wanted(answers))).subquery()


def trials_from_answers(connection: Connection, conditions: Sequence[Condition]) -> Select[Any]:
    """For each trial that has no row, as release 0.1.0 left them, as much as its last answer tells."""
    table = stored_trials(connection).alias()
    is_unrecorded = ~select(table.c.id).where(*_same_trial(table, answers)).exists()
    age = func.row_number().over(
        partition_by=[answers.c[name] for name in _TRIAL], order_by=answers.c.created_us.desc()
    )
    of_trials = answers.c.study.is_not(None), answers.c.trial.is_not(None)
    last = select(answers, age.label("age")).where(*of_trials, *conditions, is_unrecorded).subquery()
    failed_batch = select(func.max(observations.c.batch_size)).where(
        observations.c.signature == last.c.signature,
        observations.c.outcome == "late_oom",
        *_same_trial(observations, last),
    )
    failed, fits, none_fits = failed_batch.scalar_subquery(), last.c.bound == "ceiling", last.c.max_batch == 0
    size = case((none_fits, 0), (fits, last.c.max_batch))
    device = select(environments.c.device).where(environments.c.id == last.c.environment)
    copied = (*_TRIAL, "host", "created_us", "params", "message", "signature", "name", "budget_bytes")
    told: dict[str, ColumnElement[Any]] = {
        **{name: last.c[name] for name in copied},
        "id": literal(NO_RUN),
        "first_us": last.c.created_us,
        "outcome": case(
            (failed.is_not(None), "late_oom"), (none_fits, "too_big"), (fits, "fits"), else_=OVER_LIMIT
        ),
        "device": device.scalar_subquery(),
        "asked_batch": case((fits, last.c.max_batch)),
        "batch_size": size,
        "micro_batch_size": func.coalesce(failed, size),
        "asked_bytes": case((fits | none_fits, last.c.peak_bytes)),
        "peak_bytes": case((none_fits, 0), else_=last.c.peak_bytes),
    }
    columns = [told.get(name, null()).label(name) for name in trials.c.keys()]  # noqa: SIM118
    return select(*columns, last.c.max_batch).where(last.c.age == 1)


def message_of(row: Row) -> str:
    if row["outcome"] != OVER_LIMIT or row["max_batch"] is None:
        return str(row["message"])
    unknown = "What the trial made of that was not recorded."
    return f"At most {row['max_batch']} fits. {unknown} {row['message']}".strip()


def _same_trial(left: FromClause, right: FromClause) -> list[Condition]:
    return [left.c[name] == right.c[name] for name in _TRIAL]


def _record(row: Row, run: int, checks: list[AttrDict]) -> AttrDict:
    outcome = outcome_of(row)
    # The peak of a trial that was cut short is not what its training needs.
    is_cut_short = outcome in ("late_oom", "failed")
    return AttrDict(
        provenance(row),
        run=run,
        run_id=run_id(row["id"]),
        outcome=outcome,
        message=message_of(row),
        params=json.loads(row["params"]),
        **{name: row[name] for name in _AS_STORED},
        trained_bytes=None if is_cut_short else row["trained_bytes"],
        reached_bytes=row["trained_bytes"] if is_cut_short else None,
        checks=checks,
        first_at=timestamp(row["first_us"]),
        ended_at=row["ended_us"] and timestamp(row["ended_us"], "microseconds"),
    )


def _described(connection: Connection, signatures: set[str | None]) -> dict[str | None, str]:
    """The class of each model that has not been forgotten."""
    known, found = sorted(filter(None, signatures)), {}
    for start in range(0, len(known), _SIGNATURES_AT_ONCE):
        is_asked = models.c.signature.in_(known[start : start + _SIGNATURES_AT_ONCE])
        for row in connection.execute(select(models.c.signature, models.c.model_class).where(is_asked)):
            found[row.signature] = row.model_class
    return found


def _check(stored: Row, classes: dict[str | None, str]) -> AttrDict:
    check = AttrDict({name: stored.get(name) for name in CHECK_COLUMNS})
    check["model_class"] = classes.get(check.signature)
    for name in ("began", "answered"):
        check[f"{name}_at"] = timestamp(check.pop(f"{name}_us"), "microseconds")
    return check
