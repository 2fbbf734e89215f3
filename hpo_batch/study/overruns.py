"""Compare a trial's real peak with its probe's, and keep the difference for the study's later trials."""

from dataclasses import asdict, fields, replace

import torch
from optuna import Study
from optuna.trial import BaseTrial, Trial

from hpo_batch.device.peaks import PeakWatch
from hpo_batch.errors import warn
from hpo_batch.memory.excess import Excess, Overrun
from hpo_batch.probe.decision import Decision
from hpo_batch.study.attrs import PEAK_BYTES
from hpo_batch.study.internals import RunningTrial
from hpo_batch.units import MIB, format_bytes

_OVERRUN = "hpo_batch:overrun"
# Any loop holds a few small tensors that its workload does not, and the margin is there for them.
_TOLERANCE, _TOLERANCE_BYTES = 0.04, 4 * MIB
# A trial that stayed this far below its probe's peak may not have trained at all.
_SHORTFALL_OF_A_FULL_STEP = 0.25


def excess_of(study: Study) -> Excess:
    return Excess.fit(_overruns(study))


def _overruns(study: Study) -> list[Overrun]:
    stored = (trial.system_attrs.get(_OVERRUN) for trial in study.get_trials(deepcopy=False))
    # A worker with a later release may have written more.
    return [Overrun(**{part.name: seen[part.name] for part in fields(Overrun)}) for seen in stored if seen]


class TrainingWatch:
    """Follows the training that one decision has admitted to a GPU."""

    def __init__(self, decision: Decision) -> None:
        self._decision, self._peak = decision, PeakWatch(torch.device(decision.device).index)
        self.cause_of_oom: Overrun | None = None

    def close(self, trial: BaseTrial | None = None) -> None:
        """Stop watching, and record the peak on the trial."""
        self._peak.close()
        if trial and self._is_own:
            trial.set_user_attr(PEAK_BYTES, self._peak.allocated_bytes)

    def compare(self, trial: BaseTrial) -> None:
        """Learn from a training that did not run out of memory."""
        if self._is_own and self._excess_bytes >= -_SHORTFALL_OF_A_FULL_STEP * self._decision.tensor_bytes:
            is_more = self._excess_bytes > _TOLERANCE * self._decision.tensor_bytes + _TOLERANCE_BYTES
            # With cudnn.benchmark, the first step tries workspaces as large as there is room for.
            is_more &= not torch.backends.cudnn.benchmark
            record(trial, self._overrun(self._excess_bytes if is_more else 0))

    def explains_oom(self, trial: BaseTrial, refused_bytes: int, is_crowded: bool) -> bool:
        """After an OOM, record it if the workload's description or our own cap is at fault, and say if so.

        Else the cache was fragmented, which is a fact about the model.
        """
        decision = self._decision
        if not (self._is_own and self._peak.ooms) or refused_bytes > decision.environment.capacity_bytes:
            return False
        is_more = self._excess_bytes + refused_bytes > _TOLERANCE_BYTES
        if is_more or decision.cap_bytes:
            # One outsized request must not have the study refuse every trial.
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
        unrelated_bytes = self._peak.start_bytes - self._decision.held_bytes
        return self._peak.tensor_bytes - unrelated_bytes - self._decision.tensor_bytes

    def _overrun(self, excess_bytes: int) -> Overrun:
        weight_bytes = self._decision.limit.breakdown.weights
        return Overrun(
            described_bytes=self._decision.tensor_bytes, weight_bytes=weight_bytes, excess_bytes=excess_bytes
        )


def record(trial: BaseTrial, overrun: Overrun) -> None:
    earlier = _overruns(trial.study) if isinstance(trial, Trial) else []
    if isinstance(trial, Trial) and (overrun.excess_bytes or overrun.failed_bytes or earlier):
        RunningTrial.of_live(trial).set_system_attr(_OVERRUN, asdict(overrun))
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
