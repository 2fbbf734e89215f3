"""Tell whether a data set is the one that was scanned before, though it may have been built anew.

Its class, transforms and state are compared by value. What is too large for that, or shows no state, is the
same only while it is the same object.
"""

import ctypes
import io
import itertools
import os
import pickle
import re
import stat
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

import numpy as np
import torch

from hpo_batch.data.containers import parts_of
from hpo_batch.errors import tolerating
from hpo_batch.rng import GENERATORS
from hpo_batch.units import MIB
from hpo_batch.user_code import closure_of, is_users_code, names_in

_MOST_BYTES = 512 * MIB
_MOST_ITEMS = 200_000
_MOST_ITEMS_KEPT_APART = 64
_MOST_FILES_IN_A_FOLDER = 20_000
_DEEPEST = 40
# Objects from these modules change from trial to trial, and decide no sample's size.
_BYSTANDERS = (
    "logging.",
    "optuna.",
    "torch.optim.",
    "lightning.pytorch.trainer.",
    "pytorch_lightning.trainer.",
)

_OUTPUT = re.compile(
    r"\..*|__pycache__|lightning_logs|mlruns|wandb|events\.out\..*"
    r"|.*\.(ckpt|err|lock|log|out|(db|sqlite3?)(-journal|-shm|-wal)?)"
)

# What a thing is; a count that reading may change (a number, a length); and its parts.
_Node = tuple[object, object, tuple[Any, ...]]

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

    def node(self, item: Any, depth: int) -> _Node:
        if isinstance(item, int | float | np.number):
            return "number", repr(item), ()
        if item is None or type(item) in (bytes, range):
            return (type(item), hash(item)), None, ()
        if isinstance(item, str | os.PathLike):
            return hash(item), None, _files(str(item))
        if id(item) not in self._seen:
            self._seen[id(item)] = item, ("cycle", None, ())
            found = None
            with tolerating(Exception, doing="taking a fingerprint"):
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
        if len(items) <= _MOST_ITEMS_KEPT_APART:
            return type(items), len(items), tuple(self.node(part, depth) for part in parts)
        pickled = io.BytesIO()
        _ItemPickler(pickled, lambda item: self.node(item, depth)).dump(items)
        files = [_files(path) for part in parts for path in _texts_in(part)] if _names_files(parts) else []
        return type(items), len(items), ((hash((pickled.getvalue(), *files)), None, ()),)

    def _array(self, array: Any, depth: int) -> _Node | None:
        if isinstance(array, torch.Tensor):
            if (
                array.layout is not torch.strided
                or array.is_nested
                or (array.numel() and not array.data_ptr())
            ):
                return None
        elif array.dtype.hasobject:
            return self._container(array.ravel().tolist(), depth)
        if array.nbytes > _MOST_BYTES:
            return None
        what, checksum = (tuple(array.shape), array.dtype), _checksum(array)
        is_counter = what[0] in ((), (1,))
        return (what, checksum, ()) if is_counter else ((what, checksum), None, ())

    def _function(self, function: FunctionType, depth: int) -> _Node:
        values = {"defaults": (function.__defaults__, function.__kwdefaults__), **closure_of(function)}
        if is_users_code(function):
            names = sorted(names_in(function.__code__))
            values |= {name: function.__globals__[name] for name in names if name in function.__globals__}
            for key, module in list(values.items()):
                if isinstance(module, ModuleType) and is_users_code(module):  # as in `config.MAX_LENGTH`
                    values |= {f"{key}.{n}": vars(module)[n] for n in names if n in vars(module)}
        return self._record(function.__code__, values, depth)

    def _class(self, kind: type, depth: int) -> _Node | None:
        if not is_users_code(kind):
            return None
        members = {
            name: getattr(member, "__func__", None) or getattr(member, "fget", member)
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            if type(member).__name__ not in ("member_descriptor", "_tuplegetter")
        }
        return self._record(kind.__qualname__, {"bases": kind.__bases__, **members}, depth)

    def _object(self, item: Any, depth: int) -> _Node:
        """By what a pickle of it would hold. The user's own hooks, which may close a file, are not run."""
        parts: dict[str, Any] = {"class": type(item)}
        state, reduced = getattr(item, "__dict__", None), None
        if state is None or not _has_users_pickle_hooks(type(item)):
            with tolerating(Exception, doing="taking a fingerprint"):
                reduced = item.__reduce_ex__(4)
            if reduced is None:
                parts["identity"] = self._identity(item)
        if isinstance(reduced, str):  # a global's name, as of a builtin or a cached function
            return self._record(reduced, {"wrapped": getattr(item, "__wrapped__", None)}, depth)
        if reduced:
            _, arguments, state, *items = (*reduced, None, None)[:5]
            parts |= {"arguments": arguments, "items": [list(some) for some in items if some]}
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


class _ItemPickler(pickle.Pickler):
    """Writes a long list's numbers, texts and plain containers at the speed of C, and a hash of the rest."""

    def __init__(self, file: IO[bytes], node: Callable[[Any], _Node]) -> None:
        super().__init__(file)
        self._node = node

    def reducer_override(self, item: Any) -> Any:
        return NotImplemented if item is int else (int, (hash(self._node(item)),))


def _checksum(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    if not (array.is_cpu and array.is_contiguous()):
        array = array.detach().cpu().contiguous()
    # Not through NumPy, which would make the user's storage unresizable for good.
    return zlib.crc32((ctypes.c_ubyte * array.nbytes).from_address(array.data_ptr()))


def _names_files(rows: Iterable[Any]) -> bool:
    return any(map(os.path.isfile, _texts_in(next(iter(rows)))))


def _texts_in(row: Any) -> list[str]:
    return [part for _, part in parts_of(row) if isinstance(part, str)]


def _files(path: str) -> tuple[_Node, ...]:
    """If a text names a file or a folder: the size and time of that file, or of those in the folder."""
    stamp = _stamp(path) if path.strip("./") else None
    if stamp is None:
        return ()
    if not stat.S_ISDIR(stamp[0]):
        return ((path, stamp, ()),)
    inside = itertools.islice(_files_under(path), _MOST_FILES_IN_A_FOLDER)
    files = tuple((file, _stamp(file), ()) for file in inside)
    return ((len(files), None, files),)


def _files_under(path: str) -> Iterator[str]:
    """A data set's root may be the working folder, as in Optuna's examples, where every trial writes."""
    is_shared = False
    with tolerating(OSError, doing="finding the working folder"):
        is_shared = Path.cwd().is_relative_to(Path(path).resolve())
    for folder, folders, names in os.walk(path):
        for listed in (folders, names) if is_shared else ():
            listed[:] = itertools.filterfalse(_OUTPUT.fullmatch, listed)
        yield from (os.path.join(folder, name) for name in names)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # most texts are no paths
        return None
    return status.st_mode, status.st_size, status.st_mtime_ns


def _has_users_pickle_hooks(kind: Any) -> bool:
    hooks = {"__getstate__", "__reduce__", "__reduce_ex__"}
    return any(hooks & vars(base).keys() and is_users_code(base) for base in kind.__mro__)
