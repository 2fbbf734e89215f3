"""All that is stored about a model, in each environment where it ran."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, select

from hpo_batch.memory.curve import Curve
from hpo_batch.memory.gpus import GPUS
from hpo_batch.records import Observation
from hpo_batch.store.queries import lookup
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.filters import Condition
from hpo_batch.store.queries.results import DEVICE_FIELDS, MODEL_FIELDS, about_model, find, provenance
from hpo_batch.store.results import is_model
from hpo_batch.store.rows import OBSERVED, measurements_from
from hpo_batch.store.schema import curves, environments, models, observations, results

OBSERVATION_FIELDS = tuple(field for field in OBSERVED if field != "digest")
_CURVE_SIZES = tuple(2**power for power in range(17))


@dataclass(frozen=True)
class Evidence:
    """One signature in one environment."""

    model: Mapping[Any, Any]  # the row of `models`, with its environment's
    rows: Sequence[Mapping[Any, Any]]  # of `observations`
    observations: Sequence[Observation]  # the sound ones, merged across nodes
    curve: Curve | None  # of training, bent through what was measured


def described(connection: Connection, *conditions: Condition, limit: int | None = None) -> list[Any]:
    """Rows of ``models`` with their environments, newest first."""
    query = (
        select(models, *(environments.c[field] for field in (*DEVICE_FIELDS, "settings")))
        .join(environments, environments.c.id == models.c.environment)
        .where(*conditions)
        .order_by(models.c.created_us.desc(), *models.primary_key)
    )
    return list(connection.execute(query.limit(limit)).mappings())


def evidence(connection: Connection, model: Mapping[Any, Any]) -> Evidence:
    def rows(table: Table) -> list[Any]:
        query = select(table).where(*is_model(table, (model["signature"], model["environment"])))
        return list(connection.execute(query).mappings())

    seen = rows(observations)
    known = measurements_from([row for row in rows(curves) if row["mode"] == "train"], seen)
    curve = known.curves.get(("train", ""))
    trained = [one for one in known.observations if one.mode == "train" and one.outcome != "late_oom"]
    return Evidence(model, seen, known.observations, curve and curve.corrected(trained))


def show(connection: Connection, model: str, gpu: str | None, limit: int | None) -> list[AttrDict]:
    on_gpu = about_model(connection, models, gpu=gpu)
    found = described(connection, lookup.models_meant(connection, model), *on_gpu, limit=limit)
    return [_record(connection, evidence(connection, row), model) for row in found]


def _record(connection: Connection, known: Evidence, asked_for: str) -> AttrDict:
    model = known.model
    answers = find(connection, is_model(results, (model["signature"], model["environment"])), sort="-budget")
    names = [name for name in (model["name"], *(answer.name for answer in answers)) if name]
    ordered = sorted(known.rows, key=lambda row: (row["mode"] != "train", row["mode"], row["batch_size"]))
    return AttrDict(
        signature=model["signature"],
        name=asked_for if asked_for in names else next(iter(names), None),
        **{field: model[field] for field in (*DEVICE_FIELDS, *MODEL_FIELDS, "environment")},
        settings=json.loads(model["settings"]),
        results=answers,
        curve=list(_points(known)),
        observations=[
            AttrDict({field: row[field] for field in OBSERVATION_FIELDS}, **provenance(row))
            for row in ordered
        ],
    )


def _points(known: Evidence) -> Iterator[AttrDict]:
    """The curve at each power of two and each size tried, until no GPU could hold it."""
    if known.curve is None:
        return
    tried = {seen.batch_size for seen in known.observations if seen.mode == "train"}
    largest_bytes = max(known.model["capacity_bytes"], *(gpu.capacity_bytes for gpu in GPUS))
    # A replay takes milliseconds, and a lab may have tried hundreds of sizes.
    sample = sorted(tried, reverse=True)[:: len(tried) // len(_CURVE_SIZES) + 1]
    for size in sorted({*_CURVE_SIZES, *sample}):
        estimated_bytes = known.curve.bytes_at(size)
        yield AttrDict(batch_size=size, estimated_bytes=estimated_bytes)
        if estimated_bytes > largest_bytes and size >= max(tried, default=0):
            return
