"""Choose which sizes to run. A pure function of a curve, past observations and an `attempt` callable."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from hpo_batch.memory import evidence
from hpo_batch.memory.curve import Curve
from hpo_batch.records import Bound, Observation

# Aiming a little under the limit lets a slightly low prediction pass at the first attempt.
_AIM = 0.985
# A size is run, whatever the curve says, if it is the one asked for and is predicted this near.
_NEAR = 1.03
_WORTH_ANOTHER_ATTEMPT = 1.05
_FULL = 0.92
_MOST_ATTEMPTS_FOR_MEMORY = 12
_MOST_LOST = 4


@dataclass(frozen=True)
class Lost:
    """An attempt that crashed, hung or was killed. It bounds this search, and is no fact about the model."""

    batch_size: int
    message: str


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    max_batch: int
    bound: Bound
    peak_bytes: int  # when nothing fits, what the smallest size needs
    curve: Curve  # corrected by every measurement
    witness: Observation | None  # the real steps that vouch for max_batch
    wall: Observation | Lost | None  # the failure that stops a larger size


def search(
    curve: Curve,
    known: Iterable[Observation],
    attempt: Callable[[int], Observation | Lost],
    *,
    allowed_bytes: int,
    up_to: int,
    hunches: Sequence[int] = (),
    unvouched: Container[int] = (),
    refit: Callable[[int], Curve | None] = lambda size: None,
) -> SearchResult:
    """Find the largest size that is safe by measurement.

    It always ends, since each attempt lies strictly between the best pass and the first failure.

    Args:
        hunches: Sizes to try first, while the answer is open.
        unvouched: Sizes that are safe only if they are run themselves.
        refit: Asked before a size is run. It may return a better curve, finitely often.
    """
    seen: list[Observation | Lost] = list(known)
    waiting, attempts = list(hunches), 0
    while True:
        bracket = _Bracket(curve, seen, allowed_bytes, up_to, unvouched)
        size = bracket.next_size(attempts)
        if size is None:
            return bracket.finding()
        waiting = [hunch for hunch in waiting if bracket.best < hunch <= bracket.ceiling]
        if waiting:
            size = waiting.pop(0)
        elif better := refit(size):
            curve = better
            continue
        seen.append(attempt(size))
        attempts += 1


def predict(curve: Curve, known: Iterable[Observation], *, allowed_bytes: int, up_to: int) -> int:
    """The size that a search would most likely end at."""
    bracket = _Bracket(curve, list(known), allowed_bytes, up_to)
    if bracket.next_size(0) is None:
        return bracket.best
    return max(bracket.best, bracket.curve.largest(allowed_bytes, bracket.ceiling))


class _Bracket:
    """What the observations so far say under one budget."""

    def __init__(
        self,
        curve: Curve,
        seen: Sequence[Observation | Lost],
        allowed_bytes: int,
        up_to: int,
        unvouched: Container[int] = (),
    ) -> None:
        observations = [item for item in seen if isinstance(item, Observation)]
        self.curve = curve.corrected(observations)
        self.allowed_bytes, self.up_to = allowed_bytes, up_to
        self.lost = len(seen) - len(observations)
        self.failures = [item for item in seen if self._first_unsafe(item) <= up_to]
        self.wall = min(self.failures, key=self._first_unsafe, default=None)
        self.ceiling = int(self._first_unsafe(self.wall)) - 1 if self.wall else up_to
        passes = [item for item in observations if item.tensor_bytes and item.peak_bytes <= allowed_bytes]
        self.witness = None if self.ceiling in unvouched else self._larger_pass(passes, seen)
        self.best = self.ceiling
        if self.witness is None:
            below = [item for item in passes if item.batch_size <= self.ceiling]
            self.witness = max(below, key=lambda item: (item.batch_size, item.peak_bytes), default=None)
            self.best = self.witness.batch_size if self.witness else 0

    def next_size(self, attempts: int) -> int | None:
        if self.best == self.ceiling or (self.best and self.lost >= _MOST_LOST):
            return None
        if not self.best and sum(self.curve.resident.values()) > self.allowed_bytes:
            return None
        if self.wall is None and self.curve.fits(self.up_to, int(self.allowed_bytes * _NEAR)):
            return self.up_to
        # Where the optimizer sets the peak, a pass can lie above the aim and still be far from the limit.
        halfway_bytes = (self.witness.peak_bytes + self.allowed_bytes) // 2 if self.witness else 0
        hoped = self.curve.largest(max(int(self.allowed_bytes * _AIM), halfway_bytes), self.ceiling)
        return self._improve(hoped, attempts) if self.best else self._retreat(hoped)

    def finding(self) -> SearchResult:
        if not self.witness:
            need_bytes = max(self.curve.bytes_at(1), self.allowed_bytes + 1)
        elif self.witness.batch_size == self.best:
            need_bytes = self.witness.peak_bytes
        else:
            need_bytes = min(self.curve.bytes_at(self.best, self.allowed_bytes), self.witness.peak_bytes)
        is_stopped = self.best == self.ceiling or self._is_wall_unexplained()
        wall = self.wall if is_stopped else None
        bound: Bound = "ceiling" if self.best == self.up_to else "kernel" if _is_kernel(wall) else "memory"
        return SearchResult(
            max_batch=self.best,
            bound=bound,
            peak_bytes=need_bytes,
            curve=self.curve,
            witness=self.witness,
            wall=wall,
        )

    def _improve(self, hoped: int, attempts: int) -> int | None:
        assert self.witness is not None
        is_unexplained = self._is_wall_unexplained()
        if is_unexplained and _is_kernel(self.wall) and hoped >= self.ceiling:
            return self._middle()
        if attempts >= _MOST_ATTEMPTS_FOR_MEMORY or (is_unexplained and self.best >= self.ceiling * _FULL):
            return None
        if is_unexplained:
            return self._middle()
        is_full = self.witness.peak_bytes >= self.allowed_bytes * _FULL
        if is_full and hoped <= self.best * _WORTH_ANOTHER_ATTEMPT:
            return None
        # With room to spare, only a measurement may rule the next size out.
        size = max(hoped, self.best + 1)
        return self._middle() if self.wall and attempts >= 7 else size

    def _retreat(self, hoped: int) -> int:
        """Nothing has passed yet. One sample takes other paths and breaks BatchNorm, so it comes last."""
        floor = min(2, self.ceiling)
        if self.wall is None or self.wall.batch_size > self.ceiling + 1:  # none, or a late OOM
            return max(hoped, floor)
        if _is_kernel(self.wall):
            return floor  # if this fails too, the error is a bug and no limit
        assert isinstance(self.wall, Observation)
        if not self.wall.tensor_bytes or len(self.failures) > 3:
            overshoot = max(self.wall.peak_bytes / self.allowed_bytes, 1)
            share = 0.93 / overshoot**2 * 0.4 ** (len(self.failures) - 1) ** 1.5
            hoped = min(hoped, int(self.wall.batch_size * share))
        return max(hoped, floor)

    def _middle(self) -> int:
        return max(min(math.isqrt(self.best * (self.ceiling + 1)), self.ceiling), self.best + 1)

    def _is_wall_unexplained(self) -> bool:
        """Whether the curve passes the size that failed, and so cannot tell where failures begin."""
        if self.wall is None or (isinstance(self.wall, Observation) and self.wall.outcome == "late_oom"):
            return False
        return self.curve.fits(self.ceiling + 1, self.allowed_bytes)

    def _first_unsafe(self, item: Observation | Lost) -> float:
        if isinstance(item, Lost) or item.outcome == "kernel":
            return item.batch_size
        if item.outcome == "late_oom":
            return evidence.first_unsafe_after_late_oom(
                item.batch_size, item.allowed_bytes, self.allowed_bytes
            )
        if item.tensor_bytes and item.peak_bytes <= self.allowed_bytes:
            return math.inf
        # A caching allocator that had more room took more than it needs, so its peak proves no failure.
        is_over = not self.curve.caching and item.peak_bytes > self.allowed_bytes
        is_oom = item.outcome == "oom" and item.allowed_bytes >= self.allowed_bytes
        return item.batch_size if is_over or is_oom else math.inf

    def _larger_pass(
        self, passes: list[Observation], seen: Sequence[Observation | Lost]
    ) -> Observation | None:
        """A pass that vouches for the ceiling: no failure lies below it, and the model passes both sizes."""
        real = (item for item in seen if isinstance(item, Lost) or item.outcome != "late_oom")
        first_failure = min(map(self._first_unsafe, real), default=math.inf)
        larger = [item for item in passes if self.ceiling <= item.batch_size < first_failure]
        nearest = min(larger, key=lambda item: (item.batch_size, -item.peak_bytes), default=None)
        if nearest is None or nearest.batch_size == self.ceiling:
            return nearest
        sizes = (self.ceiling, nearest.batch_size)
        return (
            nearest
            if self.ceiling > 1 and all(self.curve.fits(n, self.allowed_bytes) for n in sizes)
            else None
        )


def _is_kernel(wall: Observation | Lost | None) -> bool:
    return isinstance(wall, Lost) or (wall is not None and wall.outcome == "kernel")
