"""Pack a workload for a worker, and know which of the caller's tensors the worker gets copies of."""

import logging
import pickle
import threading
from collections.abc import Container
from dataclasses import fields
from functools import cached_property
from typing import IO, Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpo_batch._torch.compat import (
    global_hooks,
    storage_id,
)
from hpo_batch._torch.distributed import is_gloo_on_gpus
from hpo_batch.data.batches import BatchSource, DatasetSource
from hpo_batch.device.base import Device
from hpo_batch.device.storages import storages_of
from hpo_batch.errors import InvalidWorkload
from hpo_batch.step.parallel import FSDP
from hpo_batch.step.tasks import Sources
from hpo_batch.step.training_loop import optimizer_tensors
from hpo_batch.step.workload import Workload, keeps_a_part_on_the_host, optimizer_instances
from hpo_batch.units import MIB
from hpo_batch.user_code import reachable
from hpo_batch.worker.payload import FIX, Payload, Samples, StorageSpec, memory_of
from hpo_batch.worker.pickler import (
    StepPickler,
    StorageTable,
    Unsendable,
    is_plain,
)

logger = logging.getLogger(__name__)

_LARGE_WEIGHT_BYTES = MIB
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# cloudpickle's list of the modules that go by value is global.
_pickling = threading.RLock()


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
        to_be_sharded = frozenset(self._on_device if isinstance(work.parallel, FSDP) else ())
        for optimizer in optimizer_instances(work):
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
        table.with_values -= on_gpu - data_on_gpu  # a tracer has no room for them, so they are fakes there
        frameworks = sorted(pickler.user_code.frameworks)
        storages = _specs(table, self._on_device)
        return Payload(
            pickler.buffer.getvalue(),
            storages,
            self._shared,
            frameworks,
            bool(data_on_gpu),
            work.parallel.world_size if work.parallel else 0,
            to_be_sharded,
            work.parallel is not None and is_gloo_on_gpus(),
        )

    def is_on(self, device: Device) -> bool:
        """Whether the model is on this device or, for a model on the host, another of the tensors."""
        places = {tensor.device for tensor in own_tensors(self.work) if not tensor.is_cpu}
        return torch.device(device.name) in (places or {storage.device for storage in self._table.storages})

    def held_on(self, device: Device) -> list[torch.UntypedStorage]:
        """The caller's storages on the device that a worker has copies of, and that may wait on the host."""
        own = own_tensors(self.work)
        gradients = [tensor.grad for tensor in own if tensor.is_leaf and tensor.grad is not None]
        storages = storages_of([*own, *gradients])
        shared = [self._table.storages[index] for index in sorted(self._on_device)]
        if any(map(device.holds, shared)) and device.may_move_shared_tensors():
            storages |= {storage_id(storage): storage for storage in shared}
        return [storage for storage in storages.values() if device.holds(storage)]

    @cached_property
    def samples(self) -> Samples:
        training, validation = self.sources
        pickled = self._pickle_samples(training)
        return [pickled, pickled if validation is training else self._pickle_samples(validation)]

    @cached_property
    def large_weights(self) -> dict[int, torch.dtype]:
        """The storages of the model's large parameters, by index, for which random values could stand in."""
        is_instance = isinstance(self.work.model, nn.Module) and not self.work.parallel
        large = [
            p
            for p in own_tensors(self.work)
            if is_instance and is_plain(p) and p.nbytes >= _LARGE_WEIGHT_BYTES
        ]
        found = {
            self._table.index(p): p.dtype for p in large if isinstance(p, nn.Parameter) and p.dtype in _FLOATS
        }
        return {index: dtype for index, dtype in found.items() if index not in self._table.with_values}

    def write_tensor_data(self, file: IO[bytes], has_weights: bool = True) -> None:
        """What only real steps need: samples with varied values, and the weights or the small ones."""
        left_out = {} if has_weights else self.large_weights
        pickle.dump((self.samples, left_out), file, protocol=5)
        for index, storage in enumerate(self._table.storages):
            if index not in self._table.with_values and index not in left_out:
                on_host = storage.cpu()
                file.write(memory_of(on_host))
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
                        message = f"{error} cannot be sent to a worker ({error.__cause__}). {FIX}"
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
    """The tensors of a model and optimizers that were passed as instances, which belong on the device."""
    if not isinstance(work.model, nn.Module):
        return []
    state = [t for optimizer in optimizer_instances(work) for t in optimizer_tensors(optimizer) if t.ndim]
    tensors = [*work.model.parameters(), *work.model.buffers(), *state]
    return [t for t in tensors if t.is_cuda] if keeps_a_part_on_the_host(work, work.model) else tensors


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
            values = bytes(memory_of(on_host))
        specs.append(StorageSpec(storage.nbytes(), index not in on_device, values))
    return specs
