"""The search of the results. It finds a row by any text that the table shows for it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import Connection, Table, and_, false, func, or_, select

from hpo_batch.errors import UsageError
from hpo_batch.store import text
from hpo_batch.store.environments import stored_environments
from hpo_batch.store.queries import filters
from hpo_batch.store.queries.filters import Condition, matches
from hpo_batch.store.schema import answers, models, parameters, results
from hpo_batch.units import GIB, KIB, MIB

_MOST_TERMS = 16
_COUNT = r"\d[\d,]{0,17}"
# What `formatting.printable` makes of a character.
_SPELLED_OUT = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
# A float is shown to four digits.
_ROUNDING = 5e-4


def searched_for(connection: Connection, search: str, of_answer: Sequence[Condition]) -> list[Condition]:
    """A condition for each word, and for each phrase such as "at most 64".

    Args:
        of_answer: What the answers meet whose figures and times the rows may show in place of their own.
    """
    its_answer = (
        select(answers.c.id).where(answers.c.result_id == results.c.id, *of_answer).correlate(results)
    )
    terms, found = _TERM.findall(" ".join(search.split()))[:_MOST_TERMS], []
    names = list(_parameter_names(connection)) if terms else []
    for term in terms:
        meanings = [and_(*(or_(*_word(connection, word, names)) for word in term.split()))]
        for pattern, meaning in _PHRASES.items():
            if phrase := re.fullmatch(pattern, term, re.IGNORECASE):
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


def _word(connection: Connection, typed: str, names: Sequence[str]) -> Iterator[Condition]:
    described = "(" + models.c.model_class + ")"
    if not typed.isdigit():  # or it is found in every "float32"
        described += " " + models.c.optimizer + " " + func.coalesce(models.c.autocast, "")
        described += " " + models.c.sample_shapes
    for word in spellings(typed):
        on_gpu = [
            row["id"]
            for row in stored_environments(connection)
            if word.casefold() in f"{row['device']} {row['kind']}".casefold()
            or filters.names_gpu(word, row["device"])
        ]
        yield matches(results.c.name, f"*{word}*")
        yield filters.starts_with(results.c.signature, word)
        yield results.c.environment.in_(on_gpu)
        yield results.c.id.in_(select(answers.c.result_id).where(matches(answers.c.study, f"*{word}*")))
        for condition in _parameter(word, names):
            yield results.c.id.in_(select(parameters.c.result_id).where(condition))
        yield _of_model(matches(described, f"*{word}*"))


def _parameter_names(connection: Connection) -> Iterator[str]:
    """By a step through the index for each. ``DISTINCT`` would read a row for each trial."""
    first = select(func.min(parameters.c.name))
    name = connection.scalar(first)
    while name is not None:
        yield name
        name = connection.scalar(first.where(parameters.c.name > name))


def _parameter(word: str, names: Sequence[str]) -> Iterator[Condition]:
    """Conditions on ``parameters`` for a name, a value or NAME=VALUE. An index serves each."""
    name, sign, value = word.partition("=")
    named = [one for one in names if one.casefold() == name.casefold()]
    if not sign:
        yield parameters.c.name.in_(named)
        named, value = list(names), word
    is_named = parameters.c.name.in_(named)
    yield and_(is_named, parameters.c.value == text.label(value))
    is_written = matches(parameters.c.value, f"*{'null' if value == 'None' else value}*")
    yield and_(is_named, parameters.c.number.is_(None), is_written)
    with suppress(ValueError):
        if (number := text.parameter_value(float(value))[1]) is not None:
            rounding = 0 if value.isdigit() else _ROUNDING
            low, high = sorted(number * (1 + error) for error in (-rounding, rounding))
            yield and_(is_named, parameters.c.number.between(low, high))


def _of_model(condition: Condition) -> Condition:
    return results.c.signature.in_(select(models.c.signature).where(condition))


def _number(written: str) -> int:
    return int(written.replace(",", ""))


def _limit(shown: Table, side: str, size: str | None) -> Condition:
    is_ceiling = shown.c.bound == "ceiling"
    is_size = shown.c.max_batch == _number(size) if size else shown.c.max_batch > 0
    return and_(is_ceiling if side.lower() == "least" else ~is_ceiling, is_size)


def _late_oom(_shown: Table, size: str | None) -> Condition:
    return results.c.late_oom_batch == _number(size) if size else results.c.late_oom_batch.is_not(None)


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
    return results.c.id.in_(select(answers.c.result_id).where(answers.c.trial == _number(number)))


def _version(_shown: Table, version: str) -> Condition:
    return results.c.id.in_(select(answers.c.result_id).where(matches(answers.c.version, version)))


_PHRASES: dict[str, Callable[..., Condition]] = {
    rf"at (most|least)(?: ({_COUNT}))?[!*]?": _limit,
    "none fits": lambda shown: and_(shown.c.max_batch == 0, results.c.late_oom_batch.is_(None)),
    "kernel limit": lambda shown: shown.c.bound == "kernel",
    rf"late OOM(?: at ({_COUNT}))?": _late_oom,
    rf"under ({_COUNT})!?": _late_oom,
    r"~?(\d{1,6}(?:\.\d)?) ?([KMG])iB": _bytes,
    r"(\d{4}-\d\d-\d\d)( \d\d:\d\d)?": _time,
    r"version (\d\S*)": _version,
    rf"trial ({_COUNT})": _trial,
    rf"({_COUNT})( weights)?": _count,
}
_ANY_PHRASE = re.sub(r"\((?!\?)", "(?:", "|".join(_PHRASES))
_TERM = re.compile(rf"(?:{_ANY_PHRASE})(?!\S)|\S+", re.IGNORECASE)
