"""Watch a step on fake tensors: what it allocates and frees, and which operations it runs."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from hpo_batch._torch.compat import (
    UncompiledMode,
    check_all_true,
    is_view,
    pack_padded_sequence,
    pin_memory,
    read_scalar,
    storage_id,
    unscale_gradients,
    without_function_modes,
)
from hpo_batch._torch.distributed import is_sharded, local_part
from hpo_batch._torch.fake import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    constant_fake,
    device_of,
    device_of_fake,
    run_on_constant,
)
from hpo_batch.device.flags import read_flags
from hpo_batch.device.storages import storages_of, tensors_in
from hpo_batch.device.trace_target import KernelMemory, TraceTarget
from hpo_batch.step.fixed_draws import may_choose_a_path
from hpo_batch.step.training_loop import TrainingLoop
from hpo_batch.trace.digest import Digest, outline_of
from hpo_batch.trace.guesses import guess, guess_of_draw
from hpo_batch.trace.known_values import KnownValues
from hpo_batch.trace.op_cache import Shortcut, ShortcutFinder, Unusual, batch_norm_results, key_of, traits_of
from hpo_batch.trace.repeated_steps import StepEntries, completed
from hpo_batch.trace.result import Trace, TraceTooLong
from hpo_batch.trace.sequences import pack

# A loop over the samples, or on a guessed value, can be endless. Counts end it alike in every process.
_MOST_OPERATIONS = 250_000
_MOST_GUESSES = 20_000

aten = torch.ops.aten
_DEVICE_QUERY = torch.ops.prim.device.default
_DRAWS = {aten.rand, aten.randint, aten.uniform_}
_UNIFORM = aten.uniform_.default
_ADD = aten.add_.Tensor
_LIFT = aten.lift_fresh.default


class _Operation(NamedTuple):
    is_recorded: bool
    ignores_floats: bool
    may_draw: bool
    calls: dict[object, tuple[str, Shortcut | None]]  # the outline and the shortcut for each key


class Recorder(UncompiledMode, KernelMemory):
    """A dispatch mode that takes down the operations of a step and the lifetimes of its storages.

    Attributes:
        events: As :func:`hpo_batch.memory.allocator.replay` replays them.
        digest: Of its operations, allocations and frees.
        guesses: How often a value had to be made up.
        optional: The numbers of the allocations that a kernel can do without.
        step_ends: For each finished step, the number of events until then.
        drew_a_number: Whether torch drew a random number that may choose a path.
        values: Only in a trace that follows the values of its batches.
        labels: What a subclass has noted about the allocations.
    """

    labels: object = None

    def __init__(self, target: TraceTarget, mode: FakeTensorMode) -> None:
        super().__init__()
        self.events: list[int] = []
        self.guesses = 0
        self.optional: list[int] = []
        self.step_ends: list[int] = []
        self.drew_a_number = False
        self.values: KnownValues | None = None
        self.shortcuts = ShortcutFinder((type(target), target.name, read_flags()))
        self._target, self._device_type = target, torch.device(target.name).type
        self._mode = mode
        self._ops: dict[int, _Operation] = {}
        self.digest = Digest()
        self._live: dict[int, object] = {}
        self._numbers: dict[int, int] = {}  # of the live storages' allocations
        self._overwritten: tuple[int, int, int] | None = None  # two storages, and the event of the second
        self._frees: list[int] = []
        self._scratch: set[int] = set()
        self._workspaces: set[str] = set()
        self.allocations = self._operations = 0
        self._drawn: tuple[Callable[[], object], float] = (lambda: None, 1)  # the latest draw, and its guess
        self._checks: deque[tuple[weakref.ref[torch.Tensor], object]] = deque(maxlen=8)

    def watching(self, loop: TrainingLoop) -> AbstractContextManager[object]:
        """The steps run within this, so that a subclass can hook into them."""
        return nullcontext()

    def note(self, *facts: object) -> None:
        self.digest.notes.append(facts)

    def leave_out(self, tensors: Iterable[torch.Tensor]) -> None:
        self._live |= storages_of(tensors)

    def knows(self, storage: torch.UntypedStorage) -> bool:
        return storage_id(storage) in self._live

    def count(
        self, tensors: Iterable[torch.Tensor], true_bytes: int | None = None, *, are_dense: bool = False
    ) -> None:
        """Record an allocation for each storage that is new to us, and its free when that comes."""
        for tensor in tensors if are_dense else map(local_part, tensors):
            if not are_dense and tensor.layout is not torch.strided:
                self.guesses += 1  # a fake sparse tensor has no entries
                continue
            storage = tensor.untyped_storage()
            if (key := storage_id(storage)) not in self._live and device_of(tensor).type == self._device_type:
                size = storage.nbytes() if true_bytes is None else true_bytes
                self._numbers[key] = self.allocate(size)
                self._live[key] = weakref.ref(storage, partial(self._freed, key))

    def resized(self, storage: torch.UntypedStorage) -> None:
        if (key := storage_id(storage)) in self._numbers:
            self._frees.append(~self._numbers[key])
            self._numbers[key] = self.allocate(storage.nbytes())

    def allocate(self, size_bytes: int, *, in_signature: bool = True) -> int:
        self._settle_frees()
        self.events.append(size_bytes)
        if in_signature:
            self.digest.notes.append(size_bytes)
        self.allocations += 1
        return self.allocations - 1

    def counts(self, tensor: torch.Tensor) -> bool:
        is_dense = tensor.layout is torch.strided and not is_sharded(tensor)
        return is_dense and device_of(tensor).type == self._device_type

    def overwrite(self, argument: torch.Tensor, result: torch.Tensor) -> None:
        old, new = argument.untyped_storage(), result.untyped_storage()
        if old.nbytes() == new.nbytes() and not (is_view(argument) or self.knows(new)):
            self.results(result)
            self._overwritten = storage_id(old), storage_id(new), len(self.events) - 1

    def results(self, *tensors: torch.Tensor | None, true_bytes: int | None = None) -> None:
        self.count(tensors_in(tensors), true_bytes)

    def library_buffer(self, result: torch.Tensor, size_bytes: int) -> None:
        self.results(result)
        self.events[-1] = size_bytes

    def scratch(self, size_bytes: int, *, optional: bool = False) -> int:
        number = self.allocate(size_bytes, in_signature=self._target.scratch_in_signature)
        self._scratch.add(number)
        if optional:
            self.optional.append(number)
        return number

    def free(self, *numbers: int) -> None:
        self._scratch.difference_update(numbers)
        self._frees += [~number for number in numbers]

    def workspace(self, name: str, size_bytes: int) -> None:
        if name not in self._workspaces:
            self._workspaces.add(name)
            self.allocate(size_bytes, in_signature=False)

    def read_lengths(self, lengths: torch.Tensor, longest: int) -> list[int]:
        known = self.values.read(lengths) if self.values else None
        self.guesses += known is None
        return [longest] * lengths.numel() if known is None else known

    def launch(self, kernel: object, /, *args: Any, **kwargs: Any) -> None:
        """A kernel that is no operation of torch's, and may write to any of its arguments."""
        self.digest.notes.append(outline_of(kernel, args, kwargs))
        tensors = list(tensors_in([args, *kwargs.values()]))
        self.count(tensors)
        self.guesses += any(map(_is_constant, tensors))
        if self.values:
            self.values.forget(tensors)

    def end_step(self) -> None:
        self._settle_frees()
        self.step_ends.append(len(self.events))
        self.digest.end_step()

    def complete_from(self, base: Trace) -> bool:
        """Take the last step from the base trace, if it repeats the one before. Then record no more."""
        events = completed(
            StepEntries(self.events, tuple(self.step_ends)), StepEntries(base.events, base.step_ends)
        )
        if not (events and base.notes and (notes := completed(self.digest.by_step(), base.notes))):
            return False
        self._live.clear()
        self.events, self.step_ends = events.entries, list(base.step_ends)
        self.optional = sorted(base.optional)
        self.digest = Digest(notes.entries, list(notes.ends))
        return True

    def stop(self) -> None:
        self._live.clear()
        self._settle_frees()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE_QUERY:
            return device_of_fake(args[0])
        with without_function_modes():  # they would see each shape that we read
            return self._record(op, args, kwargs or {})

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_recorded, ignores_floats, may_draw, calls = self._ops.get(id(op)) or self._meet(op)
        if not is_recorded:
            return op(*args, **kwargs)
        self._operations += 1
        self._overwritten = None
        if self._operations > _MOST_OPERATIONS or self.guesses > _MOST_GUESSES:
            raise TraceTooLong
        inputs: list[FakeTensor] = []
        try:
            key = key_of((args, *kwargs.items()) if kwargs else args, inputs, ignores_floats), bool(kwargs)
        except Unusual:
            key, inputs = None, list(tensors_in([args, *kwargs.values()]))  # type: ignore[arg-type]
        known = calls.get(key)
        outline, shortcut = known or (
            outline_of(op.__name__, args, kwargs),
            key and self.shortcuts.recall(op, key, inputs),
        )
        self.digest.notes.append(outline)
        if op is not _LIFT:
            self.count(inputs, are_dense=bool(key))  # a teacher model, a table in a closure
        if shortcut is None:
            reads = self._reads()
            result = self._run(op, args, kwargs, inputs)
            if key and not known and reads == self._reads():
                shortcut = self.shortcuts.learn(op, key, kwargs, inputs, result)
        if key and not known:
            calls[key] = outline, shortcut
        if shortcut:  # also the first time, so that what is cached cannot show in the digest
            result = shortcut.results(inputs, self._mode)
        if may_draw and may_choose_a_path(result, in_place=op is _UNIFORM):
            self.drew_a_number = True
            self._drawn = weakref.ref(result), guess_of_draw(op, args)
        results = list(result) if isinstance(result, (list, tuple)) else [result]
        if self.values:
            self.values.follow(op, args, kwargs, results)
        self._target.kernel_memory(op, args, results, self)
        self.count(tensors_in(results), are_dense=bool(shortcut))
        if self._scratch:
            self.free(*self._scratch)
        return result

    def _reads(self) -> int:
        return self.guesses + (self.values.reads if self.values else 0)

    def _meet(self, op: Any) -> _Operation:
        """By id, since an operation hashes slowly. Torch keeps it alive."""
        is_recorded, may_draw = op.namespace not in ("prim", "profiler"), op.overloadpacket in _DRAWS
        self._ops[id(op)] = _Operation(is_recorded, traits_of(op).ignores_floats, may_draw, {})
        return self._ops[id(op)]

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[FakeTensor]) -> Any:
        if (op is read_scalar or op is _ADD) and len(inputs) == 1 and _is_constant(inputs[0]):
            return run_on_constant(op, *args, **kwargs)
        if op is _LIFT and _is_float_on_host(args[0]):
            return constant_fake(self._mode, args[0])
        if op is aten.record_stream.default:
            return None
        if op is pack_padded_sequence and self.values:
            packed, batch_sizes = pack(self.read_lengths, *args)
            self.values.give(batch_sizes, batch_sizes)
            return packed, batch_sizes
        if op is pin_memory:
            return args[0].clone()
        if op is unscale_gradients:  # with no overflow a gradient scaler updates, which is the heavier path
            self._checks.append((weakref.ref(args[1]), 0.0))
            return None
        try:
            result: Any = batch_norm_results(op, args) or op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            known = next((value for flag, value in self._checks if flag() is args[0]), None)
            if known is not None:
                return known
            if self.values and (known := self.values.answer(op, args, kwargs)) is not None:
                return known
            self.guesses += 1
            drawn, value = self._drawn
            return value if op is read_scalar and drawn() is args[0] else guess(op, args, kwargs)
        if op is check_all_true:  # an argument check passes, or the step raises
            self._checks.append((weakref.ref(result), True))
        return result

    def _freed(self, key: int, _: object) -> None:
        del self._live[key]
        number = self._numbers.pop(key)
        if self._overwritten and self._overwritten[0] == key and self._overwritten[1] in self._numbers:
            _, result, event = self._overwritten
            number, self._numbers[result] = self._numbers[result], number
            self.events[event], self._overwritten = 0, None
        self._frees.append(~number)

    def _settle_frees(self) -> None:
        """Frees in a row are sorted: their order changes nothing, and autocast's cache goes by address."""
        if self._frees:
            frees, self._frees = sorted(self._frees), []
            self.events += frees
            self.digest.add_frees(frees, self.optional)


def _is_float_on_host(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype is torch.float32 and not tensor.ndim
    )


def _is_constant(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is not None
