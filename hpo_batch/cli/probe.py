"""The commands that size one workload: ``probe`` and ``estimate``."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from hpo_batch import defaults, formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.output import Format
from hpo_batch.cli.progress import working
from hpo_batch.records import Origin
from hpo_batch.store.queries.filters import split_params
from hpo_batch.store.store import Store
from hpo_batch.units import format_bytes, parse_budget

UpTo = Annotated[int | None, Option(min=1, help="The largest size to consider. Else the data set's length.")]


def probe(
    target: options.Function,
    device: options.Device = None,
    budget: Annotated[str | None, Option(metavar="SIZE", help='Such as "12GiB" or "80%".')] = None,
    up_to: UpTo = None,
    margin: Annotated[float, Option(help="The share of the budget that is left unused.")] = defaults.MARGIN,
    isolation: Annotated[str, Option(metavar="process|inline", help="Where the steps run.")] = "process",
    timeout: Annotated[float, Option(help="Seconds for one attempt.")] = defaults.TIMEOUT_S,
    param: options.Params = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Measure a workload's largest safe batch here, and store it."""
    opened = Store(store)
    if budget is not None:
        parse_budget(budget, "--budget")  # before the seconds that torch takes to import
    with working(f"Loading {target}") as stage:
        from hpo_batch.cli.targets import Target
        from hpo_batch.probe.prober import Prober

        settings: dict[str, Any] = {"margin": margin, "isolation": isolation, "timeout": timeout}
        prober = Prober(store=opened, device=device, budget=budget, **settings)
        work, params = Target(target).at(split_params(param))
        stage(f"Probing {work.name or target}")
        limit = prober._probe(work, up_to, Origin(params=params))
    public = {name: value for name, value in asdict(limit).items() if not name.startswith("_")}
    found = {"name": work.name, "device": str(prober.device), **public}
    tried = ", ".join(map(str, limit.attempts)) or "none was needed"
    more = {"budget": format_bytes(limit.budget_bytes), "signature": limit.signature, "attempts": tried}
    output.print_record(found, output_format, formatting.limit_in_words(found) | more)


def estimate(
    target: options.Function,
    gpu: options.CatalogueGpu = None,
    budget: options.GpuBudget = None,
    batch_size: Annotated[
        int | None, Option("--batch-size", "--batch", "-b", min=1, help="Also tell the memory at this size.")
    ] = None,
    up_to: UpTo = None,
    param: options.Params = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.UnusedStore = None,
) -> None:
    """Predict a workload's largest batch on a GPU that need not be here."""
    gpu_name = options.gpu_name(gpu, budget)
    with working(f"Loading {target}") as stage:
        from hpo_batch.cli.targets import Target
        from hpo_batch.probe.estimate import estimate

        work, _ = Target(target).at(split_params(param))
        stage(f"Tracing {work.name or target}")
        guess = estimate(work, gpu=gpu, budget=budget, up_to=up_to)
    size = batch_size or guess.max_batch or 1
    found: dict[str, Any] = dict(
        name=work.name,
        gpu=guess.gpu,
        basis="estimated",
        **{field: getattr(guess, field) for field in ("max_batch", "bound", "eval_batch", "budget_bytes")},
        breakdown=dict(guess.breakdown),
        batch_size=size,
        estimated_bytes=guess.bytes_at(size),
        caveats=list(guess.caveats),
    )
    fields = {
        "GPU": gpu_name,
        "max batch": f"{formatting.batch_in_words(found).replace('at most', 'about')} (estimated)",
        "eval batch": guess.eval_batch,
        "breakdown": guess.breakdown,
        "needs": f"~{format_bytes(found['estimated_bytes'])} at a batch of {size}",
        "budget": format_bytes(guess.budget_bytes),
    }
    output.print_record(found, output_format, fields)
    if output_format is Format.TABLE:
        output.say(*(f"Caveat: {caveat}" for caveat in guess.caveats))
