"""Keeps a row in the store for each trial, for the dashboard. It is written at each check and at the end."""

import atexit
import os
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from optuna import Study
from optuna.trial import BaseTrial, Trial, TrialState

from hpo_batch.device.failures import is_out_of_memory
from hpo_batch.errors import Error
from hpo_batch.probe.prober import Prober
from hpo_batch.records import ADMITTED
from hpo_batch.store import exchange
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Check, TrialRecord
from hpo_batch.study import internals, trial_end
from hpo_batch.study.attrs import MESSAGE, OUTCOME, PEAK_BYTES, RETRY_OF, Asker
from hpo_batch.study.internals import RunningTrial

_STATES: dict[TrialState, exchange.TrialState] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


@dataclass
class _Log:
    """A running trial. It goes on after its check: it suggests more, or runs out of memory."""

    trial: RunningTrial
    run: str
    stores: dict[object, ProbeCache] = field(default_factory=dict)  # by address
    checks: list[Check] = field(default_factory=list)
    is_checked: bool = False  # by the objective, and not only judged by a sampler or pruner
    params: dict[str, Any] = field(default_factory=dict)
    ended_us: int | None = None

    def save(self, state: TrialState | None = None, error: BaseException | None = None) -> None:
        frozen, last = self.trial.frozen, self.checks[-1]
        outcome, message = frozen.user_attrs[OUTCOME], frozen.user_attrs.get(MESSAGE, "")
        if error and not isinstance(error, Error) and is_out_of_memory(error):  # with no guard to say so
            outcome, message = "late_oom", str(error).partition("\n")[0]
        deciding = next((check for check in reversed(self.checks) if check.outcome == outcome), last)
        if outcome in ADMITTED:
            message = deciding.message
        record = TrialRecord(
            study=self.trial.study.study_name,
            trial=frozen.number,
            run=self.run,
            params={**self.params, **frozen.params},
            grant=deciding.grant,
            outcome=outcome,
            message=message,
            retry_of=frozen.user_attrs.get(RETRY_OF),
            trained_bytes=frozen.user_attrs.get(PEAK_BYTES),
            checks=self.checks,
            state=None if state is None else _STATES[state],
            # Only its class: the text is the user's, and a whole lab may read the store.
            error=type(error).__name__ if error else None,
            ended_us=self.ended_us,
        )
        for store in self.stores.values():
            store.save_trial(record)


_logs: dict[object, _Log] = {}


def add_check(
    trial: RunningTrial, prober: Prober, asker: Asker, check: Check, params: dict[str, Any]
) -> None:
    """Store a trial whose outcome was just set. ``params`` may hold values that it has yet to suggest."""
    if not (log := _logs.get(trial.key)):
        log = _Log(trial, _run_of(trial.study))
        trial_end.call_at_end(trial, partial(_end, trial.key))
    if asker == "check" or not log.is_checked:
        log.checks = [*log.checks, check] if log.is_checked else [check]
        log.trial, log.is_checked = trial, asker == "check"
    store = ProbeCache(prober._store)
    log.stores[store.database.address], log.params, log.ended_us = store, log.params | params, None
    _logs[trial.key] = log
    log.save()


def note_end_of_guard(trial: BaseTrial) -> None:
    """The memory is free from now on. An OOM is stored at once, since another process may tell the study."""
    if isinstance(trial, Trial) and (log := _logs.get(RunningTrial.of_live(trial).key)):
        log.trial, log.ended_us = RunningTrial.of_live(trial), now_us()
        if trial.user_attrs.get(OUTCOME) == "late_oom":
            log.save()


def now_us() -> int:
    return time.time_ns() // 1000


def _end(key: object, state: TrialState, ended_us: int) -> None:
    if log := _logs.pop(key, None):
        log.ended_us = log.ended_us or ended_us
        log.save(state, internals.error_of(log.trial) if state == TrialState.FAIL else None)


def _run_of(study: Study) -> str:
    """When its first trial began, without the digits that a worker's time zone may change."""
    start = next(trial.datetime_start for trial in study.get_trials(deepcopy=False) if trial.datetime_start)
    return f"{start.minute % 15}:{start:%S.%f}"


def _save_at_exit() -> None:
    """These trials were never told to their study here, and hold no memory once the process has gone."""
    for log in list(_logs.values()):
        log.ended_us = log.ended_us or now_us()
        log.save()


atexit.register(_save_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_logs.clear)
