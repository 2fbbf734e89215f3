"""``doctor``: is this machine ready to probe?"""

from typing import Annotated

import typer

from hpo_batch.cli import options, output
from hpo_batch.cli.output import Format
from hpo_batch.store.queries.record import Record


def doctor(
    device: Annotated[
        str | None, typer.Option(help="Else $HPO_BATCH_DEVICE, the current GPU or the CPU.")
    ] = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Check the device, NVML, the worker and the store, and tell the cure for each fault."""
    from hpo_batch.cli import checks
    from hpo_batch.cli.progress import working

    with working("Checking the device, NVML, the worker and the store", details=False):
        found = checks.run_all(device, store)
    if output_format is Format.TABLE:
        output.print_grid([line for check in found for line in _lines(check)])
    else:
        output.print_records(found, output_format, checks.FIELDS, ())
    if any(check.status == "failed" for check in found):
        raise typer.Exit(1)


def _lines(check: Record) -> list[tuple[str, str, str]]:
    first, *rest = check.detail.strip().splitlines()
    cure = [f"Cure: {check.cure}"] if check.cure else []
    return [(check.check, check.status, first), *(("", "", line) for line in (*rest, *cure))]
