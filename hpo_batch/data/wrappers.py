"""Send batches through a loader's own `__iter__`: that of a subclass, or of objects around the loader."""

import copy
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from hpo_batch._torch.compat import has_own_iterator, is_loader_iterator
from hpo_batch.data.containers import copy_sample, element_total, shapes_of
from hpo_batch.data.fingerprint import fingerprint
from hpo_batch.data.reader import Reader, reading
from hpo_batch.data.scan import Scan, reader_of
from hpo_batch.data.state import can_be_used_up, preserve_attributes
from hpo_batch.data.thread_rng import private_generators
from hpo_batch.errors import InvalidWorkload, warn

_DEEPEST = 4
_SURVEYED_BATCHES = 256  # of two samples each: a size may be drawn for each batch, or follow a schedule
_SURVEYED_ELEMENTS = 2**27
_FEWEST_TURNS = 24  # where the shapes vary, since a larger batch may draw otherwise than the survey's did
_FIX = "Pass a function batch_size -> the heaviest batch or, if it leaves batches alone, a plain DataLoader."
# A copy of a loader runs in the calling thread, and holds nothing of the original's progress.
_IDLE: dict[str, Any] = {
    **dict.fromkeys(("batch_sampler", "sampler", "generator", "worker_init_fn")),
    "num_workers": 0,
    "timeout": 0,
    "persistent_workers": False,
    "pin_memory": False,
}

logger = logging.getLogger(__name__)


def layers_of(data: Any, depth: int = 0) -> list[Any]:
    """A wrapper, those inside it, and last the one `DataLoader` at its core. Empty if there is none."""
    data = _unprepared(data)
    if isinstance(data, DataLoader) and "batch_sampler" in vars(data):
        return [data]
    if depth > _DEEPEST or not hasattr(type(data), "__iter__"):
        return []
    found = (layers_of(value, depth + 1) for value in getattr(data, "__dict__", {}).values())
    inner = {id(layers[-1]): layers for layers in found if layers}
    return [data, *inner.popitem()[1]] if len(inner) == 1 else []


@dataclass(frozen=True)
class WrappedCollate:
    """Stands for a collate function: it has a copy of the user's loader yield the batch that it is given."""

    layers: list[Any]  # copies, which hold no sampler
    length: int  # of an epoch
    by_key: bool  # it is given keys, and the loader has its data set. Else samples, and the loader has none
    turns: int = 1  # how many batches to take, of which the heaviest counts

    def __call__(self, items: list[Any]) -> Any:
        return max(self.run(items, self.turns), key=element_total)

    def run(self, items: list[Any], turns: int, sampler: "_SameBatch | None" = None) -> Iterator[Any]:
        """The first batches of epochs in which the loader is asked for these items every time."""
        sampler = sampler or self.sampler(items)
        fields: dict[str, Any] = {"batch_sampler": sampler, "batch_size": len(items)}
        if not self.by_key:
            dataset = _Samples(items, len(items) * self.length)
            fields |= {"dataset": dataset, "sampler": range(len(dataset))}
        turn = 0
        with private_generators(*self.layers) as seed:
            while turn < turns:
                first = turn
                with preserve_attributes(*self.layers):
                    generator = torch.Generator().manual_seed(turn)
                    loader = _started(_copies(self.layers, fields | {"generator": generator}))
                    for batch in itertools.islice(loader, turns - turn):
                        yield batch
                        turn += 1
                        seed(turn)
                if turn == first:
                    raise ValueError("It yields no batch.")

    def sampler(self, items: list[Any]) -> "_SameBatch":
        return _SameBatch(items if self.by_key else range(len(items)), self.length)


def wrapped_collate(layers: list[Any], found: Scan) -> WrappedCollate | None:
    """What the layers make of a batch. None if they leave it alone."""
    name, loader = type(layers[0]).__name__, layers[-1]
    if len(layers) == 1 and not has_own_iterator(loader):
        return None
    _refuse_open_iterators(layers)
    reader = reader_of(loader, found.in_workers)
    heaviest = found.orders[0][0]
    keys, samples = map(list, zip((found.lightest or heaviest).sample, heaviest.sample, strict=True))
    roots = *layers, reader.dataset, reader.collate
    with reading(), private_generators(*roots), preserve_attributes(*roots):
        collate = _replica(layers, found, reader, keys)
        items = keys if collate.by_key else samples
        sampler = collate.sampler(items)
        first = sum(map(element_total, collate.run(items, 1, sampler)))
        if not sampler.was_read:
            follows_size = element_total(collate(items * 4)) > first
            if not follows_size or (collate.by_key and found.lightest):
                raise InvalidWorkload(f"data is a {name} that chooses its own samples. {_FIX}")
        unchanged = None
        if sampler.was_read:
            plain = reader.load(keys) if found.by_key else reader.collate(copy_sample(samples))
            unchanged = fingerprint(plain).root
        count = min(max(_SURVEYED_ELEMENTS // (1 + first), _FEWEST_TURNS), _SURVEYED_BATCHES)
        weights = []
        for batch in collate.run(items, count):
            weights.append(element_total(batch))
            if unchanged and fingerprint(batch).root != unchanged:
                unchanged = None
    if unchanged:
        return None
    turns = weights.index(max(weights)) + 1
    if collate.length > count and turns > count // 2:
        warn(f"The batches of {name} still grew after {turns} of {collate.length:,}, and may go on. {_FIX}")
    return replace(collate, turns=1 if min(weights) == max(weights) else max(turns, _FEWEST_TURNS))


def _replica(layers: list[Any], found: Scan, reader: Reader, keys: list[Any]) -> WrappedCollate:
    """One on kept samples if that gives what the real data set gives, which then need not be sent."""
    loader = layers[-1]
    size = loader.batch_size or found.longest_batch or 1
    length = math.ceil(found.length / size) if found.length else _SURVEYED_BATCHES
    workers = {"num_workers": 1, "worker_init_fn": loader.worker_init_fn} if reader.workers else {}
    real = WrappedCollate(_copies(layers, _IDLE | workers), length, by_key=True)
    stand_in = WrappedCollate(_copies(layers, _IDLE | {"dataset": None}), length, by_key=False)
    if found.by_key or reader.is_stream:
        return real if found.by_key else stand_in
    sampler = stand_in.sampler(keys)
    with private_generators(reader.dataset):
        samples = reader.samples(keys)
    try:
        (ours,) = stand_in.run(samples, 1, sampler)
    except (AttributeError, TypeError) as error:
        logger.debug("The loader needs its own data set: %r", error)
        return real
    if not sampler.was_read:
        return stand_in
    (theirs,) = real.run(keys, 1)
    return stand_in if shapes_of(ours) == shapes_of(theirs) else real


def _refuse_open_iterators(layers: list[Any]) -> None:
    for value in (value for layer in layers for value in vars(layer).values()):
        if can_be_used_up(value) and not is_loader_iterator(value) and not layers_of(value):
            raise InvalidWorkload(
                f"data is a {type(layers[0]).__name__} with an open {type(value).__name__}, which a probe "
                f"would use up. {_FIX}"
            )


class _SameBatch:
    """A batch sampler, with the attributes that loaders look for in one."""

    drop_last = False

    def __init__(self, keys: Sequence[Any], length: int) -> None:
        self._keys, self._length = keys, length
        self.batch_size, self.sampler, self.was_read = len(keys), range(length), False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Any]]:
        for _ in range(self._length):
            self.was_read = True
            yield list(self._keys)

    def set_epoch(self, epoch: int) -> None:
        """Every epoch is the same."""


class _Samples:
    """A data set of a few samples, over and over. A loader that sets an attribute on it is noticed."""

    __slots__ = ("_length", "_samples")

    def __init__(self, samples: list[Any], length: int) -> None:
        self._samples, self._length = samples, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if index >= self._length:
            raise IndexError(index)
        return copy_sample(self._samples[index % len(self._samples)])


class _OpenIterator:
    """Marks where a layer keeps an iterator over the loader, as those that reuse their workers do."""


def _copies(layers: list[Any], fields: dict[str, Any]) -> list[Any]:
    """Shallow copies that point at each other, with the loader's fields replaced."""
    twins = {id(layer): copy.copy(layer) for layer in layers}
    loader = vars(layers[-1])
    # A wrapper may keep the loader's data set, sampler or size under the same name.
    for layer in layers:
        attributes = vars(twins[id(layer)])
        for name, value in attributes.items():
            if name in fields and value is loader[name]:
                attributes[name] = fields[name]
            elif is_loader_iterator(value):
                attributes[name] = _OpenIterator
            else:
                attributes[name] = twins.get(id(_unprepared(value)), value)
    return list(twins.values())


def _started(twins: list[Any]) -> Any:
    for twin in twins:
        attributes = vars(twin)
        for name in [name for name, value in attributes.items() if value is _OpenIterator]:
            attributes[name] = DataLoader.__iter__(twins[-1])
    return twins[0]


def _unprepared(data: Any) -> Any:
    """Accelerate's wrapper only moves batches, and tells its accelerator of every one."""
    is_prepared = type(data).__module__.startswith("accelerate.")
    return getattr(data, "base_dataloader", data) if is_prepared else data
