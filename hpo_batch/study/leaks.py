"""Notices tensors that outlive their trial."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpo_batch.errors import warn
from hpo_batch.probe.prober import Prober
from hpo_batch.units import KIB, format_bytes

_NOISE_BYTES = 16 * KIB
# Once is a cached data set, and twice may be the best model so far.
_GROWTHS_OF_A_LEAK = 3
# Growth beyond this share of the budget could by itself explain an out-of-memory error.
_HARMLESS_SHARE = 0.05


class LeakWatch:
    """Compares the live tensors between trials. While trials overlap there is no such moment."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prober: Prober | None = None
        self._running = 0
        self._held_bytes: int | None = None
        self._unmeasured: int | None = None  # the first trial to end since the last measurement
        self._growths: list[tuple[int, int]] = []  # trial and bytes, since memory last shrank
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LeakWatch, ()  # another process has other tensors

    @contextmanager
    def during(self, trial_number: int) -> Iterator[None]:
        self.measure()
        with self._lock:
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._unmeasured = trial_number if self._unmeasured is None else self._unmeasured

    def follow(self, prober: Prober) -> None:
        """Watch the device that the trials turn out to use."""
        with self._lock:
            if self._prober is not None and prober.device != self._prober.device:
                self._held_bytes, self._growths = None, []
            self._prober = prober

    def measure(self) -> None:
        with self._lock:
            if self._running or (self._held_bytes is not None and self._unmeasured is None):
                return
            self._prober = self._prober or Prober()
            before, self._held_bytes = self._held_bytes, self._prober._held_bytes(self._held_bytes)
            trial, self._unmeasured = self._unmeasured, None
            if before is None or trial is None:
                return
            growth = self._held_bytes - before
            if growth <= -_NOISE_BYTES:
                self._growths.clear()
            elif growth >= _NOISE_BYTES:
                self._growths.append((trial, growth))
            if len(self._growths) >= _GROWTHS_OF_A_LEAK and not self._has_warned:
                self._has_warned = True
                warn(self.describe())

    def could_explain_oom(self, budget_bytes: int) -> bool:
        return len(self._growths) >= _GROWTHS_OF_A_LEAK or self._grown_bytes > _HARMLESS_SHARE * budget_bytes

    def describe(self) -> str:
        return (
            f"Memory leaks from trial to trial, starting with trial {self._growths[0][0]}: "
            f"{format_bytes(self._grown_bytes)} of tensors have outlived their trials. Look for a list, "
            "a global or a callback that keeps a model, an output or a loss."
        )

    @property
    def _grown_bytes(self) -> int:
        return sum(size for _, size in self._growths)
