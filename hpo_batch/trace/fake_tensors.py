"""Put a model and its batches on fake tensors, which have shapes and cost no memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from hpo_batch._torch.compat import UninitializedTensorMixin, own_tensors, storage_id, without_modes
from hpo_batch._torch.fake import FakeTensor, FakeTensorMode, fake_parameter, fake_view, new_fake_mode
from hpo_batch.data.batches import BatchSource
from hpo_batch.data.containers import copy_to, map_tensors, shapes_of, tensors_of
from hpo_batch.device.storages import storage_bytes
from hpo_batch.errors import Error
from hpo_batch.patching import patched
from hpo_batch.rng import own_generators, preserve_generators
from hpo_batch.step.training_loop import build_model, optimizer_tensors
from hpo_batch.step.workload import Workload, keeps_a_part_on_the_host
from hpo_batch.trace.known_values import KnownValues, checksum_of, has_integers
from hpo_batch.units import GIB, MIB

_LARGEST_REAL_BATCH = 64 * MIB
_LARGEST_BATCH_FOR_ITS_VALUES = 2 * GIB

logger = logging.getLogger(__name__)


@cache
def fake_mode() -> FakeTensorMode:
    """One for the process, since a model's own caches can keep a fake tensor from one trace to the next."""
    return new_fake_mode()


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Torch logs each error of a fake kernel before it raises it."""
    with patched(logging.getLogger(FakeTensorMode.__module__), "disabled", True):
        yield


class Faker:
    """Makes the fakes of one trace, keeping tied weights tied and views views."""

    def __init__(self, mode: FakeTensorMode, device: str) -> None:
        self._mode, self._device = mode, torch.device(device)
        self._fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def model(self, work: Workload) -> nn.Module:
        try:
            with torch.device("meta"):
                model = build_model(work)
        except Error:
            raise
        except Exception as error:  # it reads a value, loads weights or moves itself
            logger.debug("The model cannot be built on the meta device, so it is built for real: %r", error)
            model = build_model(work)
        is_partly_on_host = keeps_a_part_on_the_host(work, model)

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            return self._fake(
                tensor, torch.device("cpu") if is_partly_on_host and not tensor.is_cuda else self._device
            )

        for module in model.modules():
            for table in own_tensors(module):
                for name, tensor in list(table.items()):
                    if tensor is not None:
                        table[name] = fake(tensor)
            for name, value in list(vars(module).items()):
                if not name.startswith("_") or isinstance(value, torch.Tensor | list):
                    vars(module)[name] = map_tensors(value, fake)
        self._fakes.clear()
        self._storages.clear()
        return model

    def count_steps_as_constants(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """An update reads its step count, which a fake tensor knows only if it was made from a number."""
        for optimizer in optimizers:
            values = {
                id(t): t.item()
                for t in optimizer_tensors(optimizer)
                if type(t) is torch.Tensor and not t.ndim
            }
            with self._mode:
                for state in optimizer.state.values():
                    state.update(
                        {k: torch.tensor(values[id(t)]) for k, t in state.items() if id(t) in values}
                    )

    def batches(self, source: BatchSource, size: int, values: KnownValues | None) -> tuple[list[Any], int]:
        """Fakes of the batches on the host, and the checksum of what `values` was given of them.

        Large ones are extrapolated from small ones, and never made.
        """
        most_bytes = _LARGEST_BATCH_FOR_ITS_VALUES if values else _LARGEST_REAL_BATCH
        if size > 4 and source.may_grow_evenly and _bytes_of_two(source) * size // 2 > most_bytes:
            small = list(zip(*(source.batches(count) for count in (2, 3, 4)), strict=True))
            grown = [_extrapolated(list(series), size) for series in small]
            if None not in grown:
                shapes = {key: shape for found in grown for key, shape in (found or {}).items()}
                return [map_tensors(each[-1], lambda t: self._blank(t, shapes[id(t)])) for each in small], 0
        batches = source.batches(size)
        fakes = [map_tensors(batch, lambda tensor: self._blank(tensor, None)) for batch in batches]
        if values is None:
            return fakes, 0
        for fake, real in zip(tensors_of(fakes), tensors_of(batches), strict=True):
            if has_integers(real):
                values.give(fake, real)
        return fakes, checksum_of(batches)

    @contextmanager
    def copyable(self) -> Iterator[None]:
        """`copy.deepcopy` of a fake would copy its mode too, and write through a null pointer."""

        def deep_copy(fake: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
            with torch.no_grad():
                twin = fake.clone()
            is_parameter = isinstance(fake, nn.Parameter)
            return (
                fake_parameter(twin, fake.requires_grad)
                if is_parameter
                else twin.requires_grad_(fake.requires_grad)
            )

        with patched(FakeTensor, "__deepcopy__", deep_copy):
            yield

    @contextmanager
    def lazy_modules(self) -> Iterator[None]:
        """A lazy parameter fills itself in through `.data`, which a fake tensor cannot be assigned to."""

        def materialize(lazy: Any, shape: Any, device: Any = None, dtype: Any = None) -> None:
            with without_modes():
                meta = torch.empty(shape, dtype=dtype or lazy.data.dtype, device="meta")
                fake = self._over(meta.untyped_storage(), meta, self._device)
                if lazy.cls_to_become is nn.Parameter:
                    fake = fake_parameter(fake, lazy.requires_grad)
                torch.utils.swap_tensors(lazy, fake)

        with patched(UninitializedTensorMixin, "materialize", materialize):
            yield

    def _fake(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if isinstance(tensor, FakeTensor) or is_lazy(tensor) or tensor.layout is not torch.strided:
            return tensor
        if id(tensor) not in self._fakes:
            storage = tensor.untyped_storage()
            meta = self._storages.setdefault(
                storage_id(storage), torch.UntypedStorage(storage.nbytes(), device="meta")
            )
            fake = self._over(meta, tensor, device)
            if isinstance(tensor, nn.Parameter):
                fake = fake_parameter(fake, tensor.requires_grad)
            vars(fake).update(vars(tensor))
            self._fakes[id(tensor)] = tensor, fake
        return self._fakes[id(tensor)][1]

    def _blank(self, like: torch.Tensor, shape: tuple[int, ...] | None) -> torch.Tensor:
        if like.layout is not torch.strided or isinstance(like, FakeTensor):
            return like
        meta = (
            torch.empty_like(like, device="meta") if shape is None else like.new_empty(shape, device="meta")
        )
        return self._over(meta.untyped_storage(), meta, torch.device("cpu")).requires_grad_(
            like.requires_grad
        )

    def _over(self, storage: torch.UntypedStorage, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        offset = int(like.storage_offset())
        return fake_view(self._mode, device, like.dtype, storage, offset, like.shape, like.stride())


def _bytes_of_two(source: BatchSource) -> int:
    with preserve_generators(own_generators(source)):  # a real attempt does not make this batch
        return storage_bytes(tensors_of(copy_to(source.batch(2), "cpu")))


def _extrapolated(batches: list[Any], size: int) -> dict[int, tuple[int, ...]] | None:
    """The shapes at `size` of the last batch's tensors, if the batches at 2, 3 and 4 grow evenly."""
    tensors = [tensors_of(batch) for batch in batches]
    if any(
        len(found) != len(tensors[0]) or len(found) != len(shapes_of(batch))
        for found, batch in zip(tensors, batches, strict=True)
    ):
        return None
    shapes = {}
    for two, three, four in zip(*tensors, strict=True):
        lengths = list(zip(two.shape, three.shape, four.shape, strict=False))
        if not four.is_contiguous() or any(b - a != c - b or c < b for a, b, c in lengths):
            return None
        shapes[id(four)] = tuple(c + (c - b) * (size - 4) for _, b, c in lengths)
    return shapes
