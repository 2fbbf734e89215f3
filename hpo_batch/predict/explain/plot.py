"""Memory over one step. Only this module needs matplotlib."""

from collections.abc import Sequence
from itertools import groupby

from matplotlib.figure import Figure

from hpo_batch.predict.explain.peak import Moment
from hpo_batch.units import format_bytes, unit_for

# From the bottom up, so that what lasts lies under what comes and goes.
_COLOURS = {
    "weights": "#0072b2",
    "optimizer": "#009e73",
    "gradients": "#cc79a7",
    "other": "#999999",
    "activations": "#e69f00",
}
_NARROWEST_NAMED_PHASE = 0.06
# A budget further above the peak than this would flatten the drawing.
_HIGHEST_BUDGET = 2


def draw(step: Sequence[Moment], budget_bytes: int, title: str) -> Figure:
    totals = [sum(moment.live.values()) for moment in step]
    peak_bytes = max(totals)
    unit, unit_bytes = unit_for(peak_bytes)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    parts = [part for part in _COLOURS if any(moment.live[part] for moment in step)]
    axes.stackplot(
        range(len(step) + 1),
        [[moment.live[part] / unit_bytes for moment in (*step, step[-1])] for part in parts],
        labels=["workspaces" if part == "other" else part for part in parts],
        colors=[_COLOURS[part] for part in parts],
        step="post",
        linewidth=0,
    )
    top_bytes = peak_bytes
    if budget_bytes <= peak_bytes * _HIGHEST_BUDGET:
        axes.axhline(budget_bytes / unit_bytes, color="black", linewidth=1, linestyle="--", label="allowed")
        top_bytes = max(peak_bytes, budget_bytes)
    place = totals.index(peak_bytes) + 0.5
    side = "left" if place < len(step) * 0.1 else "right" if place > len(step) * 0.9 else "center"
    axes.annotate(
        f"peak {format_bytes(peak_bytes)}",
        (place, peak_bytes / unit_bytes),
        xytext=(0, 3),
        textcoords="offset points",
        ha=side,
        va="bottom",
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
    )
    start, names = 0, {}
    for phase, moments in groupby(step, key=lambda moment: moment.phase):
        length = len(list(moments))
        if length >= len(step) * _NARROWEST_NAMED_PHASE:
            names[start + length / 2] = phase
            for edge in (start, start + length):
                axes.axvline(edge, color="grey", linewidth=0.5)
        start += length
    axes.set_xticks(list(names), list(names.values()))
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, len(step)), ylim=(0, top_bytes / unit_bytes * 1.12))
    axes.set(xlabel="allocations, in their order", ylabel=f"live tensors ({unit})", title=title)
    figure.legend(loc="outside right upper", frameon=False, reverse=True)
    return figure
