"""The private APIs of torch's CUDA state that we use. The tests on the null GPU notice a change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch


def has_context(index: int) -> bool:
    return torch.cuda.is_initialized() and bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


def set_device_without_context(index: int) -> None:
    """Unlike `torch.cuda.set_device`. `tests/optimize/test_on_gpus.py` notices a change."""
    torch.cuda.init()
    torch.cuda._maybe_exchange_device(index)


def was_started_before_the_fork() -> bool:
    """Then this process cannot use CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


@dataclass
class AllocationHistory:
    """What the allocator was asked for, as the allocator model replays it.

    Attributes:
        marks: For each call of `mark`, the number of events until then.
    """

    device: str
    events: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    _entries_at_marks: list[int] = field(default_factory=list)

    def mark(self) -> None:
        self._entries_at_marks.append(len(self._entries()))

    def finish(self) -> None:
        numbers: dict[int, int] = {}
        count, events_by_entry = 0, [0]
        for entry in self._entries():
            if entry["action"] == "alloc":
                self.events.append(entry["size"])
                numbers[entry["addr"]], count = count, count + 1
            elif entry["action"] == "free_completed" and entry["addr"] in numbers:
                self.events.append(~numbers.pop(entry["addr"]))
            events_by_entry.append(len(self.events))
        self.marks = [events_by_entry[entries] for entries in self._entries_at_marks]

    def _entries(self) -> Any:
        return torch.cuda.memory._snapshot()["device_traces"][torch.device(self.device).index]


@contextmanager
def recording_allocations(device: str) -> Iterator[AllocationHistory]:
    """The history is filled in when the block ends."""
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)
    try:
        yield (history := AllocationHistory(device))
        history.finish()
    finally:
        torch.cuda.memory._record_memory_history(None)
