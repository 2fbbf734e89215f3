"""Pickle a step with its tensors' bytes left out, so that it can be rebuilt on fakes or for real."""

import gc
import importlib
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn

from hpo_batch._torch import compat as _torch_compat
from hpo_batch.errors import Error
from hpo_batch.user_code import closure_of, home_of, is_users, is_users_code
from hpo_batch.worker.reducers import reduce_special, reduce_wrapper
from hpo_batch.worker.user_globals import UserCode, is_current

CachedFunction: Any = type(cache(int))


class TensorSpec(NamedTuple):
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    requires_grad: bool
    is_parameter: bool


@dataclass
class StorageTable:
    """The storages that a pickle refers to by index."""

    storages: list[torch.UntypedStorage] = field(default_factory=list)
    with_values: set[int] = field(default_factory=set)  # those whose bytes a trace needs too
    _indices: dict[int, int] = field(default_factory=dict)

    def index(self, tensor: torch.Tensor, with_values: bool = False) -> int:
        storage = tensor.untyped_storage()
        if (key := _torch_compat.storage_id(storage)) not in self._indices:
            self._indices[key] = len(self.storages)
            self.storages.append(storage)
            if with_values:
                self.with_values.add(self._indices[key])
        return self._indices[key]


def is_plain(value: object) -> bool:
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    is_special = value.is_quantized or value.is_nested or value.is_meta or value.is_conj()
    return value.layout is torch.strided and not is_special


class Unsendable(Exception):
    """An object cannot be pickled. The message gives the user's name for it."""

    def __init__(self, culprit: object, functions: Iterable[FunctionType]) -> None:
        self.culprit = culprit
        self._functions = list(functions)

    def __str__(self) -> str:
        kind = f"{type(self.culprit).__module__}.{type(self.culprit).__qualname__}".removeprefix("builtins.")
        scopes = [closure_of(function) for function in self._functions]
        for holder in gc.get_referrers(self.culprit):
            if holder is not self and holder is not vars(self):
                scopes.append(holder if isinstance(holder, dict) else getattr(holder, "__dict__", {}))
        names = [name for scope in scopes for name, value in scope.items() if value is self.culprit]
        name = next(
            (name for name in names if isinstance(name, str) and name not in ("_last", "culprit")), None
        )
        return f"{name!r}, a {kind}," if name else f"a {kind}"


class StepPickler(cloudpickle.Pickler):
    """A cloudpickle pickler that writes tensors as views of the storages in `table`.

    Args:
        shared: For a copy within this process: the objects that are not copied, by id. Else None.
    """

    def __init__(self, table: StorageTable, shared: dict[int, object] | None) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, protocol=5)
        self.table, self.shared = table, shared
        self.with_values = False
        self.user_code = UserCode()
        self._last: object = None
        self._functions: list[FunctionType] = []
        self._by_value: list[ModuleType] = []

    def dump(self, obj: Any) -> None:
        try:
            super().dump(obj)
        except Exception as error:
            if _is_our_bug(error):
                raise
            raise Unsendable(self._last, self._functions) from error
        finally:
            while self._by_value:
                cloudpickle.unregister_pickle_by_value(self._by_value.pop())

    def reducer_override(self, obj: Any) -> Any:
        if obj is _tensor or obj is _shared:
            return NotImplemented
        self._last = obj
        if self.shared is not None and (
            id(obj) in self.shared or isinstance(obj, type | ModuleType | CachedFunction)
        ):
            self.shared[id(obj)] = obj
            return _shared, (id(obj),)
        if is_plain(obj):
            return self._reduce_tensor(obj)
        if isinstance(obj, CachedFunction) and not _is_importable(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if reduced := reduce_special(obj):
            return reduced
        if isinstance(obj, FunctionType | type | ModuleType):
            self._note_code(obj)
        elif isinstance(obj, torch.Generator):  # its state is a tensor, which must not become a fake one
            return _generator, (obj.device, bytes(obj.get_state().tolist()), obj is torch.default_generator)
        elif self.shared is None and (place := self.user_code.place_of_sentinel(obj)):
            return _sentinel, (*place, type(obj))
        if (
            isinstance(obj, ModuleType)
            and type(obj) is not ModuleType
            and sys.modules.get(obj.__name__) is obj
        ):
            return importlib.import_module, (obj.__name__,)  # as torch.backends.cudnn
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:  # it has no importable name
            return reduce_wrapper(obj) or reduced
        return reduced

    def _note_code(self, code: FunctionType | type | ModuleType) -> None:
        self.user_code.visit(code)
        if isinstance(code, FunctionType):
            self._functions.append(code)
        module = home_of(code)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if (
            is_users(module)
            and module.__name__ != "__main__"
            and (self.shared is not None or not is_current(module))
        ):
            try:
                cloudpickle.register_pickle_by_value(module)
            except ValueError:  # it is not in sys.modules, so it goes by value anyway
                return
            self._by_value.append(module)

    def _reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        is_parameter = isinstance(tensor, nn.Parameter)
        spec = TensorSpec(
            self.table.index(tensor, self.with_values and not is_parameter),
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.requires_grad and tensor.is_leaf,
            is_parameter,
        )
        extras = dict(vars(tensor)), *_torch_compat.tensor_hooks(tensor)
        return _tensor, tuple(spec), extras if any(extras) else None, None, None, _restore_extras


class StepUnpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, make: Callable[[TensorSpec], torch.Tensor], shared: dict[int, object] | None
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_ins = {"_tensor": lambda *spec: make(TensorSpec(*spec)), "_shared": (shared or {}).get}

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._stand_ins:
            return self._stand_ins[name]
        return super().find_class(module, name)

    def publish_main(self) -> None:
        """Put the script's classes into the worker's `__main__`, where pickle looks when a loop saves one."""
        memo: dict[int, Any] = self.memo.copy()
        for item in memo.values():
            is_scripts = issubclass(type(item), type) and item.__module__ == "__main__"
            if is_scripts and "." not in item.__qualname__:
                setattr(sys.modules["__main__"], item.__qualname__, item)


def _is_our_bug(error: Exception) -> bool:
    """Pickle's own refusals come from `dump`, and an object's from its own code."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    is_ours = frame.f_globals.get("__name__", "").startswith("hpo_batch.")
    is_slip = isinstance(error, AssertionError | AttributeError | LookupError | NameError | TypeError)
    return (
        is_ours and is_slip and not isinstance(error, Error) and frame.f_code is not StepPickler.dump.__code__
    )


def _is_importable(function: Any) -> bool:
    module = home_of(function)
    is_found = module is not None and (is_current(module) or not is_users_code(module))
    is_by_value = function.__module__ in cloudpickle.list_registry_pickle_by_value()
    return is_found and not is_by_value and "<locals>" not in function.__qualname__


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _tensor(*_: object) -> None:
    """A name in the pickle, for which the unpickler puts its own function."""


def _shared(_: int) -> None:
    """A name in the pickle, for which the unpickler puts the lookup of shared objects."""


def _sentinel(owner: object, name: str, kind: type) -> object:
    """The one that the worker's own import has made, which default arguments hold too."""
    own = vars(owner).get(name)
    return own if type(own) is kind else object.__new__(kind)


def _generator(device: torch.device, state: bytes, is_default: bool) -> torch.Generator:
    if is_default:
        return torch.default_generator
    with _torch_compat.without_modes():
        return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _restore_extras(tensor: torch.Tensor, extras: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    attributes, before, after = extras
    vars(tensor).update(attributes)
    for hook in before:
        tensor.register_hook(hook)
    for hook in after:
        tensor.register_post_accumulate_grad_hook(hook)
