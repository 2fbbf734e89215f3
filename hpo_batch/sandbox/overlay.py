"""A private view of the file system: reads see the real files, and changes go to a scratch folder."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

_MOST_LINKS = 40
# What lies here is no file of the user's. Under /dev/shm it may be.
_SPECIAL, _SHARED_MEMORY = ("/dev/", "/proc/", "/sys/"), "/dev/shm/"


class Place(NamedTuple):
    """A path in the view.

    Attributes:
        name: The absolute path that the user's code knows, with its links resolved.
        actual: Where its content is: at that path, at another after a rename, or in the scratch folder.
    """

    name: str
    actual: str


class Overlay:
    """The overlay's methods use the real file functions, so they are called with the sandbox lifted.

    A change is an entry from a name to an actual path, and holds for all that lies below the name. So to
    rename or remove even a large folder copies nothing.

    Args:
        scratch: The folder for the private copies. It is made when the first is needed.
        caches: Folders in which changes are real.
    """

    def __init__(self, scratch: str, caches: Iterable[str]) -> None:
        self.scratch = os.path.realpath(scratch)
        self.working_folder: str | None = None  # set if the view has it and the disk does not
        self._real_folders = [os.path.join(folder, "") for folder in (self.scratch, *caches)]
        self._removed = os.path.join(self.scratch, "never made", "removed")
        self._entries: dict[str, str] = {}
        self._added_folders: set[str] = set()
        self._opened: dict[tuple[int, int], str] = {}  # by device and inode: the names of open folders

    @property
    def is_unchanged(self) -> bool:
        return not self._entries

    def forget_changes(self) -> None:
        """The private copies stay on the disk, since some may still be open."""
        self._entries, self._added_folders, self.working_folder = {}, set(), None

    def show_new_real_folders(self) -> None:
        """A download may have filled a folder that until then only the view had."""
        for name in [name for name in self._added_folders if os.path.isdir(name)]:
            self._added_folders.remove(name)
            del self._entries[name]

    def allow(self, path: str) -> None:
        self._real_folders.append(os.path.join(os.path.realpath(path), ""))

    def temporary_folder(self) -> str:
        os.makedirs(self.scratch, mode=0o700, exist_ok=True)
        os.makedirs(folder := os.path.join(self.scratch, "tmp"), exist_ok=True)
        return folder

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        """Resolve a path as the kernel would, a part at a time."""
        if not (text := os.fsdecode(path)):
            raise _error(errno.ENOENT)
        name, parts = _split(text if os.path.isabs(text) else os.path.join(self._start(dir_fd), text))
        actual, links = name, 0
        while parts:
            part = parts.pop()
            if part == os.pardir:
                require_folder(actual)
                name, actual = self.find(os.path.dirname(name), follow=False)
            elif part not in ("", os.curdir):
                name = os.path.join(name, part)
                actual = self._entries.get(name) or os.path.join(actual, part)
                if (parts or follow) and not _is_special(name) and os.path.islink(actual):
                    if (links := links + 1) > _MOST_LINKS:
                        raise _error(errno.ELOOP)
                    name, more = _split(os.path.join(os.path.dirname(name), os.readlink(actual)))
                    actual, parts = name, parts + more
        return Place(name, actual)

    def note_open_folder(self, descriptor: int, path: Any, dir_fd: int | None) -> None:
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            self._opened[status.st_dev, status.st_ino] = self.find(path, dir_fd).name

    def folder_of(self, descriptor: int) -> str:
        status = os.fstat(descriptor)
        return self._opened.get((status.st_dev, status.st_ino)) or os.readlink(f"/proc/self/fd/{descriptor}")

    def is_real(self, place: Place) -> bool:
        """Whether changes to it are made in earnest."""
        return _is_special(place.name) or os.path.join(place.name, "").startswith(tuple(self._real_folders))

    def is_ours(self, place: Place) -> bool:
        """Whether its actual path may be changed."""
        is_private = place.actual.startswith(self._real_folders[0]) and place.actual != self._removed
        return is_private or (place.name == place.actual and self.is_real(place))

    def changed_children(self, folder: Place) -> dict[str, str]:
        pairs = ((os.path.split(name), actual) for name, actual in self._entries.copy().items())
        return {child: actual for (parent, child), actual in pairs if parent == folder.name}

    def children(self, folder: Place) -> dict[str, str]:
        """The names in a folder, with their actual paths."""
        found = {child: os.path.join(folder.actual, child) for child in os.listdir(folder.actual)}
        changed = self.changed_children(folder)
        return {
            k: actual
            for k, actual in (found | changed).items()
            if k not in changed or os.path.lexists(actual)
        }

    def new(self, place: Place) -> str:
        """The actual path at which to create something that does not exist yet."""
        if os.path.lexists(place.actual):
            raise _error(errno.EEXIST)
        if self.is_real(place):
            return place.actual
        self._require_parent(place)
        return self._assign(place)

    def make_folder(self, place: Place, mode: int) -> None:
        os.mkdir(self.new(place), mode)
        if place.name == place.actual and not self.is_real(place):
            self._added_folders.add(place.name)

    def writable(self, place: Place, *, keeps_content: bool = True) -> str:
        """The actual path at which to write a file, which may be new."""
        if not os.path.lexists(place.actual):
            return self.new(place)
        if self.is_ours(place) or not os.path.isfile(
            place.actual
        ):  # a folder, a pipe or a device has no copy
            return place.actual
        private = self._unused_path(place)
        if keeps_content:
            shutil.copy2(place.actual, private)
        else:
            open(private, "wb").close()
        self._entries[place.name] = private
        return private

    def remove(self, place: Place, *, is_folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(place.actual).st_mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.children(place):
            raise _error(errno.ENOTEMPTY)
        if self.is_ours(place):
            (os.rmdir if is_folder else os.unlink)(place.actual)
        if not self.is_real(place):
            self._entries[place.name] = self._removed
            self._added_folders.discard(place.name)

    def rename(self, source: Place, target: Place) -> None:
        is_folder = stat.S_ISDIR(os.lstat(source.actual).st_mode)
        if self.is_real(source) and self.is_real(target):
            os.replace(source.actual, target.actual)
            return
        if source.name == target.name:
            return
        if target.name.startswith(below := os.path.join(source.name, "")):
            raise _error(errno.EINVAL)
        if is_folder and self.is_real(target):
            raise _error(errno.EXDEV)  # `shutil.move` then copies it
        self._require_parent(target)
        if os.path.lexists(target.actual):
            self.remove(target, is_folder=is_folder)
        if self.is_real(target):
            shutil.copy2(source.actual, target.actual, follow_symlinks=False)
            self.remove(source, is_folder=False)
        elif self.is_real(source):
            self._forget_below(target)
            shutil.move(source.actual, self._assign(target))
        else:
            self._forget_below(target)
            moved = {
                target.name + name[len(source.name) :]: actual
                for name, actual in self._entries.copy().items()
                if name.startswith(below)
            }
            self._entries |= moved | {target.name: source.actual, source.name: self._removed}
            self._forget_below(source)

    def _forget_below(self, folder: Place) -> None:
        below = os.path.join(folder.name, "")
        for name in [name for name in self._entries.copy() if name.startswith(below)]:
            del self._entries[name]
        self._added_folders -= {name for name in self._added_folders if (name + os.sep).startswith(below)}

    def _start(self, dir_fd: int | None) -> str:
        return self.working_folder or os.getcwd() if dir_fd is None else self.folder_of(dir_fd)

    def _require_parent(self, place: Place) -> None:
        require_folder(self.find(os.path.dirname(place.name)).actual)

    def _assign(self, place: Place) -> str:
        self._entries[place.name] = private = self._unused_path(place)
        return private

    def _unused_path(self, place: Place) -> str:
        """In a folder of its own, where a writer may put a journal or a temporary file beside it."""
        os.makedirs(self.scratch, mode=0o700, exist_ok=True)
        return os.path.join(tempfile.mkdtemp(dir=self.scratch), os.path.basename(place.name))


def require_folder(actual: str) -> None:
    if not stat.S_ISDIR(os.stat(actual).st_mode):
        raise _error(errno.ENOTDIR)


def _split(path: str) -> tuple[str, list[str]]:
    """The root, and the other parts with the first at the end."""
    drive, rest = os.path.splitdrive(path.replace(os.altsep or os.sep, os.sep))
    return drive + os.sep, rest.split(os.sep)[::-1]


def _is_special(name: str) -> bool:
    return name.startswith(_SPECIAL) and not name.startswith(_SHARED_MEMORY)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
