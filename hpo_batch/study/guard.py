"""Keeps a study going when training runs out of memory after all, or the GPU is busy."""

import functools
import gc
import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

from optuna import Trial, TrialPruned
from optuna.samplers import BruteForceSampler
from optuna.trial import BaseTrial

from hpo_batch.device.failures import Failure, classify, is_out_of_memory
from hpo_batch.errors import DeviceBusy, Error, UsageError, warn
from hpo_batch.probe.prober import Prober
from hpo_batch.study import history, internals, trial_log
from hpo_batch.study.attrs import OUTCOME, RETRY_OF, TrialReport
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.leaks import LeakWatch
from hpo_batch.study.sampler import consult_sampler
from hpo_batch.study.trial_probe import Answer, admissions

Objective = TypeVar("Objective", bound=Callable[..., Any])


def guard(objective: Objective) -> Objective:
    """Wrap an objective so that trouble with memory costs one trial, and not the study.

    An out-of-memory error frees the memory, prunes the trial and corrects the store. After ``DeviceBusy`` the
    trial fails, which teaches the sampler nothing, and is queued once more. Tensors that pile up from trial
    to trial get a warning. Every other error passes through.
    """
    if not callable(objective):
        raise UsageError(f"guard wraps the objective function, not a {type(objective).__name__}.")
    leaks = LeakWatch()

    @functools.wraps(objective)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        trial = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, BaseTrial)), None)
        if trial is None:
            raise UsageError("A guarded objective must be called with an Optuna trial.")
        with leaks.during(trial.number):
            result = _run(trial, functools.partial(objective, *args, **kwargs), leaks)
        # A returned tensor or a traceback still holds the model; then the next trial's start measures.
        if all(isinstance(value, int | float) for value in (result if type(result) is tuple else [result])):
            leaks.measure()
        return result

    return cast(Objective, guarded)


def _run(trial: BaseTrial, objective: Callable[[], Any], leaks: LeakWatch) -> Any:
    admitted: list[Answer] = []
    outer = admissions.set(admitted)
    try:
        try:
            if isinstance(trial, Trial):
                consult_sampler(trial)
            return objective()
        except DeviceBusy as busy:
            if not isinstance(trial, Trial):
                raise
            _queue_once_more(RunningTrial.of_live(trial), str(busy))
            return math.nan  # fails the trial without ending the study
        except Exception as error:
            if isinstance(error, TrialPruned | Error) or not is_out_of_memory(error):
                raise
            cause, is_host = str(error).partition("\n")[0], classify(error) is Failure.HOST_MEMORY
            _drop_frames(error)
        # Out here the error is gone, and the prune does not hold on to it as its context.
        gc.collect()
        raise TrialPruned(_take_back(trial, admitted, leaks, cause, is_host))
    finally:
        admissions.reset(outer)
        trial_log.save_changes()
        for answer in admitted:
            leaks.follow(answer.prober)
            answer.prober._release()


def _drop_frames(error: BaseException | None) -> None:
    """The frames of a traceback hold the activations, even if a logger or a debugger keeps the error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _take_back(trial: BaseTrial, admitted: list[Answer], leaks: LeakWatch, cause: str, is_host: bool) -> str:
    """Correct the store and mark the trial. Returns the prune's message."""
    is_fact, lead, fix = True, "Training ran out of memory", ""
    if not admitted:
        Prober()._release()
        fix = "Call hb.check before training to find this out at once."
    elif is_host and admitted[-1].decision.environment.kind != "cpu":
        is_fact, lead = False, "The host, not the GPU, ran out of memory"
        fix = "The GPU's limit stays as it is. Use fewer loader workers, or ask for more host memory."
    else:
        last = admitted[-1]
        lead += f" at batch {last.size}, which the probe had passed"
        if leaks.could_explain_oom(last.decision.limit.budget_bytes):
            is_fact, fix = False, f"The store is left as it is. {leaks.describe()}"
        elif is_fact := last.prober._record_late_oom(last.decision, last.origin):
            fix = (
                "From now on this model gets a smaller size. If validation is what ran out, "
                "give it to the Workload as evaluate=."
            )
        else:
            fix = "Others are crowding the device, so the store is left as it is."
    message = f"{lead} ({cause}). {fix}"
    if isinstance(trial, Trial):
        _mark(RunningTrial.of_live(trial), "late_oom", message, is_fact=is_fact)
    else:
        trial.set_user_attr(OUTCOME, "late_oom")
    return message


def _queue_once_more(trial: RunningTrial, message: str) -> None:
    attrs = trial.frozen.user_attrs
    # BruteForce raises when a second trial goes on from where an earlier one ended.
    if RETRY_OF not in attrs and not internals.is_or_wraps(trial.study.sampler, BruteForceSampler):
        theirs = {key: value for key, value in attrs.items() if not key.startswith("hpo_batch:")}
        trial.enqueue_again(theirs | {RETRY_OF: trial.frozen.number})
        message += " The trial is queued once more."
    _mark(trial, "device_busy", message, is_fact=False)
    warn(f"Trial {trial.frozen.number} did not train. {message}")


def _mark(trial: RunningTrial, outcome: str, message: str, *, is_fact: bool) -> None:
    replace(TrialReport.so_far(trial), outcome=outcome, message=message, is_fact=is_fact).save(trial)
    history.inform_sampler(trial.study)
