"""The fork server. It imports torch once, never runs a step or touches CUDA, and forks a child per job.

A job arrives as two sockets and a log. The child talks over the first. The second is for its status: when the
child ends, its exit code is written there, and when the caller closes it, or dies, the child is killed.
Its scratch folder is removed then too.
"""

import ctypes
import gc
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import traceback
from typing import NamedTuple

from hpo_batch._torch.compat import LATE_IMPORTS
from hpo_batch.device import mps
from hpo_batch.errors import tolerating
from hpo_batch.sandbox.lifecycle import prepare_for_workers, remove_scratch
from hpo_batch.worker import child

_PRELOADED = [*LATE_IMPORTS, "hpo_batch.probe.worker"]
_PR_SET_PDEATHSIG = 1
_LONGEST_REQUEST = 2**17
_POLL_SECONDS = 0.2  # how soon it notices that its caller has died


class _Child(NamedTuple):
    pid: int
    scratch: str


def main(control_fd: int, caller_pid: int) -> None:
    control = socket.socket(fileno=control_fd)
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    watched: dict[socket.socket, _Child] = {}
    try:
        _import(_PRELOADED)
        prepare_for_workers()
        while os.getppid() == caller_pid:
            for ready in _readable([control, woken, *watched]):
                if ready is woken:
                    woken.recv(4096)
                elif ready is not control:
                    _end(ready, watched.pop(ready))
                elif not _start(control, watched, [control, woken, waker]):
                    return
            for status, (pid, _) in list(watched.items()):
                if _has_ended(pid):
                    _end(status, watched.pop(status))
    except BaseException:
        traceback.print_exc()
    finally:
        for status, worker in watched.items():
            _end(status, worker)
        os._exit(0)


def _readable(sockets: list[socket.socket]) -> list[socket.socket]:
    """Not by `select`, which refuses the high descriptors of a caller with many open files."""
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ, each)
        return [key.data for key, _ in selector.select(_POLL_SECONDS)]


def _start(control: socket.socket, watched: dict[socket.socket, _Child], ours: list[socket.socket]) -> bool:
    request, descriptors, *_ = socket.recv_fds(control, _LONGEST_REQUEST, 3)
    if not request:
        return False
    frameworks, scratch = json.loads(request)
    _import(frameworks)
    if not descriptors:
        return True
    *sockets, log = descriptors
    channel, status = (socket.socket(fileno=descriptor) for descriptor in sockets)
    if pid := os.fork():
        channel.close()
        os.close(log)
        watched[status] = _Child(pid, scratch)
        with tolerating(OSError, doing="reporting a worker's start"):
            status.sendall(b"+")
        return True
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.setsid()  # so that what the step starts ends with it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM if mps.is_in_use() else signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (*ours, status, *watched):
            inherited.close()
        channel.set_inheritable(False)
        child.serve(channel.makefile("rb"), channel.makefile("wb"), scratch)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _has_ended(pid: int) -> bool:
    return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def _end(status: socket.socket, worker: _Child) -> None:
    """The child is not yet reaped here, so its id cannot be another process's."""
    mps.ask_to_stop(worker.pid, lambda: _has_ended(worker.pid))
    for kill in (os.killpg, os.kill):
        with tolerating(OSError, doing="killing a worker"):
            kill(worker.pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
    remove_scratch(worker.scratch)
    with status, tolerating(OSError, doing="reporting a worker's exit"):
        status.sendall(str(code).encode())


def _import(names: list[str]) -> None:
    if missing := [name for name in names if name not in sys.modules]:
        gc.disable()
        for name in missing:
            try:
                importlib.import_module(name)
            except Exception:  # a child that needs it imports it again, and raises
                traceback.print_exc()
        gc.freeze()  # a collection in a child would copy every page
        gc.enable()
