"""The export format: one row of one table to a line, each a JSON object that stands by itself."""

import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import IO, Any, get_args

from sqlalchemy import Column

from hpo_batch.errors import StoreError
from hpo_batch.records import Bound, DeviceKind, Mode, Outcome, TrialOutcome
from hpo_batch.store import curve_format, schema, text
from hpo_batch.store.exchange import TrialState
from hpo_batch.store.rows import todays_trial
from hpo_batch.store.upsert import DATA_TABLES
from hpo_batch.units import MIB, format_bytes

# Many times the curve of a large model, which is the longest row there is.
LONGEST_LINE = 32 * MIB
TABLES = {table.name.removeprefix(schema.PREFIX): table for table in (*DATA_TABLES, schema.trials)}
# Each table has its own, so a release reads a later one's export as long as it knows all that is in it.
FORMATS = dict.fromkeys(TABLES, (1,)) | {"trials": (2, 3)}

# Parsed, each takes some thirty times its length. A curve has one for each distinct size of tensor.
_MOST_BRACKETS = 1_000_000
_BRACKETS = ("[", "{", r"\u005b", r"\u005B", r"\u007b", r"\u007B")  # some fields hold JSON in a string
_CHOICES = {"kind": DeviceKind, "mode": Mode, "outcome": Outcome, "bound": Bound, "state": TrialState}
_JSON_COLUMNS: dict[str, type] = {"settings": dict, "params": dict, "attempts": list, "checks": list}
_LATEST_US = 253_370_764_800 * 10**6  # the year 9999


def bad_line(source: str, number: int, reason: object) -> StoreError:
    return StoreError(f"{source}, line {number}: {reason}. Nothing was imported.")


def write_line(table_name: str, row: Mapping[Any, Any]) -> str:
    """A row as a line. It is all ASCII, so that no editor's choice of encoding changes a name."""
    return (
        json.dumps({"format": FORMATS[table_name][-1], "table": table_name, **row}, separators=(",", ":"))
        + "\n"
    )


def read_lines(stream: IO[str], source: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Each line's number, table and checked row. Raises ``StoreError`` at the first fault."""
    for number in count(1):
        try:
            line = stream.readline(LONGEST_LINE + 1)
            if not line:
                return
            if len(line) > LONGEST_LINE:
                raise ValueError(f"it is too long; the most is {format_bytes(LONGEST_LINE)}")
            if sum(map(line.count, _BRACKETS)) > _MOST_BRACKETS:
                raise ValueError(f"it holds more than {_MOST_BRACKETS:,} arrays and objects")
            if not line.isspace():
                yield number, *_read_line(line)
        except RecursionError:
            raise bad_line(source, number, "it is nested too deeply") from None
        except MemoryError:
            raise bad_line(source, number, "there is too little memory to read it") from None
        except ValueError as error:
            raise bad_line(source, number, error) from None


def _read_line(line: str) -> tuple[str, dict[str, Any]]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Each line must be one whole object, as `hpo-batch export` writes it"
        ) from None
    if not isinstance(row, dict) or "format" not in row or "table" not in row:
        raise ValueError('it is no object with a "format" and a "table", as `hpo-batch export` writes them')
    name = row.pop("table")
    if (found := row.pop("format")) not in (known := FORMATS.get(str(name), (1,))):
        fix = ". Upgrade hpo-batch" if isinstance(found, int) and found > known[-1] else ""
        raise ValueError(f"its format is {_brief(found)}, and this release reads the number {known[-1]}{fix}")
    if not isinstance(name, str) or name not in TABLES:
        raise ValueError(f"its table {_brief(name)} is none of {', '.join(TABLES)}")
    checked = _checked_row(name, row, dict(TABLES[name].c.items()))
    return name, todays_trial(checked) if name == "trials" else checked


def _checked_row(name: str, row: dict[str, Any], columns: Mapping[str, Column[Any]]) -> dict[str, Any]:
    if unknown := row.keys() - columns.keys():
        raise ValueError(f"{name} have no field {_brief(min(unknown))}")
    checked = {}
    for field, column in columns.items():
        try:
            checked[field] = _checked(column, row.get(field))
        except ValueError as error:
            fault = f"is {_brief(row[field])}, but {error}" if field in row else "is missing"
            raise ValueError(f'"{field}" {fault}') from None
    return checked


def _checked(column: Column[Any], value: Any) -> Any:
    """A value as the column holds it. The ``ValueError`` says what it must be."""
    kind = column.type.python_type
    if value is None and column.nullable:
        return None
    if kind is str:
        return _string(column, value)
    if kind is bool:
        if type(value) is not bool:
            raise ValueError("must be true or false")
        return value
    least = -text.LARGEST_INT if column.name == "trial" else int(column is schema.observations.c.batch_size)
    greatest = _LATEST_US if column.name.endswith("_us") else text.LARGEST_INT
    if type(value) not in (int, float) or not least <= value <= greatest or (kind is int and value % 1):
        raise ValueError(f"must be a {'whole ' if kind is int else ''}number from {least} to {greatest}")
    return kind(value)


def _string(column: Column[Any], value: Any) -> str:
    name, length = column.name, getattr(column.type, "length", None) or text.TEXT_LENGTH
    choices = get_args(_CHOICES.get(name))
    if column is schema.trials.c.outcome or column is schema.CHECK_COLUMNS["outcome"]:
        choices = (*get_args(TrialOutcome), schema.OVER_LIMIT)
    if choices and value not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}")
    if not isinstance(value, str):
        raise ValueError("must be a string")
    if name == "curve" or name in _JSON_COLUMNS:
        length = LONGEST_LINE
    if value != text.text(value, length):
        raise ValueError("is too long, holds a NUL or is not valid UTF-8")
    if not value and name in ("id", "result_id", "signature", "environment"):
        raise ValueError("must not be empty")
    if name == "curve":
        try:
            curve_format.from_json(value)
        except ValueError as error:
            raise ValueError(f"is {str(error)[:200]}") from None
    elif name in _JSON_COLUMNS:
        _check_document(value, _JSON_COLUMNS[name])
    for check in json.loads(value) if name == "checks" else ():
        try:
            _checked_row("checks", check if isinstance(check, dict) else {}, schema.CHECK_COLUMNS)
        except ValueError as error:
            raise ValueError(f"in one of them {error}") from None
    return value


def _check_document(value: str, kind: type) -> None:
    try:
        document = json.loads(value)
        json.dumps(document, allow_nan=False, ensure_ascii=False).encode()  # no NaN, no lone surrogate
    except ValueError:
        document = None
    if not isinstance(document, kind):
        raise ValueError(f"must hold a JSON {'object' if kind is dict else 'array'}")
    if isinstance(document, dict) and len(document) > text.MOST_ITEMS:  # each parameter becomes a row
        raise ValueError(f"must hold at most {text.MOST_ITEMS:,} names")


def _brief(value: object) -> str:
    written = ""
    for piece in json.JSONEncoder().iterencode(value[:40] if isinstance(value, str) else value):
        if len(written := written + piece[:41]) > 40:
            return f"{written[:37]}..."
    return written
