"""Memory against batch size, as inline SVG."""

import io
import re
import threading
from collections.abc import Sequence

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from hpo_batch.formatting import short_device
from hpo_batch.memory.gpus import find_gpu
from hpo_batch.store.queries.attr_dict import AttrDict
from hpo_batch.units import GIB, format_bytes, unit_for

# Told apart with any kind of colour vision.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#444444")

_GREY = "#6a7380"
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
}
_MARKERS = {"fits": "o", "oom": "x", "kernel": "s", "late_oom": "X"}
_WELL_KNOWN_GPUS = ("T4", "H100", "A100-40GB", "RTX 4090", "H200", "RTX 3070")
_LINE_OF_TEXT = 0.045  # as a share of the axes' height
_LONGEST_LABEL = 18
# Matplotlib's settings are global, and requests are served by threads.
_drawing = threading.Lock()


def draw(shown: Sequence[AttrDict]) -> dict[str, Markup]:
    """Two views, by their captions: near what was measured, and out to the GPUs' capacities."""
    if not any(one.curve or _points(one) for one in shown):
        return {}
    with _drawing, matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return {"Where it was measured": _close_up(shown), "Against the GPUs' memory": _overview(shown)}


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
    for axis, label in ((axes.xaxis, "{:,.0f}".format), (axes.yaxis, _round_bytes)):
        axis.set_major_locator(LogLocator(2, numticks=7))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(lambda value, _, label=label: label(value)))
    return _svg(axes)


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
    return [
        (
            seen.outcome,
            seen.batch_size,
            max(seen.peak_bytes, seen.allowed_bytes if "oom" in seen.outcome else 1),
        )
        for seen in one.observations
        if seen.mode == "train" or seen.outcome == "late_oom"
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
    name = "".join(filter(str.isprintable, name))[:_LONGEST_LABEL]
    return name if "GB" in name else f"{name}, {capacity_bytes / GIB:.0f} GiB"


def _round_bytes(size_bytes: float) -> str:
    return format_bytes(size_bytes).replace(".0 ", " ")


def _svg(axes: Axes) -> Markup:
    drawn = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(drawn, format="svg", transparent=True, metadata=metadata)  # type: ignore[union-attr]
    # Inside HTML it needs no prologue and no namespaces, and its style sheet would apply to the whole page.
    opening, _, body = drawn.getvalue().partition("<svg")[2].partition(">")
    view_box = re.findall(r'viewBox="[^"]*"', opening)[0]
    body = re.sub(r"<style.*?</style>", "", body, count=1)
    return Markup(f'<svg role="img" aria-label="Memory against batch size" {view_box}>{body}')
