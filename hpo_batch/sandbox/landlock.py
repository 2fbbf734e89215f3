"""Have Linux refuse writes outside some folders, also those of native code and of subprocesses."""

import _thread
import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

# These system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
# By version: the rights to write, remove and make files; to move them to another folder; to truncate them.
_RIGHTS = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14}


def version() -> int:
    """0 where there is no Landlock: before Linux 5.13, where it is switched off, or on another system."""
    return max(_call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION), 0) if sys.platform == "linux" else 0


def confine(folders: Iterable[str]) -> bool:
    """Limit the writes of this thread and all that it starts, for good. Returns whether the kernel agreed."""
    if not (known := version()):
        return False
    rights = sum(bits for since, bits in _RIGHTS.items() if since <= known)
    if (ruleset := _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    try:
        for folder in filter(os.path.isdir, folders):
            descriptor = os.open(folder, os.O_PATH)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
        ctypes.CDLL(None).prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
        return _call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


class UnconfinedThread:
    """Made before `confine`, it may still write anywhere.

    `threading` does not know it, so our checks for other threads do not take it for one of the user's.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._pid = os.getpid()
        _thread.start_new_thread(self._serve, ())

    @property
    def is_alive(self) -> bool:
        """A forked process has only the thread that forked."""
        return os.getpid() == self._pid

    def call(self, function: Callable[[], Result]) -> Result:
        outcome: Future[Result] = Future()
        self._tasks.put((function, outcome))
        return outcome.result()

    def _serve(self) -> None:
        while True:
            _settle(*self._tasks.get())


def _settle(function: Callable[[], Result], outcome: Future[Result]) -> None:
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return int(ctypes.CDLL(None).syscall(*words))
