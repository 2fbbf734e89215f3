"""The commands that query the store: ``list``, ``show``, ``fits`` and ``stats``."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from hpo_batch import formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.output import Column, Format
from hpo_batch.errors import UsageError
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import split_params
from hpo_batch.store.queries.fits import FIT_FIELDS
from hpo_batch.store.queries.lookup import explain_no_match
from hpo_batch.store.queries.model import OBSERVATION_FIELDS
from hpo_batch.store.queries.records import PROVENANCE_FIELDS
from hpo_batch.store.queries.results import RESULT_FIELDS
from hpo_batch.store.queries.stats import NODE_FIELDS
from hpo_batch.store.store import Store
from hpo_batch.units import format_bytes

_TABLE_ROWS = 50
_DATA_ROWS = 1000
_CURVE_ROWS = 8
_OOM_ROWS = 10
_MODEL_FIELDS = ("signature", "name", "device")
_LEGEND = {
    "!": "! this model ran out of memory later in training; `hpo-batch show` names the trials",
    "*": "* larger batches meet a kernel's limit, not the memory's",
}


def list_results(
    search: Annotated[
        list[str] | None, Argument(metavar="WORDS", help="Look for any text of the table.")
    ] = None,
    name: Annotated[str | None, Option("--name", "--model", help='The exact name; "*" is any text.')] = None,
    gpu: options.Gpu = None,
    signature: Annotated[str | None, Option(help="The start of a signature.")] = None,
    study: options.Study = None,
    param: options.Params = None,
    host: options.Host = None,
    user: options.User = None,
    version: options.Version = None,
    since: options.Since = None,
    until: options.Until = None,
    late_oom: Annotated[
        bool, Option("--late-oom", help="Only models that ran out of memory in training.")
    ] = False,
    sort: Annotated[
        str, Option(help="date, name, signature, device, max_batch, peak, budget or weights.")
    ] = "-date",
    reverse: Annotated[bool, Option("--reverse", "--desc", "-r", help="As a minus before the key.")] = False,
    limit: Annotated[
        int | None,
        Option("--limit", "-n", min=1, help=f"Rows to a page: {_TABLE_ROWS} in a table, else {_DATA_ROWS}."),
    ] = None,
    page: Annotated[int, Option(min=1, help="Which page.")] = 1,
    offset: Annotated[int, Option(min=0, help="Rows to skip before the first page.")] = 0,
    everything: Annotated[bool, Option("--all", "-a", help="Every row, on one page.")] = False,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """The largest measured batch for each model, GPU and budget."""
    opened, params = Store(store), split_params(param)
    size = limit or (_TABLE_ROWS if output_format is Format.TABLE else _DATA_ROWS)
    skipped = offset + (page - 1) * size
    if reverse:
        sort = sort[1:] if sort.startswith("-") else f"-{sort}"
    labels = {"name": name, "gpu": gpu, "study": study, "host": host, "user": user, "version": version}
    found = opened.results(
        **labels,  # type: ignore[arg-type]
        signature=signature,
        params=params,
        since=since,
        until=until,
        search=" ".join(search or ()),
        late_oom=late_oom,
        sort=sort,
        limit=None if everything else size + 1,
        offset=skipped,
    )
    shown = found if everything else found[:size]
    output.print_records(shown, output_format, RESULT_FIELDS, _result_columns(shown, study is not None))
    if output_format is Format.TABLE:
        output.say(*(_LEGEND[mark] for mark in sorted({_mark(result) for result in shown} - {""})))
    if len(found) > len(shown):
        output.hint(f"Rows {skipped + 1} to {skipped + size}. For more: --page {page + 1}, or --all.")
    elif not found:
        typed = labels | {"search": " ".join(search or ())}
        lead = "This page is past the end." if skipped else "No result matches."
        output.hint(explain_no_match(opened.database, lead, typed, params))


def show(
    model: options.Model,
    gpu: options.Gpu = None,
    limit: Annotated[int, Option("--limit", "-n", min=1, help="The most GPUs and signatures to show.")] = 20,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """One model on every GPU: limits, breakdown, curve, speeds, observations and provenance."""
    opened = Store(store)
    found = opened.show(model, gpu=gpu, limit=limit + 1)
    shown = found[:limit]
    if output_format is Format.JSON:
        output.print_json(shown)
    elif output_format is Format.CSV:
        header = [
            *_MODEL_FIELDS,
            "basis",
            *OBSERVATION_FIELDS,
            "estimated_bytes",
            *PROVENANCE_FIELDS,
            "step_seconds",
        ]
        output.print_csv((row for one in shown for row in _flat(one)), header)
    else:
        for index, one in enumerate(shown):
            _print_model(one, gap=index > 0)
    if len(found) > limit:
        output.hint(f"These are the newest {limit}. Give a signature, --gpu or a higher --limit for others.")
    elif not found:
        output.hint(explain_no_match(opened.database, "It never ran on that GPU.", {"gpu": gpu}))


def fits(
    model: options.Model,
    size: Annotated[
        int | None,
        Argument(metavar="BATCH_SIZE", parser=options.batch_size, help="How many samples in a batch."),
    ] = None,
    batch_size: Annotated[int | None, options.batch_size_option("The same.")] = None,
    measured: Annotated[bool, Option("--measured", help="Only the GPUs on which it really ran.")] = False,
    fastest: Annotated[
        bool, Option("--fastest", help="The fastest first, among those that were timed.")
    ] = False,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """The GPUs that run a model at a batch size, smallest first."""
    sizes = {given for given in (size, batch_size) if given}
    if len(sizes) != 1:
        raise UsageError("Give one batch size, as in `hpo-batch fits resnet50 64`.")
    wanted = sizes.pop()
    gpus = [gpu for gpu in Store(store).fits(model, wanted) if gpu.basis == "measured" or not measured]
    is_mixed = len({gpu.signature for gpu in gpus}) > 1
    columns = [*_GPU_COLUMNS, SIGNATURE_COLUMN] if is_mixed else _GPU_COLUMNS
    if is_timed := any(gpu.samples_per_second for gpu in gpus):
        columns = [*columns, Column("samples/s", formatting.speed_in_words, is_figure=True)]
    if fastest:
        gpus.sort(key=lambda gpu: -(gpu.samples_per_second or 0))
    if fastest and gpus and not is_timed:
        output.hint("It was timed on none of these GPUs. Call prober.speeds(work) on each.")
    output.print_records(gpus, output_format, FIT_FIELDS, columns)
    if not gpus:
        output.hint(f"No GPU is known to run {model!r} at {wanted}. `hpo-batch show` tells what was tried.")
    elif output_format is Format.TABLE:
        output.say(*formatting.fits_caveats(gpus))
        _print_ooms([oom for gpu in gpus for oom in gpu.late_ooms])


def stats(
    study: options.Study = None,
    host: options.Host = None,
    user: options.User = None,
    version: options.Version = None,
    since: options.Since = None,
    until: options.Until = None,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """Hits, probes, time spent and saved, and late OOMs by node."""
    opened = Store(store)
    labels = {"study": study, "host": host, "user": user, "version": version}
    total = opened.stats(**labels, since=since, until=until)
    if output_format is Format.JSON:
        output.print_json(total)
    elif output_format is Format.CSV:
        output.print_csv(total.nodes, NODE_FIELDS)
    elif total.nodes:
        share = f" ({total.hits / (total.hits + total.probes):.0%} of answers)" if total.hits else ""
        output.print_fields(
            {
                "models": total.models,
                "probes": total.probes,
                "hits": f"{total.hits}{share}",
                "time spent": formatting.duration(total.seconds_spent),
                "time saved": f"{formatting.duration(total.seconds_saved)} (estimated)",
                "late OOMs": total.late_ooms,
            }
        )
        output.say("")
        output.print_table(total.nodes, _NODE_COLUMNS)
    if not total.nodes:
        output.hint(explain_no_match(opened.database, "Nothing matches.", labels))


def _flat(one: AttrDict) -> Iterator[dict[str, Any]]:
    model = {field: one[field] for field in _MODEL_FIELDS}
    yield from (model | seen | {"basis": "measured" if seen.exact else "hint"} for seen in one.observations)
    yield from (model | row | {"basis": "timed", "mode": "train"} for row in one.speeds)
    yield from (model | point | {"basis": "estimated", "mode": "train"} for point in one.curve)


def _print_model(one: AttrDict, *, gap: bool) -> None:
    output.heading(f"{formatting.title(one)} on {formatting.device_in_words(one)}", gap=gap)
    output.print_fields({"signature": one.signature, **formatting.model_in_words(one)})
    for result in one.results:
        output.heading(f"Limit under a budget of {format_bytes(result.budget_bytes)}", gap=True)
        output.print_fields(formatting.result_in_words(result, one))
    _print_ooms(one.late_ooms)
    if one.observations:
        output.heading("Observations (measured)", gap=True)
        output.print_table(one.observations, _OBSERVATION_COLUMNS)
        notes = dict.fromkeys((seen.batch_size, seen.message) for seen in one.observations if seen.message)
        if notes:
            output.print_fields({f"at {size}": message for size, message in notes})
    if one.speeds:
        output.heading("Speed (measured)", gap=True)
        output.print_table(one.speeds, _SPEED_COLUMNS)
        output.say(formatting.efficient_in_words(one.efficient_batch))
    if one.curve:
        output.heading("Curve (estimated)", gap=True)
        output.print_table(_thinned(one), _CURVE_COLUMNS)


def _print_ooms(ooms: list[AttrDict]) -> None:
    if ooms:
        output.heading("Out of memory in training", gap=True)
        output.print_table(ooms[:_OOM_ROWS], _OOM_COLUMNS)
    if ooms[_OOM_ROWS:]:
        output.say(f"and {len(ooms) - _OOM_ROWS:,} more, which --format json lists")


def _thinned(one: AttrDict) -> list[AttrDict]:
    """Powers of two, up to the second one above what was tried."""
    reach = 4 * max((seen.batch_size for seen in one.observations), default=32)
    points = [point for point in one.curve if point.batch_size.bit_count() == 1 and point.batch_size <= reach]
    return points[-_CURVE_ROWS:]


def _result_columns(results: list[AttrDict], is_by_study: bool) -> list[Column]:
    traits = dict(zip(map(id, results), formatting.traits(results, with_weights=True), strict=True))
    model = Column("model", lambda row: " ".join([formatting.title(row), *traits[id(row)]]))
    return [model, *_RESULT_COLUMNS, *(_TRIAL_COLUMNS if is_by_study else [_STUDY_COLUMN])]


def _mark(result: AttrDict) -> str:
    if result.late_ooms or result.late_oom_batch:
        return "!"
    return "*" if result.bound == "kernel" else ""


SIGNATURE_COLUMN = Column(
    "signature", lambda row: row.signature[: formatting.SHORT_SIGNATURE], is_figure=True
)
_RESULT_COLUMNS = [
    SIGNATURE_COLUMN,
    Column("device", lambda row: formatting.short_device(row.device)),
    Column("max batch", lambda row: f"{formatting.batch_in_words(row)}{_mark(row)}", is_figure=True),
    Column("peak", formatting.measured_peak, is_figure=True),
    Column("budget", lambda row: format_bytes(row.budget_bytes), is_figure=True),
    Column("when", lambda row: formatting.local_time(row.created_at), is_figure=True, from_width=110),
]
_STUDY_COLUMN = Column("study", formatting.trial_in_words, from_width=140)
_TRIAL_COLUMNS = [
    Column("study", lambda row: row.study, from_width=140),
    Column("trial", lambda row: row.trial, is_figure=True),
    Column("hyperparameters", lambda row: formatting.pairs_in_words(row.params), from_width=120),
]
_GPU_COLUMNS = [
    Column("GPU", lambda gpu: formatting.short_device(gpu.device)),
    Column("memory", formatting.capacity_in_words, is_figure=True),
    Column("peak", formatting.gpu_peak_in_words, is_figure=True),
    Column("basis", formatting.basis_in_words),
]
_NODE_COLUMNS = [
    Column("node", lambda node: node.host),
    Column("probes", lambda node: node.probes, is_figure=True),
    Column("hits", lambda node: node.hits, is_figure=True),
    Column("spent", lambda node: formatting.duration(node.seconds_spent), is_figure=True),
    Column("saved", lambda node: formatting.duration(node.seconds_saved), is_figure=True),
    Column("late OOMs", lambda node: node.late_ooms, is_figure=True),
    Column("the last", lambda node: formatting.local_time(node.last_late_oom_at), is_figure=True),
]
_OBSERVATION_COLUMNS = [
    Column("mode", formatting.mode_in_words),
    Column("batch", lambda seen: seen.batch_size, is_figure=True),
    Column("outcome", formatting.outcome_in_words),
    Column("peak", formatting.peak_in_words, is_figure=True),
    Column("allowed", lambda seen: format_bytes(seen.allowed_bytes), is_figure=True),
    Column("node", lambda seen: seen.host),
    Column("date", lambda seen: formatting.local_time(seen.created_at).split()[0], is_figure=True),
    Column("user", lambda seen: seen.user, from_width=100),
    Column("study", formatting.trial_in_words, from_width=120),
]
_OOM_COLUMNS = [
    Column("batch", lambda oom: oom.batch_size, is_figure=True),
    Column("study", formatting.trial_in_words),
    Column("user", lambda oom: oom.user),
    Column("node", lambda oom: oom.host),
    Column("when", lambda oom: formatting.local_time(oom.created_at), is_figure=True),
]
_SPEED_COLUMNS = [
    Column("batch", lambda row: row.batch_size, is_figure=True),
    Column("step", lambda row: f"{row.step_seconds * 1000:,.2f} ms", is_figure=True),
    Column("samples/s", lambda row: f"{row.samples_per_second:,.1f}", is_figure=True),
    Column("peak", lambda row: format_bytes(row.peak_bytes), is_figure=True),
]
_CURVE_COLUMNS = [
    Column("batch", lambda point: point.batch_size, is_figure=True),
    Column("memory", lambda point: f"~{format_bytes(point.estimated_bytes)}", is_figure=True),
]
