"""Find the curve behind an estimate, and note what makes it unsure."""

import itertools
from dataclasses import dataclass, replace

from hpo_batch.device.emulation.gpu import StandInCpu
from hpo_batch.device.failures import Failure
from hpo_batch.errors import WorkloadError
from hpo_batch.memory.allocator import peak_reserved
from hpo_batch.memory.curve import Curve
from hpo_batch.probe.executor import BASE_SIZE, Executor
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.loop import Task

_SMALLEST_THIRD_SIZE = 4
_GROWTH_OF_REAL_SIZES = 4


@dataclass(frozen=True)
class Prediction:
    """cuDNN takes a workspace while there is room, and does without when there is none."""

    max_batch: int
    curve: Curve  # what the step cannot do without
    roomy: Curve  # the same with the workspaces
    optional: frozenset[int] = frozenset()  # their numbers among its allocations

    def bytes_at(self, size: int, budget_bytes: int) -> int:
        if not (self.optional and self.curve.caching and self.curve.fits(size, budget_bytes)):
            return self.curve.bytes_at(size, budget_bytes)
        taken = peak_reserved(self.roomy.requests(size), budget_bytes, self.optional)
        return taken or self.curve.bytes_at(size, budget_bytes)


class Forecast:
    """Attributes:
    up_to: The ceiling, which falls if a data function runs out of samples.
    """

    def __init__(self, executor: Executor, budget_bytes: int, up_to: int) -> None:
        self.up_to = up_to
        self.caveats: list[str] = []
        self._executor, self._budget_bytes = executor, budget_bytes

    def predict(self, task: Task) -> Prediction:
        base = self._executor.trace(task, BASE_SIZE)
        if base.guessed:
            self.caveats.append(
                "The step reads values (.item(), a mask, a branch) or draws Python's or NumPy's random "
                "numbers. The trace guessed, and real data may take a path that needs more."
            )
        if base.compiled:
            self.caveats.append("The step is compiled, and this is its eager form, which needs other memory.")
        while True:
            try:
                return self._measured(task, base.error) if base.error else self._traced(task)
            except ShortBatch as short:
                if not 0 < short.available < self.up_to:
                    return self._from_traces(task)  # there are too few samples for a third size
                self.up_to = short.available

    def _traced(self, task: Task) -> Prediction:
        # Two sizes fit a line. A third shows what is quadratic, even where that is not yet the peak.
        self._executor.trace(task, max(self._from_traces(task).max_batch, _SMALLEST_THIRD_SIZE))
        while True:
            found = self._from_traces(task)
            checked = max(found.max_batch, _SMALLEST_THIRD_SIZE)
            if not self._executor.refit(task, found.roomy, checked):
                break
        if error := self._executor.trace(task, checked).error:
            self.caveats.append(f"At batch {checked} the trace stopped, so that size may not run: {error}")
        if found.curve.anchors:
            self.caveats.append(
                "The step allocates differently at different sizes, so the figures between and beyond "
                f"batches {', '.join(str(size) for size, _ in found.curve.anchors)} are rough."
            )
        return found

    def _from_traces(self, task: Task) -> Prediction:
        base = self._executor.trace(task, BASE_SIZE)
        roomy = self._executor.curve(task, BASE_SIZE)
        # A bent curve does not follow the trace allocation by allocation, so it keeps every workspace.
        optional = frozenset() if roomy.anchors else base.optional
        numbers, nothing = itertools.count(), len(roomy.polynomials)
        curve = replace(
            roomy,
            resident=base.resident,
            polynomials=(*roomy.polynomials, (0.0, 0.0, 0.0)),
            events=tuple(
                nothing if event >= 0 and next(numbers) in optional else event for event in roomy.events
            ),
        )
        return Prediction(curve.largest(self._budget_bytes, self.up_to), curve, roomy, optional)

    def _measured(self, task: Task, trace_error: str) -> Prediction:
        """Real steps on the CPU tell a bug from a step that fake tensors cannot follow."""
        host = StandInCpu()
        allowed_bytes = host.default_budget(host.free_bytes())
        peaks: dict[int, int] = {}
        size = BASE_SIZE
        # At small sizes the update makes the peak. The slope shows only once the activations do.
        while len(peaks) < 2 or (sorted(peaks.values())[-2] < 1.5 * peaks[BASE_SIZE] and size <= self.up_to):
            found = self._executor.attempt(host, task, size, allowed_bytes, park=False)
            if found.failure and len(peaks) >= 2:
                break
            if found.failure in (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY):
                raise WorkloadError(
                    f"Fake tensors cannot follow the step ({trace_error}), and this host has no room for "
                    f"real steps at batch {size}. Use hb.Prober on the card."
                )
            if found.failure:
                raise WorkloadError(f"The workload raised at batch {size}:\n{found.traceback}")
            peaks[size], resident = found.reading.peak_bytes, found.resident
            size = max(min(size * _GROWTH_OF_REAL_SIZES, self.up_to), size + 1)
        self.caveats.append(
            f"Fake tensors cannot follow the step ({trace_error}). This is a line through real steps on the "
            f"CPU, up to batch {max(peaks)}. It leaves out CUDA's kernels and allocator, and is rough."
        )
        anchors = tuple(peaks.items())
        flat = ((float(peaks[BASE_SIZE]), 0.0, 0.0),)
        curve = Curve(caching=False, resident=resident, polynomials=flat, events=(0,), anchors=anchors)
        return Prediction(curve.largest(self._budget_bytes, self.up_to), curve, curve)
