"""A workload packed for a worker. Its weights stay behind until a real attempt needs them."""

import ctypes
import hashlib
import io
import logging
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import IO, Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from hpo_batch._torch_compat import (
    FakeTensorMode,
    fake_parameter,
    fake_view,
    global_hooks,
    storage_id,
    unset_fake_temporarily,
)
from hpo_batch.device.base import Device
from hpo_batch.device.storages import storages_of
from hpo_batch.errors import Error, InvalidWorkload
from hpo_batch.worker.pickler import (
    StepPickler,
    StepUnpickler,
    StorageTable,
    TensorSpec,
    Unsendable,
    is_plain,
)
from hpo_batch.workload.batches import BatchSource, DatasetSource, FunctionSource
from hpo_batch.workload.containers import map_tensors, tensors_of
from hpo_batch.workload.loop import optimizer_tensors
from hpo_batch.workload.references import reachable
from hpo_batch.workload.tasks import Sources
from hpo_batch.workload.workload import Workload

logger = logging.getLogger(__name__)

_FIX = (
    'Leave it out of the workload, or pass isolation="inline" to hb.Prober to probe a copy in this process.'
)
# cloudpickle's list of the modules that go by value is global.
_pickling = threading.RLock()


@dataclass(frozen=True)
class StorageSpec:
    size_bytes: int
    on_host: bool  # if not, it goes to the device that is probed
    values: bytes | None


@dataclass
class FakeWeights:
    """By the payload's index: all fake storages, and a tensor over each that is alive on a GPU."""

    storages: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    on_gpu: WeakValueDictionary[int, torch.Tensor] = field(default_factory=WeakValueDictionary)


@dataclass
class Payload:
    """A pickled workload, and the storages that the pickle refers to.

    Attributes:
        shared: For a copy within this process: the objects that are not copied, by id.
        has_data_on_gpu: Whether the caller keeps its data on a GPU. The worker's copy is on the host.
    """

    pickled: bytes
    storages: list[StorageSpec]
    shared: dict[int, object] | None
    frameworks: list[str]
    has_data_on_gpu: bool = False
    _data: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    _loaded: dict[int, weakref.ref[torch.UntypedStorage]] = field(default_factory=dict)

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(self.pickled)
        for storage in self.storages:
            digest.update(repr((storage.size_bytes, storage.on_host)).encode())
            digest.update(storage.values or b"")
        return digest.digest()

    def open_fake(self, mode: FakeTensorMode, device: str) -> tuple[Workload, Sources, FakeWeights]:
        """Rebuild it with fake weights."""
        fakes = FakeWeights()

        def make(spec: TensorSpec) -> torch.Tensor:
            storage = self.storages[spec.storage]
            if storage.values is not None:
                return self._with_values(spec, device)
            if spec.storage not in fakes.storages:
                fakes.storages[spec.storage] = torch.UntypedStorage(storage.size_bytes, device="meta")
            where, meta = torch.device("cpu" if storage.on_host else device), fakes.storages[spec.storage]
            fake = fake_view(mode, where, spec.dtype, meta, spec.offset, spec.shape, spec.stride)
            if spec.is_parameter:
                fake = fake_parameter(fake, spec.requires_grad)
            if where.type == "cuda":
                fakes.on_gpu[spec.storage] = fake
            return fake.requires_grad_(spec.requires_grad)

        return *self._open(make), fakes

    def open_real(
        self, tensor_data: IO[bytes], device: str, wanted: Container[int]
    ) -> tuple[Workload, Sources, list[torch.Tensor]]:
        """Rebuild it for real steps. The tensors over the `wanted` storages come third."""
        tensor_data.seek(0)
        samples = pickle.load(tensor_data)
        loaded = {}
        for index, spec in enumerate(self.storages):
            if spec.values is not None:
                continue
            # A module's globals may still hold the last copy, and two of a teacher might not fit.
            storage = self._loaded[index]() if index in self._loaded and self.shared is None else None
            if storage is None:
                storage = torch.UntypedStorage(spec.size_bytes, device="cpu")
                tensor_data.readinto(_memory_of(storage))  # type: ignore[attr-defined]
                storage = storage.to(device=torch.device("cpu" if spec.on_host else device))
            else:
                tensor_data.seek(spec.size_bytes, io.SEEK_CUR)
            loaded[index], self._loaded[index] = storage, weakref.ref(storage)
            del storage
        found = []

        def make(spec: TensorSpec) -> torch.Tensor:
            if spec.storage not in loaded:
                return self._with_values(spec, device)
            tensor = _finish(_view(loaded[spec.storage], spec), spec)
            if spec.storage in wanted and tensor.is_cpu:
                found.append(tensor)
            return tensor

        work, sources = self._open(make)
        loaded.clear()
        return work, Sources(*map(self._with_samples, sources, samples)), found

    def _with_samples(
        self, source: BatchSource, pickled: tuple[bytes, list[StorageSpec]] | None
    ) -> BatchSource:
        if pickled is None:
            return source
        samples = Payload(*pickled, self.shared, [])
        return replace(source, orders=samples._load(partial(samples._with_values, device="cpu"))[0])  # type: ignore[call-arg]

    def _open(self, make: Callable[[TensorSpec], torch.Tensor]) -> tuple[Workload, Sources]:
        (training, validation), settings = self._load(make)
        if self.has_data_on_gpu:
            training, validation = _on_the_host(training), validation and _on_the_host(validation)
        work = Workload(data=training.batch, eval_data=validation and validation.batch, **settings)
        return work, Sources(training, validation or training)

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
                f"The worker cannot rebuild the workload: {error!r}. {_FIX}\n{details}"
            ) from None
        return items

    def _with_values(self, spec: TensorSpec, device: str) -> torch.Tensor:
        stored = self.storages[spec.storage]
        if spec.storage not in self._data:
            storage = torch.UntypedStorage(stored.size_bytes, device="cpu")
            _memory_of(storage)[:] = stored.values or b""
            self._data[spec.storage] = storage.to(device=torch.device("cpu" if stored.on_host else device))
        with unset_fake_temporarily():
            return _finish(_view(self._data[spec.storage], spec), spec)


class PayloadWriter:
    """The caller's side of a payload. It keeps hold of the weights."""

    def __init__(self, work: Workload, sources: Sources, *, inline: bool) -> None:
        self.work, self.sources = work, sources
        self._shared: dict[int, object] | None = {} if inline else None
        self._table = StorageTable()
        self._on_device: set[int] = set()

    def pack(self) -> Payload:
        work, table = self.work, self._table
        self._on_device = {table.index(tensor) for tensor in own_tensors(work) if is_plain(tensor)}
        for optimizer in _instances(work):
            for tensor in optimizer_tensors(optimizer):
                if is_plain(tensor) and not tensor.ndim and tensor.is_cpu:
                    table.index(tensor, with_values=True)  # the update reads its step count
        names = [part.name for part in fields(work) if part.name not in ("data", "eval_data")]
        settings = {name: getattr(work, name) for name in names}
        training, validation = self.sources
        outlines = training.outline(), None if validation is training else validation.outline()
        pickler = self._pickle(table, [(outlines, True), (settings, False)])
        on_gpu = {index for index, storage in enumerate(table.storages) if storage.device.type != "cpu"}
        data_on_gpu = self._only_for_data(on_gpu & table.with_values, settings)
        self._on_device |= on_gpu - data_on_gpu
        frameworks = sorted(pickler.user_code.frameworks)
        storages = _specs(table, self._on_device)
        return Payload(pickler.buffer.getvalue(), storages, self._shared, frameworks, bool(data_on_gpu))

    def held_on(self, device: Device) -> list[torch.UntypedStorage]:
        """The caller's storages on the device that a worker has copies of, and that may wait on the host."""
        own = own_tensors(self.work)
        gradients = [tensor.grad for tensor in own if tensor.is_leaf and tensor.grad is not None]
        storages = storages_of([*own, *gradients])
        shared = [self._table.storages[index] for index in sorted(self._on_device)]
        if any(map(device.holds, shared)) and device.may_move_shared_tensors():
            storages |= {storage_id(storage): storage for storage in shared}
        return [storage for storage in storages.values() if device.holds(storage)]

    def write_tensor_data(self, file: IO[bytes]) -> None:
        """What only real steps need: the weights, and samples with varied values."""
        pickled = {id(source): self._pickle_samples(source) for source in self.sources}
        pickle.dump([pickled[id(source)] for source in self.sources], file, protocol=5)
        for index, storage in enumerate(self._table.storages):
            if index not in self._table.with_values:
                on_host = storage.cpu()
                file.write(_memory_of(on_host))
        file.flush()

    def _only_for_data(self, indices: set[int], settings: dict[str, Any]) -> set[int]:
        """Those of the data's storages that the steps cannot reach."""
        if not indices:
            return indices
        for_steps = StorageTable()
        self._pickle(for_steps, [(settings, False)])
        reached = {storage_id(storage) for storage in for_steps.storages}
        return {index for index in indices if storage_id(self._table.storages[index]) not in reached}

    def _pickle_samples(self, source: BatchSource) -> tuple[bytes, list[StorageSpec]] | None:
        if not isinstance(source, DatasetSource):
            return None
        table = StorageTable()
        return self._pickle(table, [(source.orders, True)]).buffer.getvalue(), _specs(table, set())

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
                        message = f"{error} cannot be sent to a worker ({error.__cause__}). {_FIX}"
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
    except Unsendable as error:
        logger.debug("A global is left as the worker's own import makes it: %r", error.__cause__)
        return False
    return True


def _specs(table: StorageTable, on_device: Container[int]) -> list[StorageSpec]:
    specs = []
    for index, storage in enumerate(table.storages):
        values = None
        if index in table.with_values:
            on_host = storage.cpu()
            values = bytes(_memory_of(on_host))
        specs.append(StorageSpec(storage.nbytes(), index not in on_device, values))
    return specs


@dataclass(frozen=True, kw_only=True)
class _HostSource(BatchSource):
    """A source whose tensors have moved to the host, while its code may still make others on the GPU."""

    inner: BatchSource

    def batch(self, size: int) -> Any:
        with _MixedDevicesOnHost():
            return self.inner.batch(size)

    def _makers(self, size: int) -> list[Callable[[int], Any]]:
        return [self.batch]


def _on_the_host(source: BatchSource) -> BatchSource:
    return _HostSource(inner=source, length=source.length) if isinstance(source, FunctionSource) else source


class _MixedDevicesOnHost(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len({tensor.device for tensor in tensors_of([args, kwargs])}) > 1:
            args, kwargs = map_tensors((args, kwargs), torch.Tensor.cpu)
        return function(*args, **(kwargs or {}))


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
