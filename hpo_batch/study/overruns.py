"""Compare a trial's real peak with its probe's, and keep the difference for the study's later trials."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace

import torch
from optuna import Study
from optuna.trial import BaseTrial, FrozenTrial, Trial, TrialState

from hpo_batch.decision import Decision
from hpo_batch.device.peaks import PeakWatch
from hpo_batch.errors import warn
from hpo_batch.memory.excess import Excess, Overrun
from hpo_batch.probe.request import Request
from hpo_batch.records import ADMITTED
from hpo_batch.study import internals
from hpo_batch.study.attrs import OUTCOME, PEAK_BYTES
from hpo_batch.study.internals import RunningTrial
from hpo_batch.units import MIB, format_bytes

_OVERRUN = "hpo_batch:overrun"
_NEWEST_TRIAL = "newest_trial"  # when this one ended: workers share trial numbers, and not a clock
# Any loop holds a few small tensors that its workload does not, and the margin is there for them.
_TOLERANCE, _TOLERANCE_BYTES = 0.04, 4 * MIB
# A trial that stayed this far below its probe's peak may not have trained at all.
_SHORTFALL_OF_A_FULL_STEP = 0.25


def excess_of(study: Study, retry_of: int | None = None) -> Excess:
    """What the next trial allows for. A retry heeds the try before it, however long it has been queued."""
    trained = _overruns(study)
    if trained.get(retry_of):
        trained[retry_of] = trained.pop(retry_of)
    return Excess.fit(list(trained.values()))


def allowing_for_excess(ask: Callable[[Request], Decision], request: Request) -> Decision:
    """The answer that allows for the study's excess, or where that would refuse the trial, for less of it."""
    can_be_lowered = request.split or request.may_checkpoint or len(request.sizes or ()) > 1
    for excess in request.excess.fallbacks(can_be_lowered):
        decision = ask(replace(request, excess=excess))
        if decision.micro_batch_size:
            break
    return decision


def _overruns(study: Study) -> dict[int | None, Overrun | None]:
    """By number, each trial that has trained, in the order in which they ended."""
    of_finished, found = internals.study_system_attrs(study), list[tuple[int, int, Overrun | None]]()
    for trial in study.get_trials(deepcopy=False):
        if seen := trial.system_attrs.get(_OVERRUN) or of_finished.get(f"{_OVERRUN}:{trial.number}"):
            # A worker with a later release may have written more.
            overrun = Overrun(**{part.name: seen[part.name] for part in fields(Overrun)})
            found.append((seen.get(_NEWEST_TRIAL, trial.number), trial.number, overrun))
        elif _has_trained(trial):
            found.append((trial.number, trial.number, None))
    return {number: overrun for _, number, overrun in sorted(found)}


def _has_trained(trial: FrozenTrial) -> bool:
    has_ended = trial.state in (TrialState.COMPLETE, TrialState.PRUNED)
    return has_ended and trial.user_attrs.get(OUTCOME) in ADMITTED


class TrainingWatch:
    """Follows the training that one decision has admitted to a GPU."""

    def __init__(self, decision: Decision) -> None:
        self._decision, self._peak = decision, PeakWatch(torch.device(decision.device).index)
        self.cause_of_oom: Overrun | None = None

    def close(self, trial: BaseTrial | None = None) -> None:
        """Stop watching, and record the peak on the trial."""
        self._peak.close()
        if trial and self._is_own and not internals.is_finished(trial):
            trial.set_user_attr(PEAK_BYTES, self._peak.allocated_bytes)

    def compare(self, trial: BaseTrial) -> None:
        """Learn from a training that did not run out of memory."""
        decision = self._decision
        if self._is_own and self._excess_bytes >= -_SHORTFALL_OF_A_FULL_STEP * decision.tensor_bytes:
            tolerated_bytes = _TOLERANCE * decision.tensor_bytes + _TOLERANCE_BYTES + decision.workspace_bytes
            is_more = self._excess_bytes > tolerated_bytes
            # With cudnn.benchmark, the first step tries workspaces as large as there is room for.
            is_more &= not torch.backends.cudnn.benchmark
            record(trial, self._overrun(self._excess_bytes if is_more else 0))

    def explains_oom(self, trial: BaseTrial, refused_bytes: int, is_crowded: bool) -> bool:
        """After an OOM, record it if the workload's description or our own cap is at fault, and say if so.

        Else the cache was fragmented, which is a fact about the model.
        """
        decision = self._decision
        if not (self._is_own and self._peak.ooms):
            return False
        is_more = self._excess_bytes + refused_bytes > _TOLERANCE_BYTES
        if is_more or decision.cap_bytes:
            # One outsized request says little about what a step holds.
            excess_bytes = max(self._excess_bytes + min(refused_bytes, decision.tensor_bytes // 2), 1)
            is_capped = is_crowded or bool(decision.cap_bytes)
            overrun = self._overrun(excess_bytes if is_more else 0)
            self.cause_of_oom = replace(overrun, failed_bytes=decision.peak_bytes, is_capped=is_capped)
            record(trial, self.cause_of_oom)
        return is_more or bool(decision.cap_bytes)

    @property
    def _is_own(self) -> bool:
        return self._peak.allocated_bytes > 0 and not self._peak.is_shared

    @property
    def _excess_bytes(self) -> int:
        """What was on the GPU before, and is no part of the workload, has come off the budget already."""
        share = self._decision.share
        unrelated_bytes = self._peak.start_bytes - (share.held_bytes if share else 0)
        return self._peak.tensor_bytes - unrelated_bytes - self._decision.tensor_bytes

    def _overrun(self, excess_bytes: int) -> Overrun:
        weight_bytes = self._decision.limit.breakdown.weights
        return Overrun(
            described_bytes=self._decision.tensor_bytes, weight_bytes=weight_bytes, excess_bytes=excess_bytes
        )


def record(trial: BaseTrial, overrun: Overrun) -> None:
    earlier = list(filter(None, _overruns(trial.study).values())) if isinstance(trial, Trial) else []
    if isinstance(trial, Trial) and (overrun.excess_bytes or overrun.failed_bytes or earlier):
        stored = asdict(overrun) | {_NEWEST_TRIAL: len(trial.study.get_trials(deepcopy=False)) - 1}
        if internals.is_finished(trial):  # the objective has called study.tell, so the trial is read-only
            internals.set_study_system_attr(trial.study, f"{_OVERRUN}:{trial.number}", stored)
        else:
            RunningTrial.of_live(trial).set_system_attr(_OVERRUN, stored)
    if overrun.excess_bytes and not any(seen.excess_bytes for seen in earlier):
        warn(_warning(overrun, trial))


def _warning(overrun: Overrun, trial: BaseTrial) -> str:
    described, needed = overrun.described_bytes, overrun.described_bytes + overrun.excess_bytes
    cause = "what the loop keeps besides its step: validation, outputs, an EMA, or data that moves to the GPU"
    if not overrun.failed_bytes and (copies := overrun.copies_of_the_weights):
        some = "a copy" if copies == 1 else f"{copies} copies"
        cause = f"{some} of the weights: an EMA, the best model so far, or another optimizer's state"
    later = " Later trials of this study allow for that." if isinstance(trial, Trial) else ""
    return (
        f"Trial {trial.number} needed {'more than ' if overrun.failed_bytes else ''}{format_bytes(needed)}, "
        f"and its workload describes {format_bytes(described)}. The likely cause is {cause}.{later} "
        "To measure it, give the Workload your own loop as train= and validate=."
    )
