"""A fit's training loaders, which are sized together, and the smaller copies that take their place."""

import math
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from hpo_batch._torch.compat import loader_copy
from hpo_batch.data.combined import CombinedSource, in_proportion, laid_out, parts_in
from hpo_batch.errors import InvalidWorkload, UsageError
from hpo_batch.integrations.base import batch_size_of
from hpo_batch.integrations.lightning.runner import package_of
from hpo_batch.integrations.schedules import length_of
from hpo_batch.micro_batches import chunk_sizes
from hpo_batch.patching import patched
from hpo_batch.step.accumulation import rows_of, sample_count


@dataclass(frozen=True)
class TrainingLoaders:
    """One loader, or several in a list, a dict or a `CombinedLoader`, whose `mode` is kept here."""

    loaders: list[DataLoader[Any]]
    layout: Any
    mode: str

    @classmethod
    def of(cls, pl: Any, given: Any, convert: Callable[[Any], Any]) -> "TrainingLoaders":
        is_combined = isinstance(given, pl.utilities.CombinedLoader)
        combined = (
            _unshared(pl, given) if is_combined else pl.utilities.CombinedLoader(given, "max_size_cycle")
        )
        loaders = list(combined.flattened)
        for loader in loaders or [given]:
            if not isinstance(loader, DataLoader) or (len(loaders) > 1 and loader.batch_size is None):
                raise InvalidWorkload(
                    f"The training data has a {type(loader).__name__} whose batch size we cannot choose. Use "
                    "a DataLoader with a batch_size, or write a hb.Workload whose data is a function "
                    "batch_size -> batch."
                )
        combined.flattened = [str(index) for index in range(len(loaders))]
        return cls(list(map(convert, loaders)), combined.iterables, combined._mode)

    @property
    def as_given(self) -> Any:
        return laid_out(self.layout, self.loaders)

    @property
    def batch_size(self) -> int | None:
        """The largest. None for a batch sampler."""
        return max(loader.batch_size or 0 for loader in self.loaders) or None

    @property
    def batch_count(self) -> int:
        """In an epoch; 0 if that is unknown."""
        counts = list(map(length_of, self.loaders))
        return min(counts) if self.mode == "min_size" or not all(counts) else max(counts)

    @property
    def data(self) -> Any:
        return (
            self.loaders[0] if isinstance(self.layout, str) else CombinedSource.of(self.loaders, self.layout)
        )

    def split_options(self, weight: Any, split: Any, multiple_of: int) -> dict[str, Any]:
        """Each micro-batch takes the same share of every loader's batch, so that each mean stays exact."""
        if split or isinstance(self.layout, str):
            return {}
        sizes = [loader.batch_size or 1 for loader in self.loaders]
        lengths = set(map(_length_in_batches, self.loaders))
        are_full = all(length and length.denominator == 1 for length in lengths) or all(
            loader.drop_last for loader in self.loaders
        )
        are_alike = len(lengths) == 1 and None not in lengths
        if not (are_alike or (are_full and self.mode != "max_size")):
            raise UsageError(
                "A split of several loaders needs their batches to keep their proportions to the epoch's "
                'end. Give each drop_last=True in a mode other than "max_size", or pass too_big="shrink".'
            )
        largest, unit = sizes.index(max(sizes)), math.lcm(max(sizes) // math.gcd(*sizes), multiple_of)
        return {
            "split": partial(_split_together, self.layout, largest, unit),
            "weight": weight or partial(_count_of, self.layout, largest),
            "multiple_of": unit,
        }


def _length_in_batches(loader: DataLoader[Any]) -> Fraction | None:
    if not isinstance(loader.dataset, Sized):
        return None
    return Fraction(len(loader)) if loader.drop_last else Fraction(len(loader.sampler), loader.batch_size)  # type: ignore[arg-type]


def _count_of(layout: Any, index: int, batch: Any) -> int:
    return sample_count(list(parts_in(layout, batch))[index])


def _split_together(layout: Any, largest: int, unit: int, batch: Any, most: int) -> Iterator[Any]:
    parts = [(part, sample_count(part)) for part in parts_in(layout, batch)]
    units = max(parts[largest][1] // unit, 1)
    for start, stop in pairwise(accumulate(chunk_sizes(units, max(most // unit, 1)), initial=0)):
        rows = [rows_of(part, n, range(n * start // units, n * stop // units)) for part, n in parts]
        yield laid_out(layout, rows)


def set_up_smaller(trainer: Any, loop: Any, size: int, largest: int, setup_data: Callable[[], None]) -> None:
    """Run a loop's `setup_data` with no batch above `size`.

    The strategy sees a loader last, after `overfit_batches` has built it anew from its first arguments.

    Args:
        largest: For several loaders that keep their proportions, the largest batch size; else 0.
    """
    pl, strategy, source = package_of(trainer), trainer.strategy, loop._data_source
    process, request = strategy.process_dataloader, source.dataloader

    def smaller(loader: Any) -> Any:
        return process(_at_most(_share(loader, size, largest) if largest else size, loader))

    with ExitStack() as stack:
        stack.enter_context(patched(source, "dataloader", lambda: _unshared(pl, request())))
        stack.enter_context(patched(strategy, "process_dataloader", smaller))
        setup_data()


def _unshared(pl: Any, data: Any) -> Any:
    """Lightning would put the smaller loaders into the user's CombinedLoader, for the next trial to find."""
    return type(data)(data.iterables, data._mode) if isinstance(data, pl.utilities.CombinedLoader) else data


def _share(loader: Any, size: int, largest: int) -> int:
    share = in_proportion(loader.batch_size or largest, largest, size)
    is_cut = isinstance(loader.dataset, Sized) and not loader.drop_last
    while is_cut and 2 < share < (loader.batch_size or 0) and len(loader.sampler) % share == 1:
        share -= 1  # BatchNorm raises on a last batch of one sample
    return share


def _at_most(size: int, loader: Any) -> Any:
    """A copy keeps the loader's class, its sampler and every other setting."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return loader
    if (longest := batch_size_of(loader)) <= size:
        return loader
    if loader.batch_size is None:  # a validation loader's own batches are cut, each by the same share
        cuts = ((keys, max(len(keys) * size // longest, 1)) for keys in loader.batch_sampler)
        pieces = [piece for keys, length in cuts for piece in BatchSampler(keys, length, drop_last=False)]
        return loader_copy(loader, batch_sampler=pieces)
    return loader_copy(
        loader, batch_size=size, batch_sampler=BatchSampler(loader.sampler, size, loader.drop_last)
    )
