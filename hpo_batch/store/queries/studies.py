"""The list of studies. A name has a row for each user's last run of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, literal, select

from hpo_batch.formatting import printable
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition
from hpo_batch.store.queries.paging import FIRST_US, Cursor, Page, page_of
from hpo_batch.store.queries.records import run_id, timestamp
from hpo_batch.store.queries.stored_trials import run_id_of, stored_trials
from hpo_batch.store.queries.trials import OUTCOMES, all_trials, outcome_of, runs_of
from hpo_batch.store.rows import Row
from hpo_batch.store.schema import NO_RUN, answers

_COUNTED = ("study", "id", "trial", "outcome", "state", "username", "first_us", "created_us")


@dataclass
class _NamedStudy:
    """A study's name as one user has used it, or as several users have who share its last run."""

    study: str
    users: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    last_us: int = 0
    last_run: tuple[int, str] = (0, "")  # its time and its id


def studies(connection: Connection, search: str = "", *, cursor: str | None = None, size: int) -> Page:
    """The studies with each word in their name, users or nodes.

    One of exactly that name comes first, and then the one with the newest trial. Later pages keep the order
    that the first one had.
    """
    after = Cursor.parse(cursor, int)
    entries = _entries(connection, after.as_of_us if after else FIRST_US)
    as_of_us = after.as_of_us if after else max((entry.last_us for entry in entries), default=0)
    typed = search.strip().casefold()

    def place(entry: _NamedStudy) -> tuple[int, str]:
        is_exact = typed in (entry.study.casefold(), printable(entry.study).casefold())
        return entry.last_us + FIRST_US * is_exact, f"{entry.study} {min(entry.users)}"

    page = page_of([entry for entry in entries if _has_words(entry, typed)], place, cursor, size)
    names, by_study = {entry.study for entry in page.records}, defaultdict(list)
    rows = all_trials(connection, lambda table: [table.c.study.in_(names)])
    for row in connection.execute(select(*(rows.c[name] for name in _COUNTED))).mappings():
        by_study[row["study"]].append(dict(row))
    runs = {study: runs_of(its_rows) for study, its_rows in by_study.items()}
    summaries = filter(None, (_summary(runs.get(entry.study, []), entry.users) for entry in page.records))
    records = list({(one.study, one.run): one for one in summaries}.values())
    return Page(records, page.next and replace(page.next, as_of_us=as_of_us))


def studies_that_met(
    connection: Connection, key: ColumnElement[Any], *conditions: Condition
) -> dict[object, list[AttrDict]]:
    """For each value of ``key``, the studies of the matching answers: each user's last, the latest first."""
    whose = answers.c.study, answers.c.username
    age = func.row_number().over(partition_by=[key, *whose], order_by=answers.c.created_us.desc())
    columns = (*whose, answers.c.trial, answers.c.version, answers.c.created_us)
    query = select(key.label("met"), *columns, age.label("age"))
    met = query.where(answers.c.study.is_not(None), *conditions).subquery()
    latest = select(met, run_id_of(connection, met).label("run_id")).where(met.c.age == 1)
    found: dict[object, dict[object, AttrDict]] = defaultdict(dict)
    for row in connection.execute(latest.order_by(met.c.created_us.desc())):
        study = AttrDict(study=row.study, user=row.username, run_id=run_id(row.run_id))
        found[row.met].setdefault((study.study, study.run_id or study.user), study)
    return defaultdict(list, {value: list(its.values()) for value, its in found.items()})


def studies_of(connection: Connection, signatures: Iterable[str]) -> list[AttrDict]:
    """The same for one model, whichever of its signatures they met."""
    met = studies_that_met(connection, answers.c.signature, answers.c.signature.in_(signatures))
    return list({(one.study, one.run_id or one.user): one for its in met.values() for one in its}.values())


def _entries(connection: Connection, as_of_us: int) -> list[_NamedStudy]:
    """The studies as they stood at a time. Only times that a later write leaves alone decide that."""
    by_user: dict[tuple[str, str], _NamedStudy] = {}
    trials = stored_trials(connection)
    for table, time, ids in ((answers, answers.c.created_us, []), (trials, trials.c.first_us, [trials.c.id])):
        whose = [table.c.study, table.c.username, table.c.host, *ids]
        query = select(func.max(time), *whose, *([] if ids else [literal(NO_RUN)])).group_by(*whose)
        query = query.where(table.c.trial.is_not(None), table.c.study.is_not(None), time <= as_of_us)
        for last_us, study, user, host, run in connection.execute(query):
            entry = by_user.setdefault((study, user), _NamedStudy(study, {user}))
            entry.hosts.add(host)
            entry.last_us = max(entry.last_us, last_us)
            if run_id(run):
                entry.last_run = max(entry.last_run, (last_us, run))
    by_run: dict[object, _NamedStudy] = {}
    for (study, user), entry in by_user.items():
        shared = by_run.setdefault((study, entry.last_run[1] or (user,)), entry)
        shared.users |= entry.users
        shared.hosts |= entry.hosts
        shared.last_us = max(shared.last_us, entry.last_us)
    return list(by_run.values())


def _has_words(entry: _NamedStudy, typed: str) -> bool:
    line = " ".join([entry.study, *entry.users])
    hosts = {name.casefold() for host in entry.hosts for name in (host, host.partition(".")[0])}
    words = (word.removesuffix(",") for word in typed.split())
    return all(word in hosts or word in f"{line} {printable(line)}".casefold() for word in words)


def _summary(runs: Iterable[Sequence[Row]], users: set[str]) -> AttrDict | None:
    """The last of the runs that any of these users has a trial in."""
    numbered = enumerate(runs, start=1)
    theirs = [(number, run) for number, run in numbered if any(row["username"] in users for row in run)]
    if not theirs:
        return None
    number, run = theirs[-1]
    counts = Counter(map(outcome_of, run))
    return AttrDict(
        study=run[0]["study"],
        run=number,
        run_id=run_id(run[0]["id"]),
        runs=len(theirs),
        trials=len(run),
        outcomes=AttrDict({outcome: counts[outcome] for outcome in OUTCOMES}),
        users=sorted({row["username"] for row in run}),
        first_at=timestamp(min(row["first_us"] for row in run)),
        last_at=timestamp(max(row["created_us"] for row in run)),
    )
