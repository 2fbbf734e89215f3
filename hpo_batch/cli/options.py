"""The options that several commands share."""

from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from hpo_batch.cli.output import Format
from hpo_batch.errors import UsageError
from hpo_batch.memory.gpus import GPUS, find_gpu
from hpo_batch.units import parse_budget, typed_count

StoreUrl = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        help="A URL or a path. Else $HPO_BATCH_STORE, else SQLite in your cache folder.",
    ),
]
OutputFormat = Annotated[Format, Option("--format", "-f", case_sensitive=False, help="How to print.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A name, or the start of a signature.")]
Gpu = Annotated[
    str | None,
    Option("--gpu", "--card", "--device", help='Words of a GPU\'s name, such as "A100"; or "cpu".'),
]
Study = Annotated[str | None, Option(help="Only this study.")]
Host = Annotated[str | None, Option("--host", "--node", help="Only what this node wrote.")]
User = Annotated[str | None, Option(help="Only what this user wrote.")]
Version = Annotated[str | None, Option(help="Only what this release of hpo-batch wrote.")]
Since = Annotated[str | None, Option(metavar="WHEN", help='From a date, a time, or an age such as "7d".')]
Until = Annotated[str | None, Option(metavar="WHEN", help="Up to and including a date, a time or an age.")]
Params = Annotated[
    list[str] | None, Option("--param", "-p", metavar="NAME=VALUE", help="A trial's parameter. Repeatable.")
]
Function = Annotated[str, Argument(metavar="TARGET", help="file.py:function or module:function.")]
Device = Annotated[str | None, Option(help="Else $HPO_BATCH_DEVICE, the current GPU or the CPU.")]
CatalogueGpu = Annotated[str | None, Option("--gpu", "--card", help='A known GPU, such as "A100-40GB".')]
GpuBudget = Annotated[str | None, Option("--budget", metavar="SIZE", help='In place of --gpu: "24GiB".')]
UnusedStore = Annotated[str | None, Option("--store", metavar="URL", help="Estimates are never stored.")]


def batch_size(typed: str) -> int:
    """Typer's ``parser`` for a batch size."""
    try:
        return typed_count(typed, "A batch size")
    except UsageError as error:  # a ValueError, of which Click would show only the value
        raise BadParameter(str(error)) from None


def batch_size_option(help: str) -> Any:
    return Option("--batch-size", "--batch", "-b", parser=batch_size, metavar="N", help=help)


def gpu_name(gpu: str | None, budget: str | None) -> str:
    """What an estimate is for, in words. This checks both options before torch's slow import."""
    if budget is not None:
        parse_budget(budget, "--budget")
    if gpu is not None:
        return find_gpu(gpu).name
    if budget is None:
        names = ", ".join(known.name for known in GPUS)
        raise UsageError(f"Give --gpu NAME or --budget SIZE. The catalogue has {names}.")
    return f"a budget of {budget}"
