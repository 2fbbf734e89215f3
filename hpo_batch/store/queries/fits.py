"""Which GPUs run a model at a batch size, and how well that is known."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import Connection, select

from hpo_batch.errors import UsageError
from hpo_batch.memory.evidence import first_unsafe_after_late_oom
from hpo_batch.memory.gpus import GPUS, find_gpu, usable_bytes
from hpo_batch.records import Observation
from hpo_batch.store.queries import lookup
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.store.queries.model import Evidence, described, evidence
from hpo_batch.store.queries.results import MODEL_FIELDS
from hpo_batch.store.schema import environments

FIT_FIELDS = (
    "device",
    "capacity_bytes",
    "batch_size",
    "peak_bytes",
    "basis",
    "measured_batch",
    "source",
    "signature",
)

Gpu = tuple[str, int]  # its name and capacity

# A failure with this much of a GPU's memory is a failure of that GPU.
_MOST_OF_A_GPU = 0.8
# The catalogue's capacity and a driver's differ a little.
_SAME_CAPACITY = 0.1


def fits(connection: Connection, model: str, batch_size: int) -> list[AttrDict]:
    meant = lookup.models_meant(connection, model)
    rows = described(connection, meant)
    # One model has a signature for each kind of device, but never two in one environment.
    if len({row["environment"] for row in rows}) < len(rows) or (
        len({row["signature"] for row in rows}) > 1
        and len({tuple(row[field] for field in MODEL_FIELDS) for row in rows}) > 1
    ):
        raise lookup.ambiguity(connection, f"Several different models go by {model!r}", meant)
    known = [evidence(connection, row) for row in rows]
    by_gpu: dict[Gpu, list[Evidence]] = defaultdict(list)
    for one in known:
        by_gpu[one.model["device"], one.model["capacity_bytes"]].append(one)
    found = {gpu: ran for gpu, ours in by_gpu.items() if (ran := _measured(gpu, ours, batch_size))}
    others = [gpu for gpu in _gpus(connection) if gpu not in found]
    records = [*found.values(), *_estimated(others, known, batch_size)]
    return sorted(
        records, key=lambda record: (record.capacity_bytes, record.basis != "measured", record.device)
    )


def _measured(gpu: Gpu, known: Sequence[Evidence], batch_size: int) -> AttrDict | None:
    """From the smallest run of at least this size that no failure on the GPU belies."""
    tried = [seen for one in known for seen in _training(one)]
    runs = [
        (seen, one)
        for one in known
        for seen in _training(one)
        if seen.outcome == "fits"
        and batch_size <= seen.batch_size
        and not _is_ruled_out(tried, batch_size, seen.allowed_bytes)
        and (seen.batch_size == batch_size or _holds_below(one, seen, batch_size))
    ]
    if not runs:
        return None
    seen, one = min(runs, key=lambda run: (not run[0].exact, run[0].batch_size, -run[0].peak_bytes))
    basis = "measured" if seen.exact else "hint"
    return _record(gpu, one, batch_size, seen.peak_bytes, basis, seen.batch_size)


def _is_ruled_out(tried: Sequence[Observation], batch_size: int, allowed_bytes: int) -> bool:
    """As a probe would judge it. More memory does not cure a kernel's limit."""
    return any(
        batch_size >= first_unsafe_after_late_oom(seen.batch_size, seen.allowed_bytes, allowed_bytes)
        if seen.outcome == "late_oom"
        else batch_size >= seen.batch_size
        and (seen.outcome == "kernel" or allowed_bytes <= seen.allowed_bytes)
        for seen in tried
        if seen.outcome != "fits"
    )


def _holds_below(known: Evidence, run: Observation, batch_size: int) -> bool:
    """Under a caching allocator, a smaller batch can fail where a larger one ran."""
    return not (known.curve and known.curve.caching) or known.curve.fits(batch_size, run.allowed_bytes)


def _estimated(gpus: Sequence[Gpu], known: Sequence[Evidence], batch_size: int) -> Iterator[AttrDict]:
    failures = [
        (seen, one.model["capacity_bytes"])
        for one in known
        for seen in _training(one)
        if seen.outcome != "fits" and seen.batch_size <= batch_size
    ]
    traced = [(one, one.curve) for one in known if one.curve]
    if not traced:
        return
    tried = [seen for one in known for seen in _training(one)]
    too_few_bytes = max((seen.allowed_bytes for seen, _ in failures), default=0)
    too_small = max((gpu for seen, gpu in failures if seen.allowed_bytes >= _MOST_OF_A_GPU * gpu), default=0)
    source, curve = max(traced, key=lambda pair: pair[1].caching)  # the newest, and from a GPU if any is
    curve = replace(curve, caching=True)
    roomy_bytes = curve.bytes_at(batch_size)
    for gpu in gpus:
        allowed_bytes = usable_bytes(gpu[1])
        if gpu[1] <= too_small * (1 + _SAME_CAPACITY) or _is_ruled_out(tried, batch_size, allowed_bytes):
            continue
        if roomy_bytes <= allowed_bytes or curve.fits(batch_size, allowed_bytes):
            peak_bytes = (
                roomy_bytes if roomy_bytes <= allowed_bytes else curve.bytes_at(batch_size, allowed_bytes)
            )
            yield _record(gpu, source, batch_size, max(peak_bytes, too_few_bytes), "estimated", None)


def _gpus(connection: Connection) -> list[Gpu]:
    """The store's own GPUs, and those of the catalogue that are not among them."""
    query = select(environments.c.device, environments.c.capacity_bytes).where(environments.c.kind == "cuda")
    ours = [(device, capacity_bytes) for device, capacity_bytes in connection.execute(query.distinct())]
    catalogue = {gpu.name: gpu.capacity_bytes for gpu in GPUS}
    for device, capacity_bytes in ours:
        with suppress(UsageError):
            twin = find_gpu(device)
            if abs(capacity_bytes / twin.capacity_bytes - 1) < _SAME_CAPACITY:
                catalogue.pop(twin.name, None)
    return [*ours, *catalogue.items()]


def _training(known: Evidence) -> list[Observation]:
    """Whole-batch steps, and the late OOMs of splits, whose chunks are batches of that size too."""
    return [
        seen
        for seen in known.observations
        if seen.mode == "train" or (seen.mode == "split" and seen.outcome == "late_oom")
    ]


def _record(
    gpu: Gpu, source: Evidence, batch_size: int, peak_bytes: int, basis: str, measured_batch: int | None
) -> AttrDict:
    origin = (source.model["device"], source.model["signature"])
    return AttrDict(
        zip(FIT_FIELDS, (*gpu, batch_size, peak_bytes, basis, measured_batch, *origin), strict=True)
    )
