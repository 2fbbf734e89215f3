"""A series is the candidates that differ in one size, with the part of the evidence that bears on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpo_batch.memory import safe_sizes
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.growth import (
    LEAST_PILE_BYTES,
    PileCopies,
    describe_growth,
)
from hpo_batch.memory.model import AIM, MemoryModel
from hpo_batch.probe.actions import RowKey, RunAttempt, RunRecording, RunTrace
from hpo_batch.probe.evidence import Evidence, OwnObservation
from hpo_batch.probe.request import Request
from hpo_batch.probe.traces import Traces
from hpo_batch.records import Candidate, Observation, Task
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.trace.result import Trace

# A check needs the trace at its own size anyway. A larger one may be slow, and is seldom the answer.
_LARGEST_SECOND_TRACE = 512
_CAPPED_TRIALS_ON_A_GPU = 8
_TRACE_ERROR = 0.05
_SAME_PILE = 1.02


class Forecast(NamedTuple):
    """What traces alone say of one size."""

    share: float  # of the budget, at the peak
    fragments: bool = False  # the allocator model fails whole epochs
    error: str = ""  # what stopped the trace


@dataclass(frozen=True)
class Series:
    """Whole batches of each size or, for the task of a split, its micro-batches of each size."""

    request: Request
    evidence: Evidence
    budget: DeviceBudget
    task: Task

    @property
    def traces(self) -> Traces:
        return self.evidence.traces[self.task]

    @cached_property
    def key(self) -> RowKey:
        return self.evidence.key_of(self.task)

    @cached_property
    def allowed_bytes(self) -> int:
        return self.budget.allowed_bytes

    @cached_property
    def curve(self) -> Curve:
        """As it was traced, with all that piles up until the epoch's end."""
        return self._with_pile()

    @property
    def multiple(self) -> int:
        return self.evidence.workload.multiple_of

    @cached_property
    def own(self) -> list[OwnObservation]:
        return [seen for seen in self.evidence.own if seen.key == self.key]

    @cached_property
    def rows(self) -> list[Observation]:
        """All that the store has on this series, up to the largest batch that the data can fill."""
        return [
            row
            for row in self.evidence.stored.observations
            if self._bears_on(row) and self.evidence.within_data(row.batch_size, self.task) == row.batch_size
        ]

    @cached_property
    def shares_its_signature(self) -> bool:
        """Whether a stored fact has another digest than our trace at its size, as another program's has."""
        return any(self._is_fact(row) and self._is_foreign(row) for row in self.rows)

    @cached_property
    def facts(self) -> list[Observation]:
        """The rows that may settle the answer, once a trace at their size has given their digest."""
        return [row for row in self._our_rows if row.outcome == "late_oom" or self._is_fact(row)]

    @cached_property
    def hints(self) -> list[Observation]:
        """The rows of steps that follow their data. They only choose which size to run first."""
        return [row for row in self._our_rows if row not in self.facts]

    @property
    def passes(self) -> list[Observation]:
        known = (*self.own, *self._our_rows)
        return [seen for seen in known if safe_sizes.has_passed(seen, self.allowed_bytes)]

    @property
    def growth(self) -> str:
        """What piles up over an epoch, in words, as real steps have found it."""
        return next((seen.message for seen in self.passes if self._may_grow and not seen.is_quick), "")

    @cached_property
    def pile_copies(self) -> PileCopies:
        return self.traces.pile_copies(self._growth_bytes)

    @cached_property
    def epochs_end_bytes(self) -> int:
        """What it takes to copy the pile after the last step, whatever the size; 0 if the loop does not."""
        pile_bytes, copies = self._epochs_pile_bytes, self.pile_copies.at_the_end
        resident_bytes = sum(self.traces.base.resident.values())
        return resident_bytes + round(pile_bytes * (1 + copies)) if pile_bytes and copies else 0

    @property
    def ends_its_epoch(self) -> bool:
        """No attempt holds that whole copy, so it may take the margin and the place of a worker's context."""
        return self.epochs_end_bytes <= max(self.budget.training_bytes, self.budget.whole_bytes)

    @property
    def large_pile(self) -> str:
        """In words, if the traces show that an epoch of training keeps half of the budget or more."""
        pile_bytes, count = self._epochs_pile_bytes, self.evidence.workload.sample_count
        copies = max(self.pile_copies)
        is_large = 2 * pile_bytes * (1 + copies) >= self.allowed_bytes
        return describe_growth("Training", pile_bytes / count, count, copies) if count and is_large else ""

    @cached_property
    def model(self) -> MemoryModel:
        return MemoryModel(self.curve.corrected([*self._our_rows, *self.own]), self.traces.steps)

    def forecast(self, size: int) -> Forecast | RunTrace:
        """No measurement moves it, so a later call makes the same choice, and finds that choice's row."""
        if self.task not in self.evidence.traces:
            return RunTrace(self.task, self.evidence.workload.base_size)
        if action := first_traces(self.evidence, self.task, size):
            return action
        if size not in self.traces:
            return RunTrace(self.task, size)
        share = max(self.curve.bytes_at(size, int(self.allowed_bytes * AIM)), 1) / self.allowed_bytes
        fragments = share <= 1 and self._traced_model.fragments(self.candidate(size), *self.budget.caps())
        return Forecast(share, fragments, self.traces[size].error)

    def first_traces(self, up_to: int) -> RunTrace | None:
        """Those that a search starts from: its own, and those of the validation beside it."""
        evidence, workload = self.evidence, self.evidence.workload
        action = first_traces(evidence, self.task, up_to)
        if action or not workload.has_validation:
            return action
        eval_size = eval_size_wanted(self.request, evidence)
        return first_traces(evidence, workload.eval_task_beside(self.task), eval_size)

    def candidate(self, size: int) -> Candidate:
        batch_size, micro_size = (
            (self.task.loader_batch_size, size) if self.task.mode == "split" else (size, 0)
        )
        return Candidate(batch_size, micro_size, checkpointed_blocks=self.task.checkpointed_blocks)

    def fragments(self, size: int) -> bool:
        """Whether the allocator model fails whole epochs, under the budget or on the whole GPU."""
        return self.model.fragments(self.candidate(size), *self.budget.caps())

    def attempt_at(self, size: int, multiple: int) -> RunAttempt:
        return RunAttempt(
            candidate=self.candidate(size),
            task=self.task,
            training_key=self.key,
            allowed_bytes=self.allowed_bytes,
            need_bytes=0 if self.evidence.base_trace.error else self.curve.bytes_at(size),
            multiple=multiple,
            watches_training=self._may_grow,
            pile_copies=self.pile_copies.in_each_step,
            is_quick=self._is_quick(size),
        )

    def recording(self) -> RunRecording | None:
        """Once real steps on a GPU have contradicted the traces, their allocations are better evidence."""
        base, workload = self.traces.base, self.evidence.workload
        if not self.budget.caching or self.task in self.evidence.recorded or self.traces.curve.step_ends:
            return None
        if base.error or base.compiled or self._may_grow or not any(map(self._contradicts, self.own)):
            return None
        training = self.candidate(self.traces.base_size).task
        tasks = (training, workload.eval_task_beside(training)) if workload.has_validation else (training,)
        return RunRecording(tasks, self.own[0].action.candidate.forward_size, workload.multiple_of)

    def is_too_large_for_quick_steps(self, seen: Observation) -> bool:
        """Such a pass corrects the curve, and shows no size to be safe."""
        return seen.is_quick and not self._has_room_to_spare(seen.peak_bytes)

    def piles_up_more(self, size: int, than: int) -> bool:
        """A smaller batch makes more steps, and a loop may keep something for each of them."""
        return self._pile_bytes(size) > self._pile_bytes(than) * _SAME_PILE

    @property
    def _traced_model(self) -> MemoryModel:
        return MemoryModel(self.curve, self.traces.steps)

    @cached_property
    def _our_rows(self) -> list[Observation]:
        return [row for row in self.rows if not (self.shares_its_signature and self._is_foreign(row))]

    @property
    def _may_grow(self) -> bool:
        base = self.traces.base
        has_length = self.evidence.workload.sample_count is not None
        return bool(self._pile_bytes(self.traces.base_size) if has_length else base.growth_bytes)

    @staticmethod
    def _growth_bytes(trace: Trace) -> int:
        return trace.growth_bytes

    @property
    def _epochs_pile_bytes(self) -> int:
        return self._pile_bytes(max(self.traces.by_size))

    def _with_pile(self) -> Curve:
        pile_bytes = self._epochs_pile_bytes
        in_each_step, at_the_end = (round(pile_bytes * copies) for copies in self.pile_copies)
        return self.traces.curve.holding(pile_bytes + in_each_step, 0 if self.ends_its_epoch else at_the_end)

    def _pile_bytes(self, size: int) -> int:
        """What an epoch of training keeps, by the trace at this size."""
        samples_in_a_step = self.task.loader_size(size)
        pile_bytes = (
            self.traces[size].growth_bytes * (self.evidence.workload.sample_count or 0) // samples_in_a_step
        )
        return pile_bytes if pile_bytes >= LEAST_PILE_BYTES else 0

    def _contradicts(self, seen: Observation) -> bool:
        size = seen.batch_size
        if seen.outcome == "oom":
            is_foreseen = self._traced_model.fragments(self.candidate(size), *self.budget.caps())
            return self.curve.fits(size, self.allowed_bytes) and not is_foreseen
        traced_bytes, needed_bytes = self.curve.live_bytes(size), self.curve.needed_bytes(seen)
        return seen.outcome == "fits" and abs(needed_bytes - traced_bytes) > _TRACE_ERROR * traced_bytes

    def _has_room_to_spare(self, need_bytes: int) -> bool:
        """A capped trial must reserve what quick steps hold for, which is worth it only for a small one."""
        room_bytes = self.allowed_bytes // (_CAPPED_TRIALS_ON_A_GPU if self.budget.caps_training else 1)
        return self.budget.has_cache and need_bytes * safe_sizes.QUICK_STEPS_FACTOR <= room_bytes

    def _is_quick(self, size: int) -> bool:
        if self.traces.base.error or self._may_grow or any(seen.batch_size == size for seen in self.own):
            return False
        return self._has_room_to_spare(self.model.need_side_by_side(self.candidate(size)))

    def _bears_on(self, row: Observation) -> bool:
        return safe_sizes.bears_on(row, *self.key)

    def _is_fact(self, row: Observation) -> bool:
        return row.exact and self.traces.base.exact

    def _is_foreign(self, row: Observation) -> bool:
        is_checkable = row.outcome != "late_oom" and row.batch_size in self.traces
        return is_checkable and self.traces[row.batch_size].digest != row.digest


def first_traces(evidence: Evidence, task: Task, up_to: int) -> RunTrace | None:
    """A curve needs a trace at the base size and, unless the store has the curve, at a second size."""
    base_size, multiple = evidence.workload.base_size, evidence.workload.multiple_of
    if not (traces := evidence.traces.get(task)):
        return RunTrace(task, base_size)
    if len(traces.by_size) > 1 or traces.base.error or traces.has_stored_curve:
        return None
    is_useful = base_size < up_to <= _LARGEST_SECOND_TRACE and up_to % multiple == 0
    sizes = [up_to, base_size + multiple] if is_useful else [base_size + multiple]
    return next(
        (RunTrace(task, size) for size in sizes if RunTrace(task, size) not in evidence.short_data), None
    )


def eval_size_wanted(request: Request, evidence: Evidence) -> int:
    """The largest validation size of interest: the user's own, or else the batch size that is asked for."""
    workload = evidence.workload
    given = request.most_eval or request.trainer_eval_size or workload.eval_loader_size
    return evidence.within_data(given or sizes_accepted(request, evidence)[-1], workload.eval_task)


def sizes_accepted(request: Request, evidence: Evidence) -> Sequence[int]:
    """In rising order. A request for the limit accepts every multiple that the data can fill."""
    multiple = evidence.workload.multiple_of
    up_to = evidence.within_data(request.up_to or evidence.workload.default_up_to, Task())
    return request.sizes or range(multiple, max(up_to, multiple) + 1, multiple)
