"""Trials against the memory limit. Only this module needs matplotlib."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from hpo_batch.records import REMEDIED
from hpo_batch.study.attrs import TrialReport
from hpo_batch.units import unit_for

# Shapes as well as colours tell the outcomes apart.
_STYLES = {
    "fits": ("o", "#0072b2"),
    "shrunk": ("v", "#009e73"),
    "split": ("s", "#e69f00"),
    "checkpointed": ("h", "#56b4e9"),
    "too_big": ("x", "#d55e00"),
    "late_oom": ("*", "#cc79a7"),
}


def draw(reports: Mapping[int, TrialReport]) -> Figure:
    probed = {number: report for number, report in reports.items() if report.budget_bytes}
    unit, unit_bytes = unit_for(max((report.budget_bytes for report in probed.values()), default=0))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="trial", ylabel=f"memory ({unit})", title="Trials against the memory limit")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not probed:
        axes.text(0.5, 0.5, "No trial was probed.", ha="center", transform=axes.transAxes)
        return figure

    budgets = [report.budget_bytes / unit_bytes for report in probed.values()]
    lefts, rights = [n - 0.5 for n in probed], [n + 0.5 for n in probed]
    axes.hlines(budgets, lefts, rights, color="black", linewidth=1, label="budget")
    lowered = {n: report for n, report in probed.items() if report.outcome in REMEDIED}
    if lowered:
        wanted = [report.wanted_bytes / unit_bytes for report in lowered.values()]
        used = [report.peak_bytes / unit_bytes for report in lowered.values()]
        axes.vlines(list(lowered), used, wanted, color="lightgrey", zorder=0)
        axes.scatter(list(lowered), wanted, marker="_", color="grey", label="as requested")
    for outcome, (marker, colour) in _STYLES.items():
        points = {
            number: (report.peak_bytes or report.need_bytes) / unit_bytes
            for number, report in probed.items()
            if report.outcome == outcome
        }
        if points:
            axes.scatter(list(points), list(points.values()), marker=marker, color=colour, label=outcome)

    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside right upper", frameon=False)
    return figure
