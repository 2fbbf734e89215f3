"""The ``hpo-batch`` command. A command imports what it needs when it runs, so that queries start fast."""

import gc
import io
import os
import sys
from collections.abc import Sequence

# These are over in a moment, most of it spent on imports, which make many objects and no garbage.
_BRIEF_COMMANDS = ("list", "show", "fits", "stats")


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit. Any error of ours becomes one message."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments[0] if arguments else None
    skips_collection = argv is None and command in _BRIEF_COMMANDS
    if skips_collection:
        gc.disable()

    from hpo_batch.cli.app import create_app
    from hpo_batch.cli.output import hint
    from hpo_batch.errors import Error, UsageError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not be in the terminal's encoding
    try:
        try:
            create_app(command)(args=arguments, prog_name="hpo-batch")
        finally:
            sys.stdout.flush()
    except Error as error:
        from hpo_batch.store.database import NoStore
        from hpo_batch.store.queries.lookup import HOW_TO_FILL

        hint(f"Error: {error} {HOW_TO_FILL}" if isinstance(error, NoStore) else f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:  # a full disk, or a reader that has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again as it exits
        if not isinstance(error, BrokenPipeError):
            hint(f"Error: {error}")
        sys.exit(1)
    finally:
        if skips_collection:
            gc.freeze()  # Python collects once more as it exits
            gc.enable()
