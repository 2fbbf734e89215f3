"""Find a loader's heaviest samples or batches.

This runs in the caller's process, since a data set can be too large to send to a worker.
"""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, TensorDataset, default_collate

from hpo_batch.data.containers import Shapes, copy_sample, shapes_of
from hpo_batch.data.known_samples import KnownSamples
from hpo_batch.data.ranking import HeaviestBatches, Ranking, Tier
from hpo_batch.data.reader import Collate, Reader, are_samples, reading, worker_options
from hpo_batch.data.samplers import (
    Keys,
    batch_sampler_of,
    epochs,
    has_one_batch_size,
    longest_batch,
    name_of,
)
from hpo_batch.data.subsets import part_of
from hpo_batch.data.thread_rng import Seed
from hpo_batch.errors import InvalidWorkload, WorkloadError

MOST_SAMPLES = 200_000
SECONDS_WHILE_UNIFORM = 20.0
SECONDS_WHEN_UNEVEN = 120.0
_SAMPLES_OF_TENSORS = 256
_SAMPLES_OF_LATER_EPOCHS = 50_000
_SECONDS_OF_LATER_EPOCHS = 10.0
_BATCHES_THAT_SHOW_CHANCE = 16
_SAMPLES_READ_TOGETHER = 6
_UNREAD = ...  # stands for a sample whose shapes alone are known

logger = logging.getLogger(__name__)

Tell = Callable[[str], None]  # how far a scan has come


@dataclass(frozen=True, kw_only=True)
class Scan:
    """What a scan found. The `sample` of each tier is a pair of a key and the sample itself."""

    orders: list[list[Tier]]  # the ways to fill a batch or, with `longest_batch`, the heaviest batches
    length: int | None  # None for a stream that did not end
    lightest: Tier | None = None  # None when all samples are of one size
    longest_batch: int | None = None  # only where the loader's batches have no single size
    by_key: bool = False  # a sample depends on the others in its batch, so batches must be read anew
    in_workers: bool = False
    warning: str = ""


def reader_of(loader: DataLoader[Any], in_workers: bool = False) -> Reader:
    return Reader(loader.dataset, loader.collate_fn, worker_options(loader) if in_workers else {})


def scan(
    loader: DataLoader[Any], keys: Keys, known: KnownSamples, seed: Seed, may_keep_batches: bool, tell: Tell
) -> Scan:
    def read(in_workers: bool) -> Scan:
        reader, sampler = reader_of(loader, in_workers), batch_sampler_of(loader)
        with reading():
            if has_one_batch_size(loader):
                found = _read_samples(reader, keys, known, seed, tell)
                if not may_keep_batches or _can_mix(found, reader, loader.batch_size or sampler.batch_size):
                    return replace(found, in_workers=in_workers)
            return replace(_read_batches(reader, sampler, seed, tell), in_workers=in_workers)

    if loader.num_workers and loader.worker_init_fn:
        return read(in_workers=True)
    try:
        return read(in_workers=False)
    except WorkloadError as error:
        if not loader.num_workers or isinstance(error, InvalidWorkload):
            raise
        logger.debug(
            "The data set may need get_worker_info(), and is read in the loader's workers: %s", error
        )
    return read(in_workers=True)


def _read_samples(reader: Reader, keys: Keys, known: KnownSamples, seed: Seed, tell: Tell) -> Scan:
    length = None if reader.is_stream else len(keys.keys)
    whole, _, name = part_of(reader.dataset)
    has_one_size = type(whole) is TensorDataset and reader.collate is default_collate
    most = _SAMPLES_OF_TENSORS if has_one_size else MOST_SAMPLES
    ranking, started, warning = Ranking(), time.monotonic(), ""
    spread: Iterable[Any] = (keys.keys[position] for position in _spread(length or 0))
    if known.shapes and not (has_one_size or reader.is_stream):
        names = [(key, name(key)) for key in itertools.islice(spread, most + 1)]
        spread = [key for key, its_name in names if its_name not in known.shapes]
        # Those whose samples we still have come first, so that they stand for their like.
        for key, its_name in sorted(names, key=lambda pair: pair[1] not in known.samples):
            if its_name in known.shapes:
                ranking.add((key, known.samples.get(its_name, _UNREAD)), known.shapes[its_name])
        most = ranking.seen if known.was_cut_short and ranking.seen else most
    for single, fetched in (
        reader.stream(seed) if reader.is_stream else reader.fetch(([k] for k in spread), seed)
    ):
        if ranking.seen >= most or (ranking.seen and _is_late(started, ranking.is_uniform)):
            among = "a stream" if length is None else f"{length:,}"
            warning = "" if has_one_size else _short_scan(ranking.seen, among, ranking.is_uniform)
            known.was_cut_short = True
            break
        sample, shapes = (
            fetched[0] if are_samples(fetched, single) else None,
            measure_sample(fetched, reader.collate),
        )
        ranking.add((single[0], sample), shapes)
        known.add(name(single[0]), shapes)
        tell(f"{ranking.seen:,} of {length:,} samples" if length else f"{ranking.seen:,} samples")
    else:
        length = ranking.seen
    _require_samples(ranking.seen)
    orders = ranking.orders(scale=(length or MOST_SAMPLES * ranking.seen) / ranking.seen)
    if keys.with_replacement and not ranking.is_uniform:
        orders += ranking.orders_with_replacement()
    tiers = [*itertools.chain(*orders), *filter(None, [ranking.lightest()])]
    _read_what_was_only_known(tiers, reader, seed)
    known.samples = {name(key): sample for tier in tiers for key, sample in (tier.sample, *tier.peers)}
    found = Scan(orders=orders, length=length, lightest=ranking.lightest(), warning=warning)
    return replace(found, by_key=_depends_on_its_batch(found, reader, seed))


def _read_what_was_only_known(tiers: list[Tier], reader: Reader, seed: Seed) -> None:
    unread = {name_of(tier.sample[0]): [tier.sample[0]] for tier in tiers if tier.sample[1] is _UNREAD}
    read = {
        name_of(single[0]): copy_sample(fetched[0]) if are_samples(fetched, single) else None
        for single, fetched in (reader.fetch(unread.values(), seed) if unread else ())
    }
    for tier in tiers:
        key, sample = tier.sample
        tier.sample = key, read[name_of(key)] if sample is _UNREAD else sample
        tier.peers = [peer for peer in tier.peers if peer[1] is not _UNREAD]


def _depends_on_its_batch(found: Scan, reader: Reader, seed: Seed) -> bool:
    """Whether `__getitems__` gives other samples together than alone, as a transform that pads does."""
    if reader.is_stream or not getattr(reader.dataset, "__getitems__", None):
        return False
    keys = [key for key, _ in _unlike_samples(found, _SAMPLES_READ_TOGETHER)]
    ((_, together),) = reader.fetch([keys], seed)
    if not are_samples(together, keys):
        return True
    # Seeded once, the samples draw alone what they drew together.
    alone = reader.fetch([[key] for key in keys], _once(seed))
    return any(shapes_of([one]) != shapes_of(other) for one, (_, other) in zip(together, alone, strict=True))


def _can_mix(found: Scan, reader: Reader, size: int) -> bool:
    """Whether a batch may hold any samples. A sampler may keep those of one shape together."""
    if not found.lightest or reader.is_stream:
        return True
    pairs = _unlike_samples(found, max(size, 2))
    try:
        if found.by_key:
            reader.load([key for key, _ in pairs])
        else:
            reader.collate([copy_sample(sample) for _, sample in pairs])
    except OSError:
        raise
    except Exception as error:
        logger.debug("The heaviest and the lightest sample cannot share a batch: %r", error)
        return False
    return True


def _read_batches(reader: Reader, sampler: Any, seed: Seed, tell: Tell) -> Scan:
    longest = longest_batch(sampler, reader.dataset)
    _require_samples(longest)
    heaviest, started, warning = HeaviestBatches(), time.monotonic(), ""
    seen: set[int] = set()
    all_keys: dict[Hashable, Any] = {}
    by_key = False

    def read(batches: Iterator[Sequence[Any]]) -> None:
        nonlocal by_key
        for keys, fetched in reader.fetch(batches, lambda _: seed(heaviest.seen)):  # the sampler draws too
            seen.add(_name_of_batch(keys))
            all_keys.update((name_of(key), key) for key in keys)
            by_key = by_key or not are_samples(fetched, keys)
            kept = fetched if reader.collate is default_collate else copy_sample(fetched)
            heaviest.add((keys, kept), len(keys), reader.collate(fetched))
            tell(f"{heaviest.seen:,} samples")

    def has_room(_: object) -> bool:
        return not seen or (heaviest.seen < MOST_SAMPLES and not _is_late(started, heaviest.is_uniform))

    passes = (filter(len, epoch) for epoch in epochs(sampler, reader.dataset))
    first = next(passes)
    read(itertools.takewhile(has_room, first))
    length = heaviest.seen
    if not has_room(None):
        warning = _short_scan(heaviest.seen, "an epoch", heaviest.is_uniform)
        read(iter(deque(first, maxlen=1)))  # sorted data ends with its heaviest
    deadline = time.monotonic() + _SECONDS_OF_LATER_EPOCHS

    def may_go_on(_: object) -> bool:
        return heaviest.seen < length + _SAMPLES_OF_LATER_EPOCHS and time.monotonic() < deadline

    later = itertools.takewhile(may_go_on, itertools.chain.from_iterable(() if warning else passes))
    read(keys for keys in later if _name_of_batch(keys) not in seen)
    if heaviest.seen > length and len(seen) > _BATCHES_THAT_SHOW_CHANCE and heaviest.has_outlier:
        # Batches of one length that chance fills may bring the heaviest samples together.
        if len(heaviest.batches()[0][0]) == longest:
            found = _read_samples(reader, Keys(list(all_keys.values())), KnownSamples(), seed, tell)
            if _can_mix(found, reader, longest):
                return found
        warning = warning or (
            "The batch sampler makes other batches in every epoch, and few came near the heaviest that it "
            f"made of {heaviest.seen:,} samples. A later one may be heavier still. Have the sampler bound "
            "each batch's weight, or raise the margin."
        )
    orders = [_ranked(reader, keys, None if by_key else kept, seed) for keys, kept in heaviest.batches()]
    length = max(length, len(reader.dataset) if isinstance(reader.dataset, Sized) else 0)
    return Scan(orders=orders, length=length, longest_batch=longest, by_key=by_key, warning=warning)


def _ranked(reader: Reader, keys: Sequence[Any], samples: list[Any] | None, seed: Seed) -> list[Tier]:
    """A batch's samples with the heaviest first, since those stay when it is cut."""
    ranking = Ranking()
    if samples is None:
        for single, fetched in reader.fetch([[key] for key in keys], seed):
            ranking.add((single[0], None), measure_sample(fetched, reader.collate))
    else:
        for key, sample in zip(keys, samples, strict=True):
            ranking.add((key, sample), measure_sample([sample], reader.collate))
    return ranking.whole()


def measure_sample(single: Any, collate: Collate) -> Shapes:
    """The sizes of what was fetched for one key."""
    shapes = shapes_of(single[0] if are_samples(single, [None]) else single, "sample")
    if collate is not default_collate:
        # A collate function that tokenizes, trims or looks up decides the size.
        try:
            shapes |= shapes_of(collate(copy_sample(single)), "collated")
        except OSError:
            raise
        except Exception as error:
            logger.debug("The collate function refuses a batch of one: %r", error)
    return shapes


def _unlike_samples(found: Scan, count: int) -> list[tuple[Any, Any]]:
    first, *others = found.orders[0]
    tiers = [first, *filter(None, [found.lightest]), *others]
    return [tier.sample for tier in itertools.islice(itertools.cycle(tiers), count)]


def _once(seed: Seed) -> Seed:
    waiting = [seed]
    return lambda value: waiting.pop()(value) if waiting else None


def _name_of_batch(keys: Sequence[Any]) -> int:
    return hash(frozenset(map(name_of, keys)))


def _spread(length: int) -> Iterator[int]:
    """Every index once: both ends first, where sorted data has its extremes, then evenly over the rest."""
    yield from sorted({0, length - 1}) if length else ()
    inner = max(length - 2, 0)
    stride = next(step for step in itertools.count(int(inner * 0.618) + 1) if math.gcd(step, inner) == 1)
    yield from (1 + turn * stride % inner for turn in range(inner))


def _is_late(started: float, is_uniform: bool) -> bool:
    return time.monotonic() - started > (SECONDS_WHILE_UNIFORM if is_uniform else SECONDS_WHEN_UNEVEN)


def _require_samples(count: int) -> None:
    if not count:
        raise InvalidWorkload("data is empty: it has no samples to make a batch from.")


def _short_scan(seen: int, among: str, is_uniform: bool) -> str:
    sizes = "all of one size" if is_uniform else "which differ in size"
    return (
        f"The scan for the heaviest samples stopped after {seen:,} of {among}, {sizes}. A heavier "
        "one may lie among the rest. If so, pass data as a function batch_size -> the heaviest batch."
    )
