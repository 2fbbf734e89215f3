"""Start a worker process: forked from the fork server on Linux, else spawned."""

import atexit
import errno
import json
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from typing import IO, Any, Protocol

from hpo_batch.device import mps
from hpo_batch.errors import WorkerNotStarted, tolerating
from hpo_batch.sandbox.lifecycle import new_scratch_path, remove_scratch
from hpo_batch.worker.scratch import scratch_log
from hpo_batch.worker.user_globals import frameworks_among

# Libraries read these when they are imported, so a change needs a new fork server.
_READ_AT_IMPORT = (
    "PYTORCH_",
    "TORCH",
    "ATEN_",
    "OMP_",
    "MKL_",
    "DNNL_",
    "ONEDNN_",
    "LD_",
    "HF_",
    "CUDA_VISIBLE",
    "CUDA_MPS_",
)
_SET_BY_TORCH = ("TORCHINDUCTOR_CACHE_DIR",)
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_START_SECONDS = 600
_MOST_MODULES = 1000  # their names must fit in one request
# Each takes seconds to import, and a caller that has imported one will most likely use it in its step.
_MODEL_LIBRARIES = (
    *("lightning", "peft", "pytorch_lightning", "timm", "torchvision"),
    *("transformers.modeling_utils", "transformers.trainer"),
)

logger = logging.getLogger(__name__)


class Process(Protocol):
    """A worker, with the pipes to it."""

    requests: IO[bytes]
    replies: IO[bytes]

    def kill(self) -> None:
        """May be called from another thread, and more than once."""

    def finish(self) -> int | None:
        """Kill it, wait until its memory and its scratch folder are gone, and return any exit code."""


class Spawned:
    def __init__(self, log: IO[bytes], output: IO[bytes] | None = None) -> None:
        """Without `output`, what it prints goes to the log too."""
        self._scratch, passed = new_scratch_path(), [output.fileno()] if output else []
        call = f"serve_spawned({os.getpid()}, {self._scratch!r}, *{passed})"
        entry = f"from hpo_batch.worker.child import serve_spawned; {call}"
        self._process = _python(
            entry, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, pass_fds=passed
        )
        assert self._process.stdin and self._process.stdout
        self.requests, self.replies = self._process.stdin, self._process.stdout

    def kill(self) -> None:
        mps.ask_to_stop(self._process.pid, lambda: self._process.poll() is not None)
        self._process.kill()

    def finish(self) -> int | None:
        self.kill()
        _close(self.requests, self.replies)
        code = self._process.wait()
        remove_scratch(self._scratch)
        return code


class Server(Protocol):
    """A process that runs the fork server's loop."""

    def request(self, frameworks: list[str], descriptors: list[int], scratch: str) -> None: ...

    def log_tail(self) -> str: ...

    def kill(self) -> None: ...


class Forked:
    def __init__(self, frameworks: list[str], log: IO[bytes], server: Server | None = None) -> None:
        self._server = server = server or _servers.start()
        self._log, self._scratch = log, new_scratch_path()
        self._channel, child_channel = socket.socketpair()
        self._status, child_status = socket.socketpair()
        self._channel.settimeout(None)
        self._status.settimeout(_START_SECONDS)
        self.requests: IO[bytes] = self._channel.makefile("wb")
        self.replies: IO[bytes] = self._channel.makefile("rb")
        try:
            with child_channel, child_status:
                descriptors = [each.fileno() for each in (child_channel, child_status, log)]
                server.request(frameworks, descriptors, self._scratch)
            with tolerating(OSError, doing="waiting for a worker"):
                if self._status.recv(1):
                    return
            server.kill()  # so that the next request starts another
            raise WorkerNotStarted(f"The probe's fork server did not start a worker.\n{server.log_tail()}")
        except BaseException:
            self.kill()
            _close(self.requests, self.replies, self._channel, self._status)
            raise

    def kill(self) -> None:
        # A shutdown, unlike a close, is seen even if a forked data loader holds a copy of the socket.
        with tolerating(OSError, doing="ending a worker"):
            self._status.shutdown(socket.SHUT_WR)
        with tolerating(OSError, doing="hanging up on a worker"):
            self._channel.shutdown(socket.SHUT_RDWR)

    def finish(self) -> int | None:
        try:
            self.kill()
            return int(self._status.recv(16))
        except (OSError, ValueError):  # the fork server has died, and its log may say why
            self._log.write(self._server.log_tail().encode())
            remove_scratch(self._scratch)
            return None
        finally:
            _close(self.requests, self.replies, self._channel, self._status)


class _ForkServer:
    def __init__(self) -> None:
        self.settings = _import_settings()
        self.asked_for: set[str] = set()  # the modules to import before any worker needs them
        self._log = scratch_log()
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        entry = (
            "import gc; gc.disable(); "  # collections take a fifth of the time of its imports
            f"from hpo_batch.worker.forkserver import main; main({theirs.fileno()}, {os.getpid()})"
        )
        with theirs:
            streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
            self.process = _python(entry, pass_fds=[theirs.fileno()], **streams)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def request(self, frameworks: list[str], descriptors: list[int], scratch: str) -> None:
        send_request(self.control, frameworks, descriptors, scratch)

    def log_tail(self) -> str:
        return "" if self._log.closed else tail_of(self._log)

    def kill(self) -> None:
        self.process.kill()  # its children die with it
        self.process.wait()

    def stop(self) -> None:
        self.kill()
        _close(self.control, self._log)


class _BorrowedServer(_ForkServer):
    """The fork server of the process that started this one."""

    def __init__(self, control: int) -> None:
        self.settings, self.asked_for, self._log = _import_settings(), set(), scratch_log()
        self.control = socket.socket(fileno=control)

    def is_running(self) -> bool:
        return self.control.fileno() >= 0

    def kill(self) -> None:
        self.control.close()


class _ForkServers:
    """This process's fork server, started on first use and again if it dies."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._started: list[_ForkServer] = []

    def start(self) -> _ForkServer:
        with self._lock:
            settings = _import_settings()
            for server in self._started:
                if server.settings == settings and server.is_running():
                    return server
            # The one before stays, since another thread may have a job in it.
            while len(self._started) > 1:
                self._started.pop(0).stop()
            self._started.append(_ForkServer())
            return self._started[-1]

    def borrow(self, control: int) -> None:
        self._started.append(_BorrowedServer(control))

    def stop(self) -> None:
        while self._started:
            self._started.pop().stop()


_servers = _ForkServers()
atexit.register(_servers.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.forget)
_can_fork = sys.platform == "linux"
_starts_early = True
_imported_by_workers: list[str] = []


def launch(frameworks: list[str], log: IO[bytes]) -> Process:
    if not _can_fork:
        return Spawned(log)
    frameworks = [*frameworks, *_imported_by_workers][:_MOST_MODULES]
    try:
        return Forked(frameworks, log)
    except WorkerNotStarted as error:  # the fork server may have been killed a moment ago
        logger.debug("Starting another fork server: %s", error)
        return Forked(frameworks, log)


def send_request(control: socket.socket, frameworks: list[str], descriptors: list[int], scratch: str) -> None:
    """With no descriptors the server only imports."""
    with tolerating(OSError, doing="asking for a worker"):  # its death shows as a closed status socket
        socket.send_fds(control, [json.dumps([frameworks, scratch]).encode()], descriptors)


def lend_fork_server() -> int:
    """A descriptor with which another process can call :func:`borrow_fork_server`."""
    return _servers.start().control.fileno()


def borrow_fork_server(control: int) -> None:
    """Have another process's fork server start this one's workers, which saves seconds of imports."""
    _servers.borrow(control)


def can_fork() -> bool:
    return _can_fork


def import_ahead(names: list[str]) -> None:
    """Have the fork server import what a worker had to, so that the next one need not."""
    _imported_by_workers.extend(set(names).difference(_imported_by_workers))


def warm_up() -> None:
    """Let the fork server import torch and the caller's frameworks while the caller reads its data."""
    if _can_fork:
        try:
            server = _servers.start()
        except OSError as error:
            raise not_started(error) from error
        if names := sorted(set(frameworks_among(_MODEL_LIBRARIES)) - server.asked_for):
            server.asked_for.update(names)
            server.request(names, [], "")


def warm_up_early() -> None:
    """Before any probe, so that the start overlaps the user's own set-up. A probe reports what fails."""
    # A data loader's spawned workers run the top of the script again.
    if _starts_early and multiprocessing.current_process().name == "MainProcess":
        with tolerating(WorkerNotStarted, doing="starting the fork server early"):
            warm_up()


def stop_starting_early() -> None:
    """For a process that is unlikely to need workers: a worker itself, or one that probes inline."""
    global _starts_early
    _starts_early = False


def stop_forking() -> bool:
    """Spawn workers from now on. Returns whether they were forked until now."""
    global _can_fork
    could, _can_fork = _can_fork, False
    return could


def not_started(error: OSError) -> WorkerNotStarted:
    fix = "Close some files, raise `ulimit -n`, or try" if error.errno == errno.EMFILE else "Try"
    return WorkerNotStarted(f'No worker process could be started: {error}. {fix} isolation="inline".')


def tail_of(log: IO[bytes], size: int = 3000) -> str:
    """The end of a log. A crash's report has its cause at the start, and ends in a long list of modules."""
    log.seek(max(log.seek(0, os.SEEK_END) - 20 * size, 0))
    text = log.read().decode(errors="replace").partition("\nExtension modules: ")[0]
    crash = text.rfind("Fatal Python error")
    start = len(text) - size if crash < 0 else min(crash, len(text) - size)
    return text[max(start, 0) :][:size].strip()


def _python(entry: str, **options: Any) -> "subprocess.Popen[bytes]":
    path = [os.path.abspath(folder) if os.path.isdir(folder or ".") else folder for folder in sys.path]
    # A set's order must be the same in every worker. NVML can tell whether there is a GPU without CUDA.
    environ = os.environ | {"PYTHONHASHSEED": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    # A new process faults in every page that a step touches. The user's own tunables come last, and win.
    environ["GLIBC_TUNABLES"] = ":".join(filter(None, [_HUGE_PAGES, environ.get("GLIBC_TUNABLES")]))
    command = [
        sys.executable,
        "-X",
        "faulthandler",
        "-c",
        f"import sys; sys.path[:] = {list(map(str, path))!r}; {entry}",
    ]
    # In a session of its own, so that Ctrl-C reaches the caller alone, which then ends the job.
    return subprocess.Popen(command, env=environ, start_new_session=True, **options)


def _import_settings() -> dict[str, str]:
    names = (name for name in list(os.environ) if name.startswith(_READ_AT_IMPORT))
    return {name: os.environ.get(name, "") for name in names if name not in _SET_BY_TORCH}


def _close(*resources: Any) -> None:
    for resource in resources:
        with tolerating(OSError, doing="closing a worker's files"):
            resource.close()
