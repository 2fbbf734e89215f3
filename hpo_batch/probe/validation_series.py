"""The series of validation sizes beside one training size."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from hpo_batch.memory.allocator import PAGE_SLACK_BYTES
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.growth import (
    REPEATS_OF_A_VALIDATION_BATCH,
    describe_growth,
    growth_in,
)
from hpo_batch.memory.model import NEAR, MemoryModel
from hpo_batch.probe.actions import RowKey, RunAttempt
from hpo_batch.probe.series import Series, eval_size_wanted
from hpo_batch.records import Candidate, Observation, Task
from hpo_batch.trace.result import Trace

# A validation size that has passed is kept if it is this share of one that is only predicted.
_NEAR_ENOUGH = 0.95


@dataclass(frozen=True)
class ValidationSeries(Series):
    """Validation batches of each size, beside training at one size.

    On a GPU the two take turns in one allocator, so they are run together, and a row names the training
    size. On the CPU validation runs alone, under the budget less what training leaves alive.
    """

    training: Series
    training_size: int

    @classmethod
    def beside(cls, training: Series, size: int) -> "ValidationSeries":
        task = training.evidence.workload.eval_task_beside(training.task)
        return cls(training.request, training.evidence, training.budget, task, training, size)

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
        return self._with_pile()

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
            graph_bytes=self.graph_bytes if self.leaves_a_graph else None,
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

    @property
    def leaves_a_graph(self) -> bool:
        return self.traces.base.leaves_a_graph

    @cached_property
    def most_for_training(self) -> int:
        """The largest size that leaves no more of a graph alive than training has room for."""
        if not self.leaves_a_graph:
            return self.up_to

        def is_too_large(size: int) -> bool:
            return not self.model.trains_beside_the_graph(self.candidate(size), self.budget.allowed_bytes)

        return bisect_left(range(1, self.up_to + 1), True, key=is_too_large)

    @cached_property
    def ceiling(self) -> int:
        """Under a caching allocator, we choose no size above training's unless both fit side by side."""
        ceiling = self.most_for_training
        if self.budget.caching and ceiling > self.training_size:
            ceiling = min(ceiling, max(self.training_size, self.side_by_side))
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
        traced = (
            describe_growth("Validation", per_sample, sample_count, max(self.pile_copies))
            if per_sample
            else ""
        )
        return super().growth if self.passes else traced

    def graph_bytes(self, size: int) -> int:
        """On a GPU it also pins segments or pages. Where no replay shows that, it counts twice."""
        size_bytes = self.traces.graph_bytes(size, self.evidence.workload.eval_sample_count)
        is_replayed = self.traces.steps and self.training.traces.steps and not self.traces.sums_graphs
        is_guessed = size_bytes and self.budget.has_cache and not is_replayed
        return 2 * size_bytes + PAGE_SLACK_BYTES if is_guessed else size_bytes

    def need_bytes(self, size: int) -> int:
        """Its own peak, or that of training beside the graph that it leaves."""
        own_bytes = max(self.curve_alone.bytes_at(size), self.epochs_end_bytes)
        if not self.leaves_a_graph:
            return own_bytes
        return max(own_bytes, self.model.training.live_bytes(self.training_size) + self.graph_bytes(size))

    def candidate(self, size: int) -> Candidate:
        return replace(self.training.candidate(self.training_size), eval_batch_size=size)

    def attempt_at(self, size: int, multiple: int) -> RunAttempt:
        own = replace(
            super().attempt_at(size, multiple),
            eval_key=self.key,
            watches_growth=self._may_grow,
            watches_training=False,
            eval_pile_copies=self.pile_copies.in_each_step,
            leaves_a_graph=self.leaves_a_graph,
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
            pile_copies=training.pile_copies,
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

    @staticmethod
    def _growth_bytes(trace: Trace) -> int:
        return 0 if trace.error else growth_in(trace.held_after_steps[-REPEATS_OF_A_VALIDATION_BATCH:])

    @cached_property
    def _growth_per_sample(self) -> float:
        return self._growth_bytes(self.traces.base) / self.traces.base_size

    @property
    def _epochs_pile_bytes(self) -> int:
        return round(self._growth_per_sample * (self.evidence.workload.eval_sample_count or 0))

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
