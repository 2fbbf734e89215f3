"""The ``explain`` command."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hpo_batch.cli import options, output
from hpo_batch.cli.output import Format
from hpo_batch.cli.progress import working
from hpo_batch.errors import UsageError
from hpo_batch.paths import parse_path
from hpo_batch.store.queries.filters import split_params

_OPTION_FIELDS = ("change", "max_batch", "bytes", "fits", "changes_training", "summary", "code", "note")


def explain(
    target: options.Function,
    size: Annotated[
        int | None, Argument(metavar="[BATCH_SIZE]", parser=options.batch_size, help="As --batch-size.")
    ] = None,
    batch_size: Annotated[
        int | None, options.batch_size_option("Else the trial's batch_size, or the loader's.")
    ] = None,
    gpu: Annotated[
        str | None, Option("--gpu", help='A known GPU, such as "A100-40GB". Else the device that is here.')
    ] = None,
    budget: Annotated[str | None, Option(metavar="SIZE", help='Such as "12GiB" or "80%".')] = None,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw memory over one step, as PNG, SVG or PDF.")
    ] = None,
    param: options.Params = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.UnusedStore = None,
) -> None:
    """Show the largest tensors of a batch, and what each change to the training would give."""
    if gpu is not None or budget is not None:
        options.gpu_name(gpu, budget)
    if size and batch_size and size != batch_size:
        raise UsageError(f"The batch size is given twice, as {size} and as {batch_size}. Give one.")
    drawing = None if plot is None else _checked_path(plot)
    with working(f"Loading {target}") as stage:
        from hpo_batch.cli.targets import Target
        from hpo_batch.predict.explain import explain

        work, params = Target(target).at(split_params(param))
        wanted = size or batch_size or params.get("batch_size") or getattr(work.data, "batch_size", None)
        if wanted is None:
            raise UsageError(f"{target} has no batch size of its own. Give one, as in --batch-size 64.")
        stage(f"Tracing {work.name or target}")
        found = explain(work, wanted, gpu=gpu, budget=budget)
    if output_format is Format.TABLE:
        print(found)
    else:
        record = {"name": work.name, "basis": "estimated", **_public(found)}
        record["tensors"] = [
            _public(each) | {"dtype": str(each.dtype).removeprefix("torch.")} for each in found.tensors
        ]
        record["options"] = list(map(_public, found.options))
        if output_format is Format.JSON:
            output.print_json(record)
        else:
            output.print_csv(record["options"], _OPTION_FIELDS)
    if drawing:
        found.plot(drawing)
        output.hint(f"Drew {drawing}.")


def _public(record: Any) -> dict[str, Any]:
    return {part.name: getattr(record, part.name) for part in fields(record) if not part.name.startswith("_")}


def _checked_path(text: str) -> Path:
    """Before the traces, which take a while."""
    path = parse_path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {text} must end in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {text} cannot be written: there is no folder {path.parent}.")
    return path
