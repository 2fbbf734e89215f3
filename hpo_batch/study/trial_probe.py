"""Asks the prober on a trial's behalf, and writes the answer on the trial."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any
from weakref import WeakSet

from optuna import Study
from optuna.trial import TrialState

from hpo_batch.errors import DeviceBusy, warn
from hpo_batch.probe.executor import TraceMemo
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.planner import Decision, decide, forecast
from hpo_batch.probe.prober import Prober
from hpo_batch.records import Origin
from hpo_batch.study import history
from hpo_batch.study.attrs import MAX_BATCH, SIGNATURE, Asker, TrialReport
from hpo_batch.study.internals import RunningTrial, constraint_of
from hpo_batch.workload.workload import Workload

# Refusals in a row that earn a warning: from a study's start, and later on.
_REFUSALS_AT_START = 3
_REFUSALS_LATER = 20

_warned_studies: WeakSet[Study] = WeakSet()


@dataclass(frozen=True)
class Answer:
    """A decision without its plan, which holds the model: kept, it would take memory from training."""

    decision: Decision
    size: int  # in one forward pass; 0 for a refusal
    prober: Prober
    origin: Origin


# While a guard runs, the answers that let its trial train. It may have to take the last one back.
admissions: ContextVar[list[Answer] | None] = ContextVar("admissions", default=None)


def public_attrs(decision: Decision) -> dict[str, Any]:
    return {MAX_BATCH: decision.limit.max_batch, SIGNATURE: decision.limit.signature}


class TrialProbes:
    """The probes that one asker makes for one trial."""

    def __init__(self, trial: RunningTrial, prober: Prober, asker: Asker) -> None:
        self.trial = trial
        self.redraws = 0
        self.memo: TraceMemo | None = None
        self._prober = prober
        self._asker = asker
        self._seconds = 0.0
        self._attempts = 0

    def ask(
        self,
        work: Workload,
        sizes: Sequence[int],
        params: Mapping[str, Any],
        *,
        split: bool = False,
        eval_size: int = 0,
    ) -> tuple[Answer, Plan | None]:
        origin = Origin(
            study=self.trial.study.study_name, trial=self.trial.frozen.number, params=dict(params)
        )
        decision = decide(
            self._prober, work, sizes, split=split, eval_size=eval_size, origin=origin, memo=self.memo
        )
        self._attempts += len(decision.limit.attempts)
        size = decision.plan.micro_batch_size if decision.plan else 0
        return Answer(replace(decision, plan=None), size, self._prober, origin), decision.plan

    def is_promising(self, work: Workload, size: int) -> bool:
        return forecast(self._prober, work, size) >= size

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - start

    @contextmanager
    def noting_busy(self) -> Iterator[None]:
        try:
            yield
        except DeviceBusy as busy:
            self.save(outcome="device_busy", message=str(busy), is_fact=False)
            raise

    def conclude(self, answer: Answer, note: str = "") -> None:
        decision = answer.decision
        for key, value in public_attrs(decision).items():
            self.trial.set_user_attr(key, value)
        if self._takes_constraint(decision):
            self.trial.set_constraint(decision.constraint)
        self.save(
            outcome=decision.outcome,
            message=decision.message + note,
            is_fact=decision.is_fact,
            need_bytes=decision.need_bytes,
            wanted_bytes=decision.wanted_bytes,
            peak_bytes=decision.limit.peak_bytes if answer.size else 0,
            budget_bytes=decision.limit.budget_bytes,
        )
        if not answer.size:
            _warn_if_nothing_trains(self.trial.study)
        elif (guarded := admissions.get()) is not None:
            guarded.append(answer)

    def save(self, **verdict: Any) -> None:
        before = TrialReport.so_far(self.trial)
        replace(
            before,
            asker=self._asker,
            seconds=before.seconds + self._seconds,
            attempts=before.attempts + self._attempts,
            redraws=before.redraws + self.redraws,
            **verdict,
        ).save(self.trial)
        history.inform_sampler(self.trial.study)

    def _takes_constraint(self, decision: Decision) -> bool:
        if decision.outcome == "too_big":
            return decision.is_fact
        if self._asker != "check":  # enqueued trials bypass the others, and would be left without one
            return False
        if not history.is_gp(self.trial.study.sampler):
            return True
        # GP raises unless all completed trials have the constraint, or none has.
        completed = self.trial.study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))
        return all(constraint_of(trial) is not None for trial in completed)


def nothing_trains_warning(refusals: Sequence[TrialReport]) -> str:
    nearest = min(refusals, key=lambda report: report.need_bytes or math.inf)
    return (
        f"All of the last {len(refusals)} trials were pruned because they do not fit in memory. "
        f"The nearest miss: {nearest.message}"
    )


def _warn_if_nothing_trains(study: Study) -> None:
    if study in _warned_studies:
        return
    judged = [
        report
        for trial in study.get_trials(deepcopy=False)
        if (
            report := TrialReport.of(trial) or (TrialReport() if trial.state == TrialState.COMPLETE else None)
        )
    ]
    refusals = list(takewhile(lambda report: report.is_refusal, reversed(judged)))
    if len(refusals) >= (_REFUSALS_AT_START if len(refusals) == len(judged) else _REFUSALS_LATER):
        _warned_studies.add(study)
        warn(nothing_trains_warning(refusals))
