"""Small, valid records for tests of the store."""

import sqlalchemy as sa

from hpo_batch.memory.curve import Curve
from hpo_batch.records import Breakdown, Description, Environment, Limit, Observation, Origin
from hpo_batch.store.database import Database
from hpo_batch.store.exchange import Measurements, ProbeReport
from hpo_batch.units import GIB, MIB

SIGNATURE = "ab" * 32
A100 = Environment(kind="cuda", device="A100-80GB", capacity_bytes=80 * GIB, settings={"torch": "2.13.0"})
T4 = Environment(kind="cuda", device="T4", capacity_bytes=16 * GIB, settings={"torch": "2.13.0"})
CPU = Environment(kind="cpu", device="cpu", capacity_bytes=0, settings={"threads": "2"})
BUDGET = 70 * GIB


def curve(slope=GIB):
    polynomials = ((float(MIB), 0.0, 0.0), (0.0, float(slope), 0.0))
    return Curve(caching=False, resident=Breakdown(weights=MIB), polynomials=polynomials, events=(0, 1))


def observation(batch_size=64, outcome="fits", **changes):
    peak_bytes = MIB + batch_size * GIB
    usual = {"mode": "train", "variant": "", "digest": f"d{batch_size}", "exact": True, "seconds": 1.5}
    sizes = {"allowed_bytes": BUDGET, "peak_bytes": peak_bytes, "tensor_bytes": peak_bytes}
    return Observation(batch_size=batch_size, outcome=outcome, **usual | sizes | changes)


def limit(max_batch=64, bound="memory", *, signature=SIGNATURE, budget_bytes=BUDGET, attempts=(64,)):
    return Limit(
        max_batch=max_batch,
        bound=bound,
        eval_batch=None,
        peak_bytes=MIB + max_batch * GIB,
        budget_bytes=budget_bytes,
        breakdown=Breakdown(weights=MIB, activations=max_batch * GIB),
        signature=signature,
        attempts=attempts,
    )


def report(signature=SIGNATURE, environment=A100, *, name="net", study="search", params=None, **changes):
    """A probe that found 64. Pass ``learned=`` or ``limit=`` for anything else."""
    description = Description(
        name=name,
        model_class="Net",
        parameter_count=2**33,
        optimizer="Adam",
        autocast=None,
        sample_shapes="8",
    )
    usual = {
        "description": description,
        "origin": Origin(study=study, trial=3, params=params or {"width": 128}),
        "learned": Measurements(curves={("train", ""): curve()}, observations=(observation(),)),
        "limit": limit(signature=signature),
        "seconds": 2.0,
    }
    return ProbeReport(signature=signature, environment=environment, **usual | changes)


def hit(max_batch=64, bound="memory", budget_bytes=BUDGET, **changes):
    answer = limit(max_batch, bound, budget_bytes=budget_bytes, attempts=())
    return report(learned=Measurements(), limit=answer, **changes)


def measured(*observations, **changes):
    return report(learned=Measurements(observations=observations), limit=None, **changes)


def stored(url, table):
    """A table's rows as dicts, in the order of its key."""
    with Database(url).reading() as connection:
        return [
            dict(row) for row in connection.execute(sa.select(table).order_by(*table.primary_key)).mappings()
        ]
