"""A workload packed for a worker. Its weights stay behind until a real attempt needs them."""

import ctypes
import hashlib
import io
import pickle
import traceback
import weakref
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hpo_batch._torch.distributed import as_first_rank
from hpo_batch._torch.fake import FakeTensorMode, fake_parameter, fake_view, unset_fake_temporarily
from hpo_batch.data.batches import BatchSource
from hpo_batch.data.containers import map_tensors, tensors_of
from hpo_batch.errors import Error, InvalidWorkload
from hpo_batch.sandbox.lifecycle import from_the_real_files
from hpo_batch.sandbox.refusals import raise_if_refused
from hpo_batch.step.tasks import Sources
from hpo_batch.step.workload import Workload
from hpo_batch.worker.pickler import (
    StepUnpickler,
    TensorSpec,
)

FIX = 'Leave it out of the workload, or pass isolation="inline" to hb.Prober to probe a copy in this process.'


@dataclass(frozen=True)
class StorageSpec:
    size_bytes: int
    on_host: bool  # if not, it goes to the device that is probed
    values: bytes | None


# For training and validation: a data set's samples with varied values, pickled, or None for a function.
Samples = list[tuple[bytes, list[StorageSpec]] | None]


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
        world_size: The number of ranks that the worker stands for, or 0 for a single device.
        to_be_sharded: The storages that FSDP moves to the device, a layer at a time.
        over_gloo: Whether the caller's ranks send their GPU tensors through gloo, and not NCCL.
    """

    pickled: bytes
    storages: list[StorageSpec]
    shared: dict[int, object] | None
    frameworks: list[str]
    has_data_on_gpu: bool = False
    world_size: int = 0
    to_be_sharded: frozenset[int] = frozenset()
    over_gloo: bool = False
    _data: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    _loaded: dict[int, weakref.ref[torch.UntypedStorage]] = field(default_factory=dict)

    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(self.pickled)
        digest.update(bytes([self.over_gloo]))
        for storage in self.storages:
            digest.update(repr((storage.size_bytes, storage.on_host)).encode())
            digest.update(storage.values or b"")
        return digest.digest()

    def ranks(self) -> AbstractContextManager[None]:
        """Entered before it is opened, since the pickle may name the process group."""
        return as_first_rank(self.world_size, over_gloo=self.over_gloo) if self.world_size else nullcontext()

    def open_fake(
        self, mode: FakeTensorMode, device: str, samples: Samples | None = None
    ) -> tuple[Workload, Sources, FakeWeights]:
        """Rebuild it with fake weights. With `samples`, its batches are those of real steps."""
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

        work, sources = self._open(make)
        return work, self._with_samples(sources, samples) if samples else sources, fakes

    def open_real(
        self, tensor_data: IO[bytes], device: str, wanted: Container[int]
    ) -> tuple[Workload, Sources, list[torch.Tensor]]:
        """Rebuild it for real steps. The tensors over the `wanted` storages come third."""
        tensor_data.seek(0)
        samples, left_out = pickle.load(tensor_data)
        loaded = {}
        for index, spec in enumerate(self.storages):
            if spec.values is not None:
                continue
            # A module's globals may still hold the last copy, and two of a teacher might not fit.
            storage = self._loaded[index]() if index in self._loaded and self.shared is None else None
            if index in left_out:
                storage = (
                    _random_weights(spec.size_bytes, left_out[index], device) if storage is None else storage
                )
            elif storage is None:
                storage = torch.UntypedStorage(spec.size_bytes, device="cpu")
                tensor_data.readinto(memory_of(storage))  # type: ignore[attr-defined]
                stays = spec.on_host or index in self.to_be_sharded
                storage = storage.to(device=torch.device("cpu" if stays else device))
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
        return work, self._with_samples(sources, samples), found

    def forget_values(self) -> None:
        """Steps may have changed them."""
        self._data.clear()

    def _with_samples(self, sources: Sources, samples: Samples) -> Sources:
        training = self._with_orders(sources.training, samples[0])
        is_one = sources.validation is sources.training
        return Sources(training, training if is_one else self._with_orders(sources.validation, samples[1]))

    def _with_orders(
        self, source: BatchSource, pickled: tuple[bytes, list[StorageSpec]] | None
    ) -> BatchSource:
        if pickled is None:
            return source
        samples = Payload(*pickled, self.shared, [])
        return replace(source, orders=samples._load(partial(samples._with_values, device="cpu"))[0])  # type: ignore[call-arg]

    def _open(self, make: Callable[[TensorSpec], torch.Tensor]) -> tuple[Workload, Sources]:
        with from_the_real_files():
            (training, validation), settings = self._load(make)
        if self.has_data_on_gpu:
            training, validation = _on_the_host(training), _on_the_host(validation)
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
            raise_if_refused(error)
            if isinstance(error, Error | MemoryError | torch.OutOfMemoryError):
                raise
            details = traceback.format_exc()
            raise InvalidWorkload(
                f"The worker cannot rebuild the workload: {error!r}. {FIX}\n{details}"
            ) from None
        if self.shared is None:
            unpickler.publish_main()
        return items

    def _with_values(self, spec: TensorSpec, device: str) -> torch.Tensor:
        stored = self.storages[spec.storage]
        if spec.storage not in self._data:
            storage = torch.UntypedStorage(stored.size_bytes, device="cpu")
            memory_of(storage)[:] = stored.values or b""
            self._data[spec.storage] = storage.to(device=torch.device("cpu" if stored.on_host else device))
        with unset_fake_temporarily():
            return _finish(_view(self._data[spec.storage], spec), spec)


def _on_the_host(source: Any) -> Any:
    """The source's tensors have moved to the host, while its code may still make others on the GPU."""

    def call(function: Callable[[Any], Any], argument: Any) -> Any:
        with _MixedDevicesOnHost():
            return function(argument)

    names = [name for name in ("make", "collate") if hasattr(source, name)]
    return source and replace(source, **{name: partial(call, getattr(source, name)) for name in names})


class _MixedDevicesOnHost(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len({tensor.device for tensor in tensors_of([args, kwargs])}) > 1:
            args, kwargs = map_tensors((args, kwargs), torch.Tensor.cpu)
        return function(*args, **(kwargs or {}))


def memory_of(storage: torch.UntypedStorage) -> memoryview:
    """Not through NumPy, which would make the user's storage unresizable for good."""
    if not storage.nbytes():
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _random_weights(size_bytes: int, dtype: torch.dtype, device: str) -> torch.UntypedStorage:
    """Small enough that no layer overflows."""
    return (
        torch.empty(size_bytes // dtype.itemsize, dtype=dtype, device=device)
        .normal_(std=0.01)
        .untyped_storage()
    )


def _view(storage: torch.UntypedStorage, spec: TensorSpec) -> torch.Tensor:
    return torch.empty(0, dtype=spec.dtype, device=storage.device).set_(
        storage, spec.offset, spec.shape, spec.stride
    )


def _finish(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if spec.is_parameter:
        return nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)
