"""``list``, ``fits`` and ``stats``."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hpo_batch import formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.output import Column, Format
from hpo_batch.errors import UsageError
from hpo_batch.store.queries.record import Record
from hpo_batch.units import format_bytes

if TYPE_CHECKING:
    from hpo_batch.store.store import Store

_TABLE_ROWS = 50
_DATA_ROWS = 1000
_LEGEND = {
    "!": "! lowered, since this model ran out of memory later in training",
    "*": "* larger batches meet a kernel's limit, not the memory's",
}


def open_store(url: str | None) -> "Store":
    from hpo_batch.store.store import Store

    return Store(url)


def list_results(
    search: Annotated[
        list[str] | None, Argument(metavar="WORDS", help="Look in names, classes, cards and signatures.")
    ] = None,
    name: Annotated[str | None, Option("--name", "--model", help='The exact name; "*" is any text.')] = None,
    gpu: options.Card = None,
    signature: Annotated[str | None, Option(help="The start of a signature.")] = None,
    study: options.Study = None,
    param: options.Params = None,
    host: options.Host = None,
    user: options.User = None,
    version: options.Version = None,
    since: options.Since = None,
    until: options.Until = None,
    late_oom: Annotated[
        bool, Option("--late-oom", help="Only answers that later ran out of memory.")
    ] = False,
    sort: Annotated[
        str, Option(help="date, name, signature, device, max_batch, peak, budget or parameters.")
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
    """The largest measured batch for each model, card and budget."""
    from hpo_batch.store.queries.filters import split_params
    from hpo_batch.store.queries.results import FIELDS

    opened, params = open_store(store), split_params(param)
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
    output.print_records(shown, output_format, FIELDS, _RESULT_COLUMNS)
    if output_format is Format.TABLE:
        output.say(*(_LEGEND[mark] for mark in sorted({_mark(result) for result in shown} - {""})))
    if len(found) > len(shown):
        output.hint(f"Rows {skipped + 1} to {skipped + size}. For more: --page {page + 1}, or --all.")
    elif not found:
        typed = labels | {"name": name or " ".join(search or ()) or None}
        lead = "This page is past the end." if skipped else "No result matches."
        output.hint(why_nothing(opened, typed, lead, list(params)))


def fits(
    model: options.Model,
    size: Annotated[
        int | None, Argument(metavar="BATCH_SIZE", min=1, help="How many samples in a batch.")
    ] = None,
    batch_size: Annotated[
        int | None, Option("--batch-size", "--batch", "-b", min=1, help="The same.")
    ] = None,
    measured: Annotated[bool, Option("--measured", help="Only the cards on which it really ran.")] = False,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """The cards that run a model at a batch size, smallest first."""
    from hpo_batch.store.queries.fits import FIELDS

    sizes = {given for given in (size, batch_size) if given}
    if len(sizes) != 1:
        raise UsageError("Give one batch size, as in `hpo-batch fits resnet50 64`.")
    wanted = sizes.pop()
    cards = [
        card for card in open_store(store).fits(model, wanted) if card.basis == "measured" or not measured
    ]
    is_mixed = len({card.signature for card in cards}) > 1
    output.print_records(cards, output_format, FIELDS, [*_CARD_COLUMNS, *[SIGNATURE_COLUMN] * is_mixed])
    bases = {card.basis for card in cards}
    if not cards:
        output.hint(f"No card is known to run {model!r} at {wanted}. `hpo-batch show` tells what was tried.")
    elif output_format is Format.TABLE:
        if is_mixed:
            output.say("The signatures differ, as cards make them do. A change to the step would, too.")
        if "hint" in bases:
            output.say("A hint really ran, but its trace was inexact, so your step may differ from it.")
        if "estimated" in bases:
            output.say("An estimate (~) never ran on that card at this size. Probe before relying on it.")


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
    from hpo_batch.store.queries.stats import NODE_FIELDS

    opened = open_store(store)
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
        output.hint(why_nothing(opened, labels, "Nothing matches."))


def why_nothing(
    store: "Store", labels: Mapping[str, str | None], lead: str, params: Sequence[str] = ()
) -> str:
    from hpo_batch.store.queries.lookup import explain_no_match

    return explain_no_match(
        store.database, [*labels.items(), *(("parameter", name) for name in params)], lead
    )


def _mark(result: Record) -> str:
    return "!" if result.late_oom_batch else "*" if result.bound == "kernel" else ""


SIGNATURE_COLUMN: Column[Record] = Column(
    "signature", lambda row: row.signature[: formatting.SHORT_SIGNATURE], is_figure=True
)
_RESULT_COLUMNS: list[Column[Record]] = [
    Column("model", formatting.title),
    SIGNATURE_COLUMN,
    Column("device", lambda row: formatting.short_device(row.device)),
    Column("max batch", lambda row: f"{formatting.batch_in_words(row)}{_mark(row)}", is_figure=True),
    Column("peak", formatting.measured_peak, is_figure=True),
    Column("budget", lambda row: format_bytes(row.budget_bytes), is_figure=True),
    Column("when", lambda row: formatting.local_time(row.created_at), is_figure=True, from_width=110),
    Column("study", formatting.trial_in_words, from_width=140),
]
_CARD_COLUMNS: list[Column[Record]] = [
    Column("card", lambda card: formatting.short_device(card.device)),
    Column("memory", formatting.capacity_in_words, is_figure=True),
    Column("peak", formatting.card_peak_in_words, is_figure=True),
    Column("basis", formatting.basis_in_words),
]
_NODE_COLUMNS: list[Column[Record]] = [
    Column("node", lambda node: node.host),
    Column("probes", lambda node: node.probes, is_figure=True),
    Column("hits", lambda node: node.hits, is_figure=True),
    Column("spent", lambda node: formatting.duration(node.seconds_spent), is_figure=True),
    Column("saved", lambda node: formatting.duration(node.seconds_saved), is_figure=True),
    Column("late OOMs", lambda node: node.late_ooms, is_figure=True),
    Column(
        "the last", lambda node: node.last_late_oom_at and formatting.local_time(node.last_late_oom_at), True
    ),
]
