"""The digest of what a trace's steps do. That of the trace at the base size is the signature.

It covers every step that a trace runs. Steps that agree at first can differ once gradients and optimizer
state exist, or on every third call.
"""

import hashlib
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

from hpo_batch.trace.repeated_steps import StepEntries

# A change to what is digested must change this, so that old rows are missed and never misread.
_DIGEST_VERSION = b"hpo-batch trace 1"


@dataclass
class Digest:
    """The notes that are digested: an operation's outline, an allocation's bytes, a free or a tuple of facts.

    Attributes:
        step_ends: For each finished step, the number of notes until then.
    """

    notes: list[object] = field(default_factory=list)
    step_ends: list[int] = field(default_factory=list)

    def hexdigest(self) -> str:
        return hashlib.sha256(_DIGEST_VERSION + repr(self.notes).encode()).hexdigest()

    def add_frees(self, frees: list[int], optional: list[int]) -> None:
        """Numbered as if there were no optional allocations: a GPU that has none gives the same digest."""
        if optional:
            earlier = ((free, bisect_right(optional, ~free)) for free in frees)
            frees = [free + count for free, count in earlier if not count or optional[count - 1] != ~free]
        self.notes += frees

    def end_step(self) -> None:
        self.step_ends.append(len(self.notes))

    def by_step(self) -> StepEntries:
        return StepEntries(self.notes.copy(), tuple(self.step_ends))

    def repeats_a_step(self) -> bool:
        """Whether the last step ran the same operations on the same shapes as the one before."""
        last_two = pairwise(self.step_ends[-3:])
        outlines = [[note for note in self.notes[a:b] if type(note) is str] for a, b in last_two]
        return len(outlines) == 2 and outlines[0] == outlines[1]


def outline_of(operation: object, args: Any, kwargs: dict[str, Any]) -> str:
    return repr((operation, _outline(args), _outline(list(kwargs.items()))))


def _outline(value: Any) -> object:
    """An argument without floats, values or names. A GPU's index is left out, so that nodes share rows."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, *value.shape, value.stride() if value.layout is torch.strided else value.layout)
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if isinstance(value, torch.device):
        return value.type
    is_kept = isinstance(value, int | str | torch.dtype | torch.memory_format | torch.layout | None)
    return value if is_kept else type(value).__name__
