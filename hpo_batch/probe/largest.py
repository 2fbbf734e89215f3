"""The search behind `Prober.largest`. Each input size is a workload of its own, with its own rows."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

from hpo_batch.errors import WorkloadError, warn
from hpo_batch.memory.model import AIM
from hpo_batch.probe.series import Forecast

# Traces narrow the limit down to this. A gain of less than the second is not worth real steps.
_PRECISION, _LEAST_GAIN = 1.025, 1.05
# Real steps that need this share of what their trace does have followed it.
_SAME_NEED = 0.95
# A pass that reaches this much of a size that failed is near enough.
_NEAR_ENOUGH = 0.9
# After each failure with no pass yet, the share of its size to try: first near, then far.
_SHARES_AFTER_FAILURES = (0.92, 0.7, 0.35, 0)
# An input is really made for each trace, so sizes grow by steps that the host can afford.
_MOST_GROWTH = 4
# Where the allocator model fails whole epochs, so many sizes just below are looked at.
_SIZES_NEAR = 6


class Measurement(NamedTuple):
    """What real steps showed at one input size."""

    fits: bool
    share: float  # of the budget, at their peak
    error: str = ""  # what they raised, if that was not for want of memory


def largest_input(
    sizes: range, forecast: Callable[[int], Forecast], run: Callable[[int], Measurement]
) -> int:
    """A size at which real steps have passed, and which is near the largest such size; 0 if none has."""
    search = _Search(sizes, forecast)
    while size := search.next_size():
        search.measured[size] = run(size)
    errors = {size: found.error for size, found in search.measured.items() if found.error}
    if not search.best and sizes[0] in errors:
        raise WorkloadError(f"The workload raised at its smallest size, {sizes[0]}: {errors[sizes[0]]}")
    errors |= {
        size: found.error for size, found in search.forecasts.items() if found.error and search.is_traced
    }
    if near := [size for size in errors if search.best < size <= search.best / _NEAR_ENOUGH + sizes.step]:
        warn(
            f"The answer {search.best} is bounded by an error, and not by memory. If the model takes only "
            f"some sizes, pass multiple_of=. At {min(near)} the workload raised {errors[min(near)]}"
        )
    return search.best


class _Search:
    """Traces choose the size to run, and each measurement corrects them. Without traces it bisects."""

    def __init__(self, sizes: range, forecast: Callable[[int], Forecast]) -> None:
        self.measured: dict[int, Measurement] = {}
        self.forecasts: dict[int, Forecast] = {}
        self._sizes, self._trace = sizes, forecast
        self.is_traced = not self._forecast(sizes[0]).error

    @property
    def best(self) -> int:
        return max((size for size, found in self.measured.items() if found.fits), default=0)

    def next_size(self) -> int:
        """The size to run, or 0 if the answer stands."""
        sizes, best = self._sizes, self.best
        failures = [size for size, found in self.measured.items() if not found.fits]
        still_open = sizes[bisect_right(sizes, best) : bisect_left(sizes, min(failures, default=math.inf))]
        if not still_open or (failures and best >= still_open[-1] * _NEAR_ENOUGH):
            return 0
        if best and failures:
            return _at_least(math.sqrt(best * failures[-1]), still_open)
        if failures:
            size = _at_least(failures[-1] * _SHARES_AFTER_FAILURES[: len(failures)][-1], still_open)
            return min(size, self._predicted(still_open) or size) if self.is_traced else size
        if not self.is_traced:
            return _at_least(best * _MOST_GROWTH, still_open)
        if not best:
            return self._predicted(still_open) or sizes[0]  # only real steps may say that nothing fits
        least = _at_least(best * _LEAST_GAIN, still_open)
        # One measurement that is far below its trace does not show how the need grows.
        is_misled = (
            len(self.measured) == 1 and self.measured[best].share < self._forecast(best).share * _SAME_NEED
        )
        return self._predicted(still_open[still_open.index(least) :]) or (
            _at_least(best / _NEAR_ENOUGH, still_open) if is_misled else 0
        )

    def _predicted(self, sizes: range) -> int:
        """The largest size that its traces pass, or 0."""
        if not self._should_fit(low := sizes[0]):
            return 0
        high = sizes[-1] + sizes.step
        while high - low > sizes.step and (high > sizes[-1] or high > low * _PRECISION):
            growth = _MOST_GROWTH if self._forecast(low).share < 1 / _MOST_GROWTH else 2
            guess = low * growth if high > sizes[-1] else math.sqrt(low * high)
            size = _at_least(guess, range(low + sizes.step, high, sizes.step))
            low, high = (size, high) if self._should_fit(size) else (low, size)
        near = [_at_least(low * AIM**step, sizes) for step in range(_SIZES_NEAR)]
        return next((size for size in near if size == sizes[-1] or not self._forecast(size).fragments), low)

    def _should_fit(self, size: int) -> bool:
        """By its trace, corrected by the line through the last two measurements."""
        shares = [
            (self._forecast(each).share, found.share)
            for each, found in self.measured.items()
            if not found.error
        ]
        (first_traced, first_real), (traced, real) = [(0.0, 0.0), *(shares or [(1.0, 1.0)])][-2:]
        rises = (traced - first_traced) * (real - first_real) > 0
        slope = (real - first_real) / (traced - first_traced) if rises else real / traced
        most = 1 if self.best or size == self._sizes[-1] else AIM
        return not self._forecast(size).error and real + slope * (self._forecast(size).share - traced) <= most

    def _forecast(self, size: int) -> Forecast:
        if size not in self.forecasts:
            self.forecasts[size] = self._trace(size)
        return self.forecasts[size]


def _at_least(size: float, sizes: range) -> int:
    """The nearest of the sizes from above, or the last."""
    return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]
