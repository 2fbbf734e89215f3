"""What the workers of one host hold and wait for: a file for each process, used under one lock."""

import atexit
import json
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

import filelock
import psutil

from hpo_batch.errors import DeviceBusy, tolerating
from hpo_batch.paths import parse_path

if sys.platform != "win32":
    import fcntl

# The lock is held for milliseconds, unless its holder is stopped.
_LONGEST_WAIT_FOR_THE_LOCK_S = 300


@dataclass(eq=False)
class Claim:
    """One call's place in line, and then its bytes. Devices go by their identity.

    Attributes:
        since_ns: When the call arrived, by the clock that all of a host's processes share.
        waits_for: While it waits, the bytes that it asks of each device that would do.
        keeps_place: It has waited, and is now finding out how much it needs.
    """

    since_ns: int
    thread: int
    device: str = ""
    size_bytes: int = 0
    waits_for: dict[str, int] = field(default_factory=dict)
    keeps_place: bool = False


@dataclass
class Worker:
    """One process.

    Attributes:
        resident_bytes: What it keeps on each device whatever it waits for: its context, and other tensors.
        others: For each device, when the bytes of other people's processes were measured, and those bytes.
    """

    pid: int
    resident_bytes: dict[str, int] = field(default_factory=dict)
    others: dict[str, list[int]] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)


class _ThisProcess:
    def __init__(self) -> None:
        self.worker, self.lock = Worker(os.getpid()), threading.Lock()
        self.file: IO[str] | None = None

    def publish(self, folder: Path) -> None:
        """The file stays open and locked, which shows that its process lives, also to other containers."""
        if self.file is None or Path(self.file.name).parent != folder or not os.path.exists(self.file.name):
            if self.file:
                self.file.close()
            self.file = (folder / f"{uuid.uuid4().hex}.worker").open("x")
            os.chmod(self.file.name, 0o644)
            if sys.platform != "win32":
                fcntl.lockf(self.file, fcntl.LOCK_EX)  # unlike `flock`, a forked data loader does not keep it
        self.file.seek(0)
        json.dump(asdict(self.worker), self.file)
        self.file.truncate()


_this = _ThisProcess()
atexit.register(lambda: _this.file and _this.file.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _ThisProcess.__init__(_this))


@contextmanager
def locked_workers() -> Iterator[list[Worker]]:
    """The live workers. The first is this process, and what is changed in it is published afterwards.

    If the lock folder cannot be written, this process is alone.
    """
    folder = _lock_folder()
    with _this.lock, ExitStack() as stack:
        workers = [_this.worker]
        with tolerating(OSError, NotImplementedError, doing=f"locking {folder}"):
            stack.enter_context(_locked(folder))
            own = _this.file and _this.file.name  # to open and close it would drop its lock
            workers += filter(None, (_read(path) for path in folder.glob("*.worker") if str(path) != own))
        try:
            yield workers
        finally:
            with tolerating(OSError, doing=f"writing to {folder}"):
                _this.publish(folder)


def withdraw(claim: Claim) -> None:
    if claim in _this.worker.claims:
        with locked_workers() as (own, *_):
            own.claims = [other for other in own.claims if other is not claim]


def _locked(folder: Path) -> AbstractContextManager[object]:
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # a GPU is shared between users
    lock = filelock.FileLock(folder / "workers.lock", mode=0o666)
    try:
        return lock.acquire(timeout=_LONGEST_WAIT_FOR_THE_LOCK_S, poll_interval=0.005)
    except filelock.Timeout:
        raise DeviceBusy(f"A stopped process holds {lock.lock_file}. Let it go on, or end it.") from None


def _read(path: Path) -> Worker | None:
    with tolerating(OSError, ValueError, LookupError, TypeError, doing=f"reading {path}"):
        with path.open() as file:
            if _is_alive(file):
                record = json.load(file)
                return Worker(**record | {"claims": [Claim(**claim) for claim in record["claims"]]})
        path.unlink()
    return None


def _is_alive(file: IO[str]) -> bool:
    if sys.platform == "win32":
        is_alive = psutil.pid_exists(json.load(file)["pid"])
        file.seek(0)
        return is_alive
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


def _lock_folder() -> Path:
    if chosen := os.environ.get("HPO_BATCH_LOCK_DIR"):
        return parse_path(chosen, "HPO_BATCH_LOCK_DIR").absolute()
    # Not $TMPDIR, which a scheduler sets for each job.
    return Path("/tmp" if os.name == "posix" else tempfile.gettempdir(), "hpo-batch-locks")
