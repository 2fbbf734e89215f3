"""Ends a trial's reservation and its log when the trial ends, with or without `guard`."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from optuna.storages import BaseStorage
from optuna.trial import BaseTrial, TrialState

from hpo_batch.errors import tolerating
from hpo_batch.scheduler import reservations
from hpo_batch.scheduler.reservations import Owner
from hpo_batch.study import internals
from hpo_batch.study.internals import RunningTrial

_lock = threading.RLock()
_running: dict[tuple[BaseStorage, int], Owner] = {}  # by storage and the trial's id there
_callbacks: dict[tuple[BaseStorage, int], Callable[[TrialState, int], None]] = {}
_watches: dict[type, ExitStack] = {}  # by kind of storage
_studyless: dict[int, Owner] = {}  # by the trial object's id


def owner_of(trial: RunningTrial) -> Owner:
    """What all checks of a running trial share, from any thread."""
    storage, _ = key = trial.key
    with _lock:
        if type(storage) not in _watches:
            _watches[type(storage)] = ExitStack()
            _watches[type(storage)].enter_context(internals.calling_at_trial_end(type(storage), end))
        label = f"trial {trial.frozen.number} of study {trial.study.study_name!r}"
        return _running.setdefault(key, Owner(label, partial(_is_over, *key)))


def call_at_end(trial: RunningTrial, callback: Callable[[TrialState, int], None]) -> None:
    """The callback gets the trial's state, and the time in microseconds. A trial has one."""
    with _lock:
        owner_of(trial)
        _callbacks[trial.key] = callback


def owner_of_studyless(trial: BaseTrial) -> Owner:
    """No study is told of a ``FixedTrial``, a trial that is run again or a rank's. It ends when dropped."""
    with _lock:
        if id(trial) not in _studyless:
            _studyless[id(trial)] = Owner()
            weakref.finalize(trial, _end_studyless, id(trial)).atexit = False
        return _studyless[id(trial)]


def end(storage: BaseStorage, trial_id: int, state: TrialState) -> None:
    ended_us = time.time_ns() // 1000
    with _lock:
        owner, callback = _running.pop((storage, trial_id), None), _callbacks.pop((storage, trial_id), None)
        for kind in _watches.keys() - {type(other) for other, _ in _running}:
            _watches.pop(kind).close()
    if owner:
        reservations.end(owner)
    if callback:
        callback(state, ended_us)


def _end_studyless(key: int) -> None:
    if owner := _studyless.pop(key, None):
        reservations.end(owner)


def _is_over(storage: BaseStorage, trial_id: int) -> bool:
    """Another process may have told the study."""
    state = TrialState.RUNNING
    with tolerating(Exception, doing="reading a trial's state"):  # each storage has errors of its own
        state = storage.get_trial(trial_id).state
    if state.is_finished():
        end(storage, trial_id, state)
    return state.is_finished()


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _running.clear()
    _callbacks.clear()
    _studyless.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
