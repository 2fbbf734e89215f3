"""Send Python's own file functions to the overlay. `pathlib`, `shutil`, `glob` and NumPy build on them."""

import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from hpo_batch.sandbox.intercept import intercepted_attribute
from hpo_batch.sandbox.overlay import Place, require_folder
from hpo_batch.sandbox.state import (
    Sandbox,
    is_called_through,
    is_library_at_work,
    unconfined,
    when_sandboxed,
    within,
)

Function = Callable[..., Any]

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)


def redirect_python_files(stack: ExitStack) -> None:
    for handler, names in _HANDLERS.items():
        for name in names.split():
            stack.enter_context(
                intercepted_attribute(os, name, when_sandboxed(partial(_naming_the_path, handler)))
            )
    stack.enter_context(intercepted_attribute(io, "open", when_sandboxed(_open_file)))
    # With the position of their argument `dir`.
    for name, position in {"mkdtemp": 2, "mkstemp": 2, "NamedTemporaryFile": 6, "TemporaryFile": 6}.items():
        if name != "TemporaryFile" or tempfile.TemporaryFile is not tempfile.NamedTemporaryFile:  # type: ignore[comparison-overlap]
            stack.enter_context(
                intercepted_attribute(tempfile, name, when_sandboxed(partial(_temporary, position)))
            )


def to_change(sandbox: Sandbox, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
    place = sandbox.overlay.find(path, dir_fd, follow)
    if not sandbox.overlay.is_real(place):
        sandbox.before_change(place.name)
    return place


def _naming_the_path(
    handler: Function, sandbox: Sandbox, original: Function, /, *args: Any, **named: Any
) -> Any:
    """An error shows the path that the user's code gave."""
    try:
        return handler(sandbox, original, *args, **named)
    except OSError as error:
        if isinstance(
            path := args[0] if args else named.get("path", named.get("src")), str | bytes | os.PathLike
        ):
            error.filename = os.fspath(path)
        raise


def _open_file(
    sandbox: Sandbox,
    original: Function,
    /,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Function | None = None,
) -> Any:
    """Through an opener, so that the file keeps its name."""

    def open_in_sandbox(path: Any, flags: int) -> Any:
        with within(sandbox):
            return opener(path, flags) if opener else os.open(path, flags, 0o666)

    return original(file, mode, buffering, encoding, errors, newline, closefd, open_in_sandbox)


def _open(
    sandbox: Sandbox,
    original: Function,
    /,
    path: Any,
    flags: int,
    mode: int = 0o777,
    *,
    dir_fd: int | None = None,
) -> Any:
    overlay = sandbox.overlay
    if not flags & WRITING_FLAGS:
        if os.fsdecode(path).startswith("/proc/"):  # Landlock closes other processes' descriptors to us
            return unconfined(sandbox, original, path, flags)
        actual = path if overlay.is_unchanged else overlay.find(path, dir_fd, not flags & _NO_FOLLOW).actual
        descriptor = original(actual, flags, mode, dir_fd=dir_fd)
        overlay.note_open_folder(descriptor, path, dir_fd)
        return descriptor
    place = to_change(sandbox, path, dir_fd, not flags & (_NO_FOLLOW | os.O_EXCL))
    if not flags & os.O_CREAT and os.path.isdir(place.actual):  # O_TMPFILE, or an error
        return original(overlay.temporary_folder(), flags, mode)
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return original(overlay.new(place), flags, mode)
    if not flags & os.O_CREAT:
        os.lstat(place.actual)
    return original(overlay.writable(place, keeps_content=not flags & os.O_TRUNC), flags, mode)


def _read(sandbox: Sandbox, original: Function, /, path: Any, *args: Any, **named: Any) -> Any:
    if not (sandbox.overlay.is_unchanged or isinstance(path, int | None)):
        follow = named.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
        actual = sandbox.overlay.find(path, named.get("dir_fd"), follow).actual
        path = _like(path, actual)
    return original(path, *args, **named)


def _list_attributes(sandbox: Sandbox, original: Function, /, path: Any = None, **named: Any) -> Any:
    return _read(sandbox, original, path, **named)


def _list(sandbox: Sandbox, original: Function, /, path: Any = None) -> Any:
    overlay = sandbox.overlay
    if overlay.is_unchanged:
        return original(path)
    is_open = isinstance(path, int)
    folder = overlay.find(overlay.folder_of(path) if is_open else os.curdir if path is None else path)
    is_same_path = folder.name == folder.actual and not overlay.changed_children(folder)
    if is_same_path and (is_open or os.path.realpath(os.fsdecode(path or os.curdir)) == folder.actual):
        return original(path)
    given = "" if is_open else os.curdir if path is None else os.fspath(path)
    children = {_like(given, name): actual for name, actual in overlay.children(folder).items()}
    if original.__name__ == "listdir":
        return list(children)
    return _Listing(
        _DirEntry(name, os.path.join(given, name), os.path.join(folder.name, os.fsdecode(name)))
        for name in children
    )


def _set_metadata(sandbox: Sandbox, original: Function, /, path: Any, *args: Any, **named: Any) -> None:
    """A folder or a link of the user's has no private copy, and a descriptor may be a real file's."""
    if isinstance(path, int):
        return
    follow = named.get("follow_symlinks", not original.__name__.startswith("l"))
    place = to_change(sandbox, path, named.get("dir_fd"), follow)
    if sandbox.overlay.is_ours(place) or stat.S_ISREG(os.lstat(place.actual).st_mode):
        os.lstat(place.actual)
        original(sandbox.overlay.writable(place), *args, **named)


def _set_metadata_of_descriptor(sandbox: Sandbox, original: Function, /, *args: Any, **named: Any) -> None:
    """See `_set_metadata`."""


def _truncate(sandbox: Sandbox, original: Function, /, path: Any, length: int) -> None:
    if not isinstance(path, int):
        os.stat((place := to_change(sandbox, path)).actual)
        path = sandbox.overlay.writable(place, keeps_content=length > 0)
    original(path, length)


def _make_folder(
    sandbox: Sandbox, _: Function, /, path: Any, mode: int = 0o777, *, dir_fd: int | None = None
) -> None:
    if os.path.lexists(sandbox.overlay.find(path, dir_fd, follow=False).actual):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    sandbox.overlay.make_folder(to_change(sandbox, path, dir_fd, follow=False), mode)


def _make_node(sandbox: Sandbox, original: Function, /, path: Any, *args: Any, **named: Any) -> None:
    original(sandbox.overlay.new(to_change(sandbox, path, named.get("dir_fd"), follow=False)), *args, **named)


def _remove(sandbox: Sandbox, original: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
    place = to_change(sandbox, path, dir_fd, follow=False)
    sandbox.overlay.remove(place, is_folder=original.__name__ == "rmdir")


def _rename(
    sandbox: Sandbox,
    _: Function,
    /,
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
) -> None:
    sandbox.overlay.rename(
        to_change(sandbox, src, src_dir_fd, False), to_change(sandbox, dst, dst_dir_fd, False)
    )


def _link(
    sandbox: Sandbox,
    original: Function,
    /,
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    """A hard link to a real file would let writes through to it, so that one is copied."""
    overlay = sandbox.overlay
    source, target = (
        overlay.find(src, src_dir_fd, follow_symlinks),
        to_change(sandbox, dst, dst_dir_fd, False),
    )
    if overlay.is_ours(source) and overlay.is_real(source) == overlay.is_real(target):
        original(source.actual, overlay.new(target))
    else:
        shutil.copy2(source.actual, overlay.new(target), follow_symlinks=False)


def _symlink(
    sandbox: Sandbox,
    original: Function,
    /,
    src: Any,
    dst: Any,
    target_is_directory: bool = False,
    *,
    dir_fd: int | None = None,
) -> None:
    original(src, sandbox.overlay.new(to_change(sandbox, dst, dir_fd, follow=False)), target_is_directory)


def _change_folder(sandbox: Sandbox, _: Function, /, path: Any) -> None:
    """Native code follows only into a folder that really exists."""
    overlay = sandbox.overlay
    folder = overlay.find(overlay.folder_of(path) if isinstance(path, int) else path)
    require_folder(folder.actual)
    if folder.name == folder.actual:
        sandbox.cleanup.callback(os.chdir, os.getcwd())
        os.chdir(folder.name)
    overlay.working_folder = None if folder.name == folder.actual else folder.name


def _working_folder(sandbox: Sandbox, original: Function, /) -> Any:
    real = original()
    return _like(real, sandbox.overlay.working_folder or real)


def _temporary(position: int, sandbox: Sandbox, original: Function, /, *args: Any, **named: Any) -> Any:
    """Temporary files really exist, so that native code and a compiler's processes can use them."""
    is_placed = (args[position] if len(args) > position else named.get("dir")) is not None
    # In the caller's process, what a library makes for itself must outlast the scratch folder.
    if (
        not is_placed
        and not sandbox.is_worker
        and (is_library_at_work() or is_called_through("multiprocessing.util"))
    ):
        made = original(*args, **named)
        if isinstance(path := made[1] if isinstance(made, tuple) else getattr(made, "name", made), str):
            sandbox.overlay.allow(path)
        return made
    if not is_placed and len(args) > position:
        args = (*args[:position], sandbox.overlay.temporary_folder(), *args[position + 1 :])
    elif not is_placed:
        named["dir"] = sandbox.overlay.temporary_folder()
    with within(sandbox):
        return original(*args, **named)


def _like(given: Any, path: str) -> Any:
    return os.fsencode(path) if isinstance(os.fspath(given), bytes) else path


class _DirEntry:
    """An `os.DirEntry` of the overlay."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._absolute).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_junction(self) -> bool:
        return False


class _Listing(ExitStack):
    """What `os.scandir` returns: an iterator that can be closed."""

    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        super().__init__()
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)


_HANDLERS: dict[Function, str] = {
    _open: "open",
    _read: "stat lstat access readlink statvfs getxattr",
    _list_attributes: "listxattr",
    _list: "listdir scandir",
    _set_metadata: "chmod lchmod chown lchown chflags lchflags utime setxattr removexattr",
    _set_metadata_of_descriptor: "fchmod fchown",
    _truncate: "truncate",
    _make_folder: "mkdir",
    _make_node: "mkfifo mknod",
    _remove: "remove unlink rmdir",
    _rename: "rename replace",
    _link: "link",
    _symlink: "symlink",
    _change_folder: "chdir fchdir",
    _working_folder: "getcwd getcwdb",
}
