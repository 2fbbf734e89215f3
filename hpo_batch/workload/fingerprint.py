"""Tell whether a data set is the one that was scanned before, though it may have been built anew.

Its class, transforms and state are compared by value. What is too large for that, or shows no state, is the
same only while it is the same object.
"""

import ctypes
import itertools
import logging
import os
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from hpo_batch.units import MIB
from hpo_batch.workload.references import closure_of, home_of, is_users, names_in
from hpo_batch.workload.rng import GENERATORS

_MOST_BYTES = 512 * MIB
_MOST_ITEMS = 200_000
_MOST_ITEMS_KEPT_APART = 64
_MOST_FILES_IN_A_FOLDER = 20_000
_LONGEST_PATH = 1024
_DEEPEST = 40
# Their state changes from trial to trial, and decides no sample's size.
_BYSTANDERS = (
    "logging.",
    "optuna.",
    "torch.optim.",
    "lightning.pytorch.trainer.",
    "pytorch_lightning.trainer.",
)

# What a thing is; a count that reading may change (a number, a length); and its parts.
_Node = tuple[object, object, tuple[Any, ...]]

logger = logging.getLogger(__name__)
_serial_numbers: dict[int, int] = {}
_next_serial_number = itertools.count()


@dataclass(frozen=True, eq=False)
class Fingerprint:
    root: _Node
    held: list[object]  # what it knows by id alone, which no other object may get

    def matches(self, before: "Fingerprint", after: "Fingerprint") -> bool:
        """Whether it is as `before` a scan, but for the counters and caches that the scan itself changed."""
        return _matches(self.root, before.root, after.root)


def fingerprint(item: object) -> Fingerprint:
    walk = _Walk()
    return Fingerprint(walk.node(item, 0), walk.held)


def _matches(now: _Node, before: _Node, after: _Node) -> bool:
    if now == before:
        return True
    if not now[0] == before[0] == after[0]:
        return False
    if before[1] != after[1] and before[1] != len(before[2]):  # a counter, or a cache known by its digest
        return True
    is_same_count = now[1] == before[1] or before[1] != after[1]
    return is_same_count and all(itertools.starmap(_matches, zip(now[2], before[2], after[2], strict=False)))


class _Walk:
    def __init__(self) -> None:
        self.held: list[object] = []
        self._seen: dict[int, tuple[object, _Node]] = {}
        self._in_bulk = False

    def node(self, item: Any, depth: int) -> _Node:
        if isinstance(item, int | float | np.number):
            return "number", repr(item), ()
        if item is None or type(item) in (bytes, range):
            return (type(item), hash(item)), None, ()
        if isinstance(item, str | os.PathLike):
            return hash(item), None, self._files(str(item))
        if id(item) not in self._seen:
            self._seen[id(item)] = item, ("cycle", None, ())
            found = self._described(item, depth + 1) if depth < _DEEPEST else None
            self._seen[id(item)] = item, found or self._identity(item)
        return self._seen[id(item)][1]

    def _described(self, item: Any, depth: int) -> _Node | None:
        kind = type(item)
        if kind in (list, tuple, dict, set, frozenset):
            return self._container(item, depth)
        if isinstance(item, torch.Tensor | np.ndarray):
            return self._array(item, depth)
        if isinstance(item, FunctionType):
            return self._function(item, depth)
        if isinstance(item, type):
            return self._class(item, depth)
        is_model = isinstance(item, torch.nn.Module) and any(True for _ in item.parameters())
        if is_model or isinstance(item, GENERATORS) or f"{kind.__module__}.".startswith(_BYSTANDERS):
            return kind.__qualname__, None, ()
        if isinstance(item, ModuleType):
            return item.__name__, None, ()
        if kind.__module__.startswith("pyarrow") and getattr(item, "nbytes", 0) > _MOST_BYTES:
            return None
        return self._object(item, depth)

    def _container(self, items: Any, depth: int) -> _Node | None:
        if len(items) > _MOST_ITEMS:
            return (self._identity(items), hash(tuple(map(id, items)))), None, ()
        parts = items.items() if isinstance(items, dict) else items
        if len(items) <= _MOST_ITEMS_KEPT_APART and not self._in_bulk:
            return type(items), len(items), tuple(self.node(part, depth) for part in parts)
        was_in_bulk, self._in_bulk = self._in_bulk, True
        are_numbers = set(map(type, parts)) <= {int, float}
        digest = hash(tuple(parts if are_numbers else (self.node(part, depth) for part in parts)))
        self._in_bulk = was_in_bulk
        return type(items), len(items), ((digest, None, ()),)

    def _array(self, array: Any, depth: int) -> _Node | None:
        if isinstance(array, torch.Tensor):
            is_dense = array.layout is torch.strided and not array.is_nested and not array.is_meta
            if not is_dense or array.nbytes > _MOST_BYTES:
                return None
            dense = array.detach().cpu().contiguous()
            # Not through NumPy, which would make the user's storage unresizable for good.
            memory: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
        elif array.nbytes > _MOST_BYTES:
            return None
        elif array.dtype.hasobject:
            return self._container(array.ravel().tolist(), depth)
        else:
            memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        what, checksum = (tuple(array.shape), array.dtype), zlib.crc32(memory)
        is_counter = array.shape in ((), (1,))
        return (what, checksum, ()) if is_counter else ((what, checksum), None, ())

    def _function(self, function: FunctionType, depth: int) -> _Node:
        values = {"defaults": (function.__defaults__, function.__kwdefaults__), **closure_of(function)}
        if _is_users(function):
            names = sorted(names_in(function.__code__))
            values |= {name: function.__globals__[name] for name in names if name in function.__globals__}
            for key, module in list(values.items()):
                if isinstance(module, ModuleType) and _is_users(module):  # as in `config.MAX_LENGTH`
                    values |= {f"{key}.{n}": vars(module)[n] for n in names if n in vars(module)}
        return self._record(function.__code__, values, depth)

    def _class(self, kind: type, depth: int) -> _Node | None:
        if not _is_users(kind):
            return None
        members = {
            name: getattr(member, "__func__", None) or getattr(member, "fget", member)
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            if type(member).__name__ not in ("member_descriptor", "_tuplegetter")
        }
        return self._record(kind.__qualname__, {"bases": kind.__bases__, **members}, depth)

    def _object(self, item: Any, depth: int) -> _Node | None:
        """By what a pickle of it would hold."""
        try:
            reduced = item.__reduce_ex__(4)
            if isinstance(reduced, str):  # a global's name, as of a builtin or a cached function
                return self._record(reduced, {"wrapped": getattr(item, "__wrapped__", None)}, depth)
            _, arguments, state, *items = (*reduced, None, None)[:5]
            parts = {"class": type(item), "arguments": arguments, "items": [list(i) for i in items if i]}
        except Exception as error:
            logger.debug("A %s cannot be pickled, and is known by its identity: %r", type(item), error)
            if not getattr(item, "__dict__", None):
                return None
            parts, state = {"class": type(item), "identity": self._identity(item)}, vars(item)
        return self._record("object", parts | (state if type(state) is dict else {"state": state}), depth)

    def _record(self, what: object, parts: dict[str, Any], depth: int) -> _Node:
        return (what, *parts), None, tuple(self.node(part, depth) for part in list(parts.values()))

    def _identity(self, item: object) -> _Node:
        if id(item) not in _serial_numbers:
            try:
                weakref.finalize(item, _serial_numbers.pop, id(item), None)
            except TypeError:  # it takes no weak reference
                self.held.append(item)
                return ("id", id(item)), None, ()
            _serial_numbers[id(item)] = next(_next_serial_number)
        return ("serial number", _serial_numbers[id(item)]), None, ()

    def _files(self, path: str) -> tuple[_Node, ...]:
        """If a text names a file or a folder: the size and time of that file, or of those in the folder."""
        if len(path) > _LONGEST_PATH or (self._in_bulk and os.sep not in path):
            return ()
        files: Iterable[str] = [path]
        if path.strip("./") and os.path.isdir(path):
            files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        stamps = [
            (file, (status.st_size, status.st_mtime_ns), ())
            for file in itertools.islice(files, _MOST_FILES_IN_A_FOLDER)
            if os.path.isfile(file) and (status := os.stat(file))
        ]
        return ((len(stamps), None, tuple(stamps)),)


def _is_users(code: FunctionType | type | ModuleType) -> bool:
    module = home_of(code)
    return module is None or module.__name__ == "__main__" or is_users(module)
