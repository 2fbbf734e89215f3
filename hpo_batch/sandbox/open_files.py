"""Files and databases that were open before the check. The probe writes to private copies of them too."""

import csv
import gc
import io
import logging
import os
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from types import BuiltinMethodType
from typing import IO, Any
from weakref import WeakSet

import psutil

from hpo_batch.errors import WorkloadError
from hpo_batch.patching import patched
from hpo_batch.sandbox.intercept import intercepted, intercepted_attribute
from hpo_batch.sandbox.state import Sandbox, current, when_sandboxed, within

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_METHODS = [
    "write",
    "writelines",
    "flush",
    "truncate",
    "seek",
    "tell",
    "read",
    "readline",
    "readlines",
    "fileno",
    "close",
]
_CLOSED = (ValueError, OSError)  # another thread may close a file at any moment
_CSV_WRITER = type(csv.writer(io.StringIO()))
_DIALECT = [
    "delimiter",
    "quotechar",
    "escapechar",
    "doublequote",
    "skipinitialspace",
    "lineterminator",
    "quoting",
]
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}

_known_files: WeakSet[IO[Any]] = WeakSet()
_without_object: set[tuple[int, str]] = set()  # the descriptors and paths that native code has opened


def reduce_open_file(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle a file that is open for writing, a CSV writer or an SQLite connection: open it anew."""
    if _is_writable_file(obj):
        return _opening(obj)
    if type(obj) is _CSV_WRITER and (write := _write_method_of(obj)):
        return partial(csv.writer, **{name: getattr(obj.dialect, name) for name in _DIALECT}), (
            write.__self__,
        )
    if type(obj) is sqlite3.Cursor:
        return sqlite3.Cursor, (obj.connection,)
    if type(obj) is sqlite3.Connection:
        return _connect, (*_database_of(obj), obj.isolation_level, obj.row_factory)
    return None


def open_paths() -> set[str]:
    return {file.path for file in psutil.Process().open_files()}


def redirect_logging(stack: ExitStack) -> None:
    """A handler outlives the private copies, so it must never hold one."""
    stack.enter_context(intercepted_attribute(logging.Handler, "handle", when_sandboxed(_handle)))
    stack.enter_context(intercepted_attribute(logging.Logger, "addHandler", when_sandboxed(_add_handler)))


def divert_open_files(shared: list[Any], stack: ExitStack) -> None:
    """An inline probe reaches the caller's own files through its modules. Other threads go on using them."""
    opened = psutil.Process().open_files()
    paths = {file.fd: file.path for file in opened if file.fd > 2 and getattr(file, "mode", "w") != "r"}
    stack.enter_context(intercepted(os.write, when_sandboxed(partial(_write_to_descriptor, paths))))
    _known_files.update(filter(_is_writable_file, shared))
    for file in _file_objects(paths):
        try:
            copy = cache(partial(_open_copy, _opening(file)[1], stack))
        except _CLOSED:
            continue
        for name in _METHODS:
            if hasattr(file, name):
                stack.enter_context(patched(file, name, partial(_on_copy, copy, name, getattr(file, name))))
        for method in _bound_methods(file, shared):
            stack.enter_context(intercepted(method, partial(_on_copy, copy, method.__name__)))
    handles = [item for item in shared if issubclass(type(item), sqlite3.Connection | sqlite3.Cursor)]
    for connection in {getattr(handle, "connection", handle) for handle in handles}:
        with suppress(sqlite3.ProgrammingError):  # it is closed, or only another thread may use it
            if path := _database_of(connection)[0]:
                connection.set_authorizer(partial(_authorize, path))
                stack.callback(_stop_authorizing, connection)


def _file_objects(paths: dict[int, str]) -> list[IO[Any]]:
    """To search all objects takes long, so that is done only when a file was opened since the last time."""

    def unexplained() -> set[tuple[int, str]]:
        known = set()
        for file in filter(_is_writable_file, list(_known_files)):
            with suppress(*_CLOSED):
                known.add(type(file).fileno(file))
        return {(number, path) for number, path in paths.items() if number not in known}

    if any(not _is_databases(path) for _, path in unexplained() - _without_object):
        _known_files.update(filter(_is_writable_file, gc.get_objects()))
        _without_object.update(unexplained())
    return list(filter(_is_writable_file, list(_known_files)))


def _open_copy(arguments: tuple[Any, ...], stack: ExitStack) -> IO[Any]:
    return stack.enter_context(_reopen(*arguments))


def _is_writable_file(obj: Any) -> bool:
    if type(obj) not in _FILES:
        return False
    try:
        return obj.writable() and type(obj).fileno(obj) > 2 and os.path.isfile(_path_of(obj))
    except (*_CLOSED, TypeError):  # or it is in memory, or has no name
        return False


def _path_of(file: IO[Any]) -> str:
    """An open file's real path. Its name may be relative to a folder that the program has left."""
    link = f"/proc/self/fd/{type(file).fileno(file)}"
    return os.readlink(link) if os.path.islink(link) else os.path.realpath(file.name)


def _is_databases(path: str) -> bool:
    """A study and the store keep such files open, and no file object is behind them."""
    return path.removesuffix("-wal").removesuffix("-shm").endswith((".db", ".sqlite", ".sqlite3"))


def _opening(file: Any) -> tuple[Callable[..., IO[Any]], tuple[Any, ...]]:
    is_text = isinstance(file, io.TextIOWrapper)
    mode = (file.buffer if is_text else file).mode
    # `tell` would flush a text file.
    position = None if "a" in mode else os.lseek(type(file).fileno(file), 0, os.SEEK_CUR)
    return _reopen, (_path_of(file), position, (file.encoding, file.errors) if is_text else None)


def _reopen(path: str, position: int | None, text: tuple[str, str] | None) -> IO[Any]:
    file = open(path, "a+b" if position is None else "r+b")  # noqa: SIM115
    if position is not None:
        file.seek(position)
    return io.TextIOWrapper(file, *text) if text else file


def _on_copy(copy: Callable[[], IO[Any]], name: str, original: Callable[..., Any], /, *args: Any) -> Any:
    return (original if current.sandbox is None else getattr(copy(), name))(*args)


def _write_method_of(writer: object) -> Any:
    return next((part for part in gc.get_referents(writer) if hasattr(part, "__self__")), None)


def _bound_methods(file: IO[Any], shared: list[object]) -> set[BuiltinMethodType]:
    """The file's methods that someone has looked up and kept, as a CSV writer does."""
    writers = [item.writer if type(item) is csv.DictWriter else item for item in shared]
    methods = [_write_method_of(item) if type(item) is _CSV_WRITER else item for item in writers]
    return {method for method in methods if type(method) is BuiltinMethodType and method.__self__ is file}


def _write_to_descriptor(
    paths: dict[int, str], sandbox: Sandbox, original: Callable[..., int], descriptor: int, data: Any
) -> int:
    path = paths.get(descriptor)
    if path is None or not os.path.exists(path) or not os.path.samestat(os.fstat(descriptor), os.stat(path)):
        return original(descriptor, data)
    with within(sandbox), open(path, "ab") as copy:
        return copy.write(data)


def _handle(sandbox: Sandbox, original: Callable[..., Any], handler: Any, record: logging.LogRecord) -> Any:
    with within(sandbox):
        if not isinstance(handler, logging.FileHandler):
            return original(handler, record)
        if is_wanted := handler.filter(record):
            try:
                with open(handler.baseFilename, "a", encoding=handler.encoding) as copy:
                    copy.write(handler.format(record) + handler.terminator)
            except Exception:  # as the handler itself does
                handler.handleError(record)
        return is_wanted


def _add_handler(sandbox: Sandbox, original: Callable[..., None], logger: logging.Logger, hdlr: Any) -> None:
    """If the probe's handler stayed, `logging.basicConfig` would do nothing in the real training."""
    if isinstance(hdlr, logging.FileHandler) and hdlr not in logger.handlers:
        sandbox.cleanup.callback(logger.removeHandler, hdlr)
    original(logger, hdlr)


def _database_of(connection: sqlite3.Connection) -> tuple[str, bytes | None]:
    """A connection's file or, if the database is in memory, its content."""
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        path = os.fsdecode(cursor.execute("PRAGMA database_list").fetchone()[2])
        is_empty = path or not cursor.execute("PRAGMA page_count").fetchone()[0]
    return path, None if is_empty else connection.serialize()


def _connect(path: str, content: bytes | None, isolation_level: Any, row_factory: Any) -> sqlite3.Connection:
    connection = sqlite3.connect(path or ":memory:", isolation_level=isolation_level, check_same_thread=False)
    connection.row_factory = row_factory
    if content:
        connection.deserialize(content)
    return connection


def _authorize(path: str, action: int, *_: object) -> int:
    if current.sandbox is None or action in _READING:
        return sqlite3.SQLITE_OK
    with suppress(WorkloadError):  # the refusal is noted, and SQLite raises an error of its own
        current.sandbox.refuse(f"write to {path} through a module's connection", "Connect in the loop.")
    return sqlite3.SQLITE_DENY


def _stop_authorizing(connection: sqlite3.Connection) -> None:
    with suppress(sqlite3.ProgrammingError):  # the user's code has closed it
        connection.set_authorizer(None)
