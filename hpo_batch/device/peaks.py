"""Read one trial's peak from the CUDA allocator's counters.

A counter has one peak for the whole process, so to see a trial's own we reset it.
"""

import threading
from typing import Any

import torch

from hpo_batch._torch.cuda import has_context

Stats = dict[str, Any]

_lock = threading.Lock()
_watches: list["PeakWatch"] = []


def reset_peaks() -> None:
    """On each GPU that this process uses, unless another thread's trial is being watched there."""
    if not torch.cuda.is_initialized():
        return
    with _lock:
        for index in set(range(torch.cuda.device_count())) - {watch.index for watch in _watches}:
            _reset_peak(index)


class PeakWatch:
    """The peak of a GPU's tensors from now, or the user's last reset, until :meth:`close`.

    Attributes:
        start_bytes: The tensors at the start.
        allocated_bytes: The peak, as ``max_memory_allocated`` counts it.
        tensor_bytes: The same without the allocator's rounding, as a probe counts it.
        ooms: How often the allocator has refused a request.
        is_shared: Whether another thread's trial has been on this GPU, whose tensors count too.
    """

    def __init__(self, index: int) -> None:
        self.index, self.allocated_bytes, self.tensor_bytes, self.ooms = index, 0, 0, 0
        with _lock:
            others = [watch for watch in _watches if watch.index == index]
            self.is_shared = bool(others)
            for watch in others:
                watch.is_shared = True
            stats = torch.cuda.memory_stats_as_nested_dict(index)  # empty until CUDA has started
            self.start_bytes, self._earlier_ooms = _tensor_bytes(stats, "current"), stats.get("num_ooms", 0)
            _reset_peak(index)
            _watches.append(self)

    def close(self) -> None:
        with _lock:
            if self not in _watches:
                return
            _watches.remove(self)
            if stats := torch.cuda.memory_stats_as_nested_dict(self.index):
                self.allocated_bytes = stats["allocated_bytes"]["all"]["peak"]
                self.tensor_bytes = _tensor_bytes(stats, "peak")
                self.ooms = stats["num_ooms"] - self._earlier_ooms


def _reset_peak(index: int) -> None:
    if has_context(index):
        torch.cuda.reset_peak_memory_stats(index)


def _tensor_bytes(stats: Stats, when: str) -> int:
    """Only the native allocator counts what was requested."""
    counts = (stats[kind]["all"][when] for kind in ("requested_bytes", "allocated_bytes") if kind in stats)
    return next(filter(None, counts), 0)
