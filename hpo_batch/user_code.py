"""Tell the user's code from libraries, and find the objects that it refers to."""

import csv
import importlib.metadata
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_FARTHEST = 6
_LONGEST_CONTAINER = 64
_MOST_OBJECTS = 50_000
LEAVES = (str, bytes, int, float, ModuleType, type, torch.Tensor, np.ndarray, type(None))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OUR_OWN_IMPORTS = {"hpo_batch", "numpy", "optuna", "torch"}
# The fork server imports these once, for all of its children. None of them starts CUDA or threads on import.
FRAMEWORKS = {
    *_OUR_OWN_IMPORTS,
    *("accelerate", "datasets", "diffusers", "einops", "lightning", "peft", "pytorch_lightning", "timm"),
    *("torchaudio", "torchmetrics", "torchvision", "transformers"),
    *("hypothesis", "pandas", "PIL", "pytest", "scipy", "sklearn"),
}


def reachable(*roots: object) -> list[Any]:
    """What lies a few steps from the roots: attributes, items, closures and the globals that code names."""
    found = {id(root): root for root in roots}
    waiting = deque((root, 0) for root in roots)
    while waiting and len(found) < _MOST_OBJECTS:
        item, distance = waiting.popleft()
        for near in _neighbours(item) if distance < _FARTHEST else ():
            if (key := id(near)) not in found:
                found[key] = near
                waiting.append((near, 0 if isinstance(near, Dataset) else distance + 1))  # wrappers nest deep
    return list(found.values())


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names."""
    return {name for inner in codes_in(code) for name in inner.co_names}


def home_of(item: FunctionType | type | ModuleType) -> ModuleType | None:
    if isinstance(item, ModuleType):
        return item
    name = getattr(item, "__module__", None)
    return sys.modules.get(name) if isinstance(name, str) else None


def is_users(module: ModuleType) -> bool:
    """Whether it is the user's own. Its name does not tell: many a project has a `datasets.py`."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY):
        return False
    if "site-packages" in file or "dist-packages" in file:
        return False
    package = module.__name__.partition(".")[0]
    if _is_installed(file, module.__name__):
        return False
    if package not in FRAMEWORKS or package not in sys.modules:
        return True
    # A framework may be installed from a checkout.
    version = vars(sys.modules[package]).get("__version__")
    return package not in _OUR_OWN_IMPORTS and (version is None or version != _installed_version(package))


def is_users_code(code: FunctionType | type | ModuleType) -> bool:
    """Whether the user has written it: in a module of theirs, the script, or a notebook's cell."""
    home = home_of(code)
    return home is None or home.__name__ == "__main__" or is_users(home)


@cache
def _is_installed(file: str, name: str) -> bool:
    """Whether pip has put it there, as with `--target`. An editable project may be the user's own."""
    folders = Path(file).parents
    depth = name.count(".") + (Path(file).name == "__init__.py")
    return depth < len(folders) and Path(file) in _files_installed_in(folders[depth])


@cache
def _files_installed_in(folder: Path) -> frozenset[Path]:
    records = folder.glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_text(errors="replace").splitlines())
    return frozenset(folder / row[0] for row in csv.reader(lines) if row and row[0].endswith(".py"))


@cache
def _installed_version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _neighbours(item: Any) -> list[Any]:
    if isinstance(item, LEAVES):
        return []
    if isinstance(item, list | tuple | dict):
        values = item.values() if isinstance(item, dict) else item
        is_followed = len(item) <= _LONGEST_CONTAINER or isinstance(next(iter(values)), Dataset)
        return list(values) if is_followed else []
    if isinstance(item, FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*named, *(item.__defaults__ or ()), *closure_of(item).values()]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, BuiltinMethodType):
        return [item.__self__]
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    calls = ("forward",) if isinstance(item, torch.nn.Module) else ("__getitem__", "__iter__", "__call__")
    methods = [getattr(type(item), name, None) for name in calls]
    return [*getattr(item, "__dict__", {}).values(), *(m for m in methods if isinstance(m, FunctionType))]
