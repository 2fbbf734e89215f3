"""Find the whole data set behind a split, also one that is concatenated or wrapped to add a transform."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sized
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from hpo_batch.data.samplers import name_of
from hpo_batch.data.state import preserve_attributes
from hpo_batch.data.thread_rng import private_generators
from hpo_batch.errors import tolerating


class DatasetSplit(NamedTuple):
    """A data set as a part of a whole.

    Attributes:
        whole: All that decides the samples, and is the same for every split.
        indices: All that differs between splits. Empty if the data set is the whole.
        name: From a key of the data set to what that sample is called in every split.
    """

    whole: Any
    indices: list[Any]
    name: Callable[[Any], Hashable]


def part_of(dataset: Any) -> DatasetSplit:
    if type(dataset) is Subset:
        inner, chosen = part_of(dataset.dataset), dataset.indices
        return DatasetSplit(inner.whole, [chosen, *inner.indices], lambda key: inner.name(chosen[key]))
    found = _concatenated(dataset) if type(dataset) is ConcatDataset else _wrapped(dataset)
    return found or DatasetSplit(dataset, [], name_of)


def _concatenated(dataset: ConcatDataset[Any]) -> DatasetSplit | None:
    parts, starts = [part_of(each) for each in dataset.datasets], [0, *dataset.cumulative_sizes]
    if not any(part.indices for part in parts):
        return None
    wholes = {id(part.whole): part.whole for part in parts}
    numbers = [list(wholes).index(id(part.whole)) for part in parts]

    def name(key: int) -> Hashable:
        place = bisect_right(starts, key := int(key) % starts[-1]) - 1
        return numbers[place], parts[place].name(key - starts[place])

    return DatasetSplit(list(wholes.values()), [numbers, *(part.indices for part in parts)], name)


def _wrapped(dataset: Any) -> DatasetSplit | None:
    """One whose every sample is made from the same sample of a split, which is one of its attributes."""
    if not isinstance(dataset, Sized) or isinstance(dataset, IterableDataset):
        return None
    state = getattr(dataset, "__dict__", {})
    splits = [name for name, value in state.items() if type(value) in (Subset, ConcatDataset)]
    if len(splits) != 1 or not (inner := part_of(state[splits[0]])).indices:
        return None
    with tolerating(Exception, doing="following a data set to its split"):
        if _passes_its_keys_on(dataset, splits[0]):
            return inner._replace(whole=(type(dataset), state | {splits[0]: inner.whole}))
    return None


class _WatchedSplit(Dataset[Any]):
    def __init__(self, split: Any) -> None:
        self.split, self.keys = split, list[Any]()

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, key: Any) -> Any:
        self.keys.append(key)
        return self.split[key]


def _passes_its_keys_on(dataset: Any, attribute: str) -> bool:
    """Two samples are read from a copy, to see which keys it asks of the split."""
    watched, twin = _WatchedSplit(getattr(dataset, attribute)), object.__new__(type(dataset))
    vars(twin).update(vars(dataset) | {attribute: watched})
    keys = [len(dataset) // 3, len(dataset) - 1]
    with preserve_attributes(twin), private_generators(twin):
        for key in keys:
            twin[key]
        return watched.keys == keys and len(watched) == len(dataset)
