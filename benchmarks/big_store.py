"""Fills a store with made-up models, for the benchmarks that need a large one."""

import hashlib
import os
import random
import time
from collections import defaultdict

from hpo_batch.memory.curve import Curve
from hpo_batch.records import Breakdown, Description, Environment, Limit, Observation, Origin
from hpo_batch.store import results, schema, upsert
from hpo_batch.store.database import Database
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.store.rows import rows_of
from hpo_batch.units import GIB, MIB

OBSERVATIONS_PER_MODEL = 10
GPUS = [
    Environment(kind="cuda", device=device, capacity_bytes=gib * GIB, settings={"torch": "2.13.0"})
    for device, gib in (("Tesla T4", 16), ("RTX 4090", 24), ("A100-40GB", 40), ("H100-80GB", 80))
]
_MODELS_AT_ONCE = 5000


def key_of(number: int) -> tuple[str, Environment]:
    """The signature and the GPU of a model. Each signature is on every GPU."""
    return hashlib.sha256(str(number // len(GPUS)).encode()).hexdigest(), GPUS[number % len(GPUS)]


def fill(store: str | os.PathLike[str], observations: int) -> None:
    """Store one answer and ten observations for each model, up to ``observations`` in all.

    Names are ``net-0`` to ``net-999``, studies ``study-0`` to ``study-99``, hosts ``node-0`` to ``node-31``
    and users ``user-0`` to ``user-7``. The parameters are ``width``, ``depth`` and ``lr``. Times go back a
    minute for each model.
    """
    count, now_us = observations // OBSERVATIONS_PER_MODEL, time.time_ns() // 1000
    with Database(store).writing() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA cache_size = -500000")
        for start in range(0, count, _MODELS_AT_ONCE):
            tables = defaultdict(list)
            for number in range(start, min(start + _MODELS_AT_ONCE, count)):
                stamp = {"host": f"node-{number % 32}", "username": f"user-{number % 8}"}
                stamp["created_us"] = now_us - number * 60_000_000
                for name, rows in rows_of(report_of(number)).items():
                    if name != schema.environments.name or number < len(GPUS):
                        tables[name] += [row | {k: v for k, v in stamp.items() if k in row} for row in rows]
            for table in upsert.DATA_TABLES:
                upsert.merge(connection, table, tables[table.name])
            models = [(row["signature"], row["environment"]) for row in tables[schema.models.name]]
            results.rebuild(connection, models)


def report_of(number: int) -> ProbeReport:
    (signature, gpu), architecture = key_of(number), number // len(GPUS)
    draw = random.Random(architecture)
    params = {"width": 2 ** draw.randint(5, 11), "depth": draw.randint(1, 12), "lr": draw.uniform(1e-4, 1e-1)}
    weights, per_sample = (
        params["width"] ** 2 * params["depth"] * 4,
        params["width"] * params["depth"] * 16384,
    )
    resident = Breakdown(weights=weights, gradients=weights, optimizer=2 * weights)
    polynomials = ((4.0 * weights, 0.0, 0.0), (0.0, float(per_sample), 0.0))
    curve = Curve(caching=False, resident=resident, polynomials=polynomials, events=(0, 1))
    allowed_bytes = gpu.capacity_bytes - 900 * MIB
    largest = (allowed_bytes - 4 * weights) // per_sample
    sizes = range(largest - OBSERVATIONS_PER_MODEL + 2, largest + 2)
    observations = tuple(
        Observation(
            mode="train",
            variant="",
            batch_size=size,
            digest=signature,
            exact=True,
            outcome="fits" if size <= largest else "oom",
            allowed_bytes=allowed_bytes,
            peak_bytes=4 * weights + size * per_sample,
            tensor_bytes=4 * weights + size * per_sample if size <= largest else 0,
            seconds=0.5,
        )
        for size in sizes
    )
    activations = largest * per_sample
    limit = Limit(
        max_batch=largest,
        bound="memory",
        eval_batch=None,
        peak_bytes=4 * weights + activations,
        budget_bytes=allowed_bytes,
        breakdown=Breakdown(**dict(resident) | {"activations": activations}),
        signature=signature,
        attempts=tuple(sizes),
    )
    return ProbeReport(
        signature=signature,
        environment=gpu,
        description=Description(
            name=f"net-{architecture % 1000}",
            model_class="Net",
            parameter_count=weights // 4,
            optimizer="Adam",
            autocast=None,
            sample_shapes="3 x 224 x 224",
        ),
        origin=Origin(study=f"study-{architecture % 100}", trial=architecture // 100, params=params),
        learned=Measurements(curves={("train", ""): curve}, observations=observations),
        limit=limit,
        seconds=5.0,
    )
