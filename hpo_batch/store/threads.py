"""The short-lived threads on which a store is called."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")

_MOST_WAIT_S = 1.0

_ending: deque[int] = deque(maxlen=64)  # the system's ids of the latest threads that have done their work


def in_background(work: Callable[[], T]) -> "Future[T]":
    """Run ``work`` on a thread that does not keep the interpreter alive, as an executor's would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            finish = partial(future.set_result, work())
        except Exception as error:
            finish = partial(future.set_exception, error)
        _ending.append(threading.get_native_id())
        finish()

    try:
        threading.Thread(target=run, name="hpo-batch store", daemon=True).start()
    except RuntimeError as error:  # out of threads, or the interpreter is exiting
        future.set_exception(error)
    return future


def _let_threads_end() -> None:
    """One that is ending takes a lock of OpenSSL's. A child that inherited it held could never connect."""
    give_up = time.monotonic() + _MOST_WAIT_S
    for thread in _ending.copy():
        while os.path.exists(f"/proc/self/task/{thread}") and time.monotonic() < give_up:
            time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_threads_end)
