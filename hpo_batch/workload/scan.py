"""Find a data set's heaviest samples, once for all trials."""

import itertools
import logging
import math
import threading
import time
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from hpo_batch.errors import Error, InvalidWorkload, WorkloadError, warn
from hpo_batch.workload.containers import Shapes, copy_sample, shapes_of
from hpo_batch.workload.ranking import Ranking, Tier
from hpo_batch.workload.references import reachable
from hpo_batch.workload.rng import seed_generators
from hpo_batch.workload.state import preserve_state

MOST_SAMPLES = 200_000
SECONDS_WHILE_UNIFORM = 20.0
SECONDS_WHEN_UNEVEN = 120.0
_SAMPLES_OF_TENSORS = 256
_SPOT_CHECKS = 8
_REMEMBERED_SCANS = 8

logger = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Scan:
    orders: list[list[Tier]]
    records: int  # how many samples lead each order, as the longest of some axis
    lightest: Tier | None  # None when all samples are of one size
    length: int | None  # None for a stream that did not end
    spot_checks: dict[int, Shapes]  # read again before the scan is reused, in case the data set has changed
    settings: object


_scans: OrderedDict[tuple[int, object], tuple[Callable[[], object], Scan]] = OrderedDict()
_lock = threading.RLock()


def scan(dataset: Any, collate: Collate) -> Scan:
    """The data set's position, attributes and generators stay as they were."""
    key = id(dataset), getattr(collate, "__code__", type(collate))
    with _lock, reading():
        reference, found = _scans.get(key, (lambda: None, None))
        if found is None or reference() is not dataset or _has_changed(found, dataset, collate):
            settings = _settings(dataset, collate)
            with preserve_state(dataset, collate):
                found = _read(dataset, collate, settings)
            _scans[key] = _reference(dataset), found
        _scans.move_to_end(key)
        if len(_scans) > _REMEMBERED_SCANS:
            _scans.popitem(last=False)
    return found


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise WorkloadError(f"Reading the data set failed:\n{traceback.format_exc()}") from error


def _read(dataset: Any, collate: Collate, settings: object) -> Scan:
    is_stream = isinstance(dataset, IterableDataset)
    length = None if is_stream else len(dataset)
    has_one_size = _is_tensors(dataset) and collate is default_collate
    most = _SAMPLES_OF_TENSORS if has_one_size else MOST_SAMPLES
    ranking, started = Ranking(), time.monotonic()
    spot_checks: dict[int, Shapes] = {}
    for position, sample in _samples(dataset, _spread(length or 0)):
        seconds = SECONDS_WHILE_UNIFORM if ranking.is_uniform else SECONDS_WHEN_UNEVEN
        if ranking.seen >= most or (ranking.seen and time.monotonic() - started > seconds):
            if not has_one_size:
                _warn_of_short_scan(ranking, length)
            break
        shapes = _measure(sample, collate)
        ranking.add(position, sample, shapes)
        if len(spot_checks) < _SPOT_CHECKS:
            spot_checks[position] = shapes
    else:
        length = ranking.seen
    if not ranking.seen:
        raise InvalidWorkload("data is empty: it has no samples to make a batch from.")
    orders = ranking.orders(scale=(length or MOST_SAMPLES * ranking.seen) / ranking.seen)
    if not is_stream:
        spot_checks |= {tier.position: tier.shapes for tier in orders[0][:_SPOT_CHECKS]}
    return Scan(orders, len(ranking.records()), ranking.lightest(), length, spot_checks, settings)


def _has_changed(found: Scan, dataset: Any, collate: Collate) -> bool:
    if _settings(dataset, collate) != found.settings:
        return True
    with preserve_state(dataset, collate):
        samples = itertools.islice(_samples(dataset, found.spot_checks), len(found.spot_checks))
        return {position: _measure(sample, collate) for position, sample in samples} != found.spot_checks


def _settings(dataset: Any, collate: Collate) -> object:
    """What tells cheaply that a data set has changed. A stream's heaviest samples cannot be read again."""
    if isinstance(dataset, IterableDataset):
        return [item for item in reachable(dataset, collate) if isinstance(item, int | float | str)]
    return hash(tuple(map(id, dataset))) if type(dataset) is list else len(dataset)


def _samples(dataset: Any, positions: Iterable[int]) -> Iterator[tuple[int, Any]]:
    """Seeded, so that random crops give the same sizes, and so the same signature, in every process."""
    if not isinstance(dataset, IterableDataset):
        for position in positions:
            seed_generators(position % 2**32)
            yield position, dataset[position]
        return
    for item in reachable(dataset):
        if isinstance(item, Iterator) and _can_be_used_up(item):
            raise InvalidWorkload(
                f"data reads from an open {type(item).__name__}, which a probe would use up. Open the source "
                "in __iter__, or pass a function batch_size -> batch."
            )
    seed_generators(0)
    yield from enumerate(dataset)


def _can_be_used_up(iterator: Any) -> bool:
    if hasattr(iterator, "readable"):  # a log's stream is an iterator too
        return not iterator.closed and iterator.readable() and not iterator.writable()
    return getattr(iterator, "gi_frame", True) is not None


def _measure(sample: Any, collate: Collate) -> Shapes:
    shapes = shapes_of(sample, "sample")
    if collate is not default_collate:
        # A collate function that tokenizes, trims or looks up decides the size. It may refuse a batch of one.
        try:
            shapes |= shapes_of(collate([copy_sample(sample)]), "collated")
        except Exception as error:
            logger.debug("The collate function refuses a batch of one: %r", error)
    return shapes


def _spread(length: int) -> Iterator[int]:
    """Every index once: both ends first, where sorted data has its extremes, then evenly over the rest."""
    yield from sorted({0, length - 1}) if length else ()
    inner = max(length - 2, 0)
    stride = next(step for step in itertools.count(int(inner * 0.618) + 1) if math.gcd(step, inner) == 1)
    yield from (1 + turn * stride % inner for turn in range(inner))


def _is_tensors(dataset: Any) -> bool:
    return _is_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def _reference(dataset: Any) -> Callable[[], object]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list
        return lambda: dataset


def _warn_of_short_scan(ranking: Ranking, length: int | None) -> None:
    among = "a stream" if length is None else f"{length:,}"
    sizes = "all of one size" if ranking.is_uniform else "which differ in size"
    warn(
        f"The scan for the heaviest samples stopped after {ranking.seen:,} of {among}, {sizes}. A heavier "
        "one may lie among the rest. If so, pass data as a function batch_size -> the heaviest batch."
    )
