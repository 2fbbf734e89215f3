"""The ``preview`` command: draw from a search space at random, and estimate which draws fit."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from hpo_batch import formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.output import Column, Format, counted
from hpo_batch.cli.progress import working
from hpo_batch.errors import UsageError, WorkloadError
from hpo_batch.store import text
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.units import format_bytes, positive_int, typed_count

_FIELDS = ("number", "params", "batch_size", "max_batch", "estimated_bytes", "verdict", "error")
_VERDICTS = ("fits", "smaller_batch", "too_big", "pruned", "failed")
_VERDICT_LABELS = {"smaller_batch": "only ~{max_batch}", "too_big": "none fits"}
_Z_95 = 1.96


def preview(
    target: options.Function,
    gpu: options.CatalogueGpu = None,
    budget: options.GpuBudget = None,
    trials: Annotated[int, Option("--trials", "--n-trials", "--samples", "-n", min=1, help="Draws.")] = 30,
    batch_size: Annotated[
        str | None,
        Option("--batch-size", "--batch", "-b", help='A number, or its parameter\'s name: "batch_size".'),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="For the random draws.")] = 0,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.UnusedStore = None,
) -> None:
    """Draw from a workload(trial) function, and estimate how much of the space fits a GPU."""
    gpu_name = options.gpu_name(gpu, budget)
    drawn, caveats = [], set[str]()
    with working(f"Loading {target}", details=False) as stage:
        draws = _draws(target, gpu, budget, batch_size, seed, caveats)
        for number in range(trials):
            stage(f"Trial {number + 1} of {trials}")
            drawn.append(next(draws))
    found = AttrDict(gpu=gpu_name, basis="estimated", **_shares(drawn), caveats=sorted(caveats), trials=drawn)
    if output_format is Format.JSON:
        output.print_json(found)
    elif output_format is Format.CSV:
        output.print_csv(drawn, _FIELDS)
    else:
        output.print_table(sorted(drawn, key=lambda one: one.estimated_bytes or 0), _TRIAL_COLUMNS)
        output.say("", *_conclusions(found))


def _draws(
    target: str, gpu: str | None, budget: str | None, batch_size: str | None, seed: int, caveats: set[str]
) -> Iterator[AttrDict]:
    """Random trials with their verdicts, without end. Their estimates' caveats are added to ``caveats``."""
    import optuna

    from hpo_batch.cli.targets import Target
    from hpo_batch.predict.estimate import Estimate, estimate

    function = Target(target)
    if not function.accepts("a trial"):
        raise UsageError(
            f"{target} must be a function of one argument, the trial. "
            "For a fixed workload, use `hpo-batch estimate`."
        )
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    estimates: dict[str, Estimate] = {}
    while True:
        trial = study.ask()
        found = AttrDict(dict.fromkeys(_FIELDS), number=trial.number)
        try:
            work = function.workload(trial)
            size = _batch_size_in(trial.params, batch_size, caveats)
            if (point := repr(trial.params)) not in estimates:
                estimates[point] = estimate(work, gpu=gpu, budget=budget, up_to=size)
            guess = estimates[point]
            caveats.update(guess.caveats)
            found.update(batch_size=size, max_batch=guess.max_batch, estimated_bytes=guess.bytes_at(size))
            found.update(verdict=_verdict(guess.max_batch, size))
        except optuna.TrialPruned:
            found.update(verdict="pruned")
        except WorkloadError as error:  # one corner of a space that fails says nothing of the rest
            found.update(verdict="failed", error=str(error))
        yield AttrDict(found, params=json.loads(text.json_text(trial.params)))


def _batch_size_in(params: dict[str, Any], given: str | None, caveats: set[str]) -> int:
    if given is None:
        if "batch_size" not in params:
            caveats.add('With no "batch_size" drawn, "fits" means one sample. See --batch-size.')
        return positive_int(params.get("batch_size", 1), "batch_size")
    if given not in params and given.lstrip("+-")[:1].isdecimal():
        return typed_count(given, "--batch-size")
    if given not in params:
        raise UsageError(f"--batch-size {given!r} is no number, and none of the parameters {list(params)}.")
    return positive_int(params[given], given)


def _verdict(max_batch: int, size: int) -> str:
    if max_batch >= size:
        return "fits"
    return "smaller_batch" if max_batch else "too_big"


def _shares(trials: list[AttrDict]) -> dict[str, Any]:
    counts = Counter(trial.verdict for trial in trials)
    judged = len(trials) - counts["pruned"] - counts["failed"]
    if not judged:
        cause = next((trial.error for trial in trials if trial.error), "The function pruned each.")
        raise WorkloadError(f"No draw gave a workload that could be traced. {cause}")
    return {
        "share_fits": counts["fits"] / judged,
        "share_interval": _wilson_interval(counts["fits"], judged),
        **{verdict: counts[verdict] for verdict in _VERDICTS},
    }


def _conclusions(found: AttrDict) -> list[str]:
    judged = found.fits + found.smaller_batch + found.too_big
    low, high = found.share_interval
    lines = [
        f"An estimated {found.share_fits:.0%} of the space fits {found.gpu}: {found.fits} of "
        f"{counted(judged, 'draw')} (95% interval: {low:.0%} to {high:.0%})."
    ]
    if found.smaller_batch:
        lines.append(f'{found.smaller_batch} more would fit with too_big="shrink" or "split".')
    if found.too_big:
        lines.append(f"{found.too_big} would not fit at any batch size.")
    if found.failed:
        error = next(trial.error for trial in found.trials if trial.error)
        lines.append(f"{found.failed} failed and are left out. The first: {error.strip().splitlines()[-1]}")
    return lines + [f"Caveat: {caveat}" for caveat in found.caveats]


def _wilson_interval(hits: int, draws: int) -> list[float]:
    """The 95% confidence interval of a share.

    >>> _wilson_interval(15, 30)
    [0.332, 0.668]
    """
    centre = (hits + _Z_95**2 / 2) / (draws + _Z_95**2)
    reach = _Z_95 * math.sqrt(hits * (draws - hits) / draws + _Z_95**2 / 4) / (draws + _Z_95**2)
    return [round(max(centre - reach, 0.0), 3), round(min(centre + reach, 1.0), 3)]


_TRIAL_COLUMNS = [
    Column("parameters", lambda one: formatting.pairs_in_words(one.params)),
    Column("batch", lambda one: one.batch_size, is_figure=True),
    Column(
        "needs", lambda one: one.estimated_bytes and f"~{format_bytes(one.estimated_bytes)}", is_figure=True
    ),
    Column(
        "verdict", lambda one: _VERDICT_LABELS.get(one.verdict, one.verdict).format(**one), is_figure=True
    ),
]
