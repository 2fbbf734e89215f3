"""Read samples as a loader's own fetcher does, in this process or in the loader's workers."""

import itertools
import pickle
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hpo_batch.data.containers import copy_sample
from hpo_batch.data.samplers import name_of
from hpo_batch.data.state import can_be_used_up
from hpo_batch.data.thread_rng import Seed
from hpo_batch.errors import Error, InvalidWorkload, WorkloadError
from hpo_batch.user_code import reachable

Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Reader:
    """A data set with its collate function."""

    dataset: Any
    collate: Collate
    # The options of a `DataLoader`, if the data set can only be read in its workers.
    workers: dict[str, Any] = field(default_factory=dict)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def fetch(self, batches: Iterable[Sequence[Any]], seed: Seed) -> Iterator[tuple[Sequence[Any], Any]]:
        """Each batch's keys, and what the collate function gets for them.

        Seeded, so that random crops give the same sizes, and so the same signature, in every process.
        """
        if self.workers:
            ours, theirs = itertools.tee(batches)
            yield from zip(ours, self._in_workers(batch_sampler=theirs), strict=True)
            return
        for keys in batches:
            name = name_of(keys[0])
            seed(name % 2**32 if isinstance(name, int) else zlib.crc32(str(name).encode()))
            yield keys, self.samples(keys)

    def stream(self, seed: Seed) -> Iterator[tuple[Sequence[Any], Any]]:
        """Like `fetch`, for one sample after the other. Its position is its key."""
        for iterator in filter(can_be_used_up, reachable(self.dataset)):
            raise InvalidWorkload(
                f"data reads from an open {type(iterator).__name__}, which a probe would use up. Open the "
                "source in __iter__, or pass a function batch_size -> batch."
            )
        seed(0)
        singles = self._in_workers() if self.workers else ([sample] for sample in self.dataset)
        return (([position], fetched) for position, fetched in enumerate(singles))

    def load(self, keys: Sequence[Any]) -> Any:
        """The finished batch."""
        return self.collate(self.samples(keys))

    def samples(self, keys: Sequence[Any]) -> Any:
        if self.workers:
            return next(self._in_workers(batch_sampler=[keys]))
        if fetch_all := getattr(self.dataset, "__getitems__", None):
            return fetch_all(keys)
        return [self.dataset[key] for key in keys]

    def _in_workers(self, **options: Any) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(self.dataset, collate_fn=_pickled, generator=generator, **self.workers, **options)
        return map(pickle.loads, loader)


def worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
    return {name: getattr(loader, name) for name in names} if loader.num_workers else {}


def with_batch_sampler(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The usual form of `DataLoader(dataset, sampler=BatchSampler(...), batch_size=None)`."""
    dataset: Any = _IndexedByLists(loader.dataset)
    return DataLoader(dataset, batch_sampler=loader.sampler, collate_fn=loader.collate_fn)


class _IndexedByLists(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, keys: Sequence[Any]) -> Any:
        return self.dataset[list(keys)]


def are_samples(fetched: Any, keys: Sequence[Any]) -> bool:
    """`__getitems__` may give a finished batch in place of a list of samples."""
    return isinstance(fetched, list) and len(fetched) == len(keys)


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise WorkloadError(f"Reading the data set failed:\n{traceback.format_exc()}") from error


def _pickled(fetched: Any) -> bytes:
    """A loader would give each tensor a file of shared memory, and we keep more than may be open."""
    return pickle.dumps(copy_sample(fetched))
