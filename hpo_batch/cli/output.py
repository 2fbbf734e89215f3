"""Tables, JSON and CSV on standard output, and hints on standard error. Users' text stays text in all."""

import csv
import json
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from operator import itemgetter
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hpo_batch.formatting import printable
from hpo_batch.records import Breakdown

_NARROWEST = 80
_SHORT_TEXT = 16  # a column of such cells never wraps
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_SIGNS = ("=", "+", "-", "@")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


@dataclass(frozen=True)
class Column:
    """A table's column. Figures are set to the right and never wrap; text wraps, and loses nothing."""

    header: str
    cell: Callable[[Any], object]
    is_figure: bool = False
    from_width: int = 0  # narrower terminals leave it out


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(*lines: str) -> None:
    """Print sentences of the answer, wrapped to the terminal."""
    for line in lines:
        print(textwrap.fill(printable(line), console().width, break_long_words=False, break_on_hyphens=False))


def heading(text: str, *, gap: bool = False) -> None:
    console().print(("\n" if gap else "") + printable(text), style="bold")


def hint(text: str) -> None:
    """Print what is no part of the answer to standard error, so that JSON and CSV stay clean."""
    sys.stdout.flush()
    for line in text.split("\n"):
        print(printable(line), file=sys.stderr)


def print_table(rows: Iterable[Any], columns: Sequence[Column], *, headers: bool = True) -> None:
    terminal = console()
    terminal.width = max(terminal.width, _NARROWEST)  # or figures would lose digits
    shown = [column for column in columns if column.from_width <= terminal.width]
    cells = [[_text(column.cell(row)) for column in shown] for row in rows]
    table = Table(box=None, pad_edge=False, show_header=headers)
    for index, column in enumerate(shown):
        is_whole = column.is_figure or all(len(row[index]) <= _SHORT_TEXT for row in cells)
        justify: Any = "right" if column.is_figure else "left"
        table.add_column(Text(column.header), justify=justify, no_wrap=is_whole, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    with terminal.capture() as drawn:
        terminal.print(table)
    for line in drawn.get().splitlines():
        print(line.rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    """Print labels and their values, less the empty ones."""
    print_grid([(label, value) for label, value in fields.items() if value is not None and value != ""])


def print_grid(rows: Sequence[Sequence[object]]) -> None:
    """Print a table with no headers."""
    print_table(rows, [Column("", itemgetter(index)) for index in range(len(rows[0]))], headers=False)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_csv(rows: Iterable[Mapping[str, Any]], fields: Sequence[str]) -> None:
    """Print CSV, with a column for each part of a breakdown, and other nested values as JSON."""
    parts = {f"{part}_bytes": part for part in Breakdown()}
    header = [name for field in fields for name in (parts if field == "breakdown" else [field])]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    for row in rows:
        writer.writerow(_csv_cell(row["breakdown"][parts[n]] if n in parts else row.get(n)) for n in header)


def print_records(
    records: Sequence[Any], output_format: Format, fields: Sequence[str], columns: Sequence[Column]
) -> None:
    if output_format is Format.JSON:
        print_json(records)
    elif output_format is Format.CSV:
        print_csv(records, fields)
    elif records:
        print_table(records, columns)


def print_record(
    record: Mapping[str, Any], output_format: Format, in_words: Mapping[str, object] | None = None
) -> None:
    if output_format is Format.JSON:
        print_json(record)
    elif output_format is Format.CSV:
        print_csv([record], list(record))
    else:
        print_fields(in_words or record)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _text(cell: object) -> str:
    return "" if cell is None else printable(str(cell))


def _csv_cell(value: object) -> object:
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text
