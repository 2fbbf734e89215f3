"""Draws a search space at random, and estimates for each draw whether it fits."""

import json
import math
from collections import Counter
from typing import Any

import optuna

from hpo_batch.cli.output import counted
from hpo_batch.cli.targets import Target
from hpo_batch.errors import UsageError, WorkloadError
from hpo_batch.probe.estimate import estimate
from hpo_batch.store import text
from hpo_batch.store.queries.record import Record
from hpo_batch.units import positive_int
from hpo_batch.workload.workload import Workload

FIELDS = ("number", "params", "batch_size", "max_batch", "estimated_bytes", "verdict", "error")
_VERDICTS = ("fits", "smaller_batch", "too_big", "pruned", "failed")
_Z_95 = 1.96


class Survey:
    """Draws from ``workload(trial)``. ``batch_size`` is a number or a parameter's name, as typed."""

    def __init__(
        self, target: Target, *, gpu: str | None, budget: str | None, batch_size: str | None, seed: int
    ) -> None:
        if not target.accepts("a trial"):
            raise UsageError(
                f"{target.text} must be a function of one argument, the trial. "
                "For a fixed workload, use `hpo-batch estimate`."
            )
        self._target, self._gpu, self._budget, self._batch_size = target, gpu, budget, batch_size
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        self._trials: list[Record] = []
        self._judged: dict[str, dict[str, Any]] = {}
        self._caveats: dict[str, None] = {}

    def draw(self) -> None:
        """One corner of a space that fails says nothing of the rest, so it is counted and passed over."""
        trial = self._study.ask()
        try:
            work = self._target.workload(trial)
            if (key := repr(trial.params)) not in self._judged:
                self._judged[key] = self._judge(work, self._size_in(trial.params))
            found = self._judged[key]
        except optuna.TrialPruned:
            found = {"verdict": "pruned"}
        except WorkloadError as error:
            found = {"verdict": "failed", "error": str(error)}
        params = json.loads(text.json_text(trial.params))
        self._trials.append(Record(dict.fromkeys(FIELDS), number=trial.number, params=params, **found))

    def summary(self) -> dict[str, Any]:
        counts = Counter(trial.verdict for trial in self._trials)
        judged = len(self._trials) - counts["pruned"] - counts["failed"]
        if not judged:
            cause = next((trial.error for trial in self._trials if trial.error), "The function pruned each.")
            raise WorkloadError(f"No draw gave a workload that could be traced. {cause}")
        return {
            "share_fits": counts["fits"] / judged,
            "share_interval": _wilson_interval(counts["fits"], judged),
            **{verdict: counts[verdict] for verdict in _VERDICTS},
            "caveats": list(self._caveats),
            "trials": self._trials,
        }

    def _size_in(self, params: dict[str, Any]) -> int:
        given = self._batch_size
        if given is None:
            if "batch_size" not in params:
                self._caveats['With no "batch_size" drawn, "fits" means one sample. See --batch-size.'] = None
            return positive_int(params.get("batch_size", 1), "batch_size")
        if given.lstrip("+-").isdecimal():
            return positive_int(int(given), "--batch-size")
        if given not in params:
            raise UsageError(
                f"--batch-size {given!r} is no number, and none of the parameters {list(params)}."
            )
        return positive_int(params[given], given)

    def _judge(self, work: Workload, size: int) -> dict[str, Any]:
        guess = estimate(work, gpu=self._gpu, budget=self._budget, up_to=size)
        self._caveats.update(dict.fromkeys(guess.caveats))
        return {
            "batch_size": size,
            "max_batch": guess.max_batch,
            "estimated_bytes": guess.bytes_at(size),
            "verdict": "fits"
            if guess.max_batch >= size
            else "smaller_batch"
            if guess.max_batch
            else "too_big",
        }


def conclusions(found: Record) -> list[str]:
    judged = found.fits + found.smaller_batch + found.too_big
    low, high = found.share_interval
    lines = [
        f"An estimated {found.share_fits:.0%} of the space fits {found.gpu}: {found.fits} of "
        f"{counted(judged, 'draw')} (95% interval: {low:.0%} to {high:.0%})."
    ]
    if found.smaller_batch:
        lines.append(f'{found.smaller_batch} more would fit with too_big="shrink" or "split".')
    if found.too_big:
        lines.append(f"{found.too_big} would not fit at any batch size.")
    if found.failed:
        error = next(trial.error for trial in found.trials if trial.error)
        lines.append(f"{found.failed} failed and are left out. The first: {error.strip().splitlines()[-1]}")
    return lines + [f"Caveat: {caveat}" for caveat in found.caveats]


def _wilson_interval(hits: int, draws: int) -> list[float]:
    """
    >>> _wilson_interval(15, 30)
    [0.332, 0.668]
    """
    centre = (hits + _Z_95**2 / 2) / (draws + _Z_95**2)
    reach = _Z_95 * math.sqrt(hits * (draws - hits) / draws + _Z_95**2 / 4) / (draws + _Z_95**2)
    return [round(max(centre - reach, 0.0), 3), round(min(centre + reach, 1.0), 3)]
