"""Which sandbox the present thread is in, whose code is running, and how to step outside."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn, TypeVar

from hpo_batch.errors import WorkloadError
from hpo_batch.sandbox.intercept import Wrapper
from hpo_batch.sandbox.landlock import UnconfinedThread
from hpo_batch.sandbox.overlay import Overlay

Result = TypeVar("Result")

MOVE_IT = "Move this out of the code that the check runs."
_OPEN_IT = "Pass a file that open() has opened, or move this out of the code that the check runs."

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Compilers start processes and threads of their own, which write only to caches and temporary files.
_COMPILERS = tuple(
    os.sep + path.replace("/", os.sep)
    for path in (
        *("torch/_inductor/", "torch/_dynamo/", "torch/_functorch/", "torch/utils/cpp_extension.py"),
        *("triton/", "numba/", "cupy/", "flashinfer/", "deepspeed/ops/op_builder/"),
    )
)


@dataclass(eq=False)
class Sandbox:
    """What a probe's user code has done to files.

    Attributes:
        trackers: What the caller's experiment trackers say of their runs.
        refusals: Why the call must fail, whatever the user's code did with the exception.
        writing_imports: The user's modules that changed files while they were imported.
        unconfined: Under Landlock: a thread that was started before it, and so may write anywhere.
        background: The threads and tasks that the user's code has started.
        cleanup: Undoes what would outlast the changes to files.
    """

    overlay: Overlay
    trackers: dict[str, Any]
    refusals: list[str] = field(default_factory=list)
    writing_imports: set[str] = field(default_factory=set)
    unconfined: UnconfinedThread | None = None
    background: list[threading.Thread | Future[Any]] = field(default_factory=list)
    cleanup: ExitStack = field(default_factory=ExitStack)
    is_closed: bool = False

    @property
    def is_worker(self) -> bool:
        return Current.sandbox is self

    def refuse(self, what: str, fix: str = _OPEN_IT, where: str = "") -> NoReturn:
        frames = [(frame, frame.f_lineno) for frame in _frames() if _is_users(frame)]
        where = where or "".join(traceback.StackSummary.extract(frames[:1]).format())
        self.refusals.append(
            f"The workload tried to {what}. A check must not change your files, and it cannot send this to a "
            f"private copy. {fix}\n{where}".strip()
        )
        raise WorkloadError(self.refusals[-1])

    def before_change(self, path: Any) -> None:
        if self.is_closed:
            self.refuse(f"write to {path} from a thread that has outlived the check", "Join the thread.")
        if "__pycache__" not in str(path):
            self.note_import()

    def note_import(self) -> None:
        """If a module of the user's is being imported, that has had an effect which will be undone."""
        self.writing_imports.update(
            f.f_globals["__name__"] for f in _frames() if _is_import(f) and _is_users(f)
        )


class Current(threading.local):
    """In a worker the class's own attribute is set, so that every thread starts in the sandbox."""

    sandbox: Sandbox | None = None


current = Current()


@contextmanager
def within(sandbox: Sandbox | None) -> Iterator[None]:
    before, current.sandbox = current.sandbox, sandbox
    try:
        yield
    finally:
        current.sandbox = before


def when_sandboxed(handler: Callable[..., Any]) -> Wrapper:
    """A wrapper that calls `handler(sandbox, original, ...)`, with the sandbox lifted.

    Threads that are in no sandbox get the original.
    """

    def wrapper(original: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        if (sandbox := current.sandbox) is None:
            return original(*args, **named)
        current.sandbox = None
        try:
            return handler(sandbox, original, *args, **named)
        finally:
            current.sandbox = sandbox

    return wrapper


def outside_sandbox(function: Callable[..., Result], /, *args: Any, **named: Any) -> Result:
    """Call code that fills a cache of its own, as it would in training."""
    return when_sandboxed(unconfined)(function, *args, **named)  # type: ignore[no-any-return]


def unconfined(sandbox: Sandbox, function: Callable[..., Result], /, *args: Any, **named: Any) -> Result:
    """Run a function outside the sandbox: in this thread if it can, since some settings are per thread."""

    def call() -> Result:
        with within(None):
            return function(*args, **named)

    try:
        return call()
    except Exception:
        if sandbox.unconfined is None or not sandbox.unconfined.is_alive:
            raise
        return sandbox.unconfined.call(call)
    finally:
        sandbox.overlay.show_new_real_folders()


def is_called_by_user() -> bool:
    return (caller := _caller()) is not None and _is_users(caller)


def is_library_at_work() -> bool:
    """Whether the call comes from a compiler, or from a library that is being imported."""
    if (caller := _caller()) and any(path in caller.f_code.co_filename for path in _COMPILERS):
        return not _is_users(caller)
    nearest = next((frame for frame in _frames() if _is_users(frame) or _is_import(frame)), None)
    return nearest is not None and not _is_users(nearest)


def is_importing() -> bool:
    return any(map(_is_import, _frames()))


def is_called_through(*modules: str) -> bool:
    """Whether one of these modules' functions lies between here and the user's code."""
    for frame in _frames():
        if _is_users(frame):
            break
        if frame.f_globals.get("__name__") in modules:
            return True
    return False


def _frames() -> Iterator[FrameType]:
    """The stack from the inside out, without our own frames."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_OUR_FOLDER):
            yield frame
        frame = frame.f_back


def _caller() -> FrameType | None:
    return next((frame for frame in _frames() if _is_installed(frame) or _is_users(frame)), None)


def _is_installed(frame: FrameType) -> bool:
    return "site-packages" in frame.f_code.co_filename or "dist-packages" in frame.f_code.co_filename


def _is_users(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "triton"):  # from a checkout
        return False
    return not (_is_installed(frame) or frame.f_code.co_filename.startswith((_STANDARD_LIBRARY, "<frozen")))


def _is_import(frame: FrameType) -> bool:
    """Whether it is the body of a module that is imported within the sandbox, and not around it."""
    if frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__", "__main__") == "__main__":
        return False
    outer = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return any(file.startswith(_OUR_FOLDER) for file in outer)
