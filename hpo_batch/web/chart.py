"""The charts of a model and of a study, as inline SVG."""

import io
import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from hpo_batch.formatting import printable, short_device
from hpo_batch.memory.gpus import find_gpu
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.units import GIB, format_bytes, unit_for

Point = tuple[float, float]

# Told apart with any kind of colour vision.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#444444")

_GREY = "#6a7380"
# A trial's marker, its colour, and the character that stands for it in a legend.
OUTCOME_STYLES = {
    "fits": ("o", "#0072b2", "●"),
    "shrunk": ("v", "#009e73", "▼"),
    "split": ("s", "#e69f00", "■"),
    "checkpointed": ("^", "#56b4e9", "▲"),
    "too_big": ("x", "#d55e00", "✕"),
    "late_oom": ("*", "#b0236b", "★"),
    "failed": ("P", "#444444", "✚"),
    "over_limit": ("D", "#6b4c9a", "◆"),
    "device_busy": ("", _GREY, ""),
}
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "lines.markeredgewidth": 1.4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
}
_MARKERS = {"fits": "o", "oom": "x", "kernel": "s", "late_oom": "X"}
_WELL_KNOWN_GPUS = ("T4", "H100", "A100-40GB", "RTX 4090", "H200", "RTX 3070")
_LINE_OF_TEXT = 0.045  # as a share of the axes' height
_LONGEST_LABEL = 18
_CROWD = 100  # trials, from which their markers are smaller
_MOST_AS_SHAPES = 1000  # trials, beyond which an image is smaller
# Matplotlib's settings are global, and requests are served by threads.
_drawing = threading.Lock()


def draw_model(shown: Sequence[AttrDict]) -> dict[str, Markup]:
    """Two views, by their captions: near what was measured, and out to the GPUs' capacities."""
    shown = shown[: len(COLOURS)]
    if not any(one.curve or _points(one) for one in shown):
        return {}
    with _drawing, matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        drawn = {"Where it was measured": _close_up(shown), "Against the GPUs' memory": _overview(shown)}
        return drawn | ({"Speed": _speeds(shown)} if any(one.speeds for one in shown) else {})


def draw_trials(trials: Sequence[AttrDict]) -> dict[str, Markup]:
    """A study's trials against the memory limit, and their batches."""
    answered = [trial for trial in trials if trial.budget_bytes and (trial.peak_bytes or trial.asked_bytes)]
    if not answered:
        return {}
    with _drawing, matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        memory = _trial_axes(answered, "memory", "peak_bytes", "asked_bytes", _round_bytes)
        limits = [((t.trial - 0.5, t.budget_bytes), (t.trial + 0.5, t.budget_bytes)) for t in answered]
        _segments(memory, limits, color="#1b2430", linewidth=1.4, zorder=1.5, gid="budget")
        drawn = {"Memory against the limit": _svg(memory, "Each trial's memory against its budget")}
        if sized := [trial for trial in answered if trial.micro_batch_size or trial.asked_batch]:
            batches = _trial_axes(sized, "batch", "micro_batch_size", "asked_batch", "{:,g}".format)
            drawn["Samples in a forward pass"] = _svg(batches, "Each trial's batch")
        return drawn


def _trial_axes(
    trials: Sequence[AttrDict], view: str, got: str, asked: str, label: Callable[[float], str]
) -> Axes:
    """Each trial at what it got, under a line up to what it asked for. A refused one stands at the latter."""
    axes = Figure(figsize=(5.8, 2.7)).add_axes((0.14, 0.17, 0.84, 0.81))
    axes.set_xlabel("trial")
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    _powers_of_two(axes.yaxis, label)
    if lowered := [t for t in trials if t[got] and (t[asked] or 0) > t[got]]:
        lines = [((t.trial, t[got]), (t.trial, t[asked])) for t in lowered]
        _segments(axes, lines, color="#aab3bf", linewidth=0.9, zorder=1)
        axes.plot(*zip(*(top for _, top in lines), strict=True), "_", color=_GREY, markersize=5)
    # From one power of two to another, so that the axis has labels however close the trials are.
    powers = [math.log2(t[name]) for t in trials for name in (got, asked) if t[name]]
    ends = 2.0 ** math.floor(min(powers)), 2.0 ** math.ceil(max(powers))
    axes.update_datalim([(trials[0].trial, end) for end in ends])
    size = 6 if len(trials) < _CROWD else 3
    for outcome, (marker, colour, _) in OUTCOME_STYLES.items():
        if points := [(t.trial, t[got] or t[asked]) for t in trials if t.outcome == outcome and marker]:
            scaled = size * (1.7 if marker == "*" else 1)
            axes.plot(
                *zip(*points, strict=True), marker, color=colour, markersize=scaled, gid=f"{view}-{outcome}"
            )
    for line in axes.lines:
        line.set_rasterized(len(trials) > _MOST_AS_SHAPES)
    return axes


def _segments(axes: Axes, segments: Sequence[tuple[Point, Point]], **style: Any) -> None:
    """As one line with gaps, which is far faster than a line for each."""
    points = [point for ends in segments for point in (*ends, (math.nan, math.nan))]
    axes.plot(*zip(*points, strict=True), **style)


def _close_up(shown: Sequence[AttrDict]) -> Markup:
    points = [point for one in shown for point in _points(one)]
    reach = 1.25 * max((size for _, size, _ in points), default=32)
    curves = [point.estimated_bytes for one in shown for point in one.curve if point.batch_size <= reach]
    heights = [*curves, *(height for _, _, height in points), 1]
    budgets = [
        (result.budget_bytes, colour)
        for one, colour in zip(shown, COLOURS, strict=False)
        for result in one.results
        if result.budget_bytes <= 4 * max(heights)
    ]
    top = 1.2 * max(heights + [size for size, _ in budgets])
    unit, unit_bytes = unit_for(top / 2)
    axes = _axes(shown, "close", unit_bytes)
    axes.set(xlim=(0, reach), ylim=(0, top / unit_bytes), ylabel=f"memory ({unit})")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    _levels(axes, [(size / unit_bytes, f"budget {format_bytes(size)}", colour) for size, colour in budgets])
    return _svg(axes)


def _overview(shown: Sequence[AttrDict]) -> Markup:
    points = [(point.batch_size, point.estimated_bytes) for one in shown for point in one.curve]
    points += [(size, height) for one in shown for _, size, height in _points(one)]
    gpus = [(short_device(one.device), one.capacity_bytes) for one in shown if one.capacity_bytes]
    gpus += [(gpu.name, gpu.capacity_bytes) for gpu in map(find_gpu, _WELL_KNOWN_GPUS)]
    bottom = max(min(min(height for _, height in points), *(size for _, size in gpus)) / 2, 1)
    top = 2 * max(size for _, size in gpus)
    axes = _axes(shown, "far", 1)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.set(xlim=(1, 1.2 * max(size for size, _ in points)), ylim=(bottom, top))
    _levels(axes, [(size, _gpu_label(name, size), _GREY) for name, size in gpus])
    _powers_of_two(axes.xaxis, "{:,.0f}".format)
    _powers_of_two(axes.yaxis, _round_bytes)
    return _svg(axes)


def _speeds(shown: Sequence[AttrDict]) -> Markup:
    axes = Figure(figsize=(5.8, 3.3)).add_axes((0.15, 0.14, 0.83, 0.84))
    axes.set_xscale("log", base=2)
    for index, (one, colour) in enumerate(zip(shown, COLOURS, strict=False)):
        if speeds := {row.batch_size: row.samples_per_second for row in one.speeds}:
            axes.plot(list(speeds), list(speeds.values()), "o-", color=colour, gid=f"speed-{index}")
            efficient = one.efficient_batch, speeds[one.efficient_batch]
            axes.annotate(
                "efficient",
                efficient,
                (0, -13),
                textcoords="offset points",
                color=colour,
                size=8,
                ha="center",
            )
    axes.set(xlabel="batch size", ylabel="samples a second", ylim=(0, 1.05 * axes.get_ylim()[1]))
    _powers_of_two(axes.xaxis, "{:,.0f}".format)
    return _svg(axes, "Speed against batch size")


def _powers_of_two(axis: Axis, label: Callable[[float], str]) -> None:
    axis.set_major_locator(LogLocator(2, numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))


def _axes(shown: Sequence[AttrDict], view: str, unit_bytes: int) -> Axes:
    axes = Figure(figsize=(5.8, 3.3)).add_axes((0.115, 0.14, 0.66, 0.84))
    axes.set_xlabel("batch size")
    for index, (one, colour) in enumerate(zip(shown, COLOURS, strict=False)):
        sizes, heights = (
            [p.batch_size for p in one.curve],
            [p.estimated_bytes / unit_bytes for p in one.curve],
        )
        axes.plot(sizes, heights, "--", color=colour, linewidth=1.3, gid=f"{view}-curve-{index}")
        for outcome, marker in _MARKERS.items():
            if seen := [
                (size, height / unit_bytes) for kind, size, height in _points(one) if kind == outcome
            ]:
                gid = f"{view}-{outcome}-{index}"
                axes.plot(*zip(*seen, strict=True), marker, color=colour, markersize=6.5, gid=gid)
    return axes


def _points(one: AttrDict) -> list[tuple[str, int, int]]:
    """Outcome, size and bytes. A step that ran out of memory stands at the limit that it passed."""
    budget_bytes = max((result.budget_bytes for result in one.results), default=1)
    on_trials = [oom for oom in one.late_ooms if oom.batch_size and not oom.lowered]
    return [("late_oom", oom.batch_size, oom.budget_bytes or budget_bytes) for oom in on_trials] + [
        (
            seen.outcome,
            seen.batch_size,
            max(seen.peak_bytes, seen.allowed_bytes if "oom" in seen.outcome else 1),
        )
        for seen in one.observations
        if (seen.mode, seen.variant) == ("train", "") or seen.outcome == "late_oom"
    ]


def _levels(axes: Axes, levels: Sequence[tuple[float, str, str]]) -> None:
    """Lines across, each with its label and colour. Of two with no room for both labels, the first stays."""
    taken: list[float] = []
    for height, label, colour in levels:
        share = (axes.transScale + axes.transLimits).transform((1, height))[1]
        if all(abs(share - other) > _LINE_OF_TEXT for other in taken):
            taken.append(share)
            axes.axhline(height, color=colour, linewidth=0.7, alpha=0.7, zorder=1)
            axes.text(1.015, share, label, color=colour, size=8, va="center", transform=axes.transAxes)


def _gpu_label(name: str, capacity_bytes: int) -> str:
    name = printable(name)[:_LONGEST_LABEL]
    return name if "GB" in name else f"{name}, {capacity_bytes / GIB:.0f} GiB"


def _round_bytes(size_bytes: float) -> str:
    return format_bytes(size_bytes).replace(".0 ", " ")


def _svg(axes: Axes, label: str = "Memory against batch size") -> Markup:
    drawn = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(drawn, format="svg", dpi=160, transparent=True, metadata=metadata)  # type: ignore[union-attr]
    # Inside HTML it needs no prologue and no namespaces, and its style sheet would apply to the whole page.
    opening, _, body = drawn.getvalue().partition("<svg")[2].partition(">")
    view_box = re.findall(r'viewBox="[^"]*"', opening)[0]
    body = re.sub(r"<style.*?</style>", "", body, count=1)
    return Markup(f'<svg role="img" aria-label="{label}" {view_box}>{body}')
