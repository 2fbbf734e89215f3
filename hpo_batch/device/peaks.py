"""Read one trial's peak from the CUDA allocator's counters, which the user reads and resets too.

A counter has one peak for the whole process. To see a trial's own we must reset it, so torch's two functions
are wrapped: a read still gives the peak since the user's own last reset, and a reset does not hide ours.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from hpo_batch._torch_cuda import wrap_memory_stats

Stats = dict[str, Any]

_lock = threading.RLock()
_watches: list["PeakWatch"] = []
_before_our_resets: dict[int, Stats] = {}  # by GPU
_this_thread = threading.local()


class PeakWatch:
    """The peak of a GPU's tensors from now until :meth:`close`. It does nothing in between.

    Attributes:
        start_bytes: The tensors at the start.
        allocated_bytes: The peak, as ``max_memory_allocated`` counts it.
        tensor_bytes: The same without the allocator's rounding, as a probe counts it.
        ooms: How often the allocator has refused a request.
        is_shared: Whether another thread's trial has been on this GPU, whose tensors count too.
    """

    def __init__(self, index: int) -> None:
        self.index, self.allocated_bytes, self.tensor_bytes, self.ooms = index, 0, 0, 0
        _wrap()
        with _lock:
            others = [watch for watch in _watches if watch.index == index]
            self.is_shared = bool(others)
            for watch in others:
                watch.is_shared = True
            stats = _own_stats(index)
            self.start_bytes, self._earlier_ooms = _tensor_bytes(stats, "current"), stats.get("num_ooms", 0)
            if torch.cuda.max_memory_allocated(index):
                shown = torch.cuda.memory_stats_as_nested_dict(index)
                torch.cuda.reset_peak_memory_stats(index)
                _before_our_resets[index] = shown
            _watches.append(self)

    def close(self) -> None:
        with _lock:
            if self in _watches:
                self._read()
                _watches.remove(self)

    def _read(self) -> None:
        if stats := _own_stats(self.index):
            self.allocated_bytes = max(self.allocated_bytes, stats["allocated_bytes"]["all"]["peak"])
            self.tensor_bytes = max(self.tensor_bytes, _tensor_bytes(stats, "peak"))
            self.ooms = stats["num_ooms"] - self._earlier_ooms


@cache
def _wrap() -> None:
    wrap_memory_stats(_read_for_user, _reset_for_user)


def _read_for_user(read: Callable[[int], Stats], index: int) -> Stats:
    if getattr(_this_thread, "is_ours", False) or index not in _before_our_resets:
        return read(index)
    return _with_peaks_of(_before_our_resets[index], read(index))


def _reset_for_user(reset: Callable[[int], None], index: int) -> None:
    with _lock:
        for watch in _watches:
            if watch.index == index:
                watch._read()
        _before_our_resets.pop(index, None)
        reset(index)


def _own_stats(index: int) -> Stats:
    """The counters as they really are. Empty until CUDA has started."""
    _this_thread.is_ours = True
    try:
        return torch.cuda.memory_stats_as_nested_dict(index)
    finally:
        _this_thread.is_ours = False


def _with_peaks_of(earlier: Stats, stats: Stats) -> Stats:
    for key in stats.keys() & earlier.keys():
        if key == "peak":
            stats[key] = max(stats[key], earlier[key])
        elif isinstance(stats[key], dict):
            _with_peaks_of(earlier[key], stats[key])
    return stats


def _tensor_bytes(stats: Stats, when: str) -> int:
    """Only the native allocator counts what was requested."""
    counts = (stats[kind]["all"][when] for kind in ("requested_bytes", "allocated_bytes") if kind in stats)
    return next(filter(None, counts), 0)
