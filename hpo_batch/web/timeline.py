"""Lays out a study's trials on each GPU over time: the memory that each held, and when each waited."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from hpo_batch.formatting import short_device
from hpo_batch.store.queries.attr_dict import AttrDict

# The drawing's own units. The page stretches them.
WIDTH, HEIGHT = 1000, 100
_SHORTEST_S, _SHORTEST_WAIT_S = 0.001, 0.1


@dataclass(eq=False)
class Span:
    """A stretch of one trial, in seconds since the first check."""

    trial: AttrDict
    start: float
    end: float
    size_bytes: int = 0
    is_waiting: bool = False
    points: str = ""  # of its polygon


@dataclass
class Lane:
    """One GPU. What its trials held is stacked, and under that are their checks."""

    label: str = ""
    held: list[Span] = field(default_factory=list)
    checks: list[Span] = field(default_factory=list)
    budget_bytes: int = 0
    top_bytes: int = 0
    rows: int = 0  # of checks that overlap

    @property
    def waited_seconds(self) -> float:
        return sum(span.end - span.start for span in self.checks if span.is_waiting)


def lay_out(trials: Sequence[AttrDict]) -> tuple[list[Lane], float]:
    """The lanes, and the seconds that they span. Trials of earlier releases have no times, and no place."""
    timed = [trial for trial in trials if trial.checks]
    if not timed:
        return [], 0
    first = min(_seconds(trial.checks[0].began_at) for trial in timed)
    last = max(_seconds(trial.ended_at or trial.checks[-1].answered_at) for trial in timed)
    lanes: dict[tuple[str, str, str], Lane] = {}
    placed = [(trial.host, check, spans) for trial in timed for check, spans in _spans(trial, first, last)]
    # A check that reserved nothing names no GPU, and joins the first lane that it can have been for.
    for host, check, spans in sorted(placed, key=lambda one: (not one[1].gpu, not one[1].device)):
        alike = (key for key in lanes if not check.gpu and key[0] == host and check.device in (key[1], None))
        lane = lanes.setdefault(next(alike, (host, check.device or "", check.gpu or "")), Lane())
        lane.budget_bytes = max(lane.budget_bytes, check.budget_bytes or 0)
        for span in spans:
            (lane.held if span.size_bytes else lane.checks).append(span)
    seconds = max(last - first, _SHORTEST_S)
    for (host, device, gpu), lane in lanes.items():
        has_twin = sum(key[:2] == (host, device) for key in lanes) > 1
        lane.label = " ".join([short_device(device) or "A busy GPU", *[gpu[:12]] * has_twin, "on", host])
        _stack(lane, WIDTH / seconds)
        _put_in_rows(lane, WIDTH / seconds)
    return [lanes[key] for key in sorted(lanes)], seconds


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _spans(trial: AttrDict, first: float, last: float) -> Iterator[tuple[AttrDict, list[Span]]]:
    """A trial holds what a check reserved until its next check is answered, or until it ends."""
    times = [_seconds(check.answered_at) - first for check in trial.checks]
    times.append((_seconds(trial.ended_at) if trial.ended_at else last) - first)
    for check, (answered, until) in zip(trial.checks, pairwise(times), strict=True):
        began = _seconds(check.began_at) - first
        spans = [Span(trial, began, answered)]
        if (check.waited_seconds or 0) >= _SHORTEST_WAIT_S:
            # Only the total is known, so the wait is drawn as the last part of the check.
            spans[0].end = max(answered - check.waited_seconds, began)
            spans.append(Span(trial, spans[0].end, answered, is_waiting=True))
        if check.micro_batch_size and (size_bytes := check.reserved_bytes or check.peak_bytes):
            spans.append(Span(trial, answered, max(until, answered + _SHORTEST_S), size_bytes))
        yield check, spans


def _stack(lane: Lane, scale: float) -> None:
    """Each trial lies on those that began before it, so the top is what they all hold."""
    steps: dict[Span, list[tuple[float, int]]] = defaultdict(list)  # times, and the bytes under it from then
    # Of an end and a start at one time, the end comes first.
    events = [(span.start, True, index) for index, span in enumerate(lane.held)]
    events += [(span.end, False, index) for index, span in enumerate(lane.held)]
    active: list[Span] = []
    lane.top_bytes = max(lane.budget_bytes, 1)
    for time, is_start, index in sorted(events):
        (active.append if is_start else active.remove)(lane.held[index])
        below = 0
        for span in active:
            if not steps[span] or steps[span][-1][1] != below:
                steps[span].append((time, below))
            below += span.size_bytes
        lane.top_bytes = max(lane.top_bytes, below)
    for span, its_steps in steps.items():
        ends = [*(time for time, _ in its_steps[1:]), span.end]
        bottom = [
            (time, below)
            for (start, below), end in zip(its_steps, ends, strict=True)
            for time in (start, end)
        ]
        outline = bottom + [(time, below + span.size_bytes) for time, below in reversed(bottom)]
        span.points = " ".join(f"{x * scale:.2f},{HEIGHT * (1 - y / lane.top_bytes):.2f}" for x, y in outline)


def _put_in_rows(lane: Lane, scale: float) -> None:
    """Checks that overlap go in rows of their own, each one unit high."""
    busy_until: list[float] = []
    for span in sorted(lane.checks, key=lambda span: span.start):
        row = next((row for row, end in enumerate(busy_until) if end <= span.start), len(busy_until))
        busy_until[row : row + 1] = [span.end]
        left, right = f"{span.start * scale:.2f}", f"{span.end * scale:.2f}"
        span.points = f"{left},{row + 0.2} {right},{row + 0.2} {right},{row + 1} {left},{row + 1}"
    lane.rows = len(busy_until)
