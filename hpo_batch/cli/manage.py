"""The commands that copy and change the store: ``export``, ``import`` and ``forget``."""

import sys
from typing import Annotated

from typer import Argument, Option

from hpo_batch import formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.output import Column, Format, counted
from hpo_batch.cli.query import SIGNATURE_COLUMN
from hpo_batch.errors import UsageError
from hpo_batch.store.forget import COUNTS, FORGOTTEN_FIELDS
from hpo_batch.store.queries.lookup import explain_no_match
from hpo_batch.store.store import Store

_MOST_LISTED = 50


def export(
    file: Annotated[str | None, Argument(metavar="FILE", help='Without it, or "-": standard output.')] = None,
    output_file: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="The same.")] = None,
    store: options.StoreUrl = None,
) -> None:
    """Write the whole store as JSON Lines."""
    destination = _either(file, output_file, "file") or "-"
    # As a path, /dev/stdout would replace the file to which the shell is appending.
    counts = Store(store).export(sys.stdout if destination in ("-", "/dev/stdout") else destination)
    parts = [counted(counts[table], table[:-1]) for table in ("models", "observations", "answers")]
    place = "" if destination == "-" else f" to {destination}"
    output.hint(f"Exported {parts[0]}, {parts[1]} and {parts[2]}{place}.")


def import_(
    files: Annotated[list[str], Argument(metavar="FILE", help='What `export` wrote; "-" is standard input.')],
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Merge exports into the store, all of them or none."""
    if "-" in files and sys.stdin is None:
        raise UsageError("Standard input is closed, so there is nothing to import.")
    opened = Store(store)
    counts = opened.import_(*(sys.stdin.buffer if file == "-" else file for file in files))
    if output_format is not Format.TABLE:
        output.print_record(counts, output_format)
    elif counts.rows:
        output.say(f"Imported {counted(counts.rows, 'row')} into {opened.database}: {counts.new:,} new.")
    else:
        output.say("There are no rows to import.")


def forget(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A name, or the start of a signature.")
    ] = None,
    named: Annotated[str | None, Option("--model", "--name", "--signature", help="The same.")] = None,
    gpu: options.Gpu = None,
    host: options.Host = None,
    user: options.User = None,
    version: options.Version = None,
    older_than: Annotated[
        str | None,
        Option("--older-than", "--before", metavar="WHEN", help='An age such as "90d", or a date.'),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Go ahead. Without it, nothing is removed.")] = False,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Remove measurements by model, GPU, node, user, version or age. Needs --yes."""
    opened = Store(store)
    labels = {"gpu": gpu, "host": host, "user": user, "version": version}
    found = opened.forget(_either(model, named, "model"), **labels, older_than=older_than, yes=yes)
    is_table = output_format is Format.TABLE
    listed = found[:_MOST_LISTED] if is_table else found
    output.print_records(listed, output_format, FORGOTTEN_FIELDS, _FORGOTTEN_COLUMNS)
    if not found:
        output.hint(
            explain_no_match(opened.database, "Nothing matches, so there is nothing to forget.", labels)
        )
        return
    tell = output.say if is_table else output.hint
    if len(found) > len(listed):
        tell(f"and {len(found) - _MOST_LISTED:,} more, which --format csv lists")
    parts = [counted(sum(row[table] for row in found), table[:-1]) for table in COUNTS]
    rows = f"{parts[0]}, {parts[1]} and {parts[2]}"
    tell(f"Removed {rows}." if yes else f"Would remove {rows}. Add --yes to go ahead.")
    tell("Studies keep all of their trials.")


def _either(argument: str | None, option: str | None, what: str) -> str | None:
    if None not in (argument, option) and argument != option:
        raise UsageError(f"Give one {what}, not both {argument!r} and {option!r}.")
    return option if argument is None else argument


_FORGOTTEN_COLUMNS = [
    Column("model", lambda row: ", ".join([formatting.title(row), *row.other_names])),
    SIGNATURE_COLUMN,
    Column("device", lambda row: formatting.short_device(row.device)),
    Column("observations", lambda row: row.observations, is_figure=True),
    Column("answers", lambda row: row.answers, is_figure=True),
    Column("curves", lambda row: row.curves, is_figure=True),
]
