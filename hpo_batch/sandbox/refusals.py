"""What is not redirected is refused: by an audit hook in Python, and by Landlock in native code."""

import multiprocessing.process
import os
import re
import shlex
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from hpo_batch.errors import Error, WorkloadError
from hpo_batch.sandbox.intercept import intercepted_attribute
from hpo_batch.sandbox.python_files import WRITING_FLAGS, Function
from hpo_batch.sandbox.state import (
    MOVE_IT,
    Sandbox,
    current,
    is_called_through,
    is_importing,
    is_library_at_work,
    when_sandboxed,
    within,
)

# These modules run a program only to ask it something, or to keep track of shared memory.
_ASKERS = ("ctypes.util", "platform", "uuid", "torch.utils.collect_env", "matplotlib.font_manager")
_DENIED = re.compile(r"permission denied|os error 13\b|errno = 13\b", re.IGNORECASE)
_PATH = re.compile(r"""'([^']+)'|"([^"]+)"|(\S*/\S+)""")
_MISSING = re.compile(r"no such file or directory|does not exist", re.IGNORECASE)


def refuse_other_writes(stack: ExitStack) -> None:
    _add_audit_hook()
    stack.enter_context(intercepted_attribute(subprocess.Popen, "__init__", when_sandboxed(_start_program)))
    stack.enter_context(
        intercepted_attribute(multiprocessing.process.BaseProcess, "start", when_sandboxed(_start_process))
    )


def raise_if_refused(error: BaseException) -> None:
    """Raise a refusal in place of the error, if that is how native code reports a write that we stopped."""
    if (sandbox := current.sandbox) is None:
        return
    if sandbox.refusals:
        raise WorkloadError(sandbox.refusals[0]) from None
    if isinstance(error, Error) or not isinstance(error, Exception):
        return
    if getattr(error, "filename", None) and isinstance(error, FileNotFoundError):  # one of Python's own
        return
    text = str(error)
    is_denied = sandbox.unconfined is not None and _DENIED.search(text)
    if is_denied or (_MISSING.search(text) and _names_private_path(sandbox, text)):
        where = "".join(traceback.format_exception(error))
        sandbox.refuse(f"reach one of your files from native code, which failed with: {text}", where=where)


@contextmanager
def raising_refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_refused(error)
        raise


def _names_private_path(sandbox: Sandbox, text: str) -> bool:
    """Native code does not see the files and folders that only the overlay has."""
    paths = ["".join(groups) for groups in _PATH.findall(text)]
    with within(None), suppress(OSError):
        places = [
            sandbox.overlay.find(each) for path in paths for each in (path, os.path.dirname(path)) if each
        ]
        return any(os.path.exists(place.actual) and not os.path.exists(place.name) for place in places)
    return False


@cache
def _add_audit_hook() -> None:
    """An audit hook cannot be removed, so this one does nothing outside a sandbox."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDITED and (sandbox := current.sandbox) is not None:
            with within(None):
                _AUDITED[event](sandbox, *arguments)

    sys.addaudithook(hook)


def _check_open(sandbox: Sandbox, path: Any, mode: object, flags: int) -> None:
    if flags & WRITING_FLAGS and not isinstance(path, int):
        _check_path(sandbox, path)


def _check_database(sandbox: Sandbox, path: Any) -> None:
    if os.fsdecode(path) not in ("", ":memory:"):
        _check_path(sandbox, path)


def _check_socket(sandbox: Sandbox, socket: object, address: object) -> None:
    if isinstance(address, str) and address[:1] not in ("", "\0"):
        _check_path(sandbox, address)


def _check_path(sandbox: Sandbox, path: Any) -> None:
    place = sandbox.overlay.find(path)
    if place.name != place.actual or not sandbox.overlay.is_real(place):
        sandbox.refuse(f"write to {place.name}")


def _check_program(sandbox: Sandbox, command: Any) -> None:
    # A module may ask for the commit when it is imported. Landlock keeps that harmless.
    if is_library_at_work() or is_called_through(*_ASKERS) or (sandbox.unconfined and is_importing()):
        return
    is_line = isinstance(command, str | bytes | os.PathLike)
    line = os.fsdecode(command) if is_line else shlex.join(map(os.fsdecode, command))
    sandbox.refuse(f"run `{line}`, which could write to any file", MOVE_IT)


def _start_program(
    sandbox: Sandbox, original: Function, process: Any, /, args: Any, *more: Any, **named: Any
) -> None:
    _check_program(sandbox, args)
    if sandbox.unconfined:  # a compiler needs temporary files
        environment = os.environ if named.get("env") is None else named["env"]
        named["env"] = {**environment, "TMPDIR": sandbox.overlay.temporary_folder()}
    original(process, args, *more, **named)


def _start_process(sandbox: Sandbox, original: Function, process: Any, /) -> None:
    """A forked process stays in the sandbox. One that starts afresh does not, so only a loader's may."""
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method(allow_none=True)
    is_forked = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    if not (is_forked or is_called_through("torch.utils.data.dataloader")):
        _check_program(sandbox, f"multiprocessing's {process.name}")
    with within(sandbox):
        original(process)


_AUDITED: dict[str, Callable[..., None]] = {
    "open": _check_open,
    "sqlite3.connect": _check_database,
    "socket.bind": _check_socket,
    "os.system": _check_program,
    "os.startfile": lambda sandbox, path, *_: _check_program(sandbox, path),
    "os.spawn": lambda sandbox, mode, path, args, env: _check_program(sandbox, args),
    "os.exec": lambda sandbox, path, args, env: _check_program(sandbox, args),
    "os.posix_spawn": lambda sandbox, path, args, env: _check_program(sandbox, args),
}
