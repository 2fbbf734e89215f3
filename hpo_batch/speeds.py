"""How fast a workload's steps are at each batch size, and which sizes are worth timing."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hpo_batch.formatting import efficient_in_words
from hpo_batch.records import TIMED, Observation
from hpo_batch.units import format_bytes

# A batch is efficient if it has this share of the best speed.
_FAST_ENOUGH = 0.9
# Beyond so many sizes, only a clear fall in speed is looked into.
_FEW_SIZES = 5


@dataclass(frozen=True, kw_only=True)
class Speed:
    """The steps at one batch size.

    Attributes:
        step_seconds: From a batch on the host to the end of its update. Loading the data is not in it.
        peak_bytes: What the steps took of the budget.
    """

    batch_size: int
    step_seconds: float
    peak_bytes: int

    @property
    def samples_per_second(self) -> float:
        return self.batch_size / self.step_seconds


class Speeds(tuple[Speed, ...]):
    """The sizes that were timed, smallest first. Print it, or iterate over its rows."""

    __slots__ = ()

    @property
    def efficient_batch(self) -> int:
        """The smallest size within 10% of the best speed; 0 when nothing fits."""
        return _efficient({row.batch_size: row.step_seconds for row in self})

    def __str__(self) -> str:
        if not self:
            return "No batch fits."
        lines = [f"{'batch':>7} {'step':>12} {'samples/s':>12} {'peak':>11}"]
        for row in self:
            step, peak = f"{row.step_seconds * 1000:,.2f} ms", format_bytes(row.peak_bytes)
            lines.append(f"{row.batch_size:>7} {step:>12} {row.samples_per_second:>12,.1f} {peak:>11}")
        return "\n".join([*lines, efficient_in_words(self.efficient_batch)])


def speeds_in(observations: Iterable[Observation]) -> Speeds:
    """Where several nodes have timed a size, the fastest was the least disturbed."""
    timed = [seen for seen in observations if seen.key == TIMED and seen.seconds > 0]
    fastest = {seen.batch_size: seen for seen in sorted(timed, key=lambda seen: -seen.seconds)}
    return Speeds(
        Speed(batch_size=size, step_seconds=seen.seconds, peak_bytes=seen.peak_bytes)
        for size, seen in sorted(fastest.items())
    )


def sizes_to_time(smallest: int, limit: int) -> tuple[int, ...]:
    """
    >>> sizes_to_time(2, 100), sizes_to_time(3, 12), sizes_to_time(2, 1), sizes_to_time(2, 0)
    ((2, 4, 8, 16, 32, 64), (3, 6, 12), (1,), ())
    """
    doubled = tuple(smallest << power for power in range((limit // smallest).bit_length()))
    return doubled or ((limit,) if limit else ())


def next_size_to_time(sizes: Sequence[int], seconds: Mapping[int, float]) -> int | None:
    """A new shape can cost seconds of autotuning, so time the largest and bisect for the efficient one."""
    if not sizes or sizes[-1] not in seconds:
        return sizes[-1] if sizes else None
    timed = {place: size / seconds[size] for place, size in enumerate(sizes) if size in seconds}
    efficient = sizes.index(_efficient({sizes[place]: seconds[sizes[place]] for place in timed}))
    too_slow = max((place for place in timed if place < efficient), default=-1)
    if efficient - too_slow > 1:
        return sizes[(too_slow + efficient + 1) // 2]
    # On a CPU a large batch can fall out of the cache, so a size that was skipped may be the best.
    best, largest = max(timed, key=timed.__getitem__), len(sizes) - 1
    if best == largest or (len(timed) >= _FEW_SIZES and timed[largest] >= timed[best] * _FAST_ENOUGH):
        return None
    return next((sizes[place] for place in (best + 1, best - 1) if place >= 0 and place not in timed), None)


def speed_at(size: int, speeds: Speeds) -> float | None:
    """Samples a second, on a line through the step times around this size.

    Beyond the sizes that were timed it errs low: a larger batch is no faster, and a smaller step no shorter.

    >>> rows = [Speed(batch_size=size, step_seconds=s, peak_bytes=0) for size, s in ((8, 1), (24, 2))]
    >>> [speed_at(size, Speeds(rows)) for size in (4, 12, 24, 48)]
    [4.0, 9.6, 12.0, 12.0]
    """
    place = bisect_left([row.batch_size for row in speeds], size)
    if place == len(speeds):
        return speeds[-1].samples_per_second if speeds else None
    below, above = speeds[max(place - 1, 0)], speeds[place]
    share = (size - below.batch_size) / (above.batch_size - below.batch_size) if place else 0
    return size / (below.step_seconds + share * (above.step_seconds - below.step_seconds))


def _efficient(seconds: Mapping[int, float]) -> int:
    least = _FAST_ENOUGH * max((size / each for size, each in seconds.items()), default=0)
    return min((size for size, each in seconds.items() if size / each >= least), default=0)
