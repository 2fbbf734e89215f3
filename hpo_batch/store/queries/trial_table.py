"""Filters, sorts and pages a study's trials by any column or hyperparameter."""

import json
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from hpo_batch import formatting
from hpo_batch.errors import UsageError, tolerating
from hpo_batch.paths import unquoted
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.paging import Cursor, Page
from hpo_batch.store.queries.search import numbers_shown_as
from hpo_batch.units import format_bytes, parse_budget

# Each reads a trial or one of its checks.
_OF_A_CHECK: dict[str, Callable[[AttrDict], Any]] = {
    "outcome": lambda one: formatting.TRIAL_OUTCOMES[one.outcome],
    "asked": lambda one: one.asked_batch,
    "got": lambda one: one.batch_size,
    "memory": lambda one: one.peak_bytes or one.asked_bytes,
    "budget": lambda one: one.budget_bytes,
    "model": lambda one: one.name or one.get("model_class"),
    "gpu": lambda one: one.device and formatting.short_device(one.device),
}
_COLUMNS = _OF_A_CHECK | {
    "trial": lambda one: one.trial,
    "state": lambda one: one.state,
    "trained": lambda one: one.trained_bytes,
    "weights": lambda one: one.parameter_count,
    "node": lambda one: one.host,
    "user": lambda one: one.user,
    "when": lambda one: formatting.local_time(one.first_at, seconds=True),
    "waited": lambda one: sum(check.waited_seconds or 0 for check in one.checks),
}
_OF_BYTES = ("memory", "budget", "trained")
# Tells a hyperparameter from a column of the same name.
PARAMETER = "params."
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_VALUE = r"""\[.*?\]+|".*?"|'.*?'|[\d.]+ [KMGT]i?B\b|\d{4}-\d\d-\d\d \d\d:[\d:]+|"""
_VALUE += "|".join([*(words for words in formatting.TRIAL_OUTCOMES.values() if " " in words), r"\S+"])
_LONGEST_KEY = 200


def parameter_names(trials: Sequence[AttrDict]) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial.params))


def matching(trials: Sequence[AttrDict], search: str) -> list[AttrDict]:
    """The trials that meet every term: a word of the row, or a comparison such as ``lr<0.01``."""
    names = parameter_names(trials)
    known = [*_COLUMNS, *names, *(PARAMETER + name for name in names)]
    any_name = "|".join(map(re.escape, sorted(filter(None, known), key=len, reverse=True)))
    terms = rf"({any_name}|[^\s<>!=]+)\s*([<>!=]?=|[<>])\s*({_VALUE})|(\S+)"
    found = list(trials)
    for name, sign, typed, word in re.findall(terms, search, re.IGNORECASE):
        if word:
            found = [trial for trial in found if word.casefold() in _in_words(trial)]
            continue
        if name.casefold() not in map(str.casefold, known):
            raise UsageError(f"Cannot filter by {name!r}. {_choices(names)}")
        meets = _comparison(name, "=" if sign in ("!=", "==") else sign, unquoted(typed))
        found = [trial for trial in found if any(map(meets, _values(trial, name))) != (sign == "!=")]
    return found


def in_order(trials: Sequence[AttrDict], sort: str, names: Sequence[str]) -> list[AttrDict]:
    """Sorted by a column or one of these hyperparameters; a minus reverses. Trials without it come last."""
    value_of = _reader(sort, names)
    return sorted(trials, key=lambda trial: _place(sort, value_of(trial), _identity(trial)))


def trial_page(
    trials: Sequence[AttrDict], sort: str, names: Sequence[str], size: int, offset: int, written: str | None
) -> Page:
    """The page at a cursor, or else at an offset. A cursor repeats no trial while the study goes on."""
    value_of, ordered = _reader(sort, names), in_order(trials, sort, names)
    start, end = offset, offset + size
    if cursor := Cursor.parse(written, str):
        value = None
        with tolerating(ValueError, RecursionError, doing="reading a cursor's value"):
            value = json.loads(str(cursor.key))
        mark = _place(sort, value, cursor.id)
        is_before = operator.lt if cursor.is_backward else operator.le
        before = sum(is_before(_place(sort, value_of(one), _identity(one)), mark) for one in ordered)
        start, end = (max(before - size, 0), before) if cursor.is_backward else (before, before + size)
    shown = ordered[start:end]
    places = [Cursor(json.dumps(_comparable(value_of(one))), _identity(one)) for one in shown]
    return Page(
        shown,
        next=places[-1] if shown and end < len(ordered) else None,
        previous=replace(places[0], is_backward=True) if shown and start else None,
    )


def _reader(sort: str, names: Sequence[str]) -> Callable[[AttrDict], Any]:
    key = sort.removeprefix("-")
    if key in _COLUMNS:
        return _COLUMNS[key]
    if (name := key.removeprefix(PARAMETER)) not in names:
        raise UsageError(f"Cannot sort by {sort!r}. {_choices(names)} A minus reverses.")
    return lambda trial: trial.params.get(name)


def _choices(names: Sequence[str]) -> str:
    return f"Choose from {', '.join([*names, *_COLUMNS])}."


def _identity(trial: AttrDict) -> str:
    return f"{trial.run:09} {trial.trial:019} {trial.user}"


def _comparable(value: Any) -> float | str | None:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    return str(value).casefold()[:_LONGEST_KEY]


def _place(sort: str, value: Any, identity: str) -> tuple[Any, ...]:
    """Numbers come before text, and ties go by the trials' numbers."""
    sign, value = -1 if sort.startswith("-") else 1, _comparable(value)
    if isinstance(value, str):
        return 1, [*(sign * ord(char) for char in value), -sign], identity
    return (2, 0, identity) if value is None else (0, sign * value, identity)


def _values(trial: AttrDict, typed: str) -> Iterator[Any]:
    name = typed.casefold()
    for own, value in trial.params.items():
        if own.casefold() == name.removeprefix(PARAMETER):
            yield "None" if value is None else value
    if name in _COLUMNS:
        yield from map(_COLUMNS[name], [trial, *trial.checks] if name in _OF_A_CHECK else [trial])


def _comparison(name: str, sign: str, typed: str) -> Callable[[Any], bool]:
    """A figure equals what the table writes for it. Text is compared whole, and ``*`` stands for any."""
    name, ends = name.casefold(), numbers_shown_as(typed)
    size = parse_budget(typed, name).bytes_of(0) if name in _OF_BYTES and not ends else None
    text = (formatting.TRIAL_OUTCOMES.get(typed, typed) if name == "outcome" else typed).casefold()
    pattern = re.sub(r"[?\[]", r"[\g<0>]", text) + ("*" if name == "when" else "")

    def meets(value: Any) -> bool:
        if value is None:
            return False
        if isinstance(value, bool) or not isinstance(value, int | float):
            written = str(value).casefold()
            if sign == "=":
                return fnmatchcase(written, pattern)
            return not ends and _COMPARISONS[sign](written, text)
        if size is not None:
            return (
                format_bytes(value) == format_bytes(size) if sign == "=" else _COMPARISONS[sign](value, size)
            )
        if ends is None:
            return False
        return ends[0] <= value <= ends[1] if sign == "=" else _COMPARISONS[sign](value, float(typed))

    return meets


def _in_words(trial: AttrDict) -> str:
    cells = [read(one) for one in (trial, *trial.checks) for read in _OF_A_CHECK.values()]
    cells += [
        trial.state,
        trial.host,
        trial.user,
        trial.error,
        trial.message,
        *formatting.pairs(trial.params),
    ]
    return " ".join(cell for cell in cells if isinstance(cell, str)).casefold()
