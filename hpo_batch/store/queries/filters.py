"""SQL conditions for filters as people type them. Values are always bound, never pasted."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, and_, func, or_, select

from hpo_batch.errors import UsageError
from hpo_batch.memory.gpus import with_its_memory, with_memory_in_gb
from hpo_batch.store import text
from hpo_batch.store.schema import environments, observations, parameters, results

Condition = ColumnElement[bool]
Moment = datetime | date | timedelta | str

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_AGE = re.compile(r"(\d+(?:\.\d+)?)\s*(s|sec|second|min|minute|h|hour|d|day|w|week|month|y|year)s?(?: ago)?")
_SECONDS = {"s": 1, "mi": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "mo": 30 * 86400, "y": 365 * 86400}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Who wrote a row, and when. ``since_us`` is inclusive and ``before_us`` exclusive."""

    study: str | None = None
    host: str | None = None
    user: str | None = None
    version: str | None = None
    since_us: int | None = None
    before_us: int | None = None

    @classmethod
    def between(cls, since: Moment | None, until: Moment | None, **labels: Any) -> "Provenance":
        before_us = microseconds(until, "until", inclusive=True)
        return cls(since_us=microseconds(since, "since"), before_us=before_us, **labels)

    def conditions(self, table: FromClause) -> list[Condition]:
        labels = {"study": self.study, "host": self.host, "username": self.user, "version": self.version}
        found = [matches(table.c[column], value) for column, value in labels.items() if value is not None]
        if self.since_us is not None:
            found.append(table.c.created_us >= self.since_us)
        if self.before_us is not None:
            found.append(table.c.created_us < self.before_us)
        return found


def same_model(left: FromClause, right: FromClause) -> Condition:
    return and_(left.c.signature == right.c.signature, left.c.environment == right.c.environment)


def has_late_oom(*conditions: Condition) -> Condition:
    """A condition on ``results``: a step with its signature ran out of memory in training."""
    is_its = observations.c.signature == results.c.signature, observations.c.outcome == "late_oom"
    return select(observations.c.id).where(*is_its, *conditions).correlate(results).exists()


def matches(column: ColumnElement[Any], pattern: object, *, in_any_case: bool = False) -> Condition:
    """Equality, unless the pattern holds a ``*``, which stands for any text. Then case is ignored."""
    label = text.label(pattern)
    if "*" not in label and not in_any_case:
        return column == label
    if not label.isascii():  # under our collations, SQL's `lower` knows only ASCII
        parts = ("".join(map(_in_any_case, part)) for part in re.split(r"\*+", label))
        return column.regexp_match(f"(?s)^{'.*'.join(parts)}$")
    escaped = re.sub(r"[/%_]", r"/\g<0>", label).replace("*", "%")
    return func.lower(column).like(func.lower(escaped), escape="/")


def _in_any_case(char: str) -> str:
    cases = {char, char.lower(), char.upper(), char.casefold(), char.upper().lower()}
    return f"(?:{'|'.join(map(re.escape, sorted(cases)))})"


def starts_with(column: ColumnElement[Any], prefix: str) -> Condition:
    """A test for a prefix, written as a range, which every database reads from an index."""
    prefix = text.label(prefix).strip()
    return or_(*(and_(column >= start, column < f"{start}~") for start in {prefix, prefix.lower()}))


def _has_parameter(name: str, value: object) -> Condition:
    """A condition on ``parameters``. A typed ``"1e-3"`` finds the number 0.001, and ``"True"`` the flag."""
    written, number = text.parameter_value(value)
    forms = {written}
    if isinstance(value, str):
        forms.add({"True": "true", "False": "false", "None": "null"}.get(value, written))
        with suppress(ValueError):
            number = text.parameter_value(float(value))[1]
    is_named = parameters.c.name == text.label(name)
    by_text = and_(is_named, parameters.c.value.in_(sorted(forms)))
    return by_text if number is None else or_(by_text, and_(is_named, parameters.c.number == number))


def parameter_conditions(params: Mapping[str, object]) -> list[Condition]:
    if not isinstance(params, Mapping):
        raise UsageError(f'params must map names to values, as in {{"width": 256}}, not {params!r}.')
    try:
        return [_has_parameter(name, value) for name, value in params.items()]
    except TypeError as error:
        raise UsageError(f"params must hold numbers, strings, flags or None: {error}.") from None


def names_gpu(wanted: str, device: str) -> bool:
    """Whether each wanted word is one of the device's, or a run of them.

    >>> names_gpu("a100-40gb", "NVIDIA A100-SXM4-40GB"), names_gpu("A10", "NVIDIA A100-SXM4-40GB")
    (True, False)
    """
    words, asked = _words(with_its_memory(with_memory_in_gb(device))), _words(with_memory_in_gb(wanted))
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    return wanted == device or (bool(asked) and runs.issuperset(asked))


def environments_of(connection: Connection, gpu: str) -> list[str]:
    """The keys of the environments with this GPU. "cpu" and "cuda" take every one of their kind."""
    rows = connection.execute(select(environments.c.id, environments.c.kind, environments.c.device))
    return [row.id for row in rows if names_gpu(str(gpu), row.device) or str(gpu).lower() == row.kind]


def microseconds(moment: Moment | None, argument: str, *, inclusive: bool = False) -> int | None:
    """A date, a time or an age such as ``"30d"``. Without a zone it is local time.

    With ``inclusive``, the first instant after it: the next day for a date, else the next second.
    """
    if moment is None:
        return None
    try:
        value = _parse_moment(moment.strip()) if isinstance(moment, str) else moment
        if isinstance(value, timedelta):
            value = datetime.now(UTC) - abs(value)
        elif isinstance(value, datetime):
            value += timedelta(seconds=1 if inclusive and not value.microsecond else 0)
        else:
            value = datetime.combine(value + timedelta(days=1 if inclusive else 0), time())
        return (value.astimezone() - EPOCH) // timedelta(microseconds=1)
    except (OSError, OverflowError, TypeError, ValueError):
        raise UsageError(
            f"{argument}={moment!r} is not a date or an age. "
            'Write it as "2025-03-31", "2025-03-31 18:00", "12h", "30d" or "2 weeks".'
        ) from None


def _parse_moment(written: str) -> datetime | date | timedelta:
    if age := _AGE.fullmatch(written.lower()):
        unit = age[2][:2] if age[2].startswith("m") else age[2][0]
        return timedelta(seconds=float(age[1]) * _SECONDS[unit])
    with suppress(ValueError):
        return date.fromisoformat(written)
    return datetime.fromisoformat(written)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def split_params(pairs: Sequence[str] | None) -> dict[str, str]:
    params: dict[str, str] = {}
    for pair in pairs or ():
        name, sign, value = pair.partition("=")
        if not sign or not name.strip():
            raise UsageError(f"The parameter {pair!r} is not NAME=VALUE. Write it as width=256.")
        if params.setdefault(name.strip(), value.strip()) != value.strip():
            raise UsageError(f"The parameter {name.strip()!r} has two values. Give it one.")
    return params
