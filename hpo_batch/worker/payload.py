"""A workload packed for a worker. Its weights stay behind until a real attempt needs them."""

import ctypes
import hashlib
import pickle
import threading
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, field, fields, replace
from typing import IO, Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpo_batch._torch_compat import (
    FakeTensorMode,
    fake_parameter,
    fake_view,
    global_hooks,
    unset_fake_temporarily,
)
from hpo_batch.errors import Error, InvalidWorkload
from hpo_batch.worker.pickler import (
    StepPickler,
    StepUnpickler,
    StorageTable,
    TensorSpec,
    Unsendable,
    is_plain,
)
from hpo_batch.workload.batches import BatchSource, DatasetSource
from hpo_batch.workload.loop import optimizer_tensors
from hpo_batch.workload.references import reachable
from hpo_batch.workload.workload import Workload

_CURE = (
    'Leave it out of the workload, or pass isolation="inline" to hb.Prober to probe a copy in this process.'
)
# cloudpickle's list of the modules that go by value is global.
_pickling = threading.RLock()


@dataclass(frozen=True)
class StorageSpec:
    size_bytes: int
    device: str | None  # None follows the model to the device that is probed
    values: bytes | None


@dataclass
class Payload:
    pickled: bytes
    storages: list[StorageSpec]
    shared: dict[int, object] | None
    frameworks: list[str]
    _data: dict[int, torch.UntypedStorage] = field(default_factory=dict)

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(self.pickled)
        for storage in self.storages:
            digest.update(repr((storage.size_bytes, storage.device)).encode())
            digest.update(storage.values or b"")
        return digest.digest()

    def open_fake(
        self, mode: FakeTensorMode, device: str
    ) -> tuple[Workload, BatchSource, dict[int, torch.UntypedStorage]]:
        """Rebuild it with fake weights, whose storages come third. What was on any GPU is on `device`."""
        metas: dict[int, torch.UntypedStorage] = {}

        def make(spec: TensorSpec) -> torch.Tensor:
            storage = self.storages[spec.storage]
            if storage.values is not None:
                return self._with_values(spec, device)
            if spec.storage not in metas:
                metas[spec.storage] = torch.UntypedStorage(storage.size_bytes, device="meta")
            where = torch.device("cpu" if storage.device == "cpu" else device)
            fake = fake_view(
                mode, where, spec.dtype, metas[spec.storage], spec.offset, spec.shape, spec.stride
            )
            return (fake_parameter if spec.is_parameter else torch.Tensor.requires_grad_)(
                fake, spec.requires_grad
            )

        return *self._open(make), metas

    def open_real(
        self, tensor_data: IO[bytes], device: str, wanted: Container[int]
    ) -> tuple[Workload, BatchSource, list[torch.Tensor]]:
        """Rebuild it for real steps. The tensors over the `wanted` storages come third."""
        tensor_data.seek(0)
        tiers = pickle.load(tensor_data)
        loaded = {}
        for index, spec in enumerate(self.storages):
            if spec.values is None:
                storage = torch.UntypedStorage(spec.size_bytes, device="cpu")
                tensor_data.readinto(_memory_of(storage))  # type: ignore[attr-defined]
                loaded[index] = storage.to(device=torch.device(spec.device or device))
        found = []

        def make(spec: TensorSpec) -> torch.Tensor:
            if spec.storage not in loaded:
                return self._with_values(spec, device)
            tensor = _finish(_view(loaded[spec.storage], spec), spec)
            if spec.storage in wanted:
                found.append(tensor)
            return tensor

        work, source = self._open(make)
        loaded.clear()
        if isinstance(source, DatasetSource):
            samples = Payload(tiers[0], tiers[1], self.shared, [])
            source = replace(source, orders=samples._load(lambda spec: samples._with_values(spec, device))[0])
        return work, source, found

    def _open(self, make: Callable[[TensorSpec], torch.Tensor]) -> tuple[Workload, BatchSource]:
        source, settings = self._load(make)
        return Workload(data=source.batch, **settings), source

    def _load(self, make: Callable[[TensorSpec], torch.Tensor]) -> list[Any]:
        unpickler, items = StepUnpickler(self.pickled, make, self.shared), []
        try:
            while record := unpickler.load():
                if len(record) == 1:
                    items += record
                else:
                    setattr(*record)
        except Exception as error:
            if isinstance(error, Error | MemoryError | torch.OutOfMemoryError):
                raise
            details = traceback.format_exc()
            raise InvalidWorkload(
                f"The worker cannot rebuild the workload: {error!r}. {_CURE}\n{details}"
            ) from None
        return items

    def _with_values(self, spec: TensorSpec, device: str) -> torch.Tensor:
        stored = self.storages[spec.storage]
        if spec.storage not in self._data:
            storage = torch.UntypedStorage(stored.size_bytes, device="cpu")
            _memory_of(storage)[:] = stored.values or b""
            self._data[spec.storage] = storage.to(
                device=torch.device("cpu" if stored.device == "cpu" else device)
            )
        with unset_fake_temporarily():
            return _finish(_view(self._data[spec.storage], spec), spec)


class PayloadWriter:
    """The caller's side of a payload. It keeps hold of the weights."""

    def __init__(self, work: Workload, source: BatchSource, *, inline: bool) -> None:
        self._source = source
        self._shared: dict[int, object] | None = {} if inline else None
        self._table = StorageTable()
        moving = {self._table.index(tensor) for tensor in own_tensors(work) if is_plain(tensor)}
        for optimizer in _instances(work):
            for counter in (
                t for t in optimizer_tensors(optimizer) if is_plain(t) and not t.ndim and t.is_cpu
            ):
                self._table.index(counter, with_values=True)  # the update reads its step count
        settings = {part.name: getattr(work, part.name) for part in fields(work) if part.name != "data"}
        pickler = self._pickle(self._table, [(source.outline(), True), (settings, False)])
        storages = _specs(self._table, moving)
        self.payload = Payload(
            pickler.buffer.getvalue(), storages, self._shared, sorted(pickler.user_code.frameworks)
        )

    def write_tensor_data(self, file: IO[bytes]) -> None:
        """What only real steps need: the weights, and samples with varied values."""
        tiers = None
        if isinstance(self._source, DatasetSource):
            table = StorageTable()
            pickler = self._pickle(table, [(self._source.orders, True)])
            tiers = pickler.buffer.getvalue(), _specs(table, set())
        pickle.dump(tiers, file, protocol=5)
        for index, storage in enumerate(self._table.storages):
            if index not in self._table.with_values:
                on_host = storage.cpu()
                file.write(_memory_of(on_host))
        file.flush()

    def _pickle(self, table: StorageTable, items: list[tuple[Any, bool]]) -> StepPickler:
        with _pickling:
            while True:
                pickler = StepPickler(table, self._shared)
                try:
                    for item, pickler.with_values in items:
                        pickler.dump((item,))
                        self._pickle_globals(pickler)
                except Unsendable as error:
                    if self._shared is None:
                        message = f"{error} cannot be sent to a worker ({error.__cause__}). {_CURE}"
                        raise InvalidWorkload(f"In the workload, {message}") from None
                    if id(error.culprit) in self._shared or _holds_training_state(error.culprit):
                        message = (
                            f"{error} cannot be copied ({error.__cause__}), and a probe would change it."
                        )
                        raise InvalidWorkload(
                            f"In the workload, {message} Build it in a model function."
                        ) from None
                    self._shared[id(error.culprit)] = error.culprit  # a lock or a file: the copy shares it
                else:
                    pickler.dump(())
                    return pickler

    def _pickle_globals(self, pickler: StepPickler) -> None:
        values = global_hooks()
        while self._shared is None and (values := values or pickler.user_code.new_values()):
            for record in values:
                # What cannot travel (a lock, an open file) is left as the worker's own import makes it.
                if _can_pickle(record[2]):
                    pickler.dump(record)
            values = []


def own_tensors(work: Workload) -> list[torch.Tensor]:
    """The tensors of a model and optimizers that were passed as instances, which `.to(device)` would move."""
    if not isinstance(work.model, nn.Module):
        return []
    state = [t for optimizer in _instances(work) for t in optimizer_tensors(optimizer) if t.ndim]
    return [*work.model.parameters(), *work.model.buffers(), *state]


def _instances(work: Workload) -> list[Optimizer]:
    given = work.optimizer if isinstance(work.optimizer, list | tuple) else [work.optimizer]
    return [optimizer for optimizer in given if isinstance(optimizer, Optimizer)]


def _holds_training_state(item: object) -> bool:
    return any(isinstance(near, nn.Module | torch.Tensor | Optimizer) for near in reachable(item))


def _can_pickle(value: object) -> bool:
    try:
        if not isinstance(value, int | float | str | None):
            StepPickler(StorageTable(), None).dump(value)
    except Unsendable:
        return False
    return True


def _specs(table: StorageTable, moving: set[int]) -> list[StorageSpec]:
    specs = []
    for index, storage in enumerate(table.storages):
        values = None
        if index in table.with_values:
            on_host = storage.cpu()
            values = bytes(_memory_of(on_host))
        specs.append(StorageSpec(storage.nbytes(), None if index in moving else str(storage.device), values))
    return specs


def _memory_of(storage: torch.UntypedStorage) -> memoryview:
    """Not through NumPy, which would make the user's storage unresizable for good."""
    if not storage.nbytes():
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _view(storage: torch.UntypedStorage, spec: TensorSpec) -> torch.Tensor:
    return torch.empty(0, dtype=spec.dtype, device=storage.device).set_(
        storage, spec.offset, spec.shape, spec.stride
    )


def _finish(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if spec.is_parameter:
        return nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)
