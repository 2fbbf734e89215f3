"""Count tensors by the storages under them, so that ties and views count once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tenacity
import torch

from hpo_batch._torch.compat import sparse_parts, storage_id, untransformed
from hpo_batch._torch.distributed import is_offloaded, local_part

# A neighbour may take the room that a parked model has left. To give up would lose the model.
_until_there_is_room = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(torch.OutOfMemoryError),
    stop=tenacity.stop_after_delay(600),
    wait=tenacity.wait_exponential(multiplier=0.1, max=2),
    reraise=True,
)


def storages_of(tensors: Iterable[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    found = {}
    for tensor in map(untransformed, tensors):
        if torch.nn.parameter.is_lazy(tensor) or is_offloaded(tensor):
            continue
        for dense in [local_part(tensor)] if tensor.layout is torch.strided else sparse_parts(tensor):
            storage = dense.untyped_storage()
            found[storage_id(storage)] = storage
    return found


def storage_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(storage.nbytes() for storage in storages_of(tensors).values())


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among an operation's arguments or results."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@contextmanager
def parked_on_host(storages: Iterable[torch.UntypedStorage]) -> Iterator[None]:
    """Empty storages to the host and refill them afterwards. Ties and views survive."""
    parked = []
    try:
        for storage in storages:
            parked.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
            storage.resize_(0)
        yield
    finally:
        for storage, copy in parked:
            _until_there_is_room(storage.resize_, copy.nbytes())
            storage.copy_(copy)
