"""Find the user's own modules that a step uses, and the present values of the globals that it names."""

import enum
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import psutil

from hpo_batch.user_code import FRAMEWORKS, codes_in, home_of, is_users, is_users_code, names_in
from hpo_batch.worker.reducers import is_pickled_by_default

_SCALARS = (bool, int, float, str, type(None))
_IS_BUILT_IN = 1 << 8  # the flag of a class whose instances may keep state in C

logger = logging.getLogger(__name__)


class UserCode:
    """The user's modules and classes that a pickle refers to, and the names that their code uses."""

    def __init__(self) -> None:
        self.frameworks: set[str] = set()
        self._names: set[str] = set()
        self._owners: dict[int, ModuleType | type] = {}
        self._visited: set[int] = set()
        self._given: set[tuple[int, str]] = set()

    def visit(self, item: FunctionType | type | ModuleType) -> None:
        if id(item) in self._visited:
            return
        self._visited.add(id(item))
        module = home_of(item)
        if not is_users_code(item):
            self._note_framework(item)
            if (wrapped := vars(item).get("__wrapped__")) and isinstance(wrapped, FunctionType):
                self.visit(wrapped)
            return
        is_imported = module is not None and is_current(module)
        if isinstance(item, ModuleType):
            if is_imported:
                self._owners[id(item)] = item
                for value in list(vars(item).values()):
                    self._note_framework(value)
            return
        if module is not None:
            self.visit(module)
        if isinstance(item, type):
            if is_imported and not issubclass(item, enum.Enum):
                self._owners[id(item)] = item
            for base in item.__bases__:
                self.visit(base)
            for method in _methods(item):
                self.visit(method)
            return
        for name in sorted(names_in(item.__code__)):
            self._names.add(name)
            if (imported := sys.modules.get(name)) is not None and name != "__main__":
                self.visit(imported)  # it may be imported inside the function
        if isinstance(wrapped := getattr(item, "__wrapped__", None), FunctionType):
            self.visit(wrapped)

    def new_values(self) -> list[tuple[ModuleType | type, str, Any]]:
        """Globals and class attributes, not yet given, that a fresh import might set otherwise."""
        values = []
        for owner in list(self._owners.values()):
            for name, value in list(vars(owner).items()):
                if name.startswith("__") or (id(owner), name) in self._given:
                    continue
                is_method = isinstance(owner, type) and hasattr(type(value), "__get__")
                is_patch = (
                    is_method
                    and isinstance(value, FunctionType)
                    and value.__qualname__.split(".")[-2:] != [owner.__name__, name]
                )
                if type(value) in _SCALARS or is_patch or (name in self._names and not is_method):
                    self._given.add((id(owner), name))
                    values.append((owner, name, value))
        return values

    def place_of_sentinel(self, value: object) -> tuple[ModuleType | type, str] | None:
        """Where a module or class keeps an object that has no state, and so is compared with `is`."""
        kind = type(value)
        if kind.__new__ is not object.__new__ or any(
            base.__flags__ & _IS_BUILT_IN for base in kind.__mro__[:-1]
        ):
            return None
        if not is_pickled_by_default(kind) or object.__getstate__(value):
            return None
        self.visit(kind)
        places = ((owner, *entry) for owner in self._owners.values() for entry in vars(owner).items())
        return next(((owner, name) for owner, name, found in places if found is value), None)

    def _note_framework(self, value: object) -> None:
        module = home_of(value) if isinstance(value, FunctionType | type | ModuleType) else None
        if module is not None and _is_framework(module):
            self.frameworks.add(module.__name__)


def frameworks_among(names: Iterable[str]) -> list[str]:
    """Not the parts of torch that load late, since its compiler may start threads when it is imported."""
    return [name for name in names if not name.startswith("torch.") and _is_framework(sys.modules.get(name))]


def shadowed_frameworks() -> list[str]:
    """The user's own modules that have a framework's name."""
    return [name for name in FRAMEWORKS if (module := sys.modules.get(name)) and is_users(module)]


def _is_framework(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    package = sys.modules.get(module.__name__.partition(".")[0])
    return (
        package is not None and package.__name__ in FRAMEWORKS and not any(map(is_users, (package, module)))
    )


def _is_importable(module: ModuleType) -> bool:
    """Whether a worker that imports a user's module by name gets its file, and only defines things."""
    spec, file = vars(module).get("__spec__"), vars(module).get("__file__")
    # One that is still being imported is a script with no main guard: it would start the study again.
    if module.__name__ == "__main__" or spec is None or file is None or getattr(spec, "_initializing", False):
        return False
    return bool(_origin(module.__name__) == file)


def is_current(module: ModuleType) -> bool:
    """Whether, besides, the file still holds the code that this process runs. People edit during a study."""
    if not _is_importable(module):
        return False
    try:
        mtime = os.stat(str(module.__file__)).st_mtime
        return mtime < psutil.Process().create_time() - 1 or _matches_file(module, mtime)
    except (OSError, SyntaxError, ValueError) as error:
        logger.debug("%s is sent by value, since its file cannot be read: %r", module.__name__, error)
        return False


@lru_cache(maxsize=256)
def _matches_file(module: ModuleType, mtime: float) -> bool:
    file = str(module.__file__)
    on_disk = set(codes_in(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)))
    values = list(vars(module).values())
    methods = [method for value in values if isinstance(value, type) for method in _methods(value)]
    codes = [function.__code__ for function in (*values, *methods) if isinstance(function, FunctionType)]
    return all(code in on_disk for code in codes if code.co_filename == file)


def _origin(name: str) -> str | None:
    """The file that a fresh import would load."""
    parent = name.rpartition(".")[0]
    if parent and _origin(parent) is None:
        return None
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    for finder in sys.meta_path:
        try:
            if spec := finder.find_spec(name, path):
                return spec.origin or ""
        except Exception as error:
            logger.debug("%r cannot look for %s: %r", finder, name, error)
    return None


def _methods(kind: type) -> Iterator[FunctionType]:
    for member in list(vars(kind).values()):
        function = member.fget if isinstance(member, property) else member
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        if isinstance(function, FunctionType):
            yield function
