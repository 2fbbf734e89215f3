"""``probe``, ``estimate`` and ``preview``: the commands that run the user's code, and so import torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hpo_batch import defaults, formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.ask import open_store
from hpo_batch.cli.output import Column, Format
from hpo_batch.errors import UsageError
from hpo_batch.records import Origin
from hpo_batch.store.queries.record import Record
from hpo_batch.units import format_bytes, parse_budget

if TYPE_CHECKING:
    from hpo_batch.workload.workload import Workload

Function = Annotated[str, Argument(metavar="TARGET", help="file.py:function or module:function.")]
Gpu = Annotated[str | None, Option("--gpu", "--card", help='A card of the catalogue, such as "A100-40GB".')]
CardBudget = Annotated[str | None, Option("--budget", metavar="SIZE", help='In place of --gpu: "24GiB".')]
UpTo = Annotated[int | None, Option(min=1, help="The largest size to consider. Else the data set's length.")]
UnusedStore = Annotated[str | None, Option("--store", metavar="URL", help="Estimates are never stored.")]


def probe(
    target: Function,
    device: Annotated[str | None, Option(help="Else $HPO_BATCH_DEVICE, the current GPU or the CPU.")] = None,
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
    from hpo_batch.cli.progress import working

    opened = open_store(store)
    if budget is not None:
        parse_budget(budget, "--budget")  # before the seconds that torch takes to import
    with working(f"Loading {target}") as stage:
        from hpo_batch.probe.prober import Prober, find_limit

        settings: dict[str, Any] = {"margin": margin, "isolation": isolation, "timeout": timeout}
        prober = Prober(store=opened, device=device, budget=budget, **settings)
        work = _workload(target, param)
        stage(f"Probing {work.name or target}")
        limit = find_limit(prober, work, up_to, Origin(params=_params(param)))
    found = {"name": work.name, "device": str(prober.device), **asdict(limit)}
    tried = ", ".join(map(str, limit.attempts)) or "none was needed"
    more = {"budget": format_bytes(limit.budget_bytes), "signature": limit.signature, "attempts": tried}
    _print_one(found, output_format, formatting.limit_in_words(found) | more)


def estimate(
    target: Function,
    gpu: Gpu = None,
    budget: CardBudget = None,
    batch_size: Annotated[
        int | None, Option("--batch-size", "--batch", "-b", min=1, help="Also tell the memory at this size.")
    ] = None,
    up_to: UpTo = None,
    param: options.Params = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: UnusedStore = None,
) -> None:
    """Predict a workload's largest batch on a card that need not be here."""
    from hpo_batch.cli.progress import working

    card = _card(gpu, budget)
    with working(f"Loading {target}") as stage:
        from hpo_batch.probe.estimate import estimate

        work = _workload(target, param)
        stage(f"Tracing {work.name or target}")
        guess = estimate(work, gpu=gpu, budget=budget, up_to=up_to)
    size = batch_size or guess.max_batch or 1
    found = Record(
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
        "card": card,
        "max batch": f"{formatting.batch_in_words(found).replace('at most', 'about')} (estimated)",
        "eval batch": guess.eval_batch,
        "breakdown": guess.breakdown,
        "needs": f"~{format_bytes(found.estimated_bytes)} at a batch of {size}",
        "budget": format_bytes(guess.budget_bytes),
    }
    _print_one(found, output_format, fields)
    if output_format is Format.TABLE:
        output.say(*(f"Caveat: {caveat}" for caveat in found.caveats))


def preview(
    target: Function,
    gpu: Gpu = None,
    budget: CardBudget = None,
    trials: Annotated[int, Option("--trials", "--n-trials", "--samples", "-n", min=1, help="Draws.")] = 30,
    batch_size: Annotated[
        str | None,
        Option("--batch-size", "--batch", "-b", help='A number, or its parameter\'s name: "batch_size".'),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For the random draws.")] = 0,
    output_format: options.OutputFormat = Format.TABLE,
    store: UnusedStore = None,
) -> None:
    """Draw from a workload(trial) function, and estimate how much of the space fits a card."""
    from hpo_batch.cli.progress import working

    card = _card(gpu, budget)
    with working(f"Loading {target}", details=False) as stage:
        from hpo_batch.cli import space
        from hpo_batch.cli.targets import Target

        survey = space.Survey(Target(target), gpu=gpu, budget=budget, batch_size=batch_size, seed=seed)
        for number in range(trials):
            stage(f"Trial {number + 1} of {trials}")
            survey.draw()
    found = Record(gpu=card, basis="estimated", **survey.summary())
    if output_format is Format.JSON:
        output.print_json(found)
    elif output_format is Format.CSV:
        output.print_csv(found.trials, space.FIELDS)
    else:
        output.print_table(sorted(found.trials, key=lambda one: one.estimated_bytes or 0), _TRIAL_COLUMNS)
        output.say("", *space.conclusions(found))


def _card(gpu: str | None, budget: str | None) -> str:
    """Check the choice of card before the slow imports, and name it."""
    from hpo_batch.memory.gpus import GPUS, find_gpu

    if budget is not None:
        parse_budget(budget, "--budget")
    if gpu is not None:
        return find_gpu(gpu).name
    if budget is None:
        names = ", ".join(card.name for card in GPUS)
        raise UsageError(f"Give --gpu NAME or --budget SIZE. The catalogue has {names}.")
    return f"a budget of {budget}"


def _workload(target: str, pairs: Sequence[str] | None) -> "Workload":
    from hpo_batch.cli.targets import Target

    return Target(target).at(_params(pairs))


def _params(pairs: Sequence[str] | None) -> dict[str, Any]:
    from hpo_batch.store.queries.filters import split_params

    return {name: _typed(value) for name, value in split_params(pairs).items()}


def _print_one(found: dict[str, Any], output_format: Format, fields: dict[str, Any]) -> None:
    if output_format is Format.JSON:
        output.print_json(found)
    elif output_format is Format.CSV:
        output.print_csv([found], list(found))
    else:
        output.print_fields(fields)


def _typed(value: str) -> Any:
    """
    >>> _typed("64"), _typed("1e-3"), _typed("True"), _typed("relu")
    (64, 0.001, True, 'relu')
    """
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value


_VERDICTS = {"smaller_batch": "only ~{max_batch}", "too_big": "none fits"}
_TRIAL_COLUMNS: list[Column[Record]] = [
    Column("parameters", lambda one: formatting.pairs_in_words(one.params)),
    Column("batch", lambda one: one.batch_size, is_figure=True),
    Column(
        "needs", lambda one: one.estimated_bytes and f"~{format_bytes(one.estimated_bytes)}", is_figure=True
    ),
    Column("verdict", lambda one: _VERDICTS.get(one.verdict, one.verdict).format(**one), is_figure=True),
]
