"""Keeps a study going when training runs out of memory after all, or the GPU is busy."""

import functools
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar, cast

from optuna import Trial, TrialPruned
from optuna.trial import BaseTrial, FixedTrial

from hpo_batch.device.failures import classify, drop_frames, is_out_of_memory, refused_bytes
from hpo_batch.device.peaks import reset_peaks
from hpo_batch.errors import DeviceBusy, Error, UsageError, warn
from hpo_batch.memory.excess import Overrun
from hpo_batch.memory.safe_sizes import first_unsafe_after_late_oom
from hpo_batch.probe.prober import Prober
from hpo_batch.records import Failure
from hpo_batch.study import history, internals, overruns, retry, trial_log
from hpo_batch.study.attrs import OUTCOME, TrialReport
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.leaks import LeakWatch
from hpo_batch.study.ranks import LateOom, RankFailed, Ranks, is_a_rank
from hpo_batch.study.sampler import consult_sampler
from hpo_batch.study.trial_probe import Admissions, admissions

Objective = TypeVar("Objective", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Oom:
    """An error without its traceback, which holds the trial's tensors."""

    cause: str
    is_host: bool
    refused_bytes: int


@dataclass(frozen=True)
class _Cause:
    """Why a trial ran out of memory, whether the model is at fault, and whether a retry can help."""

    explanation: str
    is_fact: bool = False
    may_retry: bool = False
    size_to_lower: int = 0  # that failed, where only the study's allowance can make a retry smaller
    overrun: Overrun | None = None  # for the rank that has the study


def guard(objective: Objective, *, retries: int = 2) -> Objective:
    """Wrap an objective so that trouble with memory costs neither the study nor the point.

    An out-of-memory error frees the memory, prunes the trial, and queues its point again if its batch or
    micro-batch may be smaller. On a GPU, the trial's real peak is recorded as ``hpo_batch:peak_bytes``, and
    the study's later trials allow for what its workloads do not describe. After ``DeviceBusy`` the trial
    fails, which teaches the sampler nothing, and is queued once more. Every other error passes through.

    The function may call ``study.tell`` itself. torch's peak memory counters are reset when a trial starts.

    Ranks that check together each need the guard, and those without a trial call it with ``None``. They are
    pruned together. If one has left the others within a collective, it raises, and the job ends.

    Args:
        retries: How often a point that ran out of memory is queued again. Each is a new trial, and counts
            towards ``n_trials``.
    """
    if not callable(objective):
        raise UsageError(f"guard wraps the objective function, not a {type(objective).__name__}.")
    if isinstance(retries, bool) or not isinstance(retries, Integral) or retries < 0:
        raise UsageError(f"retries must be a whole number, 0 or more, not {retries!r}.")
    leaks = LeakWatch()

    @functools.wraps(objective)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        trial = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, BaseTrial)), None)
        if trial is None and not is_a_rank():
            raise UsageError("A guarded objective must be called with an Optuna trial.")
        trial = internals.own_trial(trial) or FixedTrial({}, trial.number if trial else 0)
        return _run(trial, functools.partial(objective, *args, **kwargs), leaks, retries)

    return cast(Objective, guarded)


def _run(trial: BaseTrial, objective: Callable[[], Any], leaks: LeakWatch, retries: int) -> Any:
    admitted = Admissions()
    reset_peaks()
    if isinstance(trial, Trial):
        history.prepare_sampler(RunningTrial.of_live(trial))
    outer = admissions.set(admitted)
    try:
        with leaks.during(trial.number):
            result = _run_guarded(trial, objective, admitted, leaks, retries)
        # A returned tensor or a traceback still holds the model; then the next trial's start measures.
        if all(isinstance(value, int | float) for value in (result if type(result) is tuple else [result])):
            leaks.measure()
        return result
    finally:
        admissions.reset(outer)
        trial_log.note_end_of_guard(trial)
        for decision, prober in admitted.decisions:
            prober._release(decision)


def _run_guarded(
    trial: BaseTrial, objective: Callable[[], Any], admitted: Admissions, leaks: LeakWatch, retries: int
) -> Any:
    try:
        return _with_ranks(admitted, functools.partial(_train, trial, objective, admitted, leaks))
    except DeviceBusy as busy:
        if not (admitted.guards_all_ranks if admitted.ranks else isinstance(trial, Trial)):
            raise
        if isinstance(trial, Trial):
            _queue_once_more(trial, str(busy))
        return math.nan  # fails the trial without ending the study
    except LateOom as oom:
        cause: _Cause = replace(oom.cause, explanation=str(oom))
    if cause.overrun and not (admitted.watch and admitted.watch.cause_of_oom):
        overruns.record(trial, cause.overrun)
    if admitted.ranks and not admitted.guards_all_ranks:
        fix = "To go on after that, wrap the objective in hb.guard on every rank."
        raise RankFailed(f"{_take_back(trial, cause, retries=0)} {fix}")
    message = _take_back(trial, cause, retries)
    if not internals.is_finished(trial):
        raise TrialPruned(message)
    warn(f"Trial {trial.number} stays as the study was told. {message}")
    return math.nan


def _with_ranks(admitted: Admissions, train: Callable[[], Any]) -> Any:
    """A trial ends in the same way on all ranks that have a guard. Only its check tells which those are."""
    try:
        result = train()
    except Exception as error:
        if admitted.ranks and admitted.guards_all_ranks:
            admitted.ranks.raise_on_all(error)
        raise
    if admitted.ranks and admitted.guards_all_ranks:
        admitted.ranks.each(lambda: None)
    return result


def _train(trial: BaseTrial, objective: Callable[[], Any], admitted: Admissions, leaks: LeakWatch) -> Any:
    oom = None
    try:
        if isinstance(trial, Trial) and not is_a_rank():  # its prune would skip the objective here alone
            consult_sampler(trial)
        return objective()
    except Exception as error:
        if isinstance(error, TrialPruned | Error) or not is_out_of_memory(error):
            raise
        if not (admitted.ranks or admitted.decisions):
            admitted.ranks, admitted.guards_all_ranks = Ranks.of_traceback(error), True
        oom = _Oom(
            str(error).partition("\n")[0], classify(error) is Failure.HOST_MEMORY, refused_bytes(error)
        )
        drop_frames(error)
    finally:
        if admitted.decisions:
            _, prober = admitted.decisions[-1]
            leaks.follow(prober)
        if admitted.watch:
            admitted.watch.close(trial)
            if oom is None:
                admitted.watch.compare(trial)
    # Out here the error is gone, and the prune does not hold on to it as its context.
    gc.collect()
    cause = _find_cause(trial, oom, admitted, leaks)
    overrun = admitted.watch.cause_of_oom if admitted.watch else None
    raise LateOom(cause.explanation).of(replace(cause, overrun=overrun))


def _find_cause(trial: BaseTrial, oom: _Oom, admitted: Admissions, leaks: LeakWatch) -> _Cause:
    """Teach the store if the model is at fault, and the study if its description is."""
    if not admitted.decisions:
        Prober()._release()
        fix = "Call hb.check before training to find this out at once."
        return _Cause(f"Training ran out of memory ({oom.cause}). {fix}", is_fact=True)
    last, prober = admitted.decisions[-1]
    size, smallest = last.micro_batch_size, min(each.smallest_size for each, _ in admitted.decisions)
    if oom.is_host and last.environment.kind != "cpu":
        fix = "The GPU's limit stays as it is. Use fewer loader workers, or ask for more host memory."
        return _Cause(f"The host, not the GPU, ran out of memory ({oom.cause}). {fix}")
    lead = f"Training ran out of memory at batch {size}, which the probe had passed ({oom.cause})."
    can_be_smaller = smallest < size or last.may_checkpoint_more
    if leaks.could_explain_oom(last.limit.budget_bytes):
        return _Cause(f"{lead} The store is left as it is. {leaks.describe()}", may_retry=can_be_smaller)
    is_crowded = prober._is_crowded_out(last)
    if admitted.watch and admitted.watch.explains_oom(trial, oom.refused_bytes, is_crowded):
        if last.cap_bytes:  # which was ours, so the same size may well train with more
            return _Cause(
                f"{lead} It needs more than its share of the GPU. Later trials get more.", may_retry=True
            )
        fix = "It holds more than its workload describes, and this study's later trials allow for that."
        if is_crowded:
            return _Cause(f"{lead} {fix}", may_retry=True)
        return _Cause(f"{lead} {fix}", is_fact=True, may_retry=can_be_smaller, size_to_lower=size)
    if is_crowded:
        fix = "Others are crowding the device, so the store is left as it is."
        return _Cause(f"{lead} {fix}", may_retry=True)  # the retry's check waits for them
    prober._record_late_oom(last, last.origin)
    fix = (
        "From now on this model gets a smaller size. If validation is what ran out, "
        "give it to the Workload as evaluate=."
    )
    return _Cause(
        f"{lead} {fix}", True, last.may_checkpoint_more or smallest < first_unsafe_after_late_oom(size, 1, 1)
    )


def _take_back(trial: BaseTrial, cause: _Cause, retries: int) -> str:
    """Mark the trial, and queue its point again. Returns the prune's message."""
    if not isinstance(trial, Trial):
        trial.set_user_attr(OUTCOME, "late_oom")
        return cause.explanation
    is_queued = cause.may_retry and retry.queue_again(trial, "late_oom", retries, cause.size_to_lower)
    message = f"{cause.explanation} Its point is queued again." if is_queued else cause.explanation
    # A point that is queued again has not been refused, and the sampler must not shun it.
    _mark(trial, "late_oom", message, is_fact=cause.is_fact and not is_queued)
    return message


def _queue_once_more(trial: Trial, message: str) -> None:
    if retry.queue_again(trial, "device_busy", 1):
        message += " The trial is queued once more."
    _mark(trial, "device_busy", message, is_fact=False)
    warn(f"Trial {trial.number} did not train. {message}")


def _mark(trial: Trial, outcome: str, message: str, *, is_fact: bool) -> None:
    if not internals.is_finished(trial):
        running = RunningTrial.of_live(trial)
        replace(TrialReport.so_far(running), outcome=outcome, message=message, is_fact=is_fact).save(running)
        history.inform_sampler(running)
