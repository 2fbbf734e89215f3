"""What memory did to a study, as text and as a plot."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median_high
from typing import TYPE_CHECKING

from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from hpo_batch.errors import UsageError, warn
from hpo_batch.paths import parse_path
from hpo_batch.study.attrs import EVAL_BATCH_SIZE, INEXACT_SPLIT, OUTCOMES, PEAK_BYTES, RETRY_OF, TrialReport
from hpo_batch.study.trial_probe import nothing_trains_warning
from hpo_batch.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PRUNES_SHOWN = 3


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary:
    """A study's memory outcomes. Print it, read its attributes, or call :meth:`plot`.

    Attributes:
        trials: The trials that have started, probed or not.
        outcomes: How many trials had each value of ``hpo_batch:outcome``.
        admitted: The trials that were probed and let through to training.
        hits: Those of them that the store answered, with no real step.
        redraws: The proposals that ``MemorySampler`` put aside.
        probing_seconds: The time spent probing, over all trials.
        trial_seconds: The time that the finished trials took, probing included.
        prunes: Why each trial was pruned for memory, by its number.
        peak_bytes: What each guarded trial on a GPU really allocated at its peak, by its number.
        retries: The trials that ran an earlier trial's point again.
        at_once: The most trials that ran at the same time, not counting those that probed or waited.
        eval_batch_sizes: The validation size of each trial for which it was lowered, by its number.
        inexact_splits: Why a trial's split was not the same training as its whole batch, by its number.
    """

    trials: int
    outcomes: Mapping[str, int]
    admitted: int
    hits: int
    redraws: int
    probing_seconds: float
    trial_seconds: float
    prunes: Mapping[int, str]
    _reports: Mapping[int, TrialReport]
    peak_bytes: Mapping[int, int] = field(default_factory=dict)
    retries: int = 0
    at_once: int = 1
    eval_batch_sizes: Mapping[int, int] = field(default_factory=dict)
    inexact_splits: Mapping[int, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(
            {"peak_bytes": {}, "eval_batch_sizes": {}, "inexact_splits": {}, **state}
        )  # of later releases

    def __repr__(self) -> str:
        counts = {**self.outcomes, "not probed": self.trials - sum(self.outcomes.values())}
        shown = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        share = (
            f" ({self.probing_seconds / self.trial_seconds:.1%} of the trials' time)"
            if self.trial_seconds
            else ""
        )
        lines = [
            f"Trials:      {self.trials}" + (f" ({shown})" if shown else ""),
            f"Cache hits:  {self.hits} of {self.admitted} admitted trials",
            f"Probing:     {self.probing_seconds:.1f} s{share}",
        ]
        if self.at_once > 1:
            lines.append(f"At once:     up to {self.at_once} trials")
        if self.redraws:
            lines.append(f"Redraws:     {self.redraws}")
        if self.retries:
            lines.append(f"Retries:     {self.retries}")
        if sizes := self.eval_batch_sizes:
            number = min(sizes, key=sizes.__getitem__)
            least = f"down to {sizes[number]} in trial {number}"
            lines.append(f"Validation:  batch size lowered in {len(sizes)} of the trials, {least}")
        if self.inexact_splits:
            number, cause = max(self.inexact_splits.items())
            lines.append(
                f"Inexact:     {len(self.inexact_splits)} of the splits, as in trial {number}: {cause}"
            )
        if peaks := self.peak_bytes:
            number = max(peaks, key=peaks.__getitem__)
            typical, most = format_bytes(median_high(peaks.values())), format_bytes(peaks[number])
            lines.append(f"Peak memory: {typical} in the median trial, and {most} in trial {number}")
        latest = list(self.prunes.items())[-_PRUNES_SHOWN:]
        if latest:
            lines.append("Pruned:" if len(latest) == len(self.prunes) else "Pruned, most recently:")
        return "\n".join([*lines, *(f"  trial {number}: {message}" for number, message in latest)])

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw each trial's memory against its budget, and save the figure if ``path`` is given."""
        try:
            from hpo_batch.study.plot import draw
        except ImportError as error:
            raise UsageError("The plot needs matplotlib: pip install matplotlib") from error
        figure = draw(self._reports)
        if path is not None:
            figure.savefig(parse_path(path) if isinstance(path, str | os.PathLike) else path, dpi=150)
        return figure


def summary(study: Study) -> Summary:
    """Count a study's outcomes, cache hits and time spent probing. Warns if no trial fitted.

    It reads only Optuna's storage, so it covers every worker and works on a study that was loaded later.

    Example:
        >>> import optuna
        >>> import hpo_batch as hb
        >>> hb.summary(optuna.create_study()).trials
        0
    """
    if not isinstance(study, Study):
        raise UsageError(f"summary takes an Optuna study, not a {type(study).__name__}.")
    trials = [trial for trial in study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]
    reports = {trial.number: report for trial in trials if (report := TrialReport.of(trial))}
    counts = Counter(report.outcome for report in reports.values())
    admitted = [report for report in reports.values() if report.peak_bytes]
    if trials and counts["too_big"] == len(trials):
        warn(nothing_trains_warning(list(reports.values())))
    return Summary(
        trials=len(trials),
        outcomes={outcome: counts[outcome] for outcome in OUTCOMES},
        admitted=len(admitted),
        hits=sum(not report.attempts for report in admitted),
        redraws=sum(report.redraws for report in reports.values()),
        probing_seconds=sum(report.seconds for report in reports.values()),
        trial_seconds=sum(trial.duration.total_seconds() for trial in trials if trial.duration),
        prunes={
            n: report.message for n, report in reports.items() if report.outcome in ("too_big", "late_oom")
        },
        peak_bytes={t.number: t.user_attrs[PEAK_BYTES] for t in trials if PEAK_BYTES in t.user_attrs},
        retries=sum(RETRY_OF in trial.user_attrs for trial in trials),
        at_once=_most_at_once(trials, reports),
        eval_batch_sizes={t.number: size for t in trials if (size := t.user_attrs.get(EVAL_BATCH_SIZE))},
        inexact_splits={t.number: cause for t in trials if (cause := t.user_attrs.get(INEXACT_SPLIT))},
        _reports=reports,
    )


def _most_at_once(trials: list[FrozenTrial], reports: Mapping[int, TrialReport]) -> int:
    changes = []
    for trial in trials:
        if trial.datetime_start and trial.datetime_complete:
            report = reports.get(trial.number, TrialReport())
            # One journal may hold times with a zone and without, from two versions of Optuna.
            began, ended = (
                trial.datetime_start.timestamp() + report.seconds,
                trial.datetime_complete.timestamp(),
            )
            if began < ended and not report.is_refusal:
                changes += [(began, 1), (ended, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)
