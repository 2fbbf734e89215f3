"""What a study's training holds beyond what its workloads describe, learned from its trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

# An OOM shows that there is an excess, and not how large. Stepping back by this much survives one of 60%,
# and still leaves two thirds of the batch. The next trial then measures it.
_STEP_BACK = 1.45
# A tensor takes a little more of the allocator than its size.
_ROUNDING = 1.05
_NEAR_A_COPY = 0.1
# An allowance is at most a little more than the latest trials needed. So one odd trial is soon forgotten,
# and the few that differ by chance do not lower it.
_LATEST_TRIALS, _OVER_THE_LATEST = 4, 1.1


@dataclass(frozen=True, kw_only=True)
class Overrun:
    """How much more one trial held than its probe did, which may be nothing.

    Attributes:
        described_bytes: The peak of the tensors in the probe.
        excess_bytes: How much more the training held. After an OOM, it is only a lower bound.
        failed_bytes: After an OOM, what the allocator reserved in the probe; else 0.
        is_capped: It ran out of its share of the GPU, and not of the whole.
    """

    described_bytes: int
    weight_bytes: int
    excess_bytes: int
    failed_bytes: int = 0
    is_capped: bool = False

    @property
    def copies_of_the_weights(self) -> int:
        """0 unless the excess looks like some."""
        copies = self.excess_bytes / max(self.weight_bytes, 1)
        return round(copies) if copies < 4 and abs(copies - round(copies)) < _NEAR_A_COPY else 0


@dataclass(frozen=True, kw_only=True)
class Excess:
    """A fixed amount, a multiple of the weights, or a share of the whole step.

    Attributes:
        most_bytes: While an OOM is unexplained, a step is lowered to this if it can be; else 0.
        is_uncertain: A trial has run out of memory, and none has measured why. So reserve all there is.
    """

    fixed_bytes: int = 0
    per_weight: float = 0.0
    share: float = 0.0
    most_bytes: int = 0
    is_uncertain: bool = False

    @classmethod
    def fit(cls, trials: Sequence[Overrun | None]) -> "Excess":
        """The form that suits the trials best, sized for the worst, unless the latest all needed less.

        Args:
            trials: Those that trained, oldest first, with None for one that showed no excess.

        >>> def overrun(described, excess):
        ...     return Overrun(described_bytes=described, weight_bytes=7, excess_bytes=excess)
        >>> Excess.fit([overrun(10_000, 5_000), overrun(40_000, 20_000)]).share
        0.5
        >>> Excess.fit([overrun(10_000, 5_000), overrun(40_000, 5_000)]).fixed_bytes
        5000
        >>> Excess.fit([overrun(10_000, 5_000), *[overrun(10_000, 0)] * 4]) == Excess()
        True
        """
        measured = [seen for seen in trials if seen and not seen.failed_bytes]
        latest = [seen for seen in trials[-_LATEST_TRIALS:] if seen]
        latest = [seen for index, seen in enumerate(latest) if not _is_explained(seen, latest[index + 1 :])]
        if not latest:
            return cls()
        unexplained = [seen for seen in latest if seen.failed_bytes]
        # A small step may be outdone by its validation, which adds nothing to a step near the limit.
        largest_bytes = max((seen.described_bytes for seen in measured), default=0)
        telling = [seen for seen in measured if seen.described_bytes >= largest_bytes / 2] + unexplained

        def excess_per(unit: Callable[[Overrun], int]) -> float:
            worst, lately = (
                max(seen.excess_bytes / max(unit(seen), 1) for seen in some) for some in (telling, latest)
            )
            return min(worst, lately * _OVER_THE_LATEST)

        fixed = cls(fixed_bytes=int(excess_per(lambda seen: 1)))
        per_weight = cls(per_weight=excess_per(lambda seen: seen.weight_bytes))
        share = cls(share=excess_per(lambda seen: seen.described_bytes))
        # Of forms that are equally good, as all are for one trial, the first is taken.
        are_copies = measured and all(seen.copies_of_the_weights for seen in measured)
        forms = [per_weight, fixed, share] if are_copies else [fixed, share, per_weight]
        best = min(forms, key=lambda form: _error_kib(form, measured or unexplained))
        ceilings = [int(seen.failed_bytes / _STEP_BACK) for seen in unexplained if not seen.is_capped]
        return replace(best, most_bytes=min(ceilings, default=0), is_uncertain=bool(unexplained))

    def fallbacks(self, can_be_lowered: bool) -> list["Excess"]:
        """What to allow for, in turn, until a trial is not refused.

        The last takes nothing from the budget. It reserves all of it, in case the excess is real.
        """
        if self == Excess():
            return [self]
        known = replace(self, most_bytes=0)
        return list(dict.fromkeys([self if can_be_lowered else known, known, Excess(is_uncertain=True)]))

    @property
    def takes_bytes(self) -> bool:
        return replace(self, is_uncertain=False) != Excess()

    def bytes_beside(self, described_bytes: int, weight_bytes: int) -> int:
        return int(self._constant_bytes(weight_bytes) + self.share * described_bytes)

    def left_of(self, budget_bytes: int, weight_bytes: int) -> int:
        """What a budget leaves for the step as it is described."""
        return max(int((budget_bytes - self._constant_bytes(weight_bytes)) / (1 + self.share)), 1)

    def _constant_bytes(self, weight_bytes: int) -> float:
        return (self.fixed_bytes + self.per_weight * weight_bytes) * _ROUNDING


def _error_kib(form: Excess, overruns: Sequence[Overrun]) -> int:
    errors = (
        form.fixed_bytes
        + form.per_weight * seen.weight_bytes
        + form.share * seen.described_bytes
        - seen.excess_bytes
        for seen in overruns
    )
    return round(sum(map(abs, errors)) / 1024)


def _is_explained(seen: Overrun, later: Sequence[Overrun]) -> bool:
    """Whether it is an OOM whose excess has been measured since. A much smaller trial says too little."""
    least_bytes = seen.described_bytes / _STEP_BACK**2
    return bool(seen.failed_bytes) and any(
        not trial.failed_bytes and trial.described_bytes >= least_bytes for trial in later
    )
