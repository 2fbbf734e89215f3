"""The objective, with all that it refers to, in a file from which workers load it."""

import linecache
import logging
import marshal
import mmap
import pickle
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from optuna import Study

from hpo_batch._torch.compat import global_hooks
from hpo_batch.errors import UsageError
from hpo_batch.sandbox.open_files import reduce_open_file
from hpo_batch.sandbox.trackers import reduce_logger
from hpo_batch.study.optimize import remote
from hpo_batch.study.optimize.channel import Twins, twin
from hpo_batch.worker.payload import memory_of
from hpo_batch.worker.pickler import (
    StepPickler,
    StepUnpickler,
    StorageTable,
    TensorSpec,
    Unsendable,
)
from hpo_batch.worker.snapshot import is_trial

logger = logging.getLogger(__name__)

FIX = "Create it inside the objective, or leave what uses it to a callback, which runs in this process."


class Parcel(NamedTuple):
    twins: Twins  # the caller's
    frameworks: list[str]  # that the objective uses
    gpus: list[int]  # on which it has tensors


class _Pickler(StepPickler):
    """It finds the user's code as a probe's pickler does, and replaces no logger or file with a stand-in."""

    def __init__(self, twins: Twins) -> None:
        super().__init__(StorageTable(), None)
        self._keys = twins.keys

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._keys:
            return twin, (self._keys[id(obj)],)
        self._last = obj
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name, which a traceback needs
            source = linecache.cache.get(obj.co_filename, ())
            is_a_cell = len(source) == 4 and source[1] is None
            return _code, (marshal.dumps(obj), source if is_a_cell else None)
        if isinstance(obj, np.memmap) and (reopened := _reduce_memmap(obj)):
            return reopened
        if reduce_logger(obj) or reduce_open_file(obj) or is_trial(obj):
            return cloudpickle.Pickler.reducer_override(self, obj)
        return super().reducer_override(obj)


def _code(marshalled: bytes, source: Any) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if source:
        linecache.cache[code.co_filename] = source
    return code


def _reduce_memmap(array: Any) -> tuple[Any, ...] | None:
    """A mapped file may be larger than the host's memory, so it is mapped again and not copied."""
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if not (isinstance(whole.base, mmap.mmap) and whole.filename) or whole.mode == "c":
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    mode = "r" if whole.mode == "r" else "r+"
    return _map_again, (whole.filename, mode, array.shape, array.dtype, offset, array.strides)


def _map_again(path: str, mode: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides)


class _Unpickler(StepUnpickler):
    def __init__(self, data: bytes, make: Callable[[TensorSpec], torch.Tensor], twins: Twins) -> None:
        super().__init__(data, make, None)
        self._objects = twins.objects

    def find_class(self, module: str, name: str) -> Any:
        is_twin = (module, name) == (twin.__module__, twin.__name__)
        return self._objects.__getitem__ if is_twin else super().find_class(module, name)


def write(file: IO[bytes], study: Study, objective: Callable[..., Any]) -> Parcel:
    twins = Twins(remote.twins_of(study))
    pickler = _Pickler(twins)
    try:
        pickler.dump((objective, remote.wrappers_of(study)))
        values = global_hooks()
        while values := values or pickler.user_code.new_values():
            for record in values:
                if _can_pickle(record[2], twins):
                    pickler.dump(record)
            values = []
        pickler.dump(())
    except Unsendable as error:
        raise UsageError(
            f"The objective uses {error} which cannot be sent to a worker process ({error.__cause__}). {FIX}"
        ) from None
    memo: dict[int, tuple[int, object]] = pickler.memo.copy()
    shared = {index: item for index, item in memo.values() if _is_twin(item) and id(item) not in twins.keys}
    storages = pickler.table.storages
    places = [(storage.nbytes(), storage.device) for storage in storages]
    pickle.dump((remote.Outline.of(study), list(shared), places, pickler.buffer.tell()), file, protocol=5)
    file.write(pickler.buffer.getbuffer())
    for storage in storages:
        on_host = storage.cpu()
        file.write(memory_of(on_host))
    file.flush()
    gpus = sorted({device.index for _, device in places if device.type == "cuda"})
    return Parcel(Twins(twins.objects | shared), sorted(pickler.user_code.frameworks), gpus)


def read(path: str) -> tuple[remote.RemoteStudy, Callable[..., Any], Twins]:
    with open(path, "rb") as file:
        outline, shared, places, size = pickle.load(file)
        data, storages = file.read(size), []
        for size_bytes, device in places:
            storage = torch.UntypedStorage(size_bytes, device="cpu")
            file.readinto(memory_of(storage))
            storages.append(storage.to(device=device))
    study = remote.RemoteStudy(outline)
    twins = Twins(remote.twins_of(study))
    unpickler = _Unpickler(data, partial(_tensor_over, storages), twins)
    objective, wrappers = unpickler.load()
    while record := unpickler.load():
        setattr(*record)
    study.wrap(wrappers)
    memo: dict[int, Any] = unpickler.memo.copy()
    for item in memo.values():  # where pickle looks for them when the objective saves a model
        if isinstance(item, type | FunctionType) and item.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(item.__qualname__, item)
    return study, objective, Twins(twins.objects | {index: memo[index] for index in shared})


def _tensor_over(storages: list[torch.UntypedStorage], spec: TensorSpec) -> torch.Tensor:
    storage = storages[spec.storage]
    tensor = torch.empty(0, dtype=spec.dtype, device=storage.device)
    tensor.set_(storage, spec.offset, spec.shape, spec.stride)
    if spec.is_parameter:
        return torch.nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)


def _is_twin(item: object) -> bool:
    """What is equal only to itself. A library's classes and functions are found by name anyway."""
    if isinstance(item, type | FunctionType):
        return not str(item.__module__).startswith(("hpo_batch.", "cloudpickle", "builtins"))
    return type(item).__eq__ is object.__eq__


def _can_pickle(value: object, twins: Twins) -> bool:
    """A global of an imported module that cannot travel is left as the worker's own import makes it."""
    try:
        if not isinstance(value, int | float | str | None):
            _Pickler(twins).dump(value)
    except Unsendable as error:
        logger.debug("A global is left as the worker's own import makes it: %r", error.__cause__)
        return False
    return True
