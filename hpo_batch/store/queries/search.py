"""The search of the results. It finds a row by any text that the table shows for it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import Connection, and_, false, func, or_, select

from hpo_batch.errors import UsageError
from hpo_batch.store import text
from hpo_batch.store.environments import stored_environments
from hpo_batch.store.queries import filters
from hpo_batch.store.queries.filters import Condition, matches, same_model
from hpo_batch.store.schema import answers, models, parameters, results
from hpo_batch.units import GIB, KIB, MIB

_MOST_TERMS = 16
_COUNT = r"\d[\d,]{0,17}"
# What `formatting.printable` makes of a character.
_SPELLED_OUT = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
# A float is shown to four digits.
_ROUNDING = 5e-4


def searched_for(connection: Connection, search: str) -> list[Condition]:
    """A condition for each word, and for each phrase such as "at most 64"."""
    found = []
    for term in _TERM.findall(" ".join(search.split()))[:_MOST_TERMS]:
        as_words = and_(*(or_(*_word(connection, word)) for word in term.split()))
        phrases = [
            meaning(*phrase.groups())
            for pattern, meaning in _PHRASES.items()
            if (phrase := re.fullmatch(pattern, term, re.IGNORECASE))
        ]
        found.append(or_(*phrases, as_words))
    return found


def spellings(word: str) -> set[str]:
    r"""A word as it was typed, and as it is stored if it was copied from a table.

    >>> sorted(spellings(r"a\tb,"))
    ['a\tb', 'a\\tb']
    """
    word = word.removesuffix(",") or word
    return {word, _SPELLED_OUT.sub(lambda escape: escape[0].encode().decode("unicode_escape"), word)}


def _word(connection: Connection, typed: str) -> Iterator[Condition]:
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
        yield results.c.id.in_(select(parameters.c.result_id).where(_parameter(word)))
        yield _of_model(matches(described, f"*{word}*"))


def _parameter(word: str) -> Condition:
    name, sign, value = word.partition("=")
    if not sign:
        return func.lower(text.label(word)).in_(
            [func.lower(parameters.c.name), func.lower(parameters.c.value)]
        )
    found = filters.parameter_conditions({name: value})
    with suppress(ValueError):
        if not value.isdigit() and (number := text.parameter_value(float(value))[1]):
            is_near = parameters.c.number.between(*sorted(number * (1 + e) for e in (-_ROUNDING, _ROUNDING)))
            found.append(and_(parameters.c.name == text.label(name), is_near))
    return or_(*found)


def _of_model(condition: Condition) -> Condition:
    return (
        select(models.c.signature).where(same_model(models, results), condition).correlate(results).exists()
    )


def _number(written: str) -> int:
    return int(written.replace(",", ""))


def _limit(side: str, size: str | None) -> Condition:
    is_ceiling = results.c.bound == "ceiling"
    is_size = results.c.max_batch == _number(size) if size else results.c.max_batch > 0
    return and_(is_ceiling if side.lower() == "least" else ~is_ceiling, is_size)


def _late_oom(size: str | None) -> Condition:
    return results.c.late_oom_batch == _number(size) if size else results.c.late_oom_batch.is_not(None)


def _count(written: str, is_weights: str | None) -> Condition:
    has_weights = _of_model(models.c.parameter_count == _number(written))
    return has_weights if is_weights else has_weights | (results.c.max_batch == _number(written))


def _bytes(amount: str, prefix: str) -> Condition:
    unit_bytes = {"k": KIB, "m": MIB, "g": GIB}[prefix.lower()]
    low, high = (round((float(amount) + rounding) * unit_bytes) for rounding in (-0.05, 0.05))
    return results.c.peak_bytes.between(low, high) | results.c.budget_bytes.between(low, high)


def _time(day: str, minute: str | None) -> Condition:
    with suppress(ValueError, OverflowError, UsageError):
        start = datetime.fromisoformat(f"{day}{minute or ''}")
        end = start + (timedelta(minutes=1) if minute else timedelta(days=1))
        since_us, before_us = (filters.microseconds(moment, "The search") for moment in (start, end))
        return and_(results.c.created_us >= since_us, results.c.created_us < before_us)
    return false()


def _trial(number: str) -> Condition:
    return results.c.id.in_(select(answers.c.result_id).where(answers.c.trial == _number(number)))


_PHRASES: dict[str, Callable[..., Condition]] = {
    rf"at (most|least)(?: ({_COUNT}))?[!*]?": _limit,
    "none fits": lambda: and_(results.c.max_batch == 0, results.c.late_oom_batch.is_(None)),
    "kernel limit": lambda: results.c.bound == "kernel",
    rf"late OOM(?: at ({_COUNT}))?": _late_oom,
    rf"under ({_COUNT})!?": _late_oom,
    r"~?(\d{1,6}(?:\.\d)?) ?([KMG])iB": _bytes,
    r"(\d{4}-\d\d-\d\d)( \d\d:\d\d)?": _time,
    rf"trial ({_COUNT})": _trial,
    rf"({_COUNT})( weights)?": _count,
}
_ANY_PHRASE = re.sub(r"\((?!\?)", "(?:", "|".join(_PHRASES))
_TERM = re.compile(rf"(?:{_ANY_PHRASE})(?!\S)|\S+", re.IGNORECASE)
