"""The commands, in the order in which the help lists them."""

from importlib import import_module
from typing import Annotated

import typer

from hpo_batch.version import __version__

# For each: its panel in the help, its module and its function.
_COMMANDS = {
    "list": ("Ask the store", "ask", "list_results"),
    "show": ("Ask the store", "show", "show"),
    "fits": ("Ask the store", "ask", "fits"),
    "stats": ("Ask the store", "ask", "stats"),
    "export": ("Keep the store", "keep", "export"),
    "import": ("Keep the store", "keep", "import_"),
    "forget": ("Keep the store", "keep", "forget"),
    "probe": ("Ask about your code", "measure", "probe"),
    "estimate": ("Ask about your code", "measure", "estimate"),
    "preview": ("Ask about your code", "measure", "preview"),
    "doctor": ("Other", "doctor", "doctor"),
    "serve": ("Other", "serve", "serve"),
}


def create_app(wanted: str | None = None) -> typer.Typer:
    """With a command's name, that command alone: Typer takes a while to build each one's options."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # it can print local variables, and one of them is the store's URL
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, (panel, module, function) in _COMMANDS.items():
        if name == wanted or wanted not in _COMMANDS:
            app.command(name, rich_help_panel=panel)(
                getattr(import_module(f"hpo_batch.cli.{module}"), function)
            )
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hpo-batch {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the largest safe batch of a PyTorch model, and ask what was found before."""
