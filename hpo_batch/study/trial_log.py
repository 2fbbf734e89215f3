"""Keeps a row in the store for each trial, for the dashboard.

A trial goes on after its check: it suggests more, or runs out of memory. Optuna tells nobody but the sampler
when it ends. So we keep the two dictionaries that the live trial writes to, and store them again if they have
changed: at the next check, at the end of a guard, when the trial is collected, and at exit.
"""

import _thread
import atexit
import os
import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any

from optuna import Study

from hpo_batch.probe.prober import Prober
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Grant, TrialRecord
from hpo_batch.store.failsafe import SHORT_WAIT_S
from hpo_batch.study.attrs import MESSAGE, OUTCOME, PEAK_BYTES, RETRY_OF
from hpo_batch.study.internals import RunningTrial

# With ask and tell, a process has many trials open at once.
_MOST_FOLLOWED = 256


@dataclass
class _Followed:
    cache: ProbeCache
    checked: TrialRecord
    params: dict[str, Any]
    user_attrs: dict[str, Any]
    stored: tuple[object, ...] = ()

    def state(self) -> tuple[object, ...]:
        """A parameter never changes once it is set, and may be of a class that cannot be compared."""
        return len(self.params), *map(self.user_attrs.get, (OUTCOME, MESSAGE, RETRY_OF, PEAK_BYTES))

    def save(self) -> None:
        self.stored, attrs = self.state(), self.user_attrs
        self.cache.save_trial(
            replace(
                self.checked,
                params={**self.checked.params, **self.params},
                outcome=attrs[OUTCOME],
                message=attrs.get(MESSAGE, ""),
                retry_of=attrs.get(RETRY_OF),
                trained_bytes=attrs.get(PEAK_BYTES),
            )
        )


_followed: dict[tuple[object, ...], _Followed] = {}


def follow(trial: RunningTrial, prober: Prober, grant: Grant | None, params: dict[str, Any]) -> None:
    """Store a trial whose outcome was just set. ``params`` may hold values that it has yet to suggest."""
    frozen, cache = trial.frozen, ProbeCache(prober._store)
    checked = TrialRecord(
        study=trial.study.study_name,
        trial=frozen.number,
        run=_run_of(trial.study),
        params=params,
        grant=grant,
    )
    key = (cache.database.address, checked.study, checked.trial, checked.run)
    _followed[key] = _Followed(cache, checked, frozen.params, frozen.user_attrs)
    weakref.finalize(frozen, _save_from_collector).atexit = False
    save_changes()
    for oldest in list(_followed)[:-_MOST_FOLLOWED]:
        _followed.pop(oldest, None)


def _run_of(study: Study) -> str:
    """When its first trial began, without the digits that a worker's time zone may change."""
    start = next(trial.datetime_start for trial in study.get_trials(deepcopy=False) if trial.datetime_start)
    return f"{start.minute % 15}:{start:%S.%f}"


def save_changes() -> None:
    for followed in _changed():
        followed.save()


def _changed() -> list[_Followed]:
    return [followed for followed in list(_followed.values()) if followed.state() != followed.stored]


def _save_from_collector() -> None:
    """The collector can interrupt code that holds the store's locks, or ``threading``'s."""
    if not _changed():
        return
    saving = threading.Lock()

    def save() -> None:
        try:
            save_changes()
        finally:
            saving.release()

    saving.acquire()
    _thread.start_new_thread(save, ())
    saving.acquire(timeout=SHORT_WAIT_S)


atexit.register(save_changes)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_followed.clear)
