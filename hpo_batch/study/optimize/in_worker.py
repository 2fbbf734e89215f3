"""What runs in a worker process, and in the template process from which workers are forked."""

import atexit
import enum
import gc
import importlib
import logging
import os
import pickle
import random
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from optuna import Trial
from optuna.trial import TrialState

from hpo_batch._torch.compat import adopt_allocator_settings
from hpo_batch._torch.cuda import was_started_before_the_fork
from hpo_batch.device.failures import classify
from hpo_batch.errors import tolerating
from hpo_batch.records import Failure
from hpo_batch.scheduler import ledger, pool, pool_trial
from hpo_batch.scheduler.pool import PoolTrial, StartAgain, Status
from hpo_batch.store.failsafe import send_at_exit
from hpo_batch.study import trial_end
from hpo_batch.study.guard import guard
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.optimize import parcel
from hpo_batch.study.optimize.channel import Raised, Twins, caller
from hpo_batch.study.optimize.remote import RemoteStudy
from hpo_batch.worker import forkserver, launch
from hpo_batch.worker.child import Program

_loaded: tuple[RemoteStudy, Callable[..., Any], Twins] | None = None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all workers of one call have in common.

    Attributes:
        path: The file that holds the objective.
        log_levels: Those of the caller's loggers, by name.
    """

    pool_id: str
    path: str
    program: Program
    allocator: str
    log_levels: dict[str, int]
    retries: int
    seed: int


@dataclass(frozen=True, kw_only=True)
class Job:
    """A trial to run. `gpus` has its preferred GPU first."""

    trial_id: int
    gpus: Sequence[int]
    threads: int
    early_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How an objective ended, and in what state it left the process."""

    value: object = None
    raised: Raised | None = None
    must_start_again: bool = False
    is_broken: bool = False
    contexts: frozenset[int] = frozenset()  # the GPUs on which it has one


class CudaStarted(enum.Enum):
    """Where an import or the objective's data has started CUDA, whose forks then cannot use it."""

    IN_THE_FORK_SERVER = enum.auto()
    IN_THE_TEMPLATE = enum.auto()


def serve_as_template(setup: Setup, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Load the objective once, and fork each worker from here, so that all share its data and imports."""
    _take_descriptors(requests, replies)
    if was_started_before_the_fork():
        _reply(replies, CudaStarted.IN_THE_FORK_SERVER)
        return
    # A fork hangs after a parallel kernel, and cannot use CUDA after the driver was asked for its GPUs.
    _load(setup, replies, threads=1, environ={"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    gc.freeze()  # a collection in a worker would copy every page
    parent = os.getpid()
    # The fork server kills this process when the caller dies. Its child then has time to end the workers.
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    os.setsid()
    _reply(replies, CudaStarted.IN_THE_TEMPLATE if was_started_before_the_fork() else None)
    forkserver.main(os.dup(requests.fileno()), parent)


def serve_as_worker(setup: Setup, is_forked: bool, requests: IO[bytes], replies: IO[bytes]) -> None:
    control = _take_descriptors(requests, replies) if is_forked else None
    if not _loaded:
        _load(setup, replies, threads=setup.program.flags["threads"], environ={})
    assert _loaded
    study, objective, twins = _loaded
    _reply(replies, None)
    if control is not None:
        launch.borrow_fork_server(control)
        atexit._clear()  # what the template has made is not this process's to remove
        os.register_at_fork(after_in_child=lambda: _hang_up(requests))
    # If the host runs out of memory, the kernel should take a worker and not the study.
    with tolerating(OSError, doing="setting the OOM score"):
        Path("/proc/self/oom_score_adj").write_text("900")
    caller.connect(requests, replies, twins)
    _forward_warnings_and_logs(setup.log_levels)
    guarded, is_new = guard(objective, retries=setup.retries), True
    while job := caller.ask("next"):
        _run(setup, job, study, guarded, is_new)
        is_new = False
    vars(threading)["_shutdown"]()  # as at any exit: a thread may still be writing a checkpoint
    atexit._run_exitfuncs()
    send_at_exit()
    ledger.leave()
    _flush()
    os._exit(0)


def _run(setup: Setup, job: Job, study: RemoteStudy, objective: Callable[..., Any], is_new: bool) -> None:
    trial, kind = study.start(job.trial_id), None
    _seed(setup.seed, trial.number)
    torch.set_num_threads(threads := job.threads)

    def tell(status: Status) -> None:
        nonlocal threads
        if (share := caller.ask("status", status)) != threads:
            torch.set_num_threads(threads := share)

    this = PoolTrial(
        status=Status(early_bytes=job.early_bytes),
        tell=tell,
        has_reported=lambda: bool(RunningTrial.of_live(trial).frozen.intermediate_values),
        kept={} if is_new else pool.tensors_on_gpus(),
    )
    try:
        with pool_trial.running(this, setup.pool_id, job.gpus):
            ending: dict[str, Any] = {"value": _plain(objective(trial))}
    except StartAgain:
        ending = {"must_start_again": True}
    except (Exception, KeyboardInterrupt) as error:
        ending, kind = {"raised": Raised.of(error, caller.twins)}, type(error)
        ending["is_broken"] = classify(error) is Failure.STICKY and torch.cuda.is_initialized()
    except SystemExit as error:
        ending = {"raised": Raised.of(error, caller.twins), "is_broken": True}
    if kind and torch.cuda.is_initialized():
        gc.collect()  # the traceback's frames held the model
    ending["is_broken"] = ending.get("is_broken") or _has_lost_its_context()
    _flush()
    outcome = Outcome(contexts=frozenset(pool.tensors_on_gpus()), **ending)
    if state := caller.ask("outcome", outcome):
        _end(study, trial, state, kind)


def _end(study: RemoteStudy, trial: Trial, state: TrialState, kind: type[BaseException] | None) -> None:
    """Do what is done when a study is told in this process. The trial's log reads the error's class."""
    key = RunningTrial.of_live(trial).key
    if kind is None:
        trial_end.end(*key, state)
    else:
        try:
            raise kind.__new__(kind)
        except BaseException:
            trial_end.end(*key, state)
    study.sampler.after_trial(study, RunningTrial.of_live(trial).frozen, state, None)


def _has_lost_its_context() -> bool:
    """After a device-side assert, every CUDA call of the process fails."""
    try:
        for index in pool.tensors_on_gpus():
            torch.cuda.synchronize(index)
    except RuntimeError:
        return True
    return False


def _plain(value: Any) -> object:
    """Numbers in place of tensors. Optuna says what is wrong with any other value."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(each) for each in value]
    try:
        return None if value is None else float(value.detach() if torch.is_tensor(value) else value)
    except (TypeError, ValueError, RuntimeError):
        return [repr(value)]  # Optuna would take a bare string for a sequence of characters


def _seed(seed: int, trial_number: int) -> None:
    """Forked workers would all draw the same numbers. So a trial's do not depend on which worker runs it."""
    seed = int(np.random.SeedSequence([seed, trial_number]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _load(setup: Setup, replies: IO[bytes], threads: int, environ: dict[str, str]) -> None:
    global _loaded
    try:
        setup.program.adopt()
        torch.set_num_threads(threads)
        importlib.invalidate_caches()
        launch.stop_starting_early()
        if setup.allocator:
            adopt_allocator_settings(setup.allocator)
        added = {name: value for name, value in environ.items() if name not in os.environ}
        os.environ.update(added)
        _loaded = parcel.read(setup.path)
        for name in added:
            os.environ.pop(name, None)
    except BaseException:
        _reply(replies, traceback.format_exc())
        os._exit(1)
    _flush()


def _take_descriptors(requests: IO[bytes], replies: IO[bytes]) -> int:
    """Standard output, and the socket of the caller's fork server, which is returned."""
    _reply(replies, None)
    with socket.socket(fileno=os.dup(requests.fileno())) as channel:
        output, control = socket.recv_fds(channel, 1, 2)[1]
    os.dup2(output, 1)
    os.close(output)
    os.set_inheritable(control, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return control


def _hang_up(channel: IO[bytes]) -> None:
    """In a fork of a worker, which must not keep the caller from noticing that worker's death."""
    with open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), channel.fileno(), inheritable=False)


def _reply(replies: IO[bytes], trouble: str | CudaStarted | None) -> None:
    pickle.dump(trouble, replies)
    replies.flush()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # the objective has closed or replaced it
            stream.flush()


class _ToCaller(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        if caller.is_reachable():
            caller.call(_handle, record)
        elif logging.lastResort and record.levelno >= logging.WARNING:
            logging.lastResort.handle(record)


def _handle(record: logging.LogRecord) -> None:
    logging.getLogger(record.name).handle(record)


def _forward_warnings_and_logs(log_levels: dict[str, int]) -> None:
    """The caller's filters and handlers decide, as they would for a trial in its own process."""
    for name, level in log_levels.items():
        each = logging.getLogger(name)
        each.handlers, each.propagate = [], True
        each.setLevel(level)
    logging.getLogger().addHandler(_ToCaller(None))  # type: ignore[arg-type]
    show = warnings.showwarning

    def forward(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if caller.is_reachable():
            caller.call(_warn, str(message), category, filename, lineno)
        else:
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = forward  # type: ignore[assignment]


_shown_warnings: dict[Any, Any] = {}


def _warn(message: str, category: type[Warning], filename: str, lineno: int) -> None:
    names = (name for name, module in list(sys.modules.items()) if _file_of(module) == filename)
    warning: Any = category.__new__(category, message)  # its constructor may take other arguments
    warnings.warn_explicit(warning, category, filename, lineno, next(names, "__main__"), _shown_warnings)


def _file_of(module: object) -> object:
    return getattr(module, "__dict__", {}).get("__file__")
