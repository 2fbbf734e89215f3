"""Batches that hold one batch of each of several loaders. The largest loader's batch size stands for all."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hpo_batch.data.batches import BatchSource, batch_source
from hpo_batch.data.containers import map_leaves


def in_proportion(own_size: int, largest_size: int, size: int) -> int:
    """A loader's batch size when that of the largest becomes `size`. It stays above 1, for BatchNorm.

    >>> [in_proportion(16, 64, size) for size in (64, 30, 4, 1)]
    [16, 8, 2, 1]
    """
    return max(math.ceil(own_size * size / largest_size), min(own_size, size, 2))


@dataclass(frozen=True, kw_only=True)
class CombinedSource(BatchSource):
    """The heaviest batches of all loaders at once.

    Attributes:
        layout: A batch's dicts and lists, with each loader's index, as text, in the place of its batch.
        sizes: The batch size that the user gave each loader.
    """

    layout: Any
    sources: list[BatchSource]
    sizes: list[int]

    @classmethod
    def of(cls, loaders: list[DataLoader[Any]], layout: Any) -> "CombinedSource":
        sources, sizes = list(map(batch_source, loaders)), [loader.batch_size or 1 for loader in loaders]
        shapes = {
            f"{index}{path}": shape
            for index, source in enumerate(sources)
            for path, shape in source.heaviest_shapes.items()
        }
        # A small batch hides the proportions, which the signature must tell apart.
        shapes["proportions"] = tuple(size // math.gcd(*sizes) for size in sizes)
        length = sources[sizes.index(max(sizes))].length
        return cls(layout=layout, sources=sources, sizes=sizes, length=length, heaviest_shapes=shapes)

    @property
    def may_grow_evenly(self) -> bool:
        return len(set(self.sizes)) == 1 and all(source.may_grow_evenly for source in self.sources)

    def batch(self, size: int) -> Any:
        return self._made_by([source.batch for source in self.sources], size)

    def mixed_batch(self, size: int) -> Any:
        return self._made_by([source.mixed_batch for source in self.sources], size)

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        each = [source._makers(own) for source, own in zip(self.sources, self._sizes_at(size), strict=True)]
        turns = range(max(map(len, each)))
        return [partial(self._made_by, [makers[turn % len(makers)] for makers in each]) for turn in turns]

    def _sizes_at(self, size: int) -> list[int]:
        return [in_proportion(own, max(self.sizes), size) for own in self.sizes]

    def _made_by(self, makers: list[Callable[[int], Any]], size: int) -> Any:
        return laid_out(self.layout, [make(n) for make, n in zip(makers, self._sizes_at(size), strict=True)])


def laid_out(layout: Any, parts: list[Any]) -> Any:
    return map_leaves(layout, lambda index: parts[int(index)], lambda part: isinstance(part, str))


def parts_in(layout: Any, batch: Any) -> Iterator[Any]:
    """Each loader's batch, in the order of the loaders."""
    if isinstance(layout, str):
        yield batch
        return
    for key in layout if isinstance(layout, Mapping) else range(len(layout)):
        yield from parts_in(layout[key], batch[key])
