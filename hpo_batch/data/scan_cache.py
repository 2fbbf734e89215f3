"""Scan a loader once for all trials, and notice when its data has changed."""

import itertools
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from hpo_batch.data.containers import Shapes
from hpo_batch.data.fingerprint import Fingerprint, fingerprint
from hpo_batch.data.known_samples import KnownSamples
from hpo_batch.data.reader import reading
from hpo_batch.data.samplers import (
    Keys,
    batch_sampler_of,
    has_one_batch_size,
    keys_of,
)
from hpo_batch.data.scan import MOST_SAMPLES, Scan, measure_sample, reader_of, scan
from hpo_batch.data.state import preserve_attributes
from hpo_batch.data.subsets import part_of
from hpo_batch.data.thread_rng import private_generators
from hpo_batch.errors import warn
from hpo_batch.progress import progress

_MOST_SPOT_CHECKS = 16
_SAMPLES_PER_SPOT_CHECK = 50
_REMEMBERED_SCANS = 8


@dataclass(frozen=True, eq=False)
class _Remembered:
    """`before` and `after` are of the whole data set, and `part` of the samples that the loader takes."""

    scan: Scan
    before: Fingerprint
    after: Fingerprint
    part: Fingerprint
    spot_checks: list[Shapes]
    known: KnownSamples


_scans: deque[_Remembered] = deque(maxlen=_REMEMBERED_SCANS)
_lock = threading.RLock()


def cached_scan(loader: DataLoader[Any], *, may_keep_batches: bool = True) -> Scan:
    """The loader's position, attributes and generators stay as they were.

    Args:
        may_keep_batches: If the heaviest samples cannot share a batch, take the loader's own batches.
    """
    with _lock, reading():
        sampler, keys = batch_sampler_of(loader), Keys(())
        if has_one_batch_size(loader):
            with preserve_attributes(*_roots(loader)), private_generators(*_roots(loader)):
                sampler, keys = None, keys_of(loader)
        init = loader.worker_init_fn if loader.num_workers else None
        whole, indices, _ = part_of(loader.dataset)
        state = whole, loader.collate_fn, sampler, init, may_keep_batches
        before, part = fingerprint(state), fingerprint((indices, keys))
        found, known = _recall(loader, before, part)
        while found is None:
            with preserve_attributes(*_roots(loader)):
                with private_generators(*_roots(loader)) as seed, progress("scanning the data") as tell:
                    is_fresh, found = (
                        not known.shapes,
                        scan(loader, keys, known, seed, may_keep_batches, tell),
                    )
                after = fingerprint((part_of(loader.dataset).whole, *state[1:]))
            spot_checks = _spot_checks(loader, found)
            if not (is_fresh or _are_as_known(spot_checks, found)):
                found, known = None, KnownSamples()
            elif found.longest_batch is None or sampler is not None:  # else the order of the keys decides
                _scans.append(_Remembered(found, before, after, part, spot_checks, known))
    if found.warning:
        warn(found.warning)
    return found


def _recall(loader: DataLoader[Any], now: Fingerprint, part: Fingerprint) -> tuple[Scan | None, KnownSamples]:
    """The scan of this very loader if there is one, and else what other scans have read of its data set."""
    same_data = [earlier for earlier in _scans if now.matches(earlier.before, earlier.after)]
    for earlier in (earlier for earlier in same_data if part.matches(earlier.part, earlier.part)):
        _scans.remove(earlier)
        if _spot_checks(loader, earlier.scan) != earlier.spot_checks:
            return None, KnownSamples()
        _scans.append(earlier)
        return earlier.scan, earlier.known
    return None, same_data[-1].known if same_data else KnownSamples()


def _are_as_known(spot_checks: list[Shapes], found: Scan) -> bool:
    tiers = found.orders[0]
    known = [*(tier.shapes for tier in tiers), *(tiers[-1].shapes for _ in tiers[-1].peers)]
    return found.longest_batch is not None or spot_checks == known[: len(spot_checks)]


def _spot_checks(loader: DataLoader[Any], found: Scan) -> list[Shapes]:
    """A few samples read again, for a change that no fingerprint shows: in a database, say."""
    reader = reader_of(loader, found.in_workers)
    count = min(max((found.length or MOST_SAMPLES) // _SAMPLES_PER_SPOT_CHECK, 1), _MOST_SPOT_CHECKS)
    tiers = found.orders[0]
    keys = [key for key, _ in (*(tier.sample for tier in tiers), *tiers[-1].peers)][:count]
    with preserve_attributes(*_roots(loader)), private_generators(*_roots(loader)) as seed:
        singles = reader.stream(seed) if reader.is_stream else reader.fetch([[key] for key in keys], seed)
        return [measure_sample(fetched, reader.collate) for _, fetched in itertools.islice(singles, count)]


def _roots(loader: DataLoader[Any]) -> tuple[Any, ...]:
    return loader.dataset, loader.collate_fn, loader.sampler, batch_sampler_of(loader)
