"""Call a function on a payload, away from the user's own objects."""

import pickle
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeVar

import torch

from hpo_batch.device import context
from hpo_batch.errors import WorkerLost
from hpo_batch.rng import preserve_rng_state
from hpo_batch.sandbox.lifecycle import sandboxed_thread
from hpo_batch.user_code import home_of, is_users
from hpo_batch.worker.child import ForkedTooLate, Program
from hpo_batch.worker.launch import Process, import_ahead, launch, not_started, stop_forking, tail_of
from hpo_batch.worker.payload import Payload
from hpo_batch.worker.pickler import CachedFunction
from hpo_batch.worker.scratch import scratch_log

Result = TypeVar("Result")

# The profiler, the allocator's cap and the generators belong to the whole process.
_inline = threading.RLock()


class TimedOut(WorkerLost):
    """The worker gave no reply in time, and was killed."""


class InlineRunner:
    """Runs calls in this process, on a copy of the workload."""

    is_started = True

    def __init__(self, payload: Payload) -> None:
        self._payload = payload
        # The copy shares the user's classes and modules, whose caches would keep our fake tensors.
        shared = list((payload.shared or {}).values())
        owners = [*shared, *(home_of(item) for item in shared if isinstance(item, type))]
        members = [value for owner in filter(_is_users_code, owners) for value in list(vars(owner).values())]
        self._shared = [*shared, *members]
        self._caches = [item for item in self._shared if isinstance(item, CachedFunction)]

    def call(self, function: Callable[..., Result], **arguments: Any) -> Result:
        with (
            _inline,
            sandboxed_thread(self._shared),
            preserve_rng_state(),
            torch.inference_mode(False),
            torch.enable_grad(),
            ExitStack() as stack,
        ):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            stack.callback(_clear_if_filled, {cache: cache.cache_info().misses for cache in self._caches})
            return function(self._payload, **arguments)

    def close(self) -> None:
        """There is no process to end."""


class ProcessRunner:
    """Runs calls in a worker, which starts with the first call, and lasts until `close`."""

    def __init__(self, payload: Payload, timeout_s: float) -> None:
        self._payload, self._timeout_s = payload, timeout_s
        self._process: Process | None = None
        self._files = ExitStack()

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def call(self, function: Callable[..., Result], **arguments: Any) -> Result:
        try:
            reply, imported, contexts = self._exchange((function, arguments))
        except BaseException:
            self.close()
            raise
        import_ahead(imported)
        context.adopt(contexts)
        if isinstance(reply, ForkedTooLate):
            self.close()
            if stop_forking():
                return self.call(function, **arguments)
            raise WorkerLost("CUDA cannot be started in a worker process. Is the driver in order?")
        if isinstance(reply, BaseException):
            raise reply
        return reply  # type: ignore[no-any-return]

    def close(self) -> None:
        process, self._process = self._process, None
        with self._files:
            if process:
                process.finish()

    def _exchange(self, request: object) -> Any:
        messages = [request]
        if self._process is None:
            try:
                self._log = self._files.enter_context(scratch_log())
                self._process = launch(self._payload.frameworks, self._log)
            except OSError as error:
                raise not_started(error) from error
            messages.insert(0, (Program.capture(), self._payload))
        process, expired = self._process, threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(min(self._timeout_s, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        timer.start()
        try:
            for message in messages:
                pickle.dump(message, process.requests, protocol=5)
            process.requests.flush()
            return pickle.load(process.replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process = None
            code = process.finish()
        finally:
            timer.cancel()
        if expired.is_set():
            raise TimedOut(
                f"The step did not finish within the timeout of {self._timeout_s:g} s. "
                "If it is slow and not hung, raise hb.Prober(timeout=...)."
            )
        raise WorkerLost(f"The worker {ending_of(code)} and left no result.\n{tail_of(self._log)}".strip())


def _is_users_code(item: object) -> bool:
    home = home_of(item) if isinstance(item, type | ModuleType) else None
    return home is not None and (home.__name__ == "__main__" or is_users(home))


def _clear_if_filled(misses: dict[Any, int]) -> None:
    for cached, before in misses.items():
        if cached.cache_info().misses != before:
            cached.cache_clear()


def ending_of(code: int | None) -> str:
    if code is None:
        return "was lost with its fork server"
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name == "SIGKILL":
        return "was killed by SIGKILL, as happens when the host runs out of memory,"
    return f"was killed by {name}"
