"""A series is the candidates that differ in one size, with the part of the evidence that bears on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hpo_batch.memory import safe_sizes
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.growth import (
    LEAST_PILE_BYTES,
    REPEATS_OF_A_VALIDATION_BATCH,
    describe_growth,
    growth_in,
)
from hpo_batch.memory.model import AIM, NEAR, MemoryModel
from hpo_batch.probe.actions import RowKey, RunAttempt, RunRecording, RunTrace
from hpo_batch.probe.evidence import Evidence, OwnObservation
from hpo_batch.probe.request import Request
from hpo_batch.probe.traces import Traces
from hpo_batch.records import Candidate, Observation, Task
from hpo_batch.scheduler.budget import DeviceBudget

# A check needs the trace at its own size anyway. A larger one may be slow, and is seldom the answer.
_LARGEST_SECOND_TRACE = 512
# A validation size that has passed is kept if it is this share of one that is only predicted.
_NEAR_ENOUGH = 0.95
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
        return self.traces.curve.holding(self._pile_bytes(max(self.traces.by_size)))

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

    @property
    def large_pile(self) -> str:
        """In words, if the traces show that an epoch of training keeps half of the budget or more."""
        pile_bytes, count = self._pile_bytes(max(self.traces.by_size)), self.evidence.workload.sample_count
        is_large = 2 * pile_bytes >= self.allowed_bytes
        return describe_growth("Training", pile_bytes / count, count) if count and is_large else ""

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

    def validation_beside(self, size: int) -> "ValidationSeries":
        task = self.evidence.workload.eval_task_beside(self.task)
        return ValidationSeries(self.request, self.evidence, self.budget, task, self, size)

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


@dataclass(frozen=True)
class ValidationSeries(Series):
    """Validation batches of each size, beside training at one size.

    On a GPU the two take turns in one allocator, so they are run together, and a row names the training
    size. On the CPU validation runs alone, under the budget less what training leaves alive.
    """

    training: Series
    training_size: int

    @cached_property
    def key(self) -> RowKey:
        return "eval", f"{self._prefix}{self.training_size}" if self.budget.has_cache else self._variant

    @cached_property
    def allowed_bytes(self) -> int:
        return max(self.budget.allowed_bytes - (0 if self.budget.has_cache else self._leftover_bytes), 1)

    @cached_property
    def curve(self) -> Curve:
        return self.curve_alone.holding(self._leftover_bytes if self.budget.has_cache else 0)

    @cached_property
    def curve_alone(self) -> Curve:
        """With no training beside it, and with all that piles up until its epoch's end."""
        sample_count = self.evidence.workload.eval_sample_count or 0
        return self.traces.curve.holding(round(self._growth_per_sample * sample_count))

    @property
    def multiple(self) -> int:
        return 1 if self.evidence.workload.has_eval_data else super().multiple

    @cached_property
    def model(self) -> MemoryModel:
        return replace(
            self.training.model,
            validation=self.curve.corrected([*self._our_rows, *self.own]),
            validation_steps=self.traces.steps,
            empties_cache=self.request.empties_cache,
        )

    @cached_property
    def facts(self) -> list[Observation]:
        """A pass beside larger training counts only where the allocator model can judge our own pair."""
        facts = [row for row in self._our_rows if self._is_fact(row)]
        if all(row.key == self.key for row in facts) or not self.budget.caching:
            return facts
        is_replayed = self.traces.steps and self.model.replays(self.candidate(0), self.allowed_bytes)
        return [
            row for row in facts if row.key == self.key or is_replayed or row.batch_size <= self.side_by_side
        ]

    @cached_property
    def up_to(self) -> int:
        return eval_size_wanted(self.request, self.evidence)

    @cached_property
    def side_by_side(self) -> int:
        """The largest size that needs none of the segments that training has cached."""
        return self.model.largest_eval_side_by_side(self.candidate(0), self.budget.allowed_bytes, self.up_to)

    @cached_property
    def ceiling(self) -> int:
        """Under a caching allocator, we choose no size above training's unless both fit side by side."""
        if not self.budget.caching or self.up_to <= self.training_size:
            return self.up_to
        ceiling = max(self.training_size, self.side_by_side)
        # Each measurement moves the prediction a little, which is not worth another attempt.
        near = [
            seen.batch_size for seen in self.passes if ceiling * _NEAR_ENOUGH <= seen.batch_size <= ceiling
        ]
        return max(near) if near and ceiling < self.up_to else ceiling

    @cached_property
    def tries_given_size(self) -> bool:
        """Whether the user's own size is run before any other, even if it lies above the ceiling."""
        request = self.request
        if not (
            (request.trainer_eval_size or self.evidence.workload.eval_loader_size) and self.budget.has_cache
        ):
            return False
        if not request.may_lower_validation:
            return True  # only a measurement may refuse it
        is_near = self.curve.fits(self.up_to, int(self.allowed_bytes * NEAR))
        return is_near and (request.empties_cache or self.up_to <= self.ceiling)

    @cached_property
    def fragmented_sizes(self) -> list[int]:
        """Those that ran out of memory although their tensors fit."""
        failed = {seen.batch_size for seen in (*self.facts, *self.own) if seen.outcome == "oom"}
        curve = self.model.validation if self.budget.has_cache else None
        return [size for size in failed if curve and curve.fits(size, self.allowed_bytes)]

    @property
    def is_replayed_wrongly(self) -> bool:
        """Whether even a replay of real allocations passes a size that ran out of memory."""
        return bool(self.traces.curve.step_ends) and not all(map(self.fragments, self.fragmented_sizes))

    @property
    def wants_lower_training(self) -> bool:
        """Whether the two have failed together, and the request accepts a smaller training size."""
        sizes = self.request.sizes
        may_lower = not sizes or self.request.split or self.training_size > sizes[0]
        return bool(self.fragmented_sizes) and may_lower and self.training_size > 2 * self.training.multiple

    @property
    def has_passed(self) -> bool:
        """At any size, beside this very training."""
        return any(seen.key == self.key for seen in self.passes)

    @property
    def fits_alone(self) -> bool:
        return self.curve_alone.fits(1, self.budget.allowed_bytes)

    @property
    def growth(self) -> str:
        """What piles up over an epoch, in words, as real steps have found it or, failing that, the trace."""
        per_sample, sample_count = self._growth_per_sample, self.evidence.workload.eval_sample_count
        traced = describe_growth("Validation", per_sample, sample_count) if per_sample else ""
        return super().growth if self.passes else traced

    def candidate(self, size: int) -> Candidate:
        return replace(self.training.candidate(self.training_size), eval_batch_size=size)

    def attempt_at(self, size: int, multiple: int) -> RunAttempt:
        own = replace(
            super().attempt_at(size, multiple),
            eval_key=self.key,
            watches_growth=self._may_grow,
            watches_training=False,
        )
        if not self.budget.has_cache:
            return replace(own, candidate=Candidate(self.task.loader_batch_size, 0, size), training_key=None)
        training = self.training.attempt_at(self.training_size, self.training.multiple)
        return replace(
            own,
            training_key=training.training_key,
            need_bytes=own.need_bytes + training.need_bytes,
            multiple=training.multiple,
            watches_training=training.watches_training,
            is_quick=own.is_quick and training.is_quick,
            empties_cache=self.request.empties_cache,
        )

    @property
    def _traced_model(self) -> MemoryModel:
        return replace(self.model, training=self.training.curve, validation=self.curve)

    @cached_property
    def _leftover_bytes(self) -> int:
        """The last training batch and its outputs, which stay alive through validation."""
        if self.evidence.workload.has_own_loop:
            return 0  # they end with the user's function
        whole = self.evidence.traces[Task()]
        return max(self.training.traces.held_bytes(self.training_size) - whole.held_bytes(whole.base_size), 0)

    @cached_property
    def _growth_per_sample(self) -> float:
        base = self.traces.base
        return (
            0
            if base.error
            else growth_in(base.held_after_steps[-REPEATS_OF_A_VALIDATION_BATCH:]) / self.traces.base_size
        )

    @property
    def _may_grow(self) -> bool:
        return bool(self._growth_per_sample or self.traces.base.error)

    def _pile_bytes(self, size: int) -> int:
        return 0  # validation's is in its curve, for each sample

    @cached_property
    def _variant(self) -> str:
        digest = self.evidence.key_of(self.task)[1]
        return f"{digest} over {self.evidence.workload.eval_sample_count}" if self._may_grow else digest

    @cached_property
    def _prefix(self) -> str:
        emptied = " emptied" if self.request.empties_cache else ""
        return f"{self._variant}{emptied} beside {' '.join(self.training.key).strip()} "

    def _bears_on(self, row: Observation) -> bool:
        if row.mode != "eval" or not row.variant.startswith(self._prefix) or row.key == self.key:
            return row.key == self.key
        beside = row.variant.removeprefix(self._prefix)
        return beside.isdecimal() and int(beside) > self.training_size and row.outcome == "fits"

    def _is_fact(self, row: Observation) -> bool:
        """A row's digest is validation's alone, and another program may train differently."""
        return super()._is_fact(row) and not (self.budget.has_cache and self.training.shares_its_signature)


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
