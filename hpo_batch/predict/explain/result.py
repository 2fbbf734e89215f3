"""What `explain` returns, and how it prints in a terminal and in a notebook."""

import base64
import io
import os
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hpo_batch.errors import UsageError, tolerating
from hpo_batch.formatting import printable
from hpo_batch.paths import parse_path
from hpo_batch.predict.changes import Change
from hpo_batch.predict.explain.peak import Moment, Tensors
from hpo_batch.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TENSORS_SHOWN = 6
_NARROWEST, _WIDEST = 80, 120
_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}


@dataclass(frozen=True, kw_only=True)
class Option:
    """One change, traced alone.

    Attributes:
        max_batch: The largest batch that is predicted to fit with it. Under FSDP it is one rank's.
        bytes: What the explained batch would need.
        changes_training: Whether the results would differ by more than rounding. ``note`` says how.
        summary: The change in a few words.
        code: What to write.
        world_size: For ``"fsdp"``, the number of ranks.
        gpu: For ``"gpu"``, its name in the catalogue.
    """

    change: Change
    max_batch: int
    bytes: int
    fits: bool
    changes_training: bool
    summary: str
    code: str
    note: str
    world_size: int | None = None
    gpu: str | None = None


class _Table(NamedTuple):
    title: str
    headers: tuple[str, ...]
    figures: range  # the columns that are set to the right
    rows: list[tuple[str, ...]]


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """Where a batch's memory goes, and what would change that. Print it, or call :meth:`plot`.

    Attributes:
        device: ``"CPU"``, or the GPU's name.
        budget_bytes: What the step may use.
        max_batch: The largest batch that is predicted to fit, with no change.
        bytes: What ``batch_size`` needs. On a GPU that is what the allocator reserves.
        tensors: All that are alive at the peak, in groups, the largest first.
        options: The changes that apply.
        left_out: Why each of the others does not.
        caveats: Whatever makes the figures unsure.
    """

    batch_size: int
    device: str
    budget_bytes: int
    max_batch: int
    bytes: int
    fits: bool
    tensors: tuple[Tensors, ...]
    options: tuple[Option, ...]
    left_out: Mapping[Change, str]
    caveats: tuple[str, ...]
    _step: tuple[Moment, ...] = field(compare=False)
    _up_to: int = field(compare=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the live tensors over the step with the peak, and save the figure if ``path`` is given."""
        if not self._step:
            raise UsageError("There is nothing to draw, since fake tensors cannot follow the step.")
        try:
            from hpo_batch.predict.explain.plot import draw
        except ImportError as error:
            raise UsageError("The plot needs matplotlib: pip install matplotlib") from error
        figure = draw(
            self._step, self.budget_bytes, f"One step at batch {self.batch_size} on the {self.device}"
        )
        if path is not None:
            figure.savefig(parse_path(path) if isinstance(path, str | os.PathLike) else path, dpi=150)
        return figure

    def __repr__(self) -> str:
        width = min(max(shutil.get_terminal_size((100, 0)).columns, _NARROWEST), _WIDEST)

        def wrapped(text: str, indent: str = "") -> str:
            return textwrap.fill(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)

        blocks = [wrapped(self._verdict()), *(_as_text(table, width) for table in self._tables())]
        for option in self.options:
            code = [f"    {printable(line)}" for line in option.code.split("\n")]
            blocks.append("\n".join([wrapped(f"{_capitalized(option.summary)}. {option.note}"), *code]))
        return "\n\n".join([*blocks, "\n".join(wrapped(f"- {remark}", "  ") for remark in self._remarks())])

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{_as_markup(self._verdict())}</b></p>"]
        with tolerating(UsageError, doing="drawing a step"):
            self.plot().savefig(image := io.BytesIO(), format="png", dpi=150)
            source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
            parts.append(
                f'<img src="{source}" alt="Memory over one step" style="width:720px;max-width:100%">'
            )
        parts += map(_as_html, self._tables())
        for option in self.options:
            lead = f"<b>{_as_markup(_capitalized(option.summary))}.</b> {_as_markup(option.note)}"
            code = f"<code>{escape(option.code)}</code>"
            parts.append(f'<p>{lead}</p><pre style="margin-left:2em;white-space:pre-wrap">{code}</pre>')
        remarks = "".join(f"<li>{_as_markup(remark)}</li>" for remark in self._remarks())
        return f"<div>{''.join(parts)}<ul>{remarks}</ul></div>"

    def _verdict(self) -> str:
        need, allowed = format_bytes(self.bytes), format_bytes(self.budget_bytes)
        verdict = "fits" if self.fits else "does not fit"
        lead = "at least" if self.max_batch >= self._up_to else "about"
        limit = f"The largest batch is {lead} {self.max_batch}." if self.max_batch else "No batch size fits."
        memory = f"it needs about {need}, and {allowed} is allowed"
        return f"Batch {self.batch_size} {verdict} on the {self.device}: {memory}. {limit}"

    def _tables(self) -> Iterator[_Table]:
        if self.tensors:
            shown, rest = self.tensors[:_TENSORS_SHOWN], self.tensors[_TENSORS_SHOWN:]
            rows: list[tuple[str, ...]] = [(format_bytes(each.bytes), each._in_words()) for each in shown]
            if rest:
                size_bytes, count = sum(each.bytes for each in rest), sum(each.count for each in rest)
                rows.append((format_bytes(size_bytes), f"{count} others"))
            phase = max(reversed(self._step), key=lambda moment: sum(moment.live.values())).phase
            total = format_bytes(sum(each.bytes for each in self.tensors))
            title = f"The peak is in {_PHASES[phase]}, with {total} of tensors. The largest"
            yield _Table(title, ("memory", "tensors, with their module and operations"), range(1), rows)
        if self.options:
            headers = ("change", "max batch", f"at {self.batch_size}", "fits", "training")
            rows = [("none", *self._figures(self), "")]
            for option in self.options:
                rows.append(
                    (option.summary, *self._figures(option), "differs" if option.changes_training else "same")
                )
            yield _Table("What each change would give", headers, range(1, 3), rows)

    def _figures(self, found: "Option | Explanation") -> tuple[str, str, str]:
        limit = f"{found.max_batch}{'+' if found.max_batch >= self._up_to else ''}"
        return limit, format_bytes(found.bytes), "yes" if found.fits else "no"

    def _remarks(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for change, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(change)
        return [
            *(f"Not tried: {', '.join(changes)}. {why}" for why, changes in by_reason.items()),
            *self.caveats,
        ]


def _capitalized(text: str) -> str:
    return text if text.startswith("bf16") else text[0].upper() + text[1:]


def _as_text(table: _Table, width: int) -> str:
    drawn = Table(box=None, pad_edge=False)
    for index, header in enumerate(table.headers):
        is_figure = index in table.figures
        drawn.add_column(header, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(drawn)
    return "\n".join([f"{table.title}:", *(line.rstrip() for line in text.getvalue().splitlines())])


def _as_html(table: _Table) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        sides = ["right" if index in table.figures else "left" for index in range(len(cells))]
        shown = (
            f'<{tag} style="text-align:{s};padding:.2em .6em">{_as_markup(c)}</{tag}>'
            for s, c in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(shown)}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    head = f"<thead>{row('th', table.headers)}</thead>"
    return f'<h4>{escape(table.title)}</h4><table style="margin-left:0">{head}<tbody>{body}</tbody></table>'


def _as_markup(text: str) -> str:
    return escape(printable(text))
