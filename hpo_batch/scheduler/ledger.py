"""The files through which a host's processes see each other's entries.

Each process replaces its own file and reads the others'. There is no lock between processes, since one that
was stopped while it held the lock would stop them all. Whoever takes bytes publishes that first, and then
reads again: of two that take the same bytes, at least one sees the other.
"""

import atexit
import json
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import psutil

from hpo_batch.errors import tolerating, warn
from hpo_batch.paths import parse_path
from hpo_batch.scheduler import liveness
from hpo_batch.scheduler.policy import Entry, Process

_FOLDER = "hpo-batch-locks"
# Not $TMPDIR, which a scheduler sets for each job. Slurm can give a job its own /tmp and /var/tmp too.
_TEMPORARY, _FOR_LOCKS, _LASTING = Path("/tmp"), Path("/run/lock"), Path("/var/tmp")


class _Ledger:
    def __init__(self) -> None:
        self.own = Process(id=uuid.uuid4().hex, pid=os.getpid())
        self.lock = threading.RLock()
        self._marks: dict[Path, IO[bytes]] = {}  # by folder
        self._published = ""
        self._errors: dict[Path, OSError] = {}

    def open(self, folders: list[Path]) -> None:
        """Join these folders, again if something has cleaned one out, and leave any other."""
        for folder, mark in list(self._marks.items()):
            if folder not in folders or not os.path.exists(mark.name):
                self._leave(folder)
        for folder in folders:
            if folder not in self._marks:
                with self._noting_errors(folder):
                    self._join(folder)
        self.publish()
        # Of a Slurm job's folders, the last is the one that other jobs are sure to see.
        if folders[-1] not in self._marks and (not self._marks or "SLURM_JOB_ID" in os.environ):
            _warn_once(f"{folders[-1]} cannot be used ({self._errors[folders[-1]].strerror})")

    def publish(self) -> None:
        text = json.dumps(asdict(self.own))
        if text == self._published:
            return
        for folder in list(self._marks):
            with self._noting_errors(folder):
                draft = folder / f"{uuid.uuid4().hex}.draft"
                try:
                    with draft.open("x") as file:
                        file.write(text)
                    draft.chmod(0o644)
                    _replace(draft, folder / f"{self.own.id}.json")
                finally:
                    draft.unlink(missing_ok=True)
        self._published = text

    def read(self) -> list[Process]:
        found = {self.own.id: self.own}
        for folder in self._marks:
            for path in folder.glob("*.json"):
                if path.stem not in found and (process := _read(path)):
                    found[path.stem] = process
        return list(found.values())

    def close(self) -> None:
        for folder in list(self._marks):
            self._leave(folder)

    def _join(self, folder: Path) -> None:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o777)  # a GPU is shared between users
        path = folder / f"{self.own.id}.alive"
        self._marks[folder] = path.open("xb")
        path.chmod(0o644)
        liveness.mark_alive(self._marks[folder])
        self._published = ""

    def _leave(self, folder: Path) -> None:
        if mark := self._marks.pop(folder, None):
            mark.close()
            _remove(folder / f"{self.own.id}.json")

    @contextmanager
    def _noting_errors(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errors[folder] = error
            self._leave(folder)


_ledger = _Ledger()


def join() -> None:
    """Make this process known in the lock folders. Warns if other processes may not see it."""
    with _ledger.lock:
        with tolerating(psutil.Error, OSError, doing="reading this process's start"):
            _ledger.own.created = _ledger.own.created or psutil.Process().create_time()
        _ledger.own.heartbeat = time.monotonic()
        _ledger.open(_folders())


@contextmanager
def editing() -> Iterator[Process]:
    """This process's record, which is published afterwards. Its other threads wait meanwhile."""
    with _ledger.lock:
        try:
            yield _ledger.own
        finally:
            _ledger.publish()


def processes() -> list[Process]:
    """Publish this process, and read all that live. It comes first. Call it while :func:`editing`."""
    _ledger.publish()
    return _ledger.read()


def leave() -> None:
    _ledger.close()


def _folders() -> list[Path]:
    if chosen := os.environ.get("HPO_BATCH_LOCK_DIR"):
        return [parse_path(chosen, "HPO_BATCH_LOCK_DIR").absolute()]
    if os.name != "posix":
        return [Path(tempfile.gettempdir(), _FOLDER)]
    if os.access(_FOR_LOCKS, os.W_OK):
        return [_TEMPORARY / _FOLDER, _FOR_LOCKS / _FOLDER]
    folders = [_TEMPORARY / _FOLDER, _LASTING / _FOLDER]
    if "SLURM_JOB_ID" in os.environ and (home := os.path.expanduser("~")) != "~":
        folders.append(Path(home, ".cache", _FOLDER, socket.gethostname()))
    return folders


def _read(path: Path) -> Process | None:
    with tolerating(OSError, ValueError, LookupError, TypeError, AttributeError, doing=f"reading {path}"):
        record = json.loads(path.read_bytes())
        entries = {key: Entry(**_known(Entry, entry)) for key, entry in record["entries"].items()}
        process = replace(Process(**_known(Process, record)), entries=entries)
        if not liveness.is_dead(process, path.with_suffix(".alive")):
            process.is_stopped = liveness.is_stopped(process, time.monotonic())
            return process
        _remove(path)
    return None


def _known(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    """A worker with a later release may have written more."""
    return {field.name: record[field.name] for field in fields(kind) if field.name in record}


def _replace(draft: Path, path: Path) -> None:
    for _ in range(100):
        with suppress(PermissionError):  # on Windows, while another process reads it
            draft.replace(path)
            return
        time.sleep(0.001)
    draft.replace(path)


def _remove(path: Path) -> None:
    with tolerating(OSError, doing=f"removing {path}"):
        path.unlink(missing_ok=True)
        path.with_suffix(".alive").unlink(missing_ok=True)


@cache
def _warn_once(cause: str) -> None:
    warn(
        f"The lock folder {cause}, so this process and other workers on this machine may take the same "
        "memory. Set HPO_BATCH_LOCK_DIR to a local folder that all of them can write to."
    )


def _start_afresh() -> None:
    global _ledger
    for mark in _ledger._marks.values():
        mark.close()  # the lock on it stays the parent's
    _ledger = _Ledger()


atexit.register(leave)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
