"""Find the validation size that is safe beside a training size."""

import math
from dataclasses import replace
from functools import cached_property

from hpo_batch.errors import WorkerLost
from hpo_batch.memory import evidence
from hpo_batch.memory.curve import Curve
from hpo_batch.memory.epochs import fits_epochs
from hpo_batch.probe.attempt import Attempt, Job
from hpo_batch.probe.probe import Probe, TaskKey
from hpo_batch.probe.search import SearchResult
from hpo_batch.probe.task_search import VARIANT_LENGTH, TaskSearch
from hpo_batch.records import Observation
from hpo_batch.trace.varying_steps import held_after_steps
from hpo_batch.workload.growth import describe_growth, growth_in
from hpo_batch.workload.tasks import Task

# Where the allocator model fails a pair of sizes, validation gives way by these shares. Training gives way
# only if none of the first three passes: a validation batch of half the size costs little time.
_SHARES_BEFORE_TRAINING = (1, 3 / 4, 1 / 2)
_SHARES = (*(sixteenths / 16 for sixteenths in range(16, 7, -1)), *(2.0**-power for power in range(2, 8)))
# Two such steps reach half of the size, which is near enough.
_SHARE_AFTER_FRAGMENTATION = 0.71
# A size that was asked for and may be lowered is tried if it is predicted this near.
_NEAR = 1.03


class Validation:
    """A workload's validation, and its searches beside each training size.

    On the CPU it is measured alone, under the budget less what training leaves alive. On CUDA the two take
    turns in one allocator, and each attempt at a training size also tries a validation size.

    Args:
        up_to: The largest size of interest.
        is_given: Whether the user's loop has this size, and not one that we choose.
        may_lower: Whether we can change that size.
        empties_cache: Whether the loop empties the cache at each switch, as our trainer adapters do.
    """

    def __init__(
        self, probe: Probe, up_to: int, *, is_given: bool, may_lower: bool, empties_cache: bool
    ) -> None:
        self.probe, self.up_to, self.is_given, self.empties_cache = probe, up_to, is_given, empties_cache
        self.task = Task("eval", probe.executor.base_size)
        self._may_lower = may_lower
        self._searches: dict[tuple[Task, int], _ValidationSearch] = {}

    def find(self, training: TaskSearch, size: int) -> int:
        """The largest safe validation size beside training at `size`; 0 if there is none."""
        search = self.search_for(training, size)
        if self._tries_given_size(search) and search.confirm(self.up_to):
            return self.up_to
        found = search.find(self._ceiling(search)).max_batch
        # Real steps may have shown that the two do not fit side by side after all.
        return found if found <= self._ceiling(search) else search.find(self._ceiling(search)).max_batch

    def curve(self) -> Curve:
        """Validation alone, with all that piles up until its epoch's end."""
        curve = self.probe.executor.curve(self.task, self.up_to)
        return curve.holding(round(self._growth_per_sample * (self.sample_count or 0)))

    def tensor_bytes(self, training: TaskSearch, size: int, eval_size: int) -> int:
        """The peak of live tensors, with what training leaves."""
        search = self.search_for(training, size)
        return search.curve(eval_size).corrected(search.passes()).live_bytes(eval_size)

    def fits_alone(self) -> bool:
        return self.curve().fits(1, self.probe.budget.allowed_bytes)

    def growth_in_words(self) -> str:
        """What piles up, as real steps have found it or, failing that, the trace."""
        passes = (seen for search in self._searches.values() for seen in search.passes())
        traced = (
            describe_growth(self._growth_per_sample, self.sample_count) if self._growth_per_sample else ""
        )
        return next((seen.message for seen in passes), traced)

    def may_fragment(self, training: TaskSearch, size: int, eval_size: int) -> bool:
        """Whether the two differ in shape and must share segments, which no short run makes quite safe."""
        executor = self.probe.executor
        if not self.probe.device.caching or self.empties_cache:
            return False
        if eval_size <= self.search_for(training, size).largest_side_by_side():
            return False
        shapes = {executor.base(task).description.sample_shapes for task in (training.task, self.task)}
        is_larger = max(self.curve().requests(eval_size)) > max(training.curve(size).requests(size))
        return len(shapes) > 1 or eval_size > size or is_larger

    @property
    def sample_count(self) -> int | None:
        executor = self.probe.executor
        return None if executor.work.eval_data is None else executor.sources.validation.length

    @property
    def watches_growth(self) -> bool:
        return bool(self._growth_per_sample or self.probe.executor.base(self.task).error)

    def fits_in_turns(self, training: TaskSearch, size: int) -> bool:
        search = self.search_for(training, size)
        if self._tries_given_size(search) and search.fits_epochs(self.up_to):
            return True
        largest = search.curve(self.up_to).largest(search.allowed_bytes, self._ceiling(search))
        sizes = {max(round(largest * share), 1) for share in _SHARES_BEFORE_TRAINING}
        return not self.fits_alone() or any(map(search.fits_epochs, sorted(sizes, reverse=True)))

    def join(self, training: TaskSearch, job: Job) -> Job:
        search = self.search_for(training, job.size)
        if self._tries_given_size(search):
            size = search.next_attempt(self.up_to, only=True)[1]
        else:
            size = search.next_attempt(self._ceiling(search))[1]
        return search.job(size) if size else job

    def record(self, training: TaskSearch, job: Job, attempt: Attempt) -> None:
        # An error in validation is left for validation's own search, which knows what to make of it.
        if attempt.validation and not attempt.validation.is_error:
            self.search_for(training, job.size).record(job.eval_size, attempt.validation)

    @cached_property
    def _growth_per_sample(self) -> float:
        base = self.probe.executor.base(self.task)
        return 0 if base.error else growth_in(held_after_steps(base)) / self.probe.executor.base_size

    def search_for(self, training: TaskSearch, size: int) -> "_ValidationSearch":
        if (training.task, size) not in self._searches:
            kind = _InTurns if self.probe.device.has_cache else _ValidationSearch
            self._searches[training.task, size] = kind(self, training, size)
        return self._searches[training.task, size]

    def _ceiling(self, search: "_ValidationSearch") -> int:
        """Without expandable segments, we choose no size above training's, unless both fit side by side."""
        if not self.probe.device.caching or self.up_to <= search.training_size:
            return self.up_to
        return max(search.training_size, search.largest_side_by_side())

    def _tries_given_size(self, search: "_ValidationSearch") -> bool:
        if not (self.is_given and self.probe.device.has_cache):
            return False
        if not self._may_lower:
            return True  # only a measurement may refuse it
        is_near = search.curve(self.up_to).fits(self.up_to, int(search.allowed_bytes * _NEAR))
        return is_near and (self.empties_cache or self.up_to <= self._ceiling(search))


class _ValidationSearch(TaskSearch):
    """Validation after an update at the base size. Its rows serve every training size."""

    def __init__(self, validation: Validation, training: TaskSearch, training_size: int) -> None:
        super().__init__(validation.probe, validation.task)
        self.validation, self.training, self.training_size = validation, training, training_size

    @cached_property
    def allowed_bytes(self) -> int:
        return max(self.probe.budget.allowed_bytes - self.leftover_bytes, 1)

    @cached_property
    def key(self) -> TaskKey:
        return "eval", self._variant

    @cached_property
    def leftover_bytes(self) -> int:
        """The last training batch and its outputs, which stay alive through validation."""
        if self.executor.work.train:
            return 0  # they end with the user's function
        at_size, at_base = (
            held_after_steps(self.executor.trace(task, size))[-1:] or [0]
            for task, size in ((self.training.task, self.training_size), (Task(), self.executor.base_size))
        )
        return max(at_size[0] - at_base[0], 0)

    def curve(self, up_to: int) -> Curve:
        return self.validation.curve()

    def job(self, size: int) -> Job:
        return replace(super().job(size), watches_growth=self.validation.watches_growth)

    def largest_side_by_side(self) -> int:
        """The largest size whose memory fits beside all that training's cache holds."""
        training = self.training.curve(self.training_size)
        cache_bytes = training.bytes_at(self.training_size) + self.training.untraced_bytes(self.training_size)
        left_bytes = self.probe.budget.allowed_bytes - cache_bytes + sum(training.resident.values())
        curve = self.validation.curve().corrected([*self.log.stored, *self.log.observations])
        return curve.largest(left_bytes, self.validation.up_to)

    def passes(self) -> list[Observation]:
        known = [*self.log.observations, *self._stored()]
        return [seen for seen in known if evidence.has_passed(seen, self.allowed_bytes)]

    @cached_property
    def _variant(self) -> str:
        digest = self.executor.base(self.task).digest[:VARIANT_LENGTH]
        return f"{digest} over {self.validation.sample_count}" if self.validation.watches_growth else digest

    def _refit(self, size: int, up_to: int) -> bool:
        return self.executor.refit(self.task, self.executor.curve(self.task, up_to), size) is not None


class _InTurns(_ValidationSearch):
    """Validation that takes turns with training at one size, which its rows name."""

    @cached_property
    def allowed_bytes(self) -> int:
        return self.probe.budget.allowed_bytes

    @cached_property
    def key(self) -> TaskKey:
        return "eval", f"{self._prefix}{self.training_size}"

    def curve(self, up_to: int) -> Curve:
        return self.validation.curve().holding(self.leftover_bytes)

    def job(self, size: int) -> Job:
        return replace(
            self.training.job(self.training_size),
            eval_size=size,
            empties_cache=self.validation.empties_cache,
            watches_growth=self.validation.watches_growth,
        )

    def fits_epochs(self, size: int) -> bool:
        if self._is_roomy(size):
            return True
        training = self.training.traced_steps(self.training_size)
        validation = self.executor.traced_steps(self.task, size)
        if training is None or validation is None:
            return True
        untraced_bytes = max(self.training.untraced_bytes(self.training_size), 0)
        caps = [cap - untraced_bytes for cap in self.probe.budget.caps()]
        empties_cache = self.validation.empties_cache
        return fits_epochs(
            training, self.training_size, validation, size, caps=caps, empties_cache=empties_cache
        )

    def _is_roomy(self, size: int) -> bool:
        return not self.probe.device.caching or size <= self._roomy_size

    @cached_property
    def _roomy_size(self) -> int:
        return self.largest_side_by_side() // 2

    @cached_property
    def _prefix(self) -> str:
        emptied = " emptied" if self.validation.empties_cache else ""
        return f"{self._variant}{emptied} beside {' '.join(self.training.key).strip()} "

    def _run(self, size: int) -> Attempt | WorkerLost:
        need_bytes = self.training.curve(self.training_size).bytes_at(self.training_size)
        try:
            attempt = self.probe.run(
                self.job(size), self.allowed_bytes, need_bytes + self.curve(size).bytes_at(size)
            )
        except WorkerLost as lost:
            return lost
        if attempt.validation:
            return attempt.validation
        # Training itself has failed, so no validation size can pass beside it.
        self.training.record(self.training_size, attempt)
        self.record(self.log.multiple, attempt)
        return attempt

    def _lower_to_fit_epochs(self, size: int, best: int, up_to: int) -> int | None:
        known = [*self.log.stored, *self.log.observations]
        curve = self.curve(size).corrected(known)
        failed = [seen.batch_size for seen in known if seen.outcome == "oom"]
        # Where the tensors fit and the cache did not, a size nearby is mere chance, and not worth attempts.
        if fragmented := [count for count in failed if curve.fits(count, self.allowed_bytes)]:
            half = math.ceil(min(up_to, self.training_size) / 2)
            if best >= half:
                return None
            if not best:
                next_size = math.ceil(min(fragmented) * _SHARE_AFTER_FRAGMENTATION)
                size = min(size, max(next_size, half) if min(fragmented) > half else next_size)
        multiple = self.log.multiple
        lower = (-(-round(size * share) // multiple) * multiple for share in _SHARES)
        return self._first_that_fits(lower, best) or (None if best else size)

    def _concerns(self, seen: Observation) -> bool:
        """A pass beside larger training counts too, where the allocator model passes our own pair."""
        if seen.mode != "eval" or not seen.variant.startswith(self._prefix):
            return False
        beside = seen.variant.removeprefix(self._prefix)
        if not beside.isdecimal() or int(beside) <= self.training_size:
            return beside == str(self.training_size)
        if seen.outcome != "fits" or seen.batch_size in self._unvouched:
            return False
        if not self.probe.device.caching or seen.batch_size <= self.largest_side_by_side():
            return True
        training = self.training.traced_steps(self.training_size)
        return bool(training and self.executor.traced_steps(self.task, seen.batch_size))

    def _is_fact(self, seen: Observation) -> bool:
        """The row's digest is validation's alone, and another program may train differently."""
        return self.training.trusts_store and super()._is_fact(seen)

    def _needs_its_own_attempt(self, result: SearchResult) -> bool:
        is_borrowed = result.best_pass is not None and result.best_pass.variant != self.key[1]
        return super()._needs_its_own_attempt(result) or (
            is_borrowed and not self.fits_epochs(result.max_batch)
        )
