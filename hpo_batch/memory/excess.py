"""What a study's training holds beyond what its workloads describe, learned from its trials."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

# An OOM shows that there is an excess, and not how large. Stepping back by this much survives one of 60%,
# and still leaves two thirds of the batch. The next trial then measures it.
_STEP_BACK = 1.45
# A tensor takes a little more of the allocator than its size.
_ROUNDING = 1.05
_NEAR_A_COPY = 0.1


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
    def fit(cls, overruns: Sequence[Overrun]) -> "Excess":
        """The form that suits the trials best, sized for the worst. They are in the order of their numbers.

        >>> def overrun(described, excess):
        ...     return Overrun(described_bytes=described, weight_bytes=7, excess_bytes=excess)
        >>> Excess.fit([overrun(10_000, 5_000), overrun(40_000, 20_000)]).share
        0.5
        >>> Excess.fit([overrun(10_000, 5_000), overrun(40_000, 5_000)]).fixed_bytes
        5000
        """
        if not overruns:
            return cls()
        measured = [seen for seen in overruns if not seen.failed_bytes]
        unexplained = [
            failed
            for index, failed in enumerate(overruns)
            if failed.failed_bytes and not any(_explains(later, failed) for later in overruns[index + 1 :])
        ]
        # A small step may be outdone by its validation, which adds nothing to a step near the limit.
        largest_bytes = max((seen.described_bytes for seen in measured), default=0)
        telling = [seen for seen in measured if seen.described_bytes >= largest_bytes / 2] + unexplained
        fixed = cls(fixed_bytes=max(seen.excess_bytes for seen in telling))
        per_weight = cls(per_weight=max(seen.excess_bytes / max(seen.weight_bytes, 1) for seen in telling))
        share = cls(share=max(seen.excess_bytes / max(seen.described_bytes, 1) for seen in telling))
        # Of forms that are equally good, as all are for one trial, the first is taken.
        are_copies = measured and all(seen.copies_of_the_weights for seen in measured)
        forms = [per_weight, fixed, share] if are_copies else [fixed, share, per_weight]
        best = min(forms, key=lambda form: _error_kib(form, measured or unexplained))
        ceilings = [int(seen.failed_bytes / _STEP_BACK) for seen in unexplained if not seen.is_capped]
        return replace(best, most_bytes=min(ceilings, default=0), is_uncertain=bool(unexplained))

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


def _explains(later: Overrun, failed: Overrun) -> bool:
    """A much smaller trial says little about an excess that may grow with the step."""
    return not later.failed_bytes and later.described_bytes >= failed.described_bytes / _STEP_BACK**2
