"""What a trial remembers of its probes. It lives in Optuna's storage, so that every worker can read it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args

from optuna.trial import FrozenTrial

from hpo_batch.records import TrialOutcome
from hpo_batch.study.internals import RunningTrial

# User attributes: these are public.
OUTCOME = "hpo_batch:outcome"
MAX_BATCH = "hpo_batch:max_batch"
SIGNATURE = "hpo_batch:signature"
MESSAGE = "hpo_batch:message"
PEAK_BYTES = "hpo_batch:peak_bytes"
EVAL_BATCH_SIZE = "hpo_batch:eval_batch_size"
INEXACT_SPLIT = "hpo_batch:inexact_split"
CHECKPOINTED_BLOCKS = "hpo_batch:checkpointed_blocks"
LOWERED_PARAMS = "hpo_batch:lowered_params"
RETRY_OF = "hpo_batch:retry_of"
CHECKS = "hpo_batch:checks"

OUTCOMES = get_args(TrialOutcome)

# A system attribute of a trial that failed only because its process was told to end.
INTERRUPTED = "hpo_batch:interrupted"
_REPORT = "hpo_batch:report"

Asker = Literal["check", "sampler", "pruner", "guard"]


@dataclass(frozen=True, kw_only=True)
class TrialReport:
    """The latest verdict on a trial, and the cost of all of its probes."""

    trial: int = -1  # a retried trial inherits the report of the one that failed
    asker: Asker = "guard"
    outcome: str = ""
    message: str = ""
    is_fact: bool = True  # about the model, rather than a crash, a leak or a crowded GPU
    need_bytes: int = 0  # at the smallest acceptable size
    wanted_bytes: int = 0  # at the size asked for
    peak_bytes: int = 0  # at the largest size confirmed, up to that
    budget_bytes: int = 0
    seconds: float = 0.0
    attempts: int = 0
    redraws: int = 0
    checks: int = 0

    @classmethod
    def of(cls, trial: FrozenTrial) -> "TrialReport | None":
        return cls._read(trial.system_attrs)

    @classmethod
    def so_far(cls, trial: RunningTrial) -> "TrialReport":
        """This very trial's report, or an empty one."""
        report = cls._read(trial.system_attrs)
        return report if report and report.trial == trial.frozen.number else cls(trial=trial.frozen.number)

    @property
    def is_refusal(self) -> bool:
        return self.outcome == "too_big"

    def save(self, trial: RunningTrial) -> None:
        trial.set_system_attr(_REPORT, asdict(self))
        if self.outcome:
            trial.set_user_attr(OUTCOME, self.outcome)
        if self.message or MESSAGE in trial.frozen.user_attrs:
            trial.set_user_attr(MESSAGE, self.message)

    @classmethod
    def _read(cls, system_attrs: Mapping[str, Any]) -> "TrialReport | None":
        stored = system_attrs.get(_REPORT)
        if stored is None:
            return None
        # A worker with a later release may have written more.
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})
