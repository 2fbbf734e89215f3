"""Enter and leave a sandbox: a worker does for good, and an inline probe for one call."""

import atexit
import gc
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
import uuid
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from hpo_batch.errors import WorkloadError
from hpo_batch.sandbox import landlock
from hpo_batch.sandbox.caches import cache_folders
from hpo_batch.sandbox.intercept import intercepted, intercepted_attribute
from hpo_batch.sandbox.libraries import redirect_libraries
from hpo_batch.sandbox.open_files import divert_open_files, redirect_logging
from hpo_batch.sandbox.overlay import Overlay
from hpo_batch.sandbox.python_files import Function, redirect_python_files
from hpo_batch.sandbox.refusals import raise_if_refused, refuse_other_writes
from hpo_batch.sandbox.state import (
    Current,
    Sandbox,
    current,
    is_called_by_user,
    is_called_through,
    is_library_at_work,
    within,
)
from hpo_batch.sandbox.trackers import describe_runs, mute_trackers

_SECONDS_FOR_BACKGROUND_WORK = 2


def new_scratch_path() -> str:
    return os.path.join(tempfile.gettempdir(), f"hpo-batch-{uuid.uuid4().hex[:12]}")


def remove_scratch(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


def prepare_for_workers() -> None:
    """In the fork server: what is slow only the first time need not be slow in each worker."""
    cache_folders()
    _interceptions.acquire()
    _interceptions.release()


def sandbox_this_process(scratch: str, trackers: dict[str, Any]) -> None:
    caches = cache_folders()
    sandbox = Sandbox(Overlay(scratch, caches), trackers)
    with suppress(OSError):  # with a full disk, a workload that writes nothing can still be probed
        os.mkdir(scratch, 0o700)
    unconfined = landlock.UnconfinedThread()
    if landlock.confine([scratch, *caches, "/dev", "/proc"]):
        sandbox.unconfined = unconfined
    Current.sandbox = sandbox
    with within(None):
        _interceptions.acquire()


@contextmanager
def sandboxed_thread(shared: list[Any]) -> Iterator[None]:
    """Sandbox this thread and those that it starts. The process's other threads write as before.

    Args:
        shared: The caller's objects that the user's code is known to reach.
    """
    sandbox = Sandbox(Overlay(new_scratch_path(), cache_folders()), describe_runs())
    with ExitStack() as stack:
        stack.callback(remove_scratch, sandbox.overlay.scratch)
        _interceptions.acquire()
        stack.callback(_interceptions.release)
        divert_open_files(shared, stack)
        stack.callback(setattr, sandbox, "is_closed", True)
        stack.callback(_undo, sandbox)
        with within(sandbox), reporting_refusals(), _finishing(sandbox):
            yield


@contextmanager
def reporting_refusals() -> Iterator[None]:
    """A refusal ends the call, also if the user's code or a trace has caught it."""
    sandbox = current.sandbox
    assert sandbox is not None
    try:
        yield
    except Exception as error:
        raise_if_refused(error)
        raise
    else:
        if sandbox.refusals:
            raise WorkloadError(sandbox.refusals[0])
    finally:
        sandbox.refusals.clear()


@contextmanager
def from_the_real_files() -> Iterator[None]:
    """Around the unpickling of a workload: its steps do not see what earlier ones wrote."""
    if sandbox := current.sandbox:
        _undo(sandbox)
    yield
    if sandbox:  # the caller has imported those modules too, so what they write on import really exists
        sandbox.writing_imports.clear()


def _undo(sandbox: Sandbox) -> None:
    with within(None):
        sandbox.cleanup.close()
    sandbox.overlay.forget_changes()
    # Such a module has made its folder or opened its log in the overlay, so it must be imported again.
    while sandbox.writing_imports:
        name = sandbox.writing_imports.pop()
        package, _, child = name.rpartition(".")
        if (module := sys.modules.pop(name, None)) and getattr(
            sys.modules.get(package), child, None
        ) is module:
            delattr(sys.modules[package], child)


@contextmanager
def _finishing(sandbox: Sandbox) -> Iterator[None]:
    """Let the background saves and the finalizers of the workload's copy run while they are redirected."""
    was_enabled, collections = gc.isenabled(), _collections()
    gc.disable()  # so that all of the copy is in the youngest generation, which is quick to collect
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        try:
            deadline = time.monotonic() + _SECONDS_FOR_BACKGROUND_WORK
            for work in sandbox.background:
                seconds = max(deadline - time.monotonic(), 0)
                work.join(seconds) if isinstance(work, threading.Thread) else wait([work], seconds)
            sandbox.background.clear()
            gc.collect(0 if _collections() == collections else 2)
        finally:
            if was_enabled:
                gc.enable()


def _collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


class _Interceptions:
    """The patches of Python's and libraries' functions. They last while any thread is in a sandbox."""

    def __init__(self) -> None:
        self._lock, self._holders, self._stack = threading.RLock(), 0, ExitStack()

    def acquire(self) -> None:
        with self._lock:
            if not self._holders:
                with ExitStack() as stack:
                    redirect_python_files(stack)
                    redirect_libraries(stack)
                    redirect_logging(stack)
                    refuse_other_writes(stack)
                    mute_trackers(stack)
                    stack.enter_context(intercepted(threading.Thread.start, _start_thread))
                    stack.enter_context(intercepted(ThreadPoolExecutor.submit, _submit))
                    stack.enter_context(intercepted(atexit.register, _at_exit))
                    stack.enter_context(intercepted_attribute(weakref.finalize, "__init__", _finalize))
                    self._stack = stack.pop_all()
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._stack.close()


_interceptions = _Interceptions()


def _start_thread(start: Function, thread: threading.Thread, /) -> None:
    """A thread is in the sandbox of the one that starts it, unless a library keeps it for good."""
    sandbox, run = current.sandbox, thread.run
    if sandbox is Current.sandbox or (
        sandbox and (is_library_at_work() or is_called_through("tqdm._monitor"))
    ):
        start(thread)
        return

    def run_in_sandbox() -> None:
        try:
            with within(sandbox):
                run()
        finally:
            del vars(thread)["run"]
            _interceptions.release()

    vars(thread)["run"] = run_in_sandbox
    _interceptions.acquire()
    try:
        start(thread)
    except RuntimeError:
        _interceptions.release()
        raise
    if sandbox and not thread.daemon:
        sandbox.background.append(thread)


def _submit(
    submit: Function, pool: ThreadPoolExecutor, function: Function, /, *args: Any, **named: Any
) -> Any:
    """A pool may serve both the probe and the real training, so each task takes its sandbox along."""
    if (sandbox := current.sandbox) is Current.sandbox:
        return submit(pool, function, *args, **named)

    def run_in_sandbox() -> Any:
        with within(sandbox):
            return function(*args, **named)

    with within(Current.sandbox):
        future: Future[Any] = submit(pool, run_in_sandbox)
    if sandbox:
        _interceptions.acquire()
        future.add_done_callback(lambda _: _interceptions.release())
        sandbox.background.append(future)
    return future


def _at_exit(register: Function, function: Function, /, *args: Any, **named: Any) -> Any:
    """The probe's copy of the model must not be saved when the user's program ends."""
    if current.sandbox and is_called_by_user() and not is_called_through("weakref"):
        current.sandbox.note_import()
        return function
    return register(function, *args, **named)


def _finalize(initialize: Function, finalizer: Any, /, *args: Any, **named: Any) -> None:
    initialize(finalizer, *args, **named)
    if current.sandbox and not current.sandbox.is_worker and is_called_by_user():
        current.sandbox.cleanup.callback(finalizer.detach)
