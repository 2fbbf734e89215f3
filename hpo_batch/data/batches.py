"""Make the heaviest batches of a size. A source is opened by the caller, and used in the worker."""

import copy
import errno
import itertools
import logging
import math
import random
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from hpo_batch._torch.compat import has_own_iterator
from hpo_batch.data.containers import Shapes, copy_sample, copy_to, element_total, map_tensors, shapes_of
from hpo_batch.data.ranking import Tier
from hpo_batch.data.reader import Collate, with_batch_sampler
from hpo_batch.data.scan import reader_of
from hpo_batch.data.scan_cache import cached_scan
from hpo_batch.data.wrappers import layers_of, wrapped_collate
from hpo_batch.errors import InvalidWorkload, WorkloadError
from hpo_batch.rng import own_generators, seed_generators, states_of
from hpo_batch.sandbox.state import outside_sandbox

_DRAWS = 24  # of a batch whose shapes are random
_SIZE_THAT_TELLS_ORDERS_APART = 12

logger = logging.getLogger(__name__)

Tiers = list[tuple[int, list[Any]]]  # heaviest first: each tier's count, and samples that stand for it


class ShortBatch(Exception):
    """The data function has fewer samples than were asked for, as `X[:size]` does past its end."""

    def __init__(self, available: int, is_validation: bool) -> None:
        super().__init__(available, is_validation)
        self.available, self.is_validation = available, is_validation


@dataclass(frozen=True, kw_only=True)
class BatchSource(ABC):
    """Makes worst-case batches of any size, on the host."""

    length: int | None = None
    heaviest_shapes: Shapes = field(default_factory=dict)
    is_validation: bool = False

    @property
    def may_grow_evenly(self) -> bool:
        """Whether small batches that grow evenly show the shapes of large ones."""
        return True

    @abstractmethod
    def batch(self, size: int) -> Any:
        """One draw of a heavy batch."""

    def mixed_batch(self, size: int) -> Any:
        """A batch of samples that differ as much as the data's do, in their values and their lengths."""
        return self.batch(size)

    def batches(self, size: int) -> list[Any]:
        """Every batch that may be the worst. Steps take them in turn. It is seeded, so for a worker only."""
        draws = _DRAWS if self.draws_sizes else 1
        seed_generators(0)
        return [max((make(size) for _ in range(draws)), key=element_total) for make in self._makers(size)]

    def outline(self) -> "BatchSource":
        """Enough for a trace that sees no values."""
        return self

    @cached_property
    def draws_sizes(self) -> bool:
        """Whether chance decides a batch's shapes, as in multi-scale training."""
        generators = [torch.default_generator, random, np.random, *own_generators(self)]
        before, shapes = states_of(generators), shapes_of(self.batch(2))
        return states_of(generators) != before and any(
            shapes_of(self.batch(2)) != shapes for _ in range(_DRAWS)
        )

    @abstractmethod
    def _makers(self, size: int) -> list[Callable[[int], Any]]: ...


@dataclass(frozen=True, kw_only=True)
class DatasetSource(BatchSource):
    """Collates a data set's heaviest samples.

    Attributes:
        is_single: The loader's batches have one sample, and its step may take no more. Ours have one too,
            whatever size is traced.
    """

    orders: list[Tiers]
    lightest: list[Any]  # one sample, or none if all are of one size
    collate: Collate
    is_single: bool = False

    def batch(self, size: int) -> Any:
        return self._collated(self.orders[0], [], size)

    def varied_batch(self, size: int) -> Any:
        return self._collated(self.orders[0], self.lightest, size)

    def mixed_batch(self, size: int) -> Any:
        return self.collated(self.mixed_samples(size))

    def mixed_samples(self, count: int) -> list[Any]:
        # Not the first ones: data that is sorted by label would give them all the same.
        kept = [*(sample for order in self.orders for _, some in order for sample in some), *self.lightest]
        random.Random(0).shuffle(kept)
        return list(itertools.islice(itertools.cycle(kept), count))

    def collated(self, samples: list[Any]) -> Any:
        # The user's collate function may change its samples, and ours are used again.
        is_default = self.collate is default_collate
        return _loaded(lambda: self.collate(samples if is_default else list(map(copy_sample, samples))))

    def outline(self) -> "DatasetSource":
        return replace(
            self, orders=[[(count, samples[:1]) for count, samples in order] for order in self.orders]
        )

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        # Padding can take a costlier path than equal lengths do: a mask where there was none.
        padded = [self.varied_batch] if self.lightest and size > 1 and not self.is_single else []
        return [*(partial(self._collated, order, []) for order in self._distinct_orders), *padded]

    @cached_property
    def _distinct_orders(self) -> list[Tiers]:
        """Where the collate function pads, all orders give the same shapes."""
        if len(self.orders) == 1:
            return self.orders
        batches = (self._collated(order, [], _SIZE_THAT_TELLS_ORDERS_APART) for order in self.orders)
        shapes = [shapes_of(batch) for batch in batches]
        return [order for index, order in enumerate(self.orders) if shapes[index] not in shapes[:index]]

    def _collated(self, order: Tiers, last: list[Any], size: int) -> Any:
        count = 1 if self.is_single else size
        return self.collated([*itertools.islice(self._samples(order), count - len(last)), *last])

    def _samples(self, order: Tiers) -> Iterator[Any]:
        is_whole = sum(count for count, _ in order) == self.length
        while True:  # a batch beyond the data set repeats it
            for count, samples in order:
                yield from itertools.islice(itertools.cycle(samples), count)
            if not is_whole:  # the tiers that were not kept are lighter than the last
                yield from itertools.cycle(samples)


@dataclass(frozen=True, kw_only=True)
class BatchSamplerSource(DatasetSource):
    """Cuts or fills a batch sampler's heaviest batches, each from its own samples.

    Each order is one batch. At the size of the `longest` batch they are as the sampler made them.
    """

    longest: int

    @property
    def may_grow_evenly(self) -> bool:
        return False

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        return [partial(self._scaled, order) for order in self.orders]

    def _scaled(self, order: Tiers, size: int) -> Any:
        length = sum(count for count, _ in order)
        # A batch of one takes other paths, and breaks BatchNorm.
        scaled = max(math.ceil(length * size / self.longest), min(length, size, 2))
        return self._collated(order, [], scaled)

    def _samples(self, order: Tiers) -> Iterator[Any]:
        return itertools.cycle(
            [sample for count, some in order for sample in itertools.islice(itertools.cycle(some), count)]
        )


@dataclass(frozen=True, kw_only=True)
class FunctionSource(BatchSource):
    """Calls the user's function, and checks that its batches are of the size asked for."""

    make: Callable[[int], Any]

    def batch(self, size: int) -> Any:
        batch = _loaded(partial(self.make, size))
        if size > 3:
            self._check_size(shapes_of(batch), size)
        return batch

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        return [self.batch]

    @cached_property
    def _small_shapes(self) -> tuple[Shapes, Shapes]:
        return shapes_of(self.batch(2)), shapes_of(self.batch(3))

    def _check_size(self, shapes: Shapes, size: int) -> None:
        two, three = self._small_shapes
        if two == three == shapes and two:
            raise InvalidWorkload(
                f"data returns a batch of the same shapes for sizes 2, 3 and {size}: {two}."
            )
        counts = [
            shapes[part][axis]
            for part in two.keys() & three.keys() & shapes.keys()
            for axis, lengths in enumerate(zip(two[part], three[part], shapes[part], strict=False))
            if lengths[:2] == (2, 3)
        ]
        if counts and max(counts) < size:
            raise ShortBatch(max(counts), self.is_validation)


def is_data_object(data: object, name: str = "data") -> bool:
    """Whether `data` is a loader or a data set. One that cannot give batches of a chosen size is refused."""
    if isinstance(data, BatchSource):
        return True
    layers = _layers(data)
    if layers and layers[-1].batch_sampler is None:
        raise InvalidWorkload(
            f"{name} is a DataLoader with batch_size=None, so we cannot choose its batch size. "
            "Pass a function batch_size -> batch."
        )
    if _is_inputs_and_targets(data):
        raise InvalidWorkload(
            f"{name} is a tuple of whole arrays. Wrap them: TensorDataset(inputs, targets)."
        )
    return bool(layers) or is_dataset(data)


def is_dataset(data: object) -> bool:
    if isinstance(data, torch.Tensor | Mapping | str | bytes | type):
        return False
    return isinstance(data, IterableDataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def _layers(data: object) -> list[Any]:
    is_other = not isinstance(data, DataLoader) and (is_dataset(data) or callable(data))
    layers = [] if is_other else layers_of(data)
    is_plain = len(layers) == 1 and not has_own_iterator(layers[0])
    if is_plain and layers[0].batch_sampler is None and isinstance(layers[0].sampler, BatchSampler):
        return [with_batch_sampler(layers[0])]
    return layers


def _is_inputs_and_targets(data: object) -> bool:
    if not isinstance(data, tuple) or not 1 < len(data) <= 4:
        return False
    return len({tuple(getattr(part, "shape", ())[:1]) or index for index, part in enumerate(data)}) == 1


def batch_source(data: Any, keeps_its_size: bool = False) -> BatchSource:
    """`keeps_its_size` says that no batch larger than the loader's own is asked for."""
    if isinstance(data, BatchSource):
        return data
    if not is_data_object(data):
        return FunctionSource(make=data)
    layers = _layers(data)
    loader = layers[-1] if layers else DataLoader(data)
    # A subclass with an `__iter__` of its own may not use its collate function at all.
    found = cached_scan(loader, may_keep_batches=bool(layers) and not has_own_iterator(loader))
    reader = reader_of(loader, found.in_workers)
    collate, by_key = reader.load if found.by_key else _without_dataset(loader.collate_fn), found.by_key
    if layers and (wrapped := wrapped_collate(layers, found)):
        collate, by_key = wrapped, wrapped.by_key

    def items(tier: Tier) -> list[Any]:
        return [key if by_key else sample for key, sample in (tier.sample, *tier.peers)]

    fields: dict[str, Any] = {
        "orders": [[(tier.count, items(tier)) for tier in order] for order in found.orders],
        "lightest": items(found.lightest)[:1] if found.lightest else [],
        "collate": collate,
        "length": found.length,
        "is_single": keeps_its_size and bool(layers) and loader.batch_size == 1,
    }
    shapes = found.orders[0][0].shapes
    if found.longest_batch is None:
        return DatasetSource(**fields, heaviest_shapes=shapes)
    # A small size hides the batches' ratios, which the signature must tell apart.
    lengths = found.longest_batch, *(sum(tier.count for tier in order) for order in found.orders)
    return BatchSamplerSource(**fields, heaviest_shapes=shapes | {"batches": lengths}, longest=lengths[0])


def _without_dataset(collate: Any) -> Any:
    """PyG's collate function holds the whole data set, which it does not use and a worker need not get."""
    if f"{type(collate).__module__}.{type(collate).__name__}" == "torch_geometric.loader.dataloader.Collater":
        collate = copy.copy(collate)
        collate.dataset = None
    return collate


def _loaded(make: Callable[[], Any]) -> Any:
    """A batch on the host. An error that passes must not be taken for a limit of the size."""
    try:
        batch = outside_sandbox(make)
    except Exception as error:
        logger.debug("A batch could not be made, and is tried again: %r", error)
    else:
        return _on_host(batch)
    try:
        return _on_host(outside_sandbox(make))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        raise WorkloadError(f"Reading the data failed:\n{traceback.format_exc()}") from error


def _on_host(batch: Any) -> Any:
    return map_tensors(batch, lambda t: t if t.is_cpu or t.is_meta else copy_to(t, "cpu"))
