"""Compute for real what follows from a batch's integers alone: lengths, masks and counts of labels.

A real attempt takes the same batch, so a step that reads only these values is traced exactly.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from hpo_batch._torch.compat import storage_id, without_dispatch, written_arguments
from hpo_batch._torch.fake import FakeTensor
from hpo_batch.data.containers import tensors_of
from hpo_batch.device.storages import tensors_in
from hpo_batch.errors import tolerating
from hpo_batch.patching import patched
from hpo_batch.trace.guesses import guess
from hpo_batch.units import MIB
from hpo_batch.worker.payload import memory_of

_MOST_BYTES = 64 * MIB
_MOST_BYTES_OF_FLOATS = MIB  # lengths may be scaled as floats, and larger ones are activations

aten = torch.ops.aten
_BLANKS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_READS_ONLY_SHAPES = _BLANKS | {
    *(aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_full, aten.new_ones, aten.new_zeros),
}
_NEEDS_NO_COPIES = _READS_ONLY_SHAPES | {aten.lift_fresh}


class _NotKnown(Exception):
    """An argument's values depend on weights, on the batch's floats or on chance."""


class KnownValues:
    """Real copies, on the host, of the storages whose values are known. Views of them are known too.

    Attributes:
        reads: How often the step has read one.
    """

    def __init__(self) -> None:
        self.reads = 0
        self._copies: dict[int, tuple[torch.UntypedStorage, object]] = {}

    def of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A real tensor with its values. To write to that one changes them."""
        if tensor.layout is not torch.strided or type(tensor) not in (FakeTensor, torch.Tensor):
            return None
        storage = tensor.untyped_storage()
        copy, _ = self._copies.get(storage_id(storage), (None, None))
        if copy is None or copy.nbytes() != storage.nbytes():
            return None
        with without_dispatch():
            blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return blank.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

    def read(self, tensor: torch.Tensor) -> list[int] | None:
        if (real := self.of(tensor)) is None:
            return None
        self.reads += 1
        with without_dispatch():
            return real.flatten().tolist()

    def give(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """The tensor must be new, with a storage of its own."""
        storage = tensor.untyped_storage()
        key, copy = storage_id(storage), torch.UntypedStorage(storage.nbytes(), device="cpu")
        self._copies[key] = copy, weakref.ref(storage, partial(self._copies.pop, key))
        if (real := self.of(tensor)) is not None:
            with without_dispatch():
                real.copy_(values)

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for key in _storage_ids(tensors):
            self._copies.pop(key, None)

    def follow(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]) -> None:
        """After an operation on fakes, run it on the copies, or forget those that it has overwritten."""
        inputs = list(tensors_in([args, *kwargs.values()]))
        if op.namespace != "aten":  # a collective does not declare what it writes
            return self.forget(inputs)
        if torch.Tag.inplace_view in op.tags:
            return None
        written, old = list(tensors_in(written_arguments(op, args, kwargs))), _storage_ids(inputs)
        if not old <= self._copies.keys() and op.overloadpacket not in _NEEDS_NO_COPIES:
            return self.forget(written)  # as for most operations, which take a weight or an activation
        made = [tensor for tensor in tensors_in(results) if _storage_ids([tensor]) - old]
        if (written or made) and all(map(_is_small, made)):
            # Torch refuses values that a fake lets through, such as an index out of range.
            with tolerating(_NotKnown, RuntimeError, IndexError, doing="computing with a batch's values"):
                real = self._run(op, args, kwargs)
                for tensor, values in zip(tensors_in(results), tensors_in([real]), strict=True):
                    if any(tensor is other for other in made):
                        self.give(tensor, values)
                return None
        return self.forget(written)

    def answer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For an operation that fakes refuse, since it needs values. None if those are not known."""
        try:
            if op is aten.index.Tensor or op is aten.masked_select.default:
                result = guess(op, args, kwargs, self._count_true)
            else:
                result = _map(self._run(op, args, kwargs), partial(_fake_like, args[0]))
        except _NotKnown:
            return None
        self.reads += 1
        return result

    @contextmanager
    def readable(self) -> Iterator[None]:
        """Torch refuses a fake's `numpy`, and makes its `tolist` with two operations for each element."""

        def reader(name: str) -> Callable[..., Any]:
            usual = getattr(FakeTensor, name)

            def read(fake: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if (real := self.of(fake)) is None:
                    return usual(fake, *args, **kwargs)
                self.reads += 1
                with without_dispatch():
                    return getattr(real, name)(*args, **kwargs)

            return read

        with ExitStack() as stack:
            for name in ("numpy", "tolist"):
                stack.enter_context(patched(FakeTensor, name, reader(name)))
            yield

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            raise _NotKnown
        if op is aten.lift_fresh.default and type(args[0]) is torch.Tensor:
            return args[0]
        packet = op.overloadpacket
        real = _blank_like if packet in _READS_ONLY_SHAPES else self._real
        options = {name: _map(value, real) for name, value in kwargs.items() if name != "pin_memory"}
        arguments = _map(args, real)
        with without_dispatch():
            result = op(*arguments, **options | ({"device": "cpu"} if options.get("device") else {}))
            return result.zero_() if packet in _BLANKS else result

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        if (real := self.of(tensor)) is None:
            raise _NotKnown
        return real

    def _count_true(self, mask: torch.Tensor) -> int:
        real = self._real(mask)
        with without_dispatch():
            return int(real.count_nonzero())


def has_integers(tensor: torch.Tensor) -> bool:
    """A batch's floats are not followed: a step that is steered by those truly follows its data."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not isinstance(tensor, FakeTensor)
    return is_dense and not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta)


def checksum_of(batches: Sequence[Any]) -> int:
    """Tells whether a trace and a real attempt had the same values."""
    checksum = 0
    for tensor in filter(has_integers, tensors_of(list(batches))):
        dense = tensor.clone(memory_format=torch.contiguous_format)
        checksum = zlib.crc32(memory_of(dense.untyped_storage()), checksum)
    return checksum


def _is_small(tensor: torch.Tensor) -> bool:
    most_bytes = _MOST_BYTES_OF_FLOATS if tensor.dtype.is_floating_point else _MOST_BYTES
    return tensor.untyped_storage().nbytes() <= most_bytes


def _storage_ids(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {storage_id(tensor.untyped_storage()) for tensor in tensors if tensor.layout is torch.strided}


def _map(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_map(item, change) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _blank_like(fake: torch.Tensor) -> torch.Tensor:
    with without_dispatch():
        return torch.empty((), dtype=fake.dtype, device="cpu").expand(fake.shape)


def _fake_like(beside: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    return beside.new_empty(real.shape, dtype=real.dtype)
