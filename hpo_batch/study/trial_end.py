"""Ends a trial's reservation when the trial ends, with or without `guard`."""

import os
import threading
import weakref
from contextlib import ExitStack
from functools import partial

from optuna.storages import BaseStorage
from optuna.trial import BaseTrial

from hpo_batch.errors import tolerating
from hpo_batch.scheduler import reservations
from hpo_batch.scheduler.reservations import Owner
from hpo_batch.study import internals
from hpo_batch.study.internals import RunningTrial

_lock = threading.RLock()
_running: dict[tuple[BaseStorage, int], Owner] = {}  # by storage and the trial's id there
_watches: dict[type, ExitStack] = {}  # by kind of storage
_studyless: dict[int, Owner] = {}  # by the trial object's id


def owner_of(trial: RunningTrial) -> Owner:
    """What all checks of a running trial share, from any thread."""
    storage, _ = key = trial.key
    with _lock:
        if type(storage) not in _watches:
            _watches[type(storage)] = ExitStack()
            _watches[type(storage)].enter_context(internals.calling_at_trial_end(type(storage), _end))
        label = f"trial {trial.frozen.number} of study {trial.study.study_name!r}"
        return _running.setdefault(key, Owner(label, partial(_is_over, *key)))


def owner_of_studyless(trial: BaseTrial) -> Owner:
    """No study is told of a ``FixedTrial``, a trial that is run again or a rank's. It ends when dropped."""
    with _lock:
        if id(trial) not in _studyless:
            _studyless[id(trial)] = Owner()
            weakref.finalize(trial, _end_studyless, id(trial)).atexit = False
        return _studyless[id(trial)]


def _end(storage: BaseStorage, trial_id: int) -> None:
    with _lock:
        owner = _running.pop((storage, trial_id), None)
        for kind in _watches.keys() - {type(other) for other, _ in _running}:
            _watches.pop(kind).close()
    if owner:
        reservations.end(owner)


def _end_studyless(key: int) -> None:
    if owner := _studyless.pop(key, None):
        reservations.end(owner)


def _is_over(storage: BaseStorage, trial_id: int) -> bool:
    """Another process may have told the study."""
    is_over = False
    with tolerating(Exception, doing="reading a trial's state"):  # each storage has errors of its own
        is_over = storage.get_trial(trial_id).state.is_finished()
    if is_over:
        _end(storage, trial_id)
    return is_over


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _running.clear()
    _studyless.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
