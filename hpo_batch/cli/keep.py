"""``export``, ``import`` and ``forget``."""

import sys
from typing import Annotated

from typer import Argument, Option

from hpo_batch import formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.ask import SIGNATURE_COLUMN, open_store, why_nothing
from hpo_batch.cli.output import Column, Format, counted
from hpo_batch.errors import UsageError
from hpo_batch.store.queries.record import Record

_MOST_LISTED = 50


def export(
    file: Annotated[str | None, Argument(metavar="FILE", help='Without it, or "-": standard output.')] = None,
    output_file: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="The same.")] = None,
    store: options.StoreUrl = None,
) -> None:
    """Write the whole store as JSON Lines."""
    destination = _either(file, output_file, "file") or "-"
    # As a path, /dev/stdout would replace the file to which the shell is appending.
    counts = open_store(store).export(sys.stdout if destination in ("-", "/dev/stdout") else destination)
    parts = [counted(counts[table], table[:-1]) for table in ("models", "observations", "answers")]
    place = "" if destination == "-" else f" to {destination}"
    output.hint(f"Exported {parts[0]}, {parts[1]} and {parts[2]}{place}.")


def import_(
    files: Annotated[list[str], Argument(metavar="FILE", help='What `export` wrote; "-" is standard input.')],
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Merge exports into the store, all of them or none."""
    opened = open_store(store)
    counts = opened.import_(*(sys.stdin.buffer if file == "-" else file for file in files))
    if output_format is Format.JSON:
        output.print_json(counts)
    elif output_format is Format.CSV:
        output.print_csv([counts], list(counts))
    elif counts.rows:
        output.say(f"Imported {counted(counts.rows, 'row')} into {opened.database}: {counts.new:,} new.")
    else:
        output.say("There are no rows to import.")


def forget(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A name, or the start of a signature.")
    ] = None,
    named: Annotated[str | None, Option("--model", "--name", "--signature", help="The same.")] = None,
    gpu: options.Card = None,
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
    """Remove rows by model, card, node, user, version or age. Needs --yes."""
    from hpo_batch.store.forget import COUNTS, FIELDS

    opened = open_store(store)
    labels = {"gpu": gpu, "host": host, "user": user, "version": version}
    losses = opened.forget(_either(model, named, "model"), **labels, older_than=older_than, yes=yes)
    is_table = output_format is Format.TABLE
    output.print_records(losses[:_MOST_LISTED] if is_table else losses, output_format, FIELDS, _LOSS_COLUMNS)
    if not losses:
        output.hint(why_nothing(opened, labels, "Nothing matches, so there is nothing to forget."))
        return
    tell = output.say if is_table else output.hint
    if is_table and len(losses) > _MOST_LISTED:
        tell(f"and {len(losses) - _MOST_LISTED:,} more, which --format csv lists")
    parts = [counted(sum(loss[table] for loss in losses), table[:-1]) for table in COUNTS]
    rows = f"{parts[0]}, {parts[1]} and {parts[2]}"
    tell(f"Removed {rows}." if yes else f"Would remove {rows}. Add --yes to go ahead.")


def _either(argument: str | None, option: str | None, what: str) -> str | None:
    if None not in (argument, option) and argument != option:
        raise UsageError(f"Give one {what}, not both {argument!r} and {option!r}.")
    return option if argument is None else argument


_LOSS_COLUMNS: list[Column[Record]] = [
    Column("model", lambda loss: ", ".join([formatting.title(loss), *loss.other_names])),
    SIGNATURE_COLUMN,
    Column("device", lambda loss: formatting.short_device(loss.device)),
    Column("observations", lambda loss: loss.observations, is_figure=True),
    Column("answers", lambda loss: loss.answers, is_figure=True),
    Column("curves", lambda loss: loss.curves, is_figure=True),
]
