"""`hb.optimize`: a study's trials in worker processes, as many at once as their memory allows."""

import logging
import os
import signal
import sys
import threading
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import torch
from optuna import Study, Trial
from optuna.trial import FrozenTrial, TrialState

from hpo_batch._torch.compat import allocator_settings
from hpo_batch.errors import UsageError
from hpo_batch.study import internals
from hpo_batch.study.guard import guard
from hpo_batch.study.optimize import display, parcel, remote
from hpo_batch.study.optimize.in_worker import Setup
from hpo_batch.study.optimize.machine import Machine
from hpo_batch.study.optimize.processes import Processes
from hpo_batch.study.optimize.run import Run
from hpo_batch.units import positive_int
from hpo_batch.worker import launch
from hpo_batch.worker.child import Program
from hpo_batch.worker.scratch import scratch_file

Callback = Callable[[Study, FrozenTrial], None]


def optimize(
    study: Study,
    objective: Callable[[Trial], float | Sequence[float]],
    n_trials: int | None = None,
    *,
    workers: int | Literal["auto"] = "auto",
    timeout: float | None = None,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callback] | Callback | None = None,
    retries: int = 2,
) -> None:
    """Like ``study.optimize``, with as many trials at once as fit in the memory of the visible GPUs.

    The objective runs under :func:`guard` in worker processes, which get copies of what it refers to. A check
    with no device of its own chooses a GPU for the trial. Until a trial has checked, each has a GPU to
    itself. The storage, sampler, pruner and callbacks stay in this process.

    A worker that dies fails its own trial, and is replaced. After an error that is not in ``catch``, the
    running trials finish and the error is raised. Ctrl-C and SIGTERM fail the running trials at once.

    Args:
        n_trials: How many trials to run, over all workers. Without it or ``timeout``, until it is stopped.
        workers: The most trials at once. ``"auto"`` is as many as the cores and the host's memory can feed.
        timeout: No trial starts after so many seconds.
        catch: The errors that fail a trial and do not end the study.
        callbacks: Each is called with the study and the trial, after each trial.
        retries: How often a point that ran out of memory is queued again.
    """
    if n_trials is not None and (isinstance(n_trials, bool) or n_trials != 0):
        n_trials = positive_int(n_trials, "n_trials")
    run_trials(
        study,
        objective,
        n_trials,
        lambda started: n_trials is None or started < n_trials,
        workers=workers,
        timeout=timeout,
        catch=_as_tuple(catch),
        callbacks=_as_tuple(callbacks or ()),
        retries=retries,
    )


def run_trials(
    study: Study,
    objective: Callable[[Trial], Any],
    n_trials: int | None,
    wants_a_trial: Callable[[int], bool],
    *,
    workers: int | str = "auto",
    timeout: float | None = None,
    catch: tuple[type[Exception], ...] = (),
    callbacks: Sequence[Callback] = (),
    retries: int = 2,
    on_start: Callable[[Trial], None] = lambda trial: None,
    on_interrupt: Callable[[Trial], None] = lambda trial: None,
) -> None:
    """:func:`optimize` for a study that others may be running too. `n_trials` is the most that it expects."""
    _check_arguments(study, objective, timeout, catch, callbacks)
    guard(objective, retries=retries)  # for its errors
    count = None if workers == "auto" else positive_int(workers, 'workers, unless it is "auto",')
    remote.begin(study)
    if not wants_a_trial(0):
        return
    launch.warm_up()
    if study.get_trials(deepcopy=False, states=(TrialState.WAITING,)):
        internals.start_each_trial_once(study)
    with _ending_in_order_at_sigterm(), scratch_file() as (file, path):
        twins, frameworks, gpus = parcel.write(file, study, objective)
        machine = Machine.find(count, n_trials, gpus)
        with closing(Processes(_setup(path, machine, retries), frameworks)) as processes:
            processes.load()
            run = Run(
                study=study,
                machine=machine,
                processes=processes,
                twins=twins,
                wants_a_trial=wants_a_trial,
                on_start=on_start,
                on_interrupt=on_interrupt,
                catch=catch,
                callbacks=callbacks,
                timeout_s=timeout,
            )
            with display.showing(run, n_trials) as tick:
                run.until_done(tick)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _check_arguments(
    study: object, objective: object, timeout: object, catch: Sequence[object], callbacks: Sequence[object]
) -> None:
    if not isinstance(study, Study):
        raise UsageError(f"optimize takes an Optuna study first, not a {type(study).__name__}.")
    if not callable(objective):
        raise UsageError(f"objective must be a function of a trial, not a {type(objective).__name__}.")
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, Real)):
        raise UsageError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in catch):
        raise UsageError(f"catch must list classes of exceptions, such as (ValueError,), not {catch!r}.")
    if not all(map(callable, callbacks)):
        raise UsageError(f"callbacks must list functions of a study and a trial, not {callbacks!r}.")


def _setup(path: str, machine: Machine, retries: int) -> Setup:
    program, threads = Program.capture(), str(machine.threads_for(machine.workers))
    environ = {"OMP_NUM_THREADS": threads, **program.environ}
    environ["HPO_BATCH_DEVICE"] = environ.get("HPO_BATCH_DEVICE") or "auto"
    allocator = (allocator_settings() or "expandable_segments:True") if machine.gpus else ""
    loggers = dict(logging.root.manager.loggerDict)
    levels = {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)}
    return Setup(
        pool_id=uuid.uuid4().hex,
        path=path,
        program=replace(program, environ=environ, runs={}),
        allocator=allocator,
        log_levels=levels | {"": logging.root.level},
        retries=retries,
        seed=zlib.crc32(torch.get_rng_state().numpy().tobytes()),
    )


class _Terminated(BaseException):
    pass


@contextmanager
def _ending_in_order_at_sigterm() -> Iterator[None]:
    """The process still dies of the signal, once its trials are marked. A handler of the user's is kept."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    signal.signal(signal.SIGTERM, terminate)
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except _Terminated:
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # a container's first process ignores the signal
