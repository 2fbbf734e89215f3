"""Narrow the range between the largest size that passed and the smallest that failed, guided by a curve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hpo_batch.memory import safe_sizes
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.model import AIM, NEAR
from hpo_batch.records import Bound, Observation

# A gain of less than 5% is not worth an attempt.
_LEAST_GAIN = 1.05
_LEAST_GAIN_OVER_A_STORED_PASS = 1.08  # a first attempt also costs the start of a worker
# A pass that uses this much of the budget, or reaches this much of a size that failed, is near enough.
_FULL = 0.92
# After each failure that the curve did not foresee, the share of its size to try: first near, then far.
_SHARES_AFTER_FAILURES = (0.93, 0.37, 0.07, 0.008)
# Under a caching allocator the likeliest cause is fragmentation, which a second small step mostly escapes.
_SHARES_AFTER_FAILURES_WITH_A_CACHE = (0.93, 0.85, 0.45, 0.07, 0.008)
# Where the curve keeps aiming too high, bisection ends sooner.
_ATTEMPTS_BEFORE_BISECTION = 7
# Where it keeps aiming too low, the size doubles.
_ATTEMPTS_BEFORE_DOUBLING = 2
_MOST_ATTEMPTS_FOR_MEMORY = 12
_MOST_LOST = 4


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """Where a search ended.

    Attributes:
        peak_bytes: The peak at `max_batch`; when nothing fits, what the smallest size needs.
        curve: Corrected by every measurement.
        multiple: Only multiples of this were tried.
        best_pass: The real steps that show `max_batch` to be safe.
        first_failure: The failure that stops a larger size.
    """

    max_batch: int
    bound: Bound
    peak_bytes: int
    curve: Curve
    multiple: int
    best_pass: Observation | None
    first_failure: Observation | None


class Bracket:
    """What the observations so far say under one budget.

    Asking for `next_size` and running it always ends, since it lies above `best` and at most at `ceiling`.

    Args:
        multiple: Only multiples of this are tried or answered.
        fragments: Whether a replay of epochs fails a size that the curve passes.
        lost_workers: How many of the failures were a crash, a hang or a kill.

    Attributes:
        best: The largest size that is known to be safe.
        ceiling: The largest size that no failure rules out.
    """

    def __init__(
        self,
        curve: Curve,
        seen: Sequence[Observation],
        *,
        allowed_bytes: int,
        up_to: int,
        multiple: int = 1,
        fragments: Callable[[int], bool] = lambda size: False,
        lost_workers: int = 0,
    ) -> None:
        self.curve = curve.corrected(seen)
        self._allowed_bytes, self.multiple = allowed_bytes, multiple
        self._up_to = self._round_down(up_to)
        self._lost, self._fragments = lost_workers, fragments
        self._failures = [item for item in seen if self._first_unsafe(item) <= up_to]
        self._failure = min(self._failures, key=self._first_unsafe, default=None)
        first_unsafe = int(self._first_unsafe(self._failure)) if self._failure else up_to + 1
        self.ceiling = self.best = self._round_down(first_unsafe - 1)
        self._pass = (
            safe_sizes.pass_for(self.ceiling, seen, allowed_bytes, self.curve) if self.ceiling else None
        )
        if self._pass is None:
            passes = [
                item
                for item in seen
                if safe_sizes.has_passed(item, allowed_bytes)
                and item.batch_size <= self.ceiling
                and item.batch_size % multiple == 0
            ]
            self._pass = max(passes, key=lambda item: (item.batch_size, item.peak_bytes), default=None)
            self.best = self._pass.batch_size if self._pass else 0

    @property
    def open_sizes(self) -> range:
        """The sizes that have neither passed nor been ruled out."""
        return range(self.best + self.multiple, self.ceiling + 1, self.multiple)

    def next_size(self, attempts: int = 0, *, checks_below: bool = False) -> int | None:
        """The size to run after so many attempts, or None if the answer stands.

        Args:
            checks_below: Whether the sizes just below it must pass the curve too, which takes many replays.
        """
        allowed_bytes = self._allowed_bytes
        if self.best == self.ceiling or (self.best and self._lost >= _MOST_LOST):
            return None
        if not self.best and sum(self.curve.resident.values()) > allowed_bytes:
            return None
        if self.ceiling == self._up_to and self.curve.fits(self._up_to, int(allowed_bytes * NEAR)):
            return self._up_to
        # Where the optimizer sets the peak, a pass can lie above the aim and still be far from the limit.
        halfway_bytes = (self._pass.peak_bytes + allowed_bytes) // 2 if self._pass else 0
        aim_bytes = max(int(allowed_bytes * AIM), halfway_bytes)
        is_full = self._pass and self._pass.peak_bytes >= allowed_bytes * _FULL
        # Most cache hits end in one of these two ways, which spare them the replays of a bisection.
        if self._is_failure_unforeseen():
            if self.best >= self.ceiling * _FULL and not self._is_stopped_by_a_kernel():
                return None
        elif is_full:
            gain = _LEAST_GAIN if attempts else _LEAST_GAIN_OVER_A_STORED_PASS
            if not self.curve.fits(int(self.best * gain) + 1, aim_bytes):
                return None
        hoped = self.curve.largest(aim_bytes, self.ceiling, checks_below)
        size = self._improve(hoped, attempts) if self.best else self._retreat(hoped)
        if size is None:
            return None
        return min(max(self._round_down(size), self.best + self.multiple), self.ceiling)

    def predict(self) -> int:
        """The size at which the search will most likely end."""
        if self.next_size() is None:
            return self.best
        return max(self.best, self._round_down(self.curve.largest(self._allowed_bytes, self.ceiling)))

    def result(self) -> SearchResult:
        if not self._pass:
            need_bytes = max(self.curve.bytes_at(1), self._allowed_bytes + 1)
        elif self._pass.batch_size == self.best:
            need_bytes = self._pass.peak_bytes
        else:
            need_bytes = min(self.curve.bytes_at(self.best, self._allowed_bytes), self._pass.peak_bytes)
        failure = self._failure if self.best == self.ceiling or self._is_failure_unforeseen() else None
        bound: Bound = "memory"
        if failure and failure.outcome == "kernel":
            bound = "kernel"
        elif self.best == self._up_to > 0:
            bound = "ceiling"
        return SearchResult(
            max_batch=self.best,
            bound=bound,
            peak_bytes=need_bytes,
            curve=self.curve,
            multiple=self.multiple,
            best_pass=self._pass,
            first_failure=failure,
        )

    def _improve(self, hoped: int, attempts: int) -> int | None:
        assert self._pass is not None
        is_unforeseen = self._is_failure_unforeseen()
        if is_unforeseen and self._is_stopped_by_a_kernel() and hoped >= self.ceiling:
            return self._middle()  # such a limit is exact, and worth finding exactly
        if attempts >= _MOST_ATTEMPTS_FOR_MEMORY:
            return None
        if is_unforeseen:
            # A replay of real allocations is seldom wrong by much.
            near = int(self.ceiling * _SHARES_AFTER_FAILURES[0]) if self._count_unreplayed() == 1 else 0
            return None if self.best >= self.ceiling * _FULL else max(self._middle(), near)
        least = self.best * _LEAST_GAIN
        is_full = self._pass.peak_bytes >= self._allowed_bytes * _FULL
        if hoped <= least and (is_full or (self._failure and self.ceiling < least)):
            return None
        if self._failure and attempts >= _ATTEMPTS_BEFORE_BISECTION:
            return self._middle()
        # With room to spare, only a measurement may rule the next size out.
        if hoped <= least and attempts >= _ATTEMPTS_BEFORE_DOUBLING:
            return self._middle() if self._failure else 2 * self.best
        return max(hoped, math.ceil(least))

    def _retreat(self, hoped: int) -> int:
        """Nothing has passed yet. One sample takes other paths and breaks BatchNorm, so it comes last."""
        failure, floor = self._failure, 2
        if failure is None or failure.outcome == "late_oom" or self._count_unreplayed() == 0:
            return max(hoped, floor)
        if self._is_stopped_by_a_kernel():
            return floor  # if this fails too, the error is a bug and no limit
        # A failure that ran to its end has corrected the curve, unless several have not been enough.
        shares = _SHARES_AFTER_FAILURES_WITH_A_CACHE if self.curve.caching else _SHARES_AFTER_FAILURES
        if not failure.tensor_bytes or len(self._failures) >= len(shares):
            share = shares[: self._count_unreplayed() or len(self._failures)][-1]
            overshoot = max(failure.peak_bytes / self._allowed_bytes, 1)
            # The attempt was stopped on its way up, so we saw only part of its overshoot. Count it twice.
            hoped = min(hoped, int(failure.batch_size * share / overshoot**2))
        return max(hoped, floor)

    def _middle(self) -> int:
        return math.isqrt(self.best * (self.ceiling + 1))

    def _is_failure_unforeseen(self) -> bool:
        """Whether the curve passes the size that failed, and so cannot tell where failures begin."""
        if self._failure is None or self._failure.outcome == "late_oom":
            return False
        is_passed = self.curve.fits(self._failure.batch_size, self._allowed_bytes)
        return is_passed and self._count_unreplayed() != 0

    def _count_unreplayed(self) -> int | None:
        """The OOMs that a replay of real allocations does not show. None without such a recording."""
        if not self.curve.step_ends or any(seen.outcome != "oom" for seen in self._failures):
            return None
        sizes = (seen.batch_size for seen in self._failures)
        return sum(self.curve.fits(size, self._allowed_bytes) and not self._fragments(size) for size in sizes)

    def _is_stopped_by_a_kernel(self) -> bool:
        return self._failure is not None and self._failure.outcome == "kernel"

    def _first_unsafe(self, seen: Observation) -> float:
        return safe_sizes.first_unsafe(seen, self._allowed_bytes, caching=self.curve.caching)

    def _round_down(self, size: int) -> int:
        return size // self.multiple * self.multiple
