"""Ask a copy of a loader's sampler which keys it gives, so that the loader keeps its place."""

import copy
import itertools
import logging
import operator
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence, Sized
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from hpo_batch.data.state import can_be_used_up
from hpo_batch.errors import InvalidWorkload
from hpo_batch.user_code import reachable

# After two epochs, the first of these ends the asking.
_MOST_EPOCHS = 50
_MOST_KEYS = 500_000
_SECONDS = 10.0
_LONGEST_EPOCH = 2_000_000  # in keys, since a sampler may have no end
_EPOCHS_FOR_THE_LONGEST_BATCH = 8

logger = logging.getLogger(__name__)


class Keys(NamedTuple):
    """The keys that may be in a batch, each as often as it comes in an epoch."""

    keys: Sequence[Any]
    with_replacement: bool = False


def batch_sampler_of(loader: DataLoader[Any]) -> Any:
    sampler: Any = loader.batch_sampler
    while type(sampler).__module__.startswith("accelerate.") and hasattr(sampler, "batch_sampler"):
        sampler = sampler.batch_sampler  # any rank may get any of its batches
    return sampler


def has_one_batch_size(loader: DataLoader[Any]) -> bool:
    return loader.batch_size is not None or _iterates_as(batch_sampler_of(loader), BatchSampler)


def keys_of(loader: DataLoader[Any]) -> Keys:
    """For a loader with one batch size. In doubt, every index of the data set."""
    if isinstance(loader.dataset, IterableDataset):
        return Keys(())
    sampler: Any = loader.sampler if loader.batch_size else batch_sampler_of(loader).sampler
    dataset: Any = loader.dataset
    with_replacement = bool(getattr(sampler, "replacement", False))
    if _iterates_as(sampler, SequentialSampler, RandomSampler):
        return Keys(range(len(sampler.data_source)), with_replacement)
    if _iterates_as(sampler, WeightedRandomSampler):
        return Keys(sampler.weights.nonzero().flatten().tolist(), with_replacement)
    if _iterates_as(sampler, DistributedSampler):
        return Keys(range(len(dataset)))
    keys: dict[Hashable, Any] = {}
    counts: list[Counter[Hashable]] = []
    try:
        for epoch in map(list, epochs(sampler, dataset)):
            names = list(map(name_of, epoch))
            keys.update(zip(names, epoch, strict=True))
            counts.append(Counter(names))
            are_indices = all(isinstance(name, int) for name in keys)
            if are_indices and counts[:-1] == counts[-1:] and not hasattr(sampler, "set_epoch"):
                break
    except InvalidWorkload as error:
        logger.debug("Every index is scanned: %s", error)
        return Keys(range(len(dataset)), with_replacement)
    names = sorted(keys, key=None if are_indices else str)  # type: ignore[type-var, arg-type]
    if all(count == counts[0] for count in counts):
        return Keys([keys[name] for name in names for _ in range(counts[0][name])], with_replacement)
    repeats = any(count.total() > len(count) for count in counts)
    # A key that came in just one epoch suggests that others have yet to come.
    may_give_more = repeats or 1 in Counter(itertools.chain(*counts)).values()
    if may_give_more and are_indices and isinstance(dataset, Sized) and not isinstance(dataset, dict):
        return Keys(range(len(dataset)), with_replacement or repeats)
    return Keys([keys[name] for name in names], with_replacement or repeats)


def longest_batch(sampler: Any, dataset: Any) -> int:
    """The length of an epoch's longest batch. Where chance decides it, the least, which is the safe side."""
    passes = itertools.islice(epochs(sampler, dataset, advance=False), _EPOCHS_FOR_THE_LONGEST_BATCH)
    return min(filter(None, (max(map(len, epoch), default=0) for epoch in passes)), default=0)


def epochs(sampler: Any, dataset: Any, *, advance: bool = True) -> Iterator[Iterator[Any]]:
    """The coming epochs of a sampler or batch sampler. With `advance`, it is told each epoch's number."""
    twin, deadline, count = _copy_of(sampler, dataset), time.monotonic() + _SECONDS, 0

    def epoch() -> Iterator[Any]:
        nonlocal count
        end = count + _LONGEST_EPOCH
        for item in twin:
            yield item
            count += len(item) if isinstance(item, list) else 1
            if count >= end:
                return

    for number in range(_MOST_EPOCHS):
        if number > 1 and (count > _MOST_KEYS or time.monotonic() > deadline):
            return
        if advance and number and hasattr(twin, "set_epoch"):
            try:
                twin.set_epoch(number)
                next(iter(twin), None)
            except LookupError as error:
                logger.debug("The sampler's schedule ends before epoch %d: %r", number, error)
                return
        yield epoch()


def name_of(key: Any) -> Hashable:
    """What tells keys apart, also tensors and lists."""
    try:
        return operator.index(key)
    except TypeError:
        return repr(key)


def _copy_of(sampler: Any, dataset: Any) -> Any:
    found = reachable(sampler)
    shared = [dataset, *(item for item in found if isinstance(item, Dataset | ModuleType | torch.nn.Module))]
    try:
        return copy.deepcopy(sampler, {id(item): item for item in shared})
    except (TypeError, ValueError, RuntimeError) as error:  # it holds a lock, a file or a generator
        logger.debug("The sampler cannot be copied, so its attributes are put back: %r", error)
    for iterator in filter(can_be_used_up, found):
        raise InvalidWorkload(
            f"The loader's batch sampler reads from an open {type(iterator).__name__}, which a probe would "
            "use up. Make the batches in its __iter__, or pass them as a list."
        )
    return sampler


def _iterates_as(sampler: Any, *kinds: Any) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in kinds)
