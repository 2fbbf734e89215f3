"""Read a labelled trace: which tensors are alive at its peak, and how memory moves over that step."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import NamedTuple

import torch

from hpo_batch.predict.labels import Label, Labels, Phase
from hpo_batch.records import Breakdown
from hpo_batch.trace.result import Trace
from hpo_batch.units import format_bytes

_MOST_MOMENTS = 600
_MOST_OPERATIONS = 4
# A block's number, as in `layers.3` or `encoder_layer_3`. In `fc1` and `fc2` it tells two layers apart.
_INDEX = re.compile(r"(?<![^._])(\d+)(?=\.|$)")


@dataclass(frozen=True, kw_only=True)
class Tensors:
    """Tensors of one shape and type, from one module or from the same place in each repeated block.

    Attributes:
        module: As in ``"lm_head"`` or ``"layers.[0-11].mlp"``. What a loss or an optimizer makes of a
            module's tensors counts with them. It is empty for other tensors that no layer made.
        operation: Those that made them, as in ``"mm, log_softmax"`` or ``"weights, gradient"``.
        bytes: Of all ``count`` of them.
    """

    module: str
    operation: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    count: int
    bytes: int
    _module_class: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes)} in {self._in_words()}"

    def _in_words(self) -> str:
        """As in "3 x float32[8, 512, 32000] of lm_head (mm, log_softmax)"."""
        # A number alone does not say what a layer is.
        is_numbered = self._module_class and not self.module.rpartition(".")[2][:1].isalpha()
        module = f"{self._module_class} {self.module}" if is_numbered else self.module
        what = f"{self.count} x {str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        return f"{what}{f' of {module}' if module else ''} ({self.operation})"


class Moment(NamedTuple):
    """The live bytes just after an allocation."""

    phase: Phase
    live: Breakdown


class Peak:
    """The last moment at which a labelled trace has the most bytes alive."""

    def __init__(self, trace: Trace) -> None:
        assert isinstance(trace.labels, Labels)
        self._labels = trace.labels
        self._events, self._step_ends = trace.needed_events, trace.step_ends
        self._sizes = [event for event in self._events if event >= 0]
        live_bytes = most_bytes = self._end = 0
        for end, (_, change_bytes) in enumerate(self._changes(len(self._events)), 1):
            live_bytes += change_bytes
            if change_bytes > 0 and live_bytes >= most_bytes:
                most_bytes, self._end = live_bytes, end

    def tensors(self) -> tuple[Tensors, ...]:
        """All that are alive, in groups, the largest first."""
        alive: dict[int, int] = defaultdict(int)
        for number, change_bytes in self._changes(self._end):
            alive[number] += change_bytes
        groups: dict[object, list[tuple[Label, int]]] = defaultdict(list)
        for number, size_bytes in alive.items():
            if size_bytes:
                label = self._labels.allocations[number]
                groups[_INDEX.sub("*", label.module), label.shape, label.dtype].append((label, size_bytes))
        return tuple(sorted(map(self._merged, groups.values()), key=lambda group: -group.bytes))

    def step(self) -> tuple[Moment, ...]:
        """The step that holds the peak. Of a long one, the highest moment of each stretch is kept."""
        bounds = (0, *self._step_ends, len(self._events))
        index = bisect_right(self._step_ends, self._end - 1)
        live, moments = dict(Breakdown()), []
        for place, (number, change_bytes) in enumerate(self._changes(bounds[index + 1])):
            label = self._labels.allocations[number]
            live[label.part] += change_bytes
            if place >= bounds[index] and change_bytes > 0:
                moments.append(Moment(label.phase, Breakdown(**live)))
        stride = len(moments) // _MOST_MOMENTS + 1
        stretches = pairwise(range(0, len(moments) + stride, stride))
        return tuple(max(moments[a:b], key=lambda moment: sum(moment.live.values())) for a, b in stretches)

    def _changes(self, end: int) -> Iterator[tuple[int, int]]:
        """For each event, the number of its allocation and the bytes that it adds."""
        numbers = count()
        for event in self._events[:end]:
            yield (next(numbers), event) if event >= 0 else (~event, -self._sizes[~event])

    def _merged(self, members: list[tuple[Label, int]]) -> Tensors:
        labels = [label for label, _ in members]
        operations = list(dict.fromkeys(label.operation for label in labels))
        classes = dict.fromkeys(self._labels.classes.get(label.module, "") for label in labels)
        more = ", ..." if len(operations) > _MOST_OPERATIONS else ""
        return Tensors(
            module=_name_for_all([label.module for label in labels]),
            operation=", ".join(operations[:_MOST_OPERATIONS]) + more,
            shape=labels[0].shape,
            dtype=labels[0].dtype,
            count=len(labels),
            bytes=sum(size_bytes for _, size_bytes in members),
            _module_class="/".join(filter(None, classes)),
        )


def _name_for_all(names: Sequence[str]) -> str:
    """One name for modules that differ only in their numbers.

    >>> _name_for_all(["layers.0.fc1", "layers.11.fc1"]), _name_for_all(["head"])
    ('layers.[0-11].fc1', 'head')
    """
    name = ""
    for pieces in zip(*map(_INDEX.split, names), strict=False):
        distinct = sorted(set(pieces), key=lambda piece: (len(piece), piece))
        name += distinct[0] if len(distinct) == 1 else f"[{distinct[0]}-{distinct[-1]}]"
    return name
