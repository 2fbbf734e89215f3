"""Asks the prober on a trial's behalf, and writes the answer on the trial."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any
from weakref import WeakSet

from optuna import Study
from optuna.trial import TrialState

from hpo_batch.decision import Decision
from hpo_batch.device.failures import is_out_of_memory
from hpo_batch.errors import DeviceBusy, Error, warn
from hpo_batch.memory.excess import Excess
from hpo_batch.probe.prober import Prober
from hpo_batch.probe.request import Request
from hpo_batch.probe.tracing_worker import TraceMemo
from hpo_batch.records import REMEDIED, Origin
from hpo_batch.step.workload import Workload
from hpo_batch.store.exchange import Check, Grant
from hpo_batch.study import history, trial_end, trial_log
from hpo_batch.study.attrs import (
    CHECKPOINTED_BLOCKS,
    CHECKS,
    EVAL_BATCH_SIZE,
    INEXACT_SPLIT,
    MAX_BATCH,
    RETRY_OF,
    SIGNATURE,
    Asker,
    TrialReport,
)
from hpo_batch.study.internals import RunningTrial, constraint_of
from hpo_batch.study.overruns import TrainingWatch, allowing_for_excess, excess_of
from hpo_batch.study.ranks import Ranks
from hpo_batch.study.workload_fn import DraftTrial, WorkloadFn

# Refusals in a row that earn a warning: from a study's start, and later on.
_REFUSALS_AT_START = 3
_REFUSALS_LATER = 20

_warned_studies: WeakSet[Study] = WeakSet()


@dataclass
class Admissions:
    """The decisions that have let a guarded trial train. The guard may have to take the last one back.

    Attributes:
        decisions: Each with the prober that made it.
        ranks: Those that the trial has checked with.
        guards_all_ranks: Whether each of them has a guard too.
    """

    decisions: list[tuple[Decision, Prober]] = field(default_factory=list)
    watch: TrainingWatch | None = None
    ranks: Ranks | None = None
    guards_all_ranks: bool = False

    def add(self, decision: Decision, prober: Prober) -> None:
        self.decisions.append((decision, prober))
        if self.watch:
            self.watch.close()
        self.watch = TrainingWatch(decision) if decision.environment.kind == "cuda" else None


admissions: ContextVar[Admissions | None] = ContextVar("admissions", default=None)


def public_attrs(decision: Decision, present: Mapping[str, Any]) -> dict[str, Any]:
    """Optuna cannot remove an attribute, so one that is present and no longer holds becomes None."""
    changes = {
        EVAL_BATCH_SIZE: decision.lower_eval_size,
        INEXACT_SPLIT: decision.inexact_split,
        CHECKPOINTED_BLOCKS: decision.checkpointed_blocks,
    }
    told = {key: value or None for key, value in changes.items() if value or key in present}
    return {MAX_BATCH: decision.limit.max_batch, SIGNATURE: decision.limit.signature, **told}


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

    def ask(self, work: Workload, request: Request, params: Mapping[str, Any]) -> Decision:
        origin = Origin(
            study=self.trial.study.study_name, trial=self.trial.frozen.number, params=dict(params)
        )
        if self._asker != "sampler":  # whose look-ahead reserves nothing
            request = replace(request, owner=trial_end.owner_of(self.trial))

        def ask(asked: Request) -> Decision:
            decision = self._prober._answer(work, asked, origin, self.memo)
            self._attempts += len(decision.limit.attempts)
            return decision

        return allowing_for_excess(ask, replace(request, excess=self._excess))

    def ask_for_sampler(self, work: Workload, sizes: Sequence[int], params: Mapping[str, Any]) -> Decision:
        """A sampler or pruner has no plan to give, so validation must fit as the user has sized it."""
        request = Request(sizes=sizes, may_lower_validation=False, is_for_sampler=True)
        return self.ask(work, request, params)

    def refusal(self, workload_fn: WorkloadFn, params: Mapping[str, Any]) -> str | None:
        """Why the trial cannot train as it is, if so. Raises ``NotYetSuggested`` while that is still open."""
        draft = DraftTrial(self.trial, params)
        try:
            with self.timed():
                decision = workload_fn.use(
                    draft, lambda work: self.ask_for_sampler(work, workload_fn.sizes(draft), draft.params)
                )
        except Exception as error:
            if not (message := out_of_memory_while_building(error)):
                raise
            self.save(outcome="too_big", message=message, is_fact=False)
            return message
        self.conclude(decision)
        return None if decision.candidate else decision.message

    def is_promising(self, work: Workload, size: int) -> bool:
        return self._prober._forecast(work, size) >= size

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

    def conclude(self, decision: Decision, note: str = "") -> None:
        for key, value in public_attrs(decision, self.trial.frozen.user_attrs).items():
            self.trial.set_user_attr(key, value)
        if self._takes_constraint(decision):
            self.trial.set_constraint(decision.constraint)
        outcome, message = decision.outcome, decision.message + note
        if self._asker == "check":
            checks = self._record_check(decision, message)
            if outcome == "fits":  # which must not hide that an earlier check has lowered or split a batch
                for earlier in checks:
                    if earlier["outcome"] in REMEDIED:
                        outcome, message = earlier["outcome"], earlier["message"]
        peak_bytes = decision.peak_bytes if decision.checkpointed_blocks else decision.limit.peak_bytes
        self.save(
            decision,
            outcome=outcome,
            message=message,
            is_fact=decision.is_fact,
            need_bytes=decision.need_bytes,
            wanted_bytes=decision.wanted_bytes,
            peak_bytes=peak_bytes if decision.candidate else 0,
            budget_bytes=decision.limit.budget_bytes,
        )
        if not decision.candidate:
            _warn_if_nothing_trains(self.trial.study)
        elif (guarded := admissions.get()) is not None:
            guarded.add(decision, self._prober)

    def save(self, decision: Decision | None = None, **verdict: Any) -> None:
        before = TrialReport.so_far(self.trial)
        replace(
            before,
            asker=self._asker,
            seconds=before.seconds + self._seconds,
            attempts=before.attempts + self._attempts,
            redraws=before.redraws + self.redraws,
            **verdict,
        ).save(self.trial)
        if "outcome" in verdict:
            self._log(decision, verdict["outcome"], verdict["message"])
        history.inform_sampler(self.trial)

    def _log(self, decision: Decision | None, outcome: str, message: str) -> None:
        now_us, share = trial_log.now_us(), decision.share if decision else None
        if decision and decision.outcome != outcome:  # the trial's is that of an earlier check
            outcome, message = decision.outcome, decision.message
        if decision and (size := decision.lower_eval_size):
            message = f"{message} Validation is lowered to a batch of {size}.".strip()
        check = Check(
            grant=Grant.of(decision) if decision else None,
            outcome=outcome,
            message=message,
            began_us=now_us - round(self._seconds * 1e6),
            answered_us=now_us,
            waited_seconds=self._seconds if outcome == "device_busy" else 0,
        )
        if share:
            check = replace(
                check, waited_seconds=share.waited_s, gpu=share.device_id, reserved_bytes=share.reserved_bytes
            )
        params = dict(decision.origin.params) if decision else {}
        trial_log.add_check(self.trial, self._prober, self._asker, check, params)

    def _record_check(self, decision: Decision, message: str) -> list[dict[str, Any]]:
        """Add a check to the trial's list, and return that. A retried trial inherits one, and starts anew."""
        check = asdict(Grant.of(decision)) | {"outcome": decision.outcome, "message": message}
        check["reserved_bytes"] = decision.share.reserved_bytes if decision.share else 0
        report = TrialReport.so_far(self.trial)
        checks = [*self.trial.frozen.user_attrs.get(CHECKS, [])[: report.checks], check]
        self.trial.set_user_attr(CHECKS, checks)
        replace(report, checks=len(checks)).save(self.trial)
        return checks

    @cached_property
    def _excess(self) -> Excess:
        return excess_of(self.trial.study, self.trial.frozen.user_attrs.get(RETRY_OF))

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


def out_of_memory_while_building(error: Exception) -> str:
    """The refusal, or nothing if the error is of another kind."""
    if isinstance(error, Error) or not is_out_of_memory(error):
        return ""
    return f"workload(trial) ran out of memory while it built the model: {error}"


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
