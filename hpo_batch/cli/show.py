"""``show``: one model on every card."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from hpo_batch import formatting
from hpo_batch.cli import options, output
from hpo_batch.cli.ask import open_store, why_nothing
from hpo_batch.cli.output import Column, Format
from hpo_batch.store.queries.record import PROVENANCE_FIELDS, Record
from hpo_batch.units import format_bytes

_MODEL_FIELDS = ("signature", "name", "device")


def show(
    model: options.Model,
    gpu: options.Card = None,
    limit: Annotated[int, Option("--limit", "-n", min=1, help="The most cards and signatures to show.")] = 20,
    output_format: options.OutputFormat = Format.TABLE,
    store: options.StoreUrl = None,
) -> None:
    """One model on every card: limits, breakdown, curve, observations and provenance."""
    from hpo_batch.store.queries.model import OBSERVATION_FIELDS

    opened = open_store(store)
    found = opened.show(model, gpu=gpu, limit=limit + 1)
    shown = found[:limit]
    if output_format is Format.JSON:
        output.print_json(shown)
    elif output_format is Format.CSV:
        header = [*_MODEL_FIELDS, "basis", *OBSERVATION_FIELDS, "estimated_bytes", *PROVENANCE_FIELDS]
        output.print_csv((row for one in shown for row in _flat(one)), header)
    else:
        for index, one in enumerate(shown):
            output.say(*[""] * bool(index))
            _print(one)
    if len(found) > limit:
        output.hint(f"These are the newest {limit}. Give a signature, --gpu or a higher --limit for others.")
    elif not found:
        output.hint(why_nothing(opened, {"gpu": gpu}, "It never ran on that card."))


def _flat(one: Record) -> Iterator[dict[str, Any]]:
    model = {field: one[field] for field in _MODEL_FIELDS}
    yield from (model | seen | {"basis": "measured" if seen.exact else "hint"} for seen in one.observations)
    yield from (model | point | {"basis": "estimated", "mode": "train"} for point in one.curve)


def _print(one: Record) -> None:
    output.heading(f"{formatting.title(one)} on {formatting.device_in_words(one)}")
    output.print_fields({"signature": one.signature, **formatting.model_in_words(one)})
    for result in one.results:
        output.heading(f"Limit under a budget of {format_bytes(result.budget_bytes)}", gap=True)
        output.print_fields(formatting.result_in_words(result, one))
    if one.observations:
        output.heading("Observations (measured)", gap=True)
        output.print_table(one.observations, _OBSERVATION_COLUMNS)
        notes = dict.fromkeys((seen.batch_size, seen.message) for seen in one.observations if seen.message)
        if notes:
            output.print_fields({f"at {size}": message for size, message in notes})
    if one.curve:
        output.heading("Curve (estimated)", gap=True)
        output.print_table(_thinned(one), _CURVE_COLUMNS)


def _thinned(one: Record) -> list[Record]:
    """Powers of two, up to the second one above what was tried."""
    reach = 4 * max((seen.batch_size for seen in one.observations), default=32)
    return [point for point in one.curve if point.batch_size.bit_count() == 1 and point.batch_size <= reach][
        -8:
    ]


_OBSERVATION_COLUMNS: list[Column[Record]] = [
    Column("mode", lambda seen: seen.mode),
    Column("batch", lambda seen: seen.batch_size, is_figure=True),
    Column("outcome", formatting.outcome_in_words),
    Column("peak", formatting.peak_in_words, is_figure=True),
    Column("allowed", lambda seen: format_bytes(seen.allowed_bytes), is_figure=True),
    Column("node", lambda seen: seen.host),
    Column("date", lambda seen: formatting.local_time(seen.created_at).split()[0], is_figure=True),
    Column("user", lambda seen: seen.user, from_width=100),
    Column("study", formatting.trial_in_words, from_width=120),
]
_CURVE_COLUMNS: list[Column[Record]] = [
    Column("batch", lambda point: point.batch_size, is_figure=True),
    Column("memory", lambda point: f"~{format_bytes(point.estimated_bytes)}", is_figure=True),
]
