"""The commands that size one workload: ``probe`` and ``estimate``."""

import re
from dataclasses import asdict
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hpo_batch import defaults, formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.output import Column, Format
from hpo_batch.cli.progress import working
from hpo_batch.errors import UsageError
from hpo_batch.records import Breakdown, Origin
from hpo_batch.store.queries.filters import split_params
from hpo_batch.store.store import Store
from hpo_batch.units import format_bytes, parse_budget

if TYPE_CHECKING:
    from hpo_batch.predict.estimate import Estimate

UpTo = Annotated[
    int | None,
    Option(
        parser=options.batch_size,
        metavar="N",
        help="The largest size to consider. Else the data set's length.",
    ),
]


def probe(
    target: options.Function,
    device: options.Device = None,
    budget: Annotated[str | None, Option(metavar="SIZE", help='Such as "12GiB" or "80%".')] = None,
    up_to: UpTo = None,
    largest: Annotated[
        str | None, Option(metavar="LOW:HIGH", help="Find the largest n at which FUNCTION(n) fits instead.")
    ] = None,
    batch_size: Annotated[int | None, options.batch_size_option("With --largest: the batch. Else 8.")] = None,
    multiple_of: Annotated[int | None, Option(min=1, help="With --largest: only such n.")] = None,
    margin: Annotated[float, Option(help="The share of the budget that is left unused.")] = defaults.MARGIN,
    isolation: Annotated[str, Option(metavar="process|inline", help="Where the steps run.")] = "process",
    timeout: Annotated[float, Option(help="Seconds for one attempt.")] = defaults.TIMEOUT_S,
    param: options.Params = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Measure a workload's largest safe batch, or its largest input, and store it."""
    opened, bounds = Store(store), _bounds(largest, up_to or param, batch_size or multiple_of)
    if budget is not None:
        parse_budget(budget, "--budget")  # before the seconds that torch takes to import
    with working(f"Loading {target}") as stage:
        from hpo_batch.cli.targets import Target
        from hpo_batch.probe.prober import Prober

        settings: dict[str, Any] = {"margin": margin, "isolation": isolation, "timeout": timeout}
        prober = Prober(store=opened, device=device, budget=budget, **settings)
        if bounds:
            if not (function := Target(target)).accepts(bounds[0]):
                raise UsageError(f"With --largest, {target} must be a function of one argument: the size n.")
            stage(f"Probing {target}")
            size = prober.largest(function.workload, *bounds, batch_size or 8, multiple_of or 1)
        else:
            work, params = Target(target).at(split_params(param))
            stage(f"Probing {work.name or target}")
            limit = prober._probe(work, up_to, Origin(params=params))
    if bounds:
        record = {"largest": size, "batch_size": batch_size or 8, "device": str(prober.device)}
        output.print_record(record, output_format, {key.replace("_", " "): record[key] for key in record})
        return
    public = {name: value for name, value in asdict(limit).items() if not name.startswith("_")}
    found = {"name": work.name, "device": str(prober.device), **public}
    tried = ", ".join(map(str, limit.attempts)) or "none was needed"
    more = {"budget": format_bytes(limit.budget_bytes), "signature": limit.signature, "attempts": tried}
    output.print_record(found, output_format, formatting.limit_in_words(found) | more)


def _bounds(typed: str | None, for_batch: object, for_input: object) -> tuple[int, int] | None:
    if typed is None:
        if for_input:
            raise UsageError(
                "--batch-size and --multiple-of go with --largest. To bound the batch, use --up-to."
            )
        return None
    if for_batch:
        raise UsageError("--largest calls the function with n alone, so it takes no --up-to and no --param.")
    if not (found := re.fullmatch(r"(\d+):(\d+)", typed.strip())):
        raise UsageError(f"--largest takes two whole numbers, as in --largest 128:8192, not {typed!r}.")
    return int(found[1]), int(found[2])


def estimate(
    target: options.Function,
    gpu: Annotated[
        list[str] | None,
        Option(
            "--gpu", "--card", help='A known GPU, such as "A100-40GB". For several, repeat it or use commas.'
        ),
    ] = None,
    budget: options.GpuBudget = None,
    batch_size: Annotated[int | None, options.batch_size_option("Also tell the memory at this size.")] = None,
    up_to: UpTo = None,
    param: options.Params = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.UnusedStore = None,
) -> None:
    """Predict a workload's largest batch on one or several GPUs that need not be here."""
    typed: list[str | None] = [name for names in gpu or () for name in names.split(",") if name.strip()]
    gpus = {options.gpu_name(name, budget): name for name in typed or [None]}
    with working(f"Loading {target}") as stage:
        from hpo_batch.cli.targets import Target
        from hpo_batch.predict.estimate import estimate

        work, _ = Target(target).at(split_params(param))
        guesses = {}
        for label, name in gpus.items():
            stage(f"Tracing {work.name or target} for {label}")
            guesses[label] = estimate(work, gpu=name, budget=budget, up_to=up_to)
    records = [_record_of(guess, work.name, batch_size) for guess in guesses.values()]
    if len(typed) > 1:
        output.print_records(records, output_format, list(records[0]), _columns(records[0], batch_size))
    else:
        output.print_record(records[0], output_format, _in_words(records[0], *guesses))
    if output_format is Format.TABLE:
        caveats = dict.fromkeys(caveat for record in records for caveat in record["caveats"])
        output.say(*(f"Caveat: {caveat}" for caveat in caveats))


def _record_of(guess: "Estimate", name: str | None, batch_size: int | None) -> dict[str, Any]:
    size = batch_size or guess.max_batch or 1
    return dict(
        name=name,
        gpu=guess.gpu,
        basis="estimated",
        **{field: getattr(guess, field) for field in ("max_batch", "bound", "eval_batch", "budget_bytes")},
        breakdown=dict(guess.breakdown),
        batch_size=size,
        estimated_bytes=guess.bytes_at(size),
        caveats=list(guess.caveats),
    )


def _in_words(record: dict[str, Any], gpu_name: str) -> dict[str, object]:
    return {
        "GPU": gpu_name,
        "max batch": f"{_limit_in_words(record)} (estimated)",
        "eval batch": record["eval_batch"],
        "breakdown": Breakdown(**record["breakdown"]),
        "needs": f"~{format_bytes(record['estimated_bytes'])} at a batch of {record['batch_size']}",
        "budget": format_bytes(record["budget_bytes"]),
    }


def _columns(first: dict[str, Any], batch_size: int | None) -> list[Column]:
    columns = [
        Column("GPU", itemgetter("gpu")),
        Column("budget", lambda record: format_bytes(record["budget_bytes"]), is_figure=True),
        Column("max batch (estimated)", _limit_in_words, is_figure=True),
    ]
    if first["eval_batch"] is not None:
        columns.append(Column("eval batch", itemgetter("eval_batch"), is_figure=True))
    if batch_size:
        columns += [
            Column(f"at {batch_size}", lambda r: f"~{format_bytes(r['estimated_bytes'])}", is_figure=True),
            Column("fits", lambda r: "yes" if r["estimated_bytes"] <= r["budget_bytes"] else "no"),
        ]
    return columns


def _limit_in_words(record: dict[str, Any]) -> str:
    return formatting.batch_in_words(record).replace("at most", "about")
