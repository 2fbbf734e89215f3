"""Savers that open their files in native code, and functions that fill a cache of their own."""

import inspect
import io
import os
import pickle
import shutil
import sqlite3
import sys
import urllib.parse
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import ModuleType
from typing import Any

import cloudpickle

from hpo_batch.sandbox.intercept import intercepted_attribute, on_import
from hpo_batch.sandbox.open_files import open_paths
from hpo_batch.sandbox.python_files import Function, to_change
from hpo_batch.sandbox.state import Sandbox, unconfined, when_sandboxed, within
from hpo_batch.units import GIB

# Data sets are often opened for writing, since that is the default of sqlite and of `np.memmap`.
_LARGEST_COPY = GIB


def redirect_libraries(stack: ExitStack) -> None:
    stack.enter_context(on_import(_HANDLERS, _redirect))


def _redirect(module: ModuleType, stack: ExitStack) -> None:
    for path, handler in _HANDLERS[module.__name__].items():
        *owners, name = path.split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        stack.enter_context(intercepted_attribute(owner, name, when_sandboxed(handler)))
    if module.__name__ == "safetensors":
        _redirect_safe_open(module, stack)


def _with_path(position: int, keyword: str, change: Callable[[Sandbox, Any], Any]) -> Function:
    """A handler that changes one argument, if that is a path."""

    def handler(sandbox: Sandbox, original: Function, /, *args: Any, **named: Any) -> Any:
        if len(args) > position and isinstance(args[position], str | os.PathLike):
            args = (*args[:position], change(sandbox, args[position]), *args[position + 1 :])
        elif isinstance(named.get(keyword), str | os.PathLike):
            named[keyword] = change(sandbox, named[keyword])
        with within(sandbox):  # it may run the user's code, to pickle an object
            return original(*args, **named)

    return handler


def _overwritten(sandbox: Sandbox, path: Any) -> Any:
    if os.path.isdir((place := to_change(sandbox, path)).actual):
        return _refused(sandbox, path)
    return sandbox.overlay.writable(place, keeps_content=False)


def _read(sandbox: Sandbox, path: Any) -> Any:
    return path if sandbox.overlay.is_unchanged else sandbox.overlay.find(path).actual


def _refused(sandbox: Sandbox, path: Any) -> Any:
    if not sandbox.overlay.is_real(place := sandbox.overlay.find(path)):
        sandbox.refuse(f"write to {place.name} from native code")
    return path


def _refused_unless_read(position: int, keyword: str, mode_keyword: str) -> Function:
    """For a function whose mode follows its path, and is "r" by default."""

    def handler(sandbox: Sandbox, original: Function, /, *args: Any, **named: Any) -> Any:
        mode = args[position + 1] if len(args) > position + 1 else named.get(mode_keyword, "r")
        change = _read if mode == "r" else _refused
        return _with_path(position, keyword, change)(sandbox, original, *args, **named)

    return handler


def _save(sandbox: Sandbox, original: Function, /, obj: object, f: Any, *args: Any, **named: Any) -> None:
    """The probe's copies of the user's functions cannot be pickled by name, as the real ones are."""
    save = partial(_with_path(1, "f", _overwritten), sandbox, original, obj, f, *args, **named)
    start = f.tell() if isinstance(f, io.IOBase) and f.seekable() else None
    try:
        save()
    except pickle.PicklingError:
        if args:
            raise
        if start is not None:
            f.truncate(f.seek(start))
        save(pickle_module=cloudpickle)


def _map_storage(
    sandbox: Sandbox, original: Function, /, filename: Any, shared: Any = False, *args: Any, **named: Any
) -> Any:
    path = sandbox.overlay.writable(to_change(sandbox, filename)) if shared else _read(sandbox, filename)
    return original(path, shared, *args, **named)


def _map_array(sandbox: Sandbox, original: Function, /, *args: Any, **named: Any) -> Any:
    call = inspect.signature(original).bind(*args, **named)
    if call.arguments.get("mode", "r+") in ("r+", "readwrite") and _is_too_large(
        sandbox, call.arguments["filename"]
    ):
        call.arguments["mode"] = "c"  # its changes stay in memory
    with within(sandbox):
        return original(*call.args, **call.kwargs)


def _is_too_large(sandbox: Sandbox, path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or sandbox.overlay.is_ours(
        place := sandbox.overlay.find(path)
    ):
        return False
    return os.path.isfile(place.actual) and os.path.getsize(place.actual) > _LARGEST_COPY


def _connect(sandbox: Sandbox, original: Function, /, database: Any, *args: Any, **named: Any) -> Any:
    path, query = os.fsdecode(database), ""
    if path.startswith("file:"):
        parts = urllib.parse.urlsplit(path)
        path, query = urllib.parse.unquote(parts.path), parts.query
    if path in ("", ":memory:") or "mode=memory" in query:
        return original(database, *args, **named)
    if _is_too_large(sandbox, path):
        actual, query = sandbox.overlay.find(path).actual, "mode=ro&immutable=1"
    elif "immutable=1" in query:
        actual = sandbox.overlay.find(path).actual
    else:  # even a reader writes, where the database has a write-ahead log
        actual = _private_database(sandbox, path)
    return original(f"file:{urllib.parse.quote(actual)}?{query}", *args, **named | {"uri": True})


def _private_database(sandbox: Sandbox, path: str) -> str:
    place = to_change(sandbox, path)
    if sandbox.overlay.is_ours(place) or not os.path.isfile(place.actual):
        return sandbox.overlay.writable(place)
    if place.actual in open_paths():  # to open and close the file would drop this process's locks on it
        private = sandbox.overlay.writable(place, keeps_content=False)
        with closing(sqlite3.connect(place.actual)) as source, closing(sqlite3.connect(private)) as copy:
            source.executescript("BEGIN; SELECT count(*) FROM sqlite_master")  # a backup would wait for ever
            source.backup(copy)
        return private
    private = sandbox.overlay.writable(place)
    for suffix in ("-wal", "-journal"):
        with suppress(FileNotFoundError):
            shutil.copyfile(place.actual + suffix, private + suffix)
    return private


def _redirect_safe_open(safetensors: ModuleType, stack: ExitStack) -> None:
    """`safe_open` is a native class that cannot be intercepted, so it is replaced where it was imported."""
    original = safetensors.safe_open
    read = when_sandboxed(_with_path(0, "filename", _read))

    def safe_open(*args: Any, **named: Any) -> Any:
        return read(original, *args, **named)

    def replace(old: object, new: object) -> None:
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType) and _namespace(module).get("safe_open") is old:
                _namespace(module)["safe_open"] = new

    replace(original, safe_open)
    stack.callback(replace, safe_open, original)


_namespace = vars(ModuleType)["__dict__"].__get__  # a lazy module would load itself for `vars`
_HANDLERS: dict[str, dict[str, Function]] = {
    "sqlite3": {"connect": _connect},
    "numpy": {"memmap.__new__": _map_array},
    "torch": {
        "save": _save,
        "from_file": _map_storage,
        "UntypedStorage.from_file": _map_storage,
        "jit.save": _with_path(1, "f", _overwritten),
        "jit.load": _with_path(0, "f", _read),
        "jit.RecursiveScriptModule.save": _with_path(1, "f", _overwritten),
        "export.save": _with_path(1, "f", _overwritten),
        "export.load": _with_path(0, "f", _read),
    },
    "safetensors": {"serialize_file": _with_path(1, "filename", _overwritten)},
    "tokenizers": {
        "Tokenizer.save": _with_path(1, "path", _overwritten),
        "Tokenizer.from_file": _with_path(0, "path", _read),
    },
    "pandas.io.parquet": {
        "to_parquet": _with_path(1, "path", _overwritten),
        "read_parquet": _with_path(0, "path", _read),
    },
    # Landlock would stop these too, but not inline, and not so that we learn of it.
    "dbm": {"open": _refused_unless_read(0, "file", "flag")},
    "h5py": {"File.__init__": _refused_unless_read(1, "name", "mode")},
    "pyarrow.feather": {"write_feather": _with_path(1, "dest", _refused)},
    "pyarrow.parquet.core": {"ParquetWriter.__init__": _with_path(1, "where", _refused)},
    # These fill their own caches, wherever the user has put them.
    "torch.hub": {"load_state_dict_from_url": unconfined, "load": unconfined},
    "torch.utils.cpp_extension": {"load": unconfined, "load_inline": unconfined},
    "huggingface_hub.file_download": {"hf_hub_download": unconfined},
    "huggingface_hub._snapshot_download": {"snapshot_download": unconfined},
    "mlflow.artifacts": {"download_artifacts": unconfined},
    "mlflow.pytorch": {"load_model": unconfined},
    "datasets.load": {"load_dataset": unconfined},
}
