"""The ``hpo-batch`` command. Only the commands that run the user's code import torch, and only once run."""

import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from hpo_batch.cli import doctor, explain, manage, output, preview, probe, query, run, serve
from hpo_batch.errors import Error, UsageError
from hpo_batch.store.database import NoStore
from hpo_batch.store.queries.lookup import HOW_TO_FILL
from hpo_batch.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # it can print local variables, and one of them is the store's URL
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list", rich_help_panel="Query the store")(query.list_results)
app.command("show", rich_help_panel="Query the store")(query.show)
app.command("fits", rich_help_panel="Query the store")(query.fits)
app.command("stats", rich_help_panel="Query the store")(query.stats)
app.command("export", rich_help_panel="Manage the store")(manage.export)
app.command("import", rich_help_panel="Manage the store")(manage.import_)
app.command("forget", rich_help_panel="Manage the store")(manage.forget)
app.command("probe", rich_help_panel="Size your model")(probe.probe)
app.command("estimate", rich_help_panel="Size your model")(probe.estimate)
app.command("explain", rich_help_panel="Size your model")(explain.explain)
app.command("preview", rich_help_panel="Size your model")(preview.preview)
app.command("run", rich_help_panel="Run a study")(run.run)
app.command("doctor", rich_help_panel="Other")(doctor.doctor)
app.command("serve", rich_help_panel="Other")(serve.serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hpo-batch {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the largest safe batch of a PyTorch model, and query what was found before."""


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit. Any error becomes one message."""
    if sys.stdout is None:
        sys.exit("Error: standard output is closed. To discard it, redirect it to /dev/null.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not be in the terminal's encoding
    try:
        try:
            app(args=argv, prog_name="hpo-batch")
        finally:
            sys.stdout.flush()
    except Error as error:
        output.hint(f"Error: {error} {HOW_TO_FILL}" if isinstance(error, NoStore) else f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:  # a full disk, or a reader that has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again as it exits
        if not isinstance(error, BrokenPipeError):
            output.hint(f"Error: {error}")
        sys.exit(1)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if f"{os.sep}hpo_batch{os.sep}" in frame.filename][-1]
        what = "".join(traceback.format_exception_only(error)).strip()
        output.hint(f"Error: {what} (at {os.path.basename(place.filename)}:{place.lineno})")
        sys.exit(1)
