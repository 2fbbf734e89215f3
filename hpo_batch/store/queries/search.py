"""The search of the results. It finds a row by any text that the table shows for it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import Column, Connection, Table, and_, false, func, or_, select

from hpo_batch.errors import UsageError
from hpo_batch.paths import unquoted
from hpo_batch.store import text
from hpo_batch.store.environments import stored_environments
from hpo_batch.store.queries import filters
from hpo_batch.store.queries.filters import Condition, Provenance, matches
from hpo_batch.store.queries.late_ooms import ran_out_of_memory
from hpo_batch.store.schema import answers, models, parameters, results
from hpo_batch.units import GIB, KIB, MIB

_MOST_TERMS = 16
_COUNT = r"\d[\d,]{0,17}"
# What `formatting.printable` makes of a character.
_SPELLED_OUT = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
_OOM = rf"(?:late OOMs?|OOMs?(?: in training)?)(?: at ({_COUNT})(?:(?<=,) {_COUNT})*)?"
# What NAME=VALUE means if no hyperparameter has that name.
_FIELDS = {name: answers.c[name] for name in ("name", "study", "host", "version")}
_FIELDS |= {"model": answers.c.name, "node": answers.c.host, "user": answers.c.username}
_FIELDS |= {"optimizer": models.c.optimizer}
# A float is shown to four digits.
_ROUNDING = 5e-4


def searched_for(connection: Connection, search: str, asked: Provenance) -> list[Condition]:
    """A condition for each word, for each NAME=VALUE, and for each phrase such as "at most 64".

    Args:
        asked: What the answers meet whose figures and times the rows may show in place of their own.
    """
    search = re.sub(r"(?<=\w) ?= ?(?=\S)", "=", " ".join(search.split()))
    if not search:
        return []
    of_answer = asked.conditions(answers)
    its_answer = (
        select(answers.c.id).where(answers.c.result_id == results.c.id, *of_answer).correlate(results)
    )
    names, found = _distinct(connection, parameters.c.name), []
    writers = {column: _distinct(connection, column) for column in (answers.c.host, answers.c.username)}
    for term in list(_TERM.finditer(search))[:_MOST_TERMS]:
        meanings = [and_(*(or_(*_word(connection, word, names, writers)) for word in term[0].split()))]
        if "=" in term[0]:
            meanings += _pair(connection, search[: term.start()], search[term.start() :], names)
        if oom := re.fullmatch(_OOM, term[0], re.IGNORECASE):
            meanings.append(ran_out_of_memory(connection, asked, _number(oom[1] or "0")))
        for pattern, meaning in _PHRASES.items():
            if phrase := re.fullmatch(pattern, term[0], re.IGNORECASE):
                meanings.append(meaning(results, *phrase.groups()))
                if of_answer:
                    meanings.append(its_answer.where(meaning(answers, *phrase.groups())).exists())
        found.append(or_(*meanings))
    return found


def spellings(word: str) -> set[str]:
    r"""A word as it was typed, and as it is stored if it was copied from a table.

    >>> sorted(spellings(r"a\tb,"))
    ['a\tb', 'a\\tb']
    """
    word = word.removesuffix(",") or word
    return {word, _SPELLED_OUT.sub(lambda escape: escape[0].encode().decode("unicode_escape"), word)}


def _word(
    connection: Connection, typed: str, names: Sequence[str], writers: Mapping[Column[str], Sequence[str]]
) -> Iterator[Condition]:
    described = "(" + models.c.model_class + ")"
    if not typed.isdigit():  # or it is found in every "float32"
        described += " " + models.c.optimizer + " " + func.coalesce(models.c.autocast, "")
        described += " " + models.c.sample_shapes
    for word in spellings(typed) | {typed.replace("=", " = ")}:
        on_gpu = [
            row["id"]
            for row in stored_environments(connection)
            if word.casefold() in f"{row['device']} {row['kind']}".casefold()
            or filters.names_gpu(word, row["device"])
        ]
        yield matches(results.c.name, f"*{word}*")
        yield filters.starts_with(results.c.signature, word)
        yield results.c.environment.in_(on_gpu)
        yield _of_answers(matches(answers.c.study, f"*{word}*"))
        yield _of_model(matches(described, f"*{word}*"))
        # The whole name, or "node-1" would find node-10. A node's may go without its domain.
        for column, known in writers.items():
            if meant := [
                one for one in known if word.casefold() in (one.casefold(), one.casefold().split(".")[0])
            ]:
                yield _of_answers(column.in_(meant))
        named = [one for one in names if word.casefold() in (one.casefold(), *one.casefold().split())]
        yield _of_parameters(parameters.c.name.in_(named))
        yield from _value(names, [word], as_part=True)


def _pair(connection: Connection, before: str, rest: str, names: Sequence[str]) -> Iterator[Condition]:
    """Conditions for the NAME=VALUE that ``rest`` starts with. Names and values may hold spaces."""
    name, _, after = rest.partition("=")
    typed = {f" {spelling}".casefold() for spelling in spellings(f"{before}{name}")}
    named = [one for one in names if any(words.endswith(f" {one.casefold()}") for words in typed)]
    words = after.split(" ")[:_MOST_TERMS]
    lengths = range(1, len(words) + 1)
    values = {value for length in lengths for value in spellings(" ".join(words[:length]))}
    values |= {unquoted(value) for value in values}
    if named:
        yield from _value(named, sorted(values), as_part=False)
    elif (column := _FIELDS.get(name.casefold())) is not None:
        is_meant = or_(*(matches(column, value, in_any_case=True) for value in sorted(values)))
        yield _of_model(is_meant) if column.table is models else _of_answers(is_meant)
    elif name.casefold() in ("gpu", "device"):
        yield results.c.environment.in_(filters.environments_of(connection, words[0]))


def _value(names: Sequence[str], values: Sequence[str], *, as_part: bool) -> Iterator[Condition]:
    """Conditions that one of these parameters has one of these values. An index serves each."""
    is_named = parameters.c.name.in_(names)
    yield _of_parameters(is_named, parameters.c.value.in_([text.label(value) for value in values]))
    patterns = ["null" if value == "None" else value for value in values]
    patterns += [] if as_part else [f"<class '*.{value}'>" for value in values]  # how a class is stored
    is_written = [
        matches(parameters.c.value, f"*{one}*" if as_part else one, in_any_case=True) for one in patterns
    ]
    yield _of_parameters(is_named, parameters.c.number.is_(None), or_(*is_written))
    for value in values:
        if ends := numbers_shown_as(value):
            yield _of_parameters(is_named, parameters.c.number.between(*ends))


def numbers_shown_as(typed: str) -> tuple[float, float] | None:
    """The least and the greatest number that a table would write so, if it is a number."""
    with suppress(ValueError):
        if (number := text.parameter_value(float(typed))[1]) is not None:
            error = 0 if typed.removeprefix("-").isdigit() else abs(number) * _ROUNDING
            return number - error, number + error
    return None


def _distinct(connection: Connection, column: Column[str]) -> list[str]:
    """By a step through the index for each. ``DISTINCT`` would read a row for each trial."""
    first, found = select(func.min(column)), []
    value = connection.scalar(first)
    while value is not None:
        found.append(value)
        value = connection.scalar(first.where(column > value))
    return found


def _of_answers(condition: Condition) -> Condition:
    return results.c.id.in_(select(answers.c.result_id).where(condition))


def _of_parameters(*conditions: Condition) -> Condition:
    return results.c.id.in_(select(parameters.c.result_id).where(*conditions))


def _of_model(condition: Condition) -> Condition:
    return results.c.signature.in_(select(models.c.signature).where(condition))


def _number(written: str) -> int:
    return int(written.replace(",", ""))


def _limit(shown: Table, side: str, size: str | None) -> Condition:
    is_ceiling = shown.c.bound == "ceiling"
    is_size = shown.c.max_batch == _number(size) if size else shown.c.max_batch > 0
    return and_(is_ceiling if side.lower() == "least" else ~is_ceiling, is_size)


def _count(shown: Table, written: str, is_weights: str | None) -> Condition:
    has_weights = _of_model(models.c.parameter_count == _number(written))
    return has_weights if is_weights else has_weights | (shown.c.max_batch == _number(written))


def _bytes(shown: Table, amount: str, prefix: str) -> Condition:
    unit_bytes = {"k": KIB, "m": MIB, "g": GIB}[prefix.lower()]
    low, high = (round((float(amount) + rounding) * unit_bytes) for rounding in (-0.05, 0.05))
    return shown.c.peak_bytes.between(low, high) | shown.c.budget_bytes.between(low, high)


def _time(shown: Table, day: str, minute: str | None) -> Condition:
    with suppress(ValueError, OverflowError, UsageError):
        start = datetime.fromisoformat(f"{day}{minute or ''}")
        end = start + (timedelta(minutes=1) if minute else timedelta(days=1))
        since_us, before_us = (filters.microseconds(moment, "The search") for moment in (start, end))
        return and_(shown.c.created_us >= since_us, shown.c.created_us < before_us)
    return false()


def _trial(_shown: Table, number: str) -> Condition:
    return _of_answers(answers.c.trial == _number(number))


def _version(_shown: Table, version: str) -> Condition:
    return _of_answers(matches(answers.c.version, version))


_PHRASES: dict[str, Callable[..., Condition]] = {
    rf"at (most|least)(?: ({_COUNT}))?[!*]?": _limit,
    "none fits": lambda shown: and_(shown.c.max_batch == 0, results.c.late_oom_batch.is_(None)),
    "kernel limit": lambda shown: shown.c.bound == "kernel",
    rf"under ({_COUNT})!?": lambda _shown, size: results.c.late_oom_batch == _number(size),
    r"~?(\d{1,6}(?:\.\d)?) ?([KMG])iB": _bytes,
    r"(\d{4}-\d\d-\d\d)( \d\d:\d\d)?": _time,
    r"version (\d\S*)": _version,
    rf"trial ({_COUNT})": _trial,
    rf"({_COUNT})( weights)?": _count,
}
_ANY_PHRASE = re.sub(r"\((?!\?)", "(?:", "|".join([_OOM, *_PHRASES]))
_TERM = re.compile(rf"(?:{_ANY_PHRASE})(?!\S)|\S+", re.IGNORECASE)
