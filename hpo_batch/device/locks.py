"""Share a device between the threads and processes of one host: take turns, and reserve each byte once."""

import json
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import psutil

from hpo_batch.device.base import Device
from hpo_batch.errors import DeviceBusy, tolerating
from hpo_batch.paths import parse_path

logger = logging.getLogger(__name__)

# By then a training that was going to take its bytes has, and the device's own count shows them.
_RESERVATION_SECONDS = 300
_SHORTEST_WAIT_FOR_A_TURN_S = 600
_this_thread = threading.local()


class _Reservation:
    """A file that lasts until it is replaced or released, or its thread ends."""

    def __init__(self, path: Path, record: dict[str, object]) -> None:
        self.path = path
        weakref.finalize(self, _remove, path, os.getpid())
        draft = path.with_suffix(".draft")
        with draft.open("x") as file:
            json.dump(record, file)
        draft.chmod(0o644)
        draft.replace(path)


class DeviceLock:
    """One thread's turn and reservation on a device. If the lock folder cannot be written, it is alone."""

    def __init__(self, device: Device) -> None:
        self._device, self._name = device, device.identity()
        self._folder = _lock_folder()
        self._has_turn = False

    @contextmanager
    def turn(self, wait_s: float) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._has_turn:
                stack.enter_context(self._locked("turn", wait_s))
                self._has_turn = True
                stack.callback(setattr, self, "_has_turn", False)
            yield

    def room_bytes(self) -> int:
        """What is free, and reserved by nobody else."""
        return self._read_reservations()[0]

    def reserve(self, size_bytes: int, own_bytes: int = 0) -> bool:
        """Claim bytes for the training that follows, if there is room. It holds `own_bytes` already."""
        with self._locked("promise", _RESERVATION_SECONDS):  # the file name that all releases share
            room_bytes, pool_bytes = self._read_reservations()
            if size_bytes > room_bytes + own_bytes:
                return False
            record = {
                "bytes": size_bytes,
                "pool": pool_bytes + own_bytes,
                "pid": os.getpid(),
                "host": socket.gethostname(),
            }
            path = self._folder / f"{self._name}.{uuid.uuid4().hex}.json"
            with tolerating(OSError, doing="writing a reservation"):
                setattr(_this_thread, self._name, _Reservation(path, record))
        return True

    def release(self) -> None:
        setattr(_this_thread, self._name, None)

    def _read_reservations(self) -> tuple[int, int]:
        """The room, and the pool: what was free before anything that is still reserved had been taken."""
        free_bytes = pool_bytes = self._device.free_bytes()
        reserved_bytes = 0
        own = getattr(_this_thread, self._name, None)
        paths = []
        with tolerating(OSError, doing="listing the reservations"):
            paths = list(self._folder.glob(f"{self._name}.*.json"))
        for path in paths:
            with tolerating(OSError, ValueError, LookupError, TypeError, doing=f"reading {path}"):
                record = json.loads(path.read_text())
                is_dead = record["host"] == socket.gethostname() and not psutil.pid_exists(record["pid"])
                if is_dead or time.time() - path.stat().st_mtime > _RESERVATION_SECONDS:
                    path.unlink()
                elif own is None or path != own.path:
                    reserved_bytes += int(record["bytes"])
                    pool_bytes = max(pool_bytes, int(record["pool"]))
        return max(min(free_bytes, pool_bytes - reserved_bytes), 0), pool_bytes

    @contextmanager
    def _locked(self, purpose: str, wait_s: float) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                with suppress(FileExistsError):
                    self._folder.mkdir(parents=True)
                    self._folder.chmod(0o777)  # a GPU is shared between users
                lock = filelock.FileLock(self._folder / f"{self._name}.{purpose}", mode=0o666)
                stack.enter_context(lock.acquire(timeout=wait_s, poll_interval=0.02))
            except filelock.Timeout:
                raise DeviceBusy(f"Other probes have held {self._device.name} for {wait_s:g} s.") from None
            except (OSError, NotImplementedError) as error:
                logger.debug("Going on without a lock in %s: %r", self._folder, error)
            yield


def turn_wait_s(timeout_s: float) -> float:
    """Many workers may stand in line, however short each one's attempt is."""
    return max(timeout_s, _SHORTEST_WAIT_FOR_A_TURN_S)


def _lock_folder() -> Path:
    if chosen := os.environ.get("HPO_BATCH_LOCK_DIR"):
        return parse_path(chosen, "HPO_BATCH_LOCK_DIR")
    # Not $TMPDIR, which a scheduler sets for each job.
    return Path("/tmp" if os.name == "posix" else tempfile.gettempdir(), "hpo-batch-locks")


def _remove(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not from a forked data loader
        with tolerating(OSError, doing="removing a reservation"):
            path.unlink()
