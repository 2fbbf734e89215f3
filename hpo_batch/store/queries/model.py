"""All that is stored about a model, in each environment where it ran."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import filterfalse

from sqlalchemy import Connection

from hpo_batch.formatting import title
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.gpus import GPUS
from hpo_batch.records import TIMED, Observation
from hpo_batch.speeds import Speeds, speeds_in
from hpo_batch.store.environments import equivalent_keys
from hpo_batch.store.queries.architectures import rows_meant
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import environments_of
from hpo_batch.store.queries.late_ooms import late_ooms_by_model
from hpo_batch.store.queries.records import provenance
from hpo_batch.store.queries.results import DEVICE_FIELDS, MODEL_FIELDS, Selection, find
from hpo_batch.store.rows import OBSERVED, Row, measurements_from, select_rows, training_from
from hpo_batch.store.schema import curves, observations, results

OBSERVATION_FIELDS = tuple(field for field in OBSERVED if field != "digest")
_CURVE_SIZES = tuple(2**power for power in range(17))


@dataclass(frozen=True)
class StoredModel:
    """One signature in one environment, with the rows of the environments that share them."""

    row: Row  # of `models`, with its environment's columns
    keys: Sequence[str]  # of those environments
    observation_rows: Sequence[Row]
    curve: Curve | None  # of training, as it was traced
    training: Sequence[Observation]  # the sound rows that bear on it, merged across nodes

    @cached_property
    def speeds(self) -> Speeds:
        return speeds_in(measurements_from([], filter(_is_timed, self.observation_rows)).observations)


def load(connection: Connection, row: Row) -> StoredModel:
    keys = equivalent_keys(connection, row["environment"])
    curve_rows, seen = (
        select_rows(connection, table, row["signature"], keys) for table in (curves, observations)
    )
    return StoredModel(row, keys, seen, *training_from(curve_rows, seen))


def show(
    connection: Connection, model: str, gpu: str | None, limit: int | None, known_as: str = ""
) -> list[AttrDict]:
    """A model can have several titles. The one that was asked for stands, or else ``known_as`` does."""
    found = rows_meant(connection, model)
    if gpu is not None:
        keys = environments_of(connection, gpu)
        found = [row for row in found if row["environment"] in keys]
    return [_record(connection, load(connection, row), known_as or model) for row in found[:limit]]


def _record(connection: Connection, known: StoredModel, asked_for: str) -> AttrDict:
    model = known.row
    is_its = results.c.signature == model["signature"], results.c.environment.in_(known.keys)
    answers = find(connection, Selection(sort="-budget"), *is_its)
    names = {title(one): one["name"] for one in (model, *answers)}
    ooms = late_ooms_by_model(connection, [model["signature"]])
    rows = sorted(
        filterfalse(_is_timed, known.observation_rows),
        key=lambda row: (row["mode"] != "train", row["mode"], row["batch_size"]),
    )
    return AttrDict(
        signature=model["signature"],
        name=names.get(asked_for, next(filter(None, names.values()), None)),
        **{field: model[field] for field in (*DEVICE_FIELDS, *MODEL_FIELDS, "environment")},
        settings=json.loads(model["settings"]),
        results=answers,
        late_ooms=ooms[model["signature"], model["device"]],
        curve=list(_points(known)),
        speeds=[AttrDict(asdict(row), samples_per_second=row.samples_per_second) for row in known.speeds],
        efficient_batch=known.speeds.efficient_batch or None,
        observations=[
            AttrDict(
                {field: row[field] for field in OBSERVATION_FIELDS},
                exact=bool(row["exact"]),
                **provenance(row),
            )
            for row in rows
        ],
    )


def _points(known: StoredModel) -> Iterator[AttrDict]:
    """The curve at each power of two and each size tried, until no GPU could hold it."""
    if known.curve is None:
        return
    curve = known.curve.corrected(known.training)
    tried = {seen.batch_size for seen in known.training if seen.mode == "train"}
    largest_bytes = max(known.row["capacity_bytes"], *(gpu.capacity_bytes for gpu in GPUS))
    # A replay takes milliseconds, and a lab may have tried hundreds of sizes.
    sample = sorted(tried, reverse=True)[:: len(tried) // len(_CURVE_SIZES) + 1]
    for size in sorted({*_CURVE_SIZES, *sample}):
        estimated_bytes = curve.bytes_at(size)
        yield AttrDict(batch_size=size, estimated_bytes=estimated_bytes)
        if estimated_bytes > largest_bytes and size >= max(tried, default=0):
            return


def _is_timed(row: Row) -> bool:
    return (row["mode"], row["variant"]) == TIMED
