"""The GPUs that run a model at a batch size, and how well that is known."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter

from sqlalchemy import Connection

from hpo_batch.errors import UsageError, tolerating
from hpo_batch.memory.gpus import GPUS, find_gpu, usable_bytes
from hpo_batch.memory.safe_sizes import first_ruled_out, pass_for
from hpo_batch.speeds import speed_at
from hpo_batch.store.environments import is_same_gpu, stored_environments
from hpo_batch.store.queries import architectures, lookup
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.late_ooms import late_ooms_by_model
from hpo_batch.store.queries.model import StoredModel, load
from hpo_batch.store.rows import Row

FIT_FIELDS = (
    "device",
    "capacity_bytes",
    "batch_size",
    "peak_bytes",
    "basis",
    "measured_batch",
    "source",
    "signature",
    "late_ooms",
    "samples_per_second",
)

_LARGEST_BATCH = 2**62
# A failure with this much of a GPU's memory is a failure of that GPU.
_MOST_OF_A_GPU = 0.8
# The catalogue's capacity and a driver's differ by up to this share.
_CATALOGUE_TOLERANCE = 0.1


def fits(connection: Connection, model: str, batch_size: int) -> list[AttrDict]:
    batch_size = min(batch_size, _LARGEST_BATCH)
    rows = architectures.rows_meant(connection, model)
    if len(found := architectures.architectures(rows)) > 1:
        candidates = architectures.summaries(connection, model, found)
        raise lookup.AmbiguousModel(f"Several different models go by {model!r}", candidates)
    # In one order, whichever of its signatures was asked for.
    known = [load(connection, row) for row in sorted(rows, key=itemgetter("created_us"), reverse=True)]
    alike = [load(connection, row) for row in architectures.lookalikes(connection, rows)]
    records, unmeasured = [], []
    for gpu in _devices(connection):
        if record := _measured(gpu, [one for one in known if is_same_gpu(one.row, gpu)], batch_size):
            records.append(record)
        elif gpu["kind"] == "cuda":
            unmeasured.append(gpu)
    records += _estimated(unmeasured, known, alike, batch_size)
    ooms = late_ooms_by_model(connection, {row["signature"] for row in rows})
    for record in records:
        on_it = [oom for (_, device), its in ooms.items() if device == record.device for oom in its]
        record["late_ooms"] = sorted(on_it, key=itemgetter("created_at"), reverse=True)
    return sorted(records, key=lambda one: (one.capacity_bytes, one.basis != "measured", one.device))


def _measured(gpu: Row, known: Sequence[StoredModel], batch_size: int) -> AttrDict | None:
    """The pass that a probe would answer from, under a budget that was tried on this GPU.

    A failure under other library versions or flags counts against it too.
    """
    tried = [seen for one in known for seen in one.training]
    for basis in ("measured", "hint"):
        for one in known:
            usable = [
                seen for seen in one.training if seen.exact or seen.outcome == "late_oom" or basis == "hint"
            ]
            curve = one.curve and one.curve.corrected(usable)
            for allowed_bytes in sorted({seen.allowed_bytes for seen in usable}, reverse=True):
                unsafe = first_ruled_out(tried, allowed_bytes, caching=bool(curve and curve.caching))
                if batch_size < unsafe and (seen := pass_for(batch_size, usable, allowed_bytes, curve)):
                    return _record(gpu, one, batch_size, seen.peak_bytes, basis, seen.batch_size)
    return None


def _estimated(
    gpus: Sequence[Row], known: Sequence[StoredModel], alike: Sequence[StoredModel], batch_size: int
) -> Iterator[AttrDict]:
    """The failures of what may be the same model count against a GPU too."""
    traced = [(one, one.curve.corrected(one.training)) for one in known if one.curve]
    if not traced:
        return
    tried = [seen for one in (*known, *alike) for seen in one.training]
    failures = [
        (seen.allowed_bytes, one.row["capacity_bytes"])
        for one in (*known, *alike)
        for seen in one.training
        if seen.outcome != "fits" and seen.batch_size <= batch_size
    ]
    too_few_bytes = max((allowed for allowed, _ in failures), default=0)
    too_small = max((whole for allowed, whole in failures if allowed >= _MOST_OF_A_GPU * whole), default=0)
    bytes_at = cache(lambda index, *cap: replace(traced[index][1], caching=True).bytes_at(batch_size, *cap))
    for gpu in gpus:
        allowed_bytes = usable_bytes(gpu["device"], gpu["capacity_bytes"])
        is_too_small = gpu["capacity_bytes"] <= too_small * (1 + _CATALOGUE_TOLERANCE)
        if is_too_small or batch_size >= first_ruled_out(tried, allowed_bytes, caching=True):
            continue
        # The newest curve from this GPU, else from any GPU, else from the CPU.
        ranks = [(is_same_gpu(one.row, gpu), curve.caching) for one, curve in traced]
        best = ranks.index(max(ranks))
        peak_bytes = bytes_at(best) if bytes_at(best) <= allowed_bytes else bytes_at(best, allowed_bytes)
        if peak_bytes <= allowed_bytes:
            yield _record(gpu, traced[best][0], batch_size, max(peak_bytes, too_few_bytes), "estimated", None)


def _devices(connection: Connection) -> list[Row]:
    """Each device of the store once, and the GPUs of the catalogue that are not among them."""
    found: list[Row] = []
    catalogue = {gpu.name: gpu.capacity_bytes for gpu in GPUS}
    for row in sorted(stored_environments(connection), key=lambda row: row["capacity_bytes"]):
        if not any(is_same_gpu(row, smaller) for smaller in found):
            found.append(row)
            with tolerating(UsageError, doing="matching a stored device to the catalogue"):
                listed = find_gpu(row["device"])
                if math.isclose(row["capacity_bytes"], listed.capacity_bytes, rel_tol=_CATALOGUE_TOLERANCE):
                    catalogue.pop(listed.name, None)
    return found + [
        {"kind": "cuda", "device": name, "capacity_bytes": size} for name, size in catalogue.items()
    ]


def _record(
    gpu: Row, source: StoredModel, batch_size: int, peak_bytes: int, basis: str, measured_batch: int | None
) -> AttrDict:
    speed = speed_at(batch_size, source.speeds) if is_same_gpu(source.row, gpu) else None
    found = (gpu["device"], gpu["capacity_bytes"], batch_size, peak_bytes, basis, measured_batch)
    return AttrDict(
        zip(FIT_FIELDS, (*found, source.row["device"], source.row["signature"], [], speed), strict=True)
    )
