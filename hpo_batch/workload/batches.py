"""Make the heaviest batches of a size. A source is opened by the caller, and used in the worker."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from hpo_batch.errors import InvalidWorkload
from hpo_batch.workload.containers import Shapes, copy_sample, shapes_of
from hpo_batch.workload.ranking import element_count
from hpo_batch.workload.rng import host_generators, states_of
from hpo_batch.workload.scan import Collate, reading, scan
from hpo_batch.workload.state import preserve_state

_DRAWS = 24
_SIZE_THAT_TELLS_ORDERS_APART = 12

Tiers = list[tuple[int, list[Any]]]  # heaviest first: each tier's count, and samples that stand for it


class ShortBatch(Exception):
    """The data function has fewer samples than were asked for, as `X[:size]` does past its end."""

    def __init__(self, available: int) -> None:
        super().__init__(available)
        self.available = available


@dataclass(frozen=True, kw_only=True)
class BatchSource(ABC):
    length: int | None = None
    heaviest_shapes: Shapes = field(default_factory=dict)

    @abstractmethod
    def batch(self, size: int) -> Any:
        """One draw of a heavy batch."""

    def varied_batch(self, size: int) -> Any:
        """A batch of unlike samples, if there are any."""
        return self.batch(size)

    def batches(self, size: int) -> list[Any]:
        """Every batch that may be the worst. Steps take them in turn."""
        draws = _DRAWS if self.draws_sizes else 1
        return [max((make(size) for _ in range(draws)), key=_elements) for make in self._makers(size)]

    def outline(self) -> "BatchSource":
        """Enough for a trace, which sees no values."""
        return self

    @cached_property
    def draws_sizes(self) -> bool:
        """Whether chance decides a batch's shapes, as in multi-scale training."""
        generators = [torch.default_generator, *host_generators(self)]
        before, shapes = states_of(generators), shapes_of(self.batch(2))
        return states_of(generators) != before and any(
            shapes_of(self.batch(2)) != shapes for _ in range(_DRAWS)
        )

    @abstractmethod
    def _makers(self, size: int) -> list[Callable[[int], Any]]: ...


@dataclass(frozen=True, kw_only=True)
class DatasetSource(BatchSource):
    """Collates a data set's heaviest samples."""

    orders: list[Tiers]
    lightest: list[Any]  # one sample, or none if all are of one size
    collate: Collate

    def batch(self, size: int) -> Any:
        return self._collated(self.orders[0], [], size)

    def varied_batch(self, size: int) -> Any:
        return self._collated(self.orders[0], self.lightest, size)

    def outline(self) -> "DatasetSource":
        return replace(
            self, orders=[[(count, samples[:1]) for count, samples in order] for order in self.orders]
        )

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        # Padding can take a costlier path than equal lengths do: a mask where there was none.
        padded = [self.varied_batch] if self.lightest and size > 1 else []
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
        samples = [*itertools.islice(self._samples(order), size - len(last)), *last]
        # The user's collate function may change its samples, and ours are used again.
        return self.collate(samples if self.collate is default_collate else list(map(copy_sample, samples)))

    def _samples(self, order: Tiers) -> Iterator[Any]:
        is_whole = sum(count for count, _ in order) == self.length
        while True:  # a batch beyond the data set repeats it
            for count, samples in order:
                yield from itertools.islice(itertools.cycle(samples), count)
            if not is_whole:  # the tiers that were not kept are lighter than the last
                yield from itertools.cycle(samples)


@dataclass(frozen=True, kw_only=True)
class FunctionSource(BatchSource):
    """Calls the user's function, and checks that its batches are of the size asked for."""

    make: Callable[[int], Any]

    def batch(self, size: int) -> Any:
        batch = self.make(size)
        if size > 3:
            self._check_size(shapes_of(batch), size)
        return batch

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        return [self.batch]

    @cached_property
    def _small_shapes(self) -> tuple[Shapes, Shapes]:
        return shapes_of(self.make(2)), shapes_of(self.make(3))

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
            raise ShortBatch(max(counts))


def is_data_object(data: object, name: str = "data") -> bool:
    """Whether `data` is a loader or a data set. One that cannot give batches of a chosen size is refused."""
    if isinstance(data, DataLoader) and data.batch_sampler is None:
        raise InvalidWorkload(
            f"{name} is a DataLoader with batch_size=None, so we cannot choose its batch size. "
            "Pass a function batch_size -> batch."
        )
    if _is_inputs_and_targets(data):
        raise InvalidWorkload(
            f"{name} is a tuple of whole arrays. Wrap them: TensorDataset(inputs, targets)."
        )
    return isinstance(data, DataLoader) or is_dataset(data)


def is_dataset(data: object) -> bool:
    if isinstance(data, torch.Tensor | Mapping | str | bytes | type):
        return False
    return isinstance(data, IterableDataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def _is_inputs_and_targets(data: object) -> bool:
    if not isinstance(data, tuple) or not 1 < len(data) <= 4:
        return False
    return len({tuple(getattr(part, "shape", ())[:1]) or index for index, part in enumerate(data)}) == 1


def batch_source(data: Any) -> BatchSource:
    dataset: Any
    if isinstance(data, DataLoader):
        dataset, collate = data.dataset, data.collate_fn
    elif is_dataset(data):
        dataset, collate = data, default_collate
    else:
        return FunctionSource(make=data)
    if _fetches_whole_batches(dataset):
        return FunctionSource(make=partial(_fetch, dataset, collate), length=len(dataset))
    found = scan(dataset, collate)
    orders = [[(tier.count, [tier.sample, *tier.peers]) for tier in order] for order in found.orders]
    if found.lightest and _draws_with_replacement(data):
        # Any one of the samples that lead the orders may fill a batch.
        leaders = {tier.position: tier.sample for order in found.orders for tier in order[: found.records]}
        orders += [[(sys.maxsize, [sample])] for sample in leaders.values()]
    return DatasetSource(
        orders=orders,
        lightest=[found.lightest.sample] if found.lightest else [],
        collate=collate,
        length=found.length,
        heaviest_shapes=found.orders[0][0].shapes,
    )


def _draws_with_replacement(data: Any) -> bool:
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    return bool(getattr(sampler, "replacement", False))


def _fetches_whole_batches(dataset: Any) -> bool:
    """A loader prefers `__getitems__`, which may give a finished batch in place of a list of samples."""
    if not (getattr(dataset, "__getitems__", None) and len(dataset)):
        return False
    with reading(), preserve_state(dataset):
        fetched = dataset.__getitems__([0, 0, 0])
    return not (isinstance(fetched, list) and len(fetched) == 3)


def _fetch(dataset: Any, collate: Collate, size: int) -> Any:
    return collate(dataset.__getitems__([index % len(dataset) for index in range(size)]))


def _elements(batch: Any) -> int:
    return element_count(shapes_of(batch))
