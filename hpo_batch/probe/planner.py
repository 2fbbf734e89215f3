"""Decide how a batch that is asked for can train: whole, smaller, in micro-batches, or not at all."""

import math
from bisect import bisect_right
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from hpo_batch.errors import InvalidWorkload, UsageError, warn
from hpo_batch.memory.allocator import peak_live
from hpo_batch.probe import headroom, messages, scores
from hpo_batch.probe.decision import Decision, Request
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.probe import Probe
from hpo_batch.probe.refusal import Refusal
from hpo_batch.probe.search import SearchResult
from hpo_batch.probe.task_search import TaskSearch
from hpo_batch.probe.validation import Validation
from hpo_batch.records import Limit, Origin
from hpo_batch.store.exchange import Measurements
from hpo_batch.workload.accumulation import chunk_size
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.redo import Redo
from hpo_batch.workload.tasks import Task
from hpo_batch.workload.workload import Workload, has_validation

# If no validation size fits beside training, training gives way by these shares, one after another.
_SHARES_FOR_VALIDATION = (0.9, 0.7, 0.4)
# Expandable segments are worth a word if they would give this much more. They map memory in pages.
_GAIN_WORTH_TELLING = 1.05
_PAGE_SLACK_BYTES = 44 * 2**20


class _Choice(NamedTuple):
    """The forward size to train at, the search that found it, and the validation size beside it."""

    search: TaskSearch
    result: SearchResult
    eval_size: int | None = None


def decide(probe: Probe, work: Workload, request: Request) -> Decision:
    """Find the limit for whole batches, choose the size to train at, and say why."""
    planner = _Planner(probe, work, request)
    while True:
        try:
            return planner.decide()
        except ShortBatch as short:
            planner.keep_within_data(short)


def check_request(work: Workload, request: Request) -> None:
    if request.split and work.loss is None:
        given = "a custom step=" if work.step else "your own train= loop"
        raise UsageError(f'too_big="split" needs a workload with loss=, since {given} cannot be split.')
    sizes = request.sizes or range(request.up_to or work.multiple_of, 0, -1)
    if all(size % work.multiple_of for size in sizes):
        raise UsageError(
            f"The workload has multiple_of={work.multiple_of}, and batch size {max(sizes)} is not a multiple "
            'of that. Ask for one that is, or let too_big="shrink" lower it to one.'
        )


class _Planner:
    def __init__(self, probe: Probe, work: Workload, request: Request) -> None:
        self._probe, self._work, self._request = probe, work, request
        self._allowed_bytes = probe.budget.allowed_bytes
        multiple = work.multiple_of
        up_to = request.up_to or max(probe.executor.default_up_to, multiple)
        self._sizes = request.sizes or range(multiple, up_to + 1, multiple)
        self._wanted = self._sizes[-1]
        self._validation = self._describe_validation() if has_validation(work) else None
        self._joint_validation = self._validation if probe.device.has_cache else None
        self._whole = TaskSearch(probe, Task(), self._joint_validation)
        self._split = TaskSearch(probe, Task("split", self._wanted), self._joint_validation)

    def decide(self) -> Decision:
        whole, chosen = self._choose(self._request.most or self._wanted)
        if chosen and chosen.eval_size == 0 and self._validation and self._validation.fits_alone():
            whole, chosen = self._make_room_for_validation(whole, chosen)
        wanted_bytes = whole.result.peak_bytes
        if whole.result.max_batch < self._wanted:
            wanted_bytes = self._bytes_over(whole.result, self._wanted)
        decision = Decision(
            outcome="too_big",
            limit=self._limit(whole),
            need_bytes=self._bytes_over(whole.result, 1 if self._request.split else self._sizes[0]),
            wanted_bytes=wanted_bytes,
            is_fact=not self._probe.has_lost_a_worker,
            environment=self._probe.environment,
            device=self._probe.device.name,
        )
        if chosen is None:
            return replace(decision, message=self._refusal().for_training(decision, whole.result))
        if refused := self._refuse_for_validation(decision, chosen):
            return refused
        self._warn_of_validation(chosen)
        return self._compare_validation(self._accept(decision, whole.result, chosen))

    def keep_within_data(self, short: ShortBatch) -> None:
        """A data function that runs out of samples lowers a ceiling, unless the user asked for that size."""
        validation, sizes = self._validation, self._sizes
        if validation and short.is_validation and 0 < short.available < validation.up_to:
            validation.up_to = short.available
        elif self._request.sizes is None and sizes[0] <= short.available < self._wanted:
            self._sizes = sizes[: bisect_right(sizes, short.available)]
            self._wanted = self._sizes[-1]
            if validation and self._work.eval_data is None:
                validation.up_to = min(validation.up_to, self._wanted)
        else:
            raise InvalidWorkload(
                f"data returns only {short.available} samples when it is asked for more, so a batch of "
                f"{self._wanted} cannot be run. Let it repeat its samples, or pass a Dataset."
            ) from None

    def _choose(self, most: int) -> tuple[_Choice, _Choice | None]:
        """The limit for whole batches, and how to train, with at most so many samples in a forward pass."""
        has_requested_sizes = self._request.sizes is not None
        found = self._whole.find(most)
        # The search trusts only what is sure to be resident. For a breakdown, the best guess serves.
        resident = self._whole.log.resident or self._probe.base_trace.resident
        found = replace(found, curve=replace(found.curve, resident=resident))
        if most < self._wanted and found.bound == "ceiling":
            found = replace(found, bound="memory")
        whole = _Choice(self._whole, found)
        if found.max_batch == self._wanted or not has_requested_sizes:
            chosen = whole if found.max_batch else None
        elif self._request.split:
            chosen = self._largest_micro_batch(found)
        else:
            chosen = self._largest_acceptable(found, most)
            if chosen and chosen.result.max_batch > found.max_batch:
                whole = chosen._replace(result=replace(chosen.result, bound="memory"))
        whole, chosen = self._with_validation(whole), chosen and self._with_validation(chosen)
        if chosen and chosen.eval_size == 0 and not chosen.search.confirm(chosen.result.max_batch):
            return self._choose(most)  # in its turns with validation, training itself has failed
        return whole, chosen

    def _largest_acceptable(self, found: SearchResult, most: int) -> _Choice | None:
        sizes, multiple = self._sizes, self._whole.log.multiple
        count = bisect_right(sizes, found.max_batch)
        if count and sizes[count - 1] == found.max_batch:
            return _Choice(self._whole, found)
        # A search stops a little short of the limit, and an error at a size not offered proves nothing.
        failure = found.first_failure
        is_stray_error = found.bound == "kernel" and failure and failure.batch_size not in sizes
        above = [size for size in sizes[count : None if is_stray_error else count + 1] if size <= most]
        promising = [size for size in above if found.curve.fits(size, self._allowed_bytes)][-1:]
        for size in (*promising, *reversed(sizes[:count])):
            if size % multiple == 0 and (result := self._whole.confirm(size)):
                return _Choice(self._whole, result)
        return None

    def _largest_micro_batch(self, found: SearchResult) -> _Choice | None:
        """A split holds the gradients and the whole batch throughout, so it is confirmed as a split."""
        most, multiple = found.max_batch, self._work.multiple_of
        fewest = 2 if self._probe.base_trace.has_batch_norm and multiple == 1 else 1
        while most >= multiple and (count := chunk_size(self._wanted // multiple, most // multiple, fewest)):
            result = self._split.find(count * multiple)
            if result.max_batch == count * multiple:
                return _Choice(self._split, result)
            most = result.max_batch
        return None

    def _with_validation(self, choice: _Choice) -> _Choice:
        if self._validation is None:
            return choice
        size = choice.result.max_batch
        return choice._replace(eval_size=size and self._validation.find(choice.search, size))

    def _make_room_for_validation(self, whole: _Choice, chosen: _Choice) -> tuple[_Choice, _Choice | None]:
        for share in _SHARES_FOR_VALIDATION:
            if most := int(chosen.result.max_batch * share):
                lower_whole, lower = self._choose(most)
                if lower_whole.eval_size and (lower is None or lower.eval_size):
                    return lower_whole, lower
        return whole, chosen

    def _given_eval_size(self) -> int:
        given = self._request.trainer_eval_size or getattr(self._work.eval_data, "batch_size", None)
        return given if isinstance(given, int) else 0

    def _describe_validation(self) -> Validation:
        request, given = self._request, self._given_eval_size()
        return Validation(
            self._probe,
            request.most_eval or given or self._wanted,
            is_given=given > 0,
            may_lower=request.may_lower_validation,
            empties_cache=request.trainer_eval_size > 0,
        )

    def _limit(self, whole: _Choice) -> Limit:
        result, failure = whole.result, whole.result.first_failure
        curve = result.curve
        expandable_batch = 0
        if curve.caching and result.bound == "memory":
            in_pages = replace(curve, caching=False)
            expandable_batch = in_pages.largest(self._allowed_bytes - _PAGE_SLACK_BYTES, self._wanted)
        return Limit(
            max_batch=result.max_batch,
            bound=result.bound,
            eval_batch=whole.eval_size,
            peak_bytes=result.peak_bytes,
            budget_bytes=self._allowed_bytes,
            breakdown=curve.breakdown(max(result.max_batch, 1), result.peak_bytes),
            signature=self._probe.base_trace.digest,
            attempts=tuple(self._probe.attempts),
            message=failure.message if failure and result.bound == "kernel" else "",
            _expandable_batch=expandable_batch
            if expandable_batch > result.max_batch * _GAIN_WORTH_TELLING
            else 0,
        )

    def _bytes_over(self, result: SearchResult, size: int) -> int:
        return max(result.curve.bytes_at(size), self._allowed_bytes + 1)

    def _refusal(self) -> Refusal:
        return Refusal(self._probe, self._request, self._sizes, self._whole, self._split, self._validation)

    def _refuse_for_validation(self, decision: Decision, chosen: _Choice) -> Decision | None:
        refusal, fitting = self._refusal(), chosen.eval_size or 0
        if self._validation is None or fitting >= (needed := refusal.least_eval_size()):
            return None
        need_bytes = max(self._validation.curve().bytes_at(needed), self._allowed_bytes + 1)
        message = refusal.for_validation(chosen.search, chosen.result.max_batch, need_bytes, fitting)
        return replace(decision, need_bytes=need_bytes, wanted_bytes=need_bytes, message=message)

    def _warn_of_validation(self, chosen: _Choice) -> None:
        if (validation := self._validation) is None:
            return
        size, growth = chosen.result.max_batch, validation.growth_in_words()
        if not chosen.eval_size:
            if growth or not self._request.trainer_eval_size:
                warn(messages.no_validation_fits(self._allowed_bytes, growth))
        elif growth and validation.sample_count is None:
            warn(messages.growth_is_not_counted(growth))
        if chosen.eval_size and validation.may_fragment(chosen.search, size, chosen.eval_size):
            warn(messages.may_fragment(size, chosen.eval_size, self._allowed_bytes))

    def _accept(self, decision: Decision, found: SearchResult, chosen: _Choice) -> Decision:
        result, wanted = chosen.result, self._wanted
        assert result.best_pass is not None
        size, smallest = result.max_batch, 1 if self._request.split else self._sizes[0]
        late_oom = replace(
            result.best_pass,
            batch_size=size,
            outcome="late_oom",
            allowed_bytes=self._allowed_bytes,
            peak_bytes=result.peak_bytes,
            tensor_bytes=0,
            seconds=0.0,
            message="",
        )
        need_bytes = result.peak_bytes if smallest == size else result.curve.bytes_at(smallest)
        decision = replace(
            decision,
            outcome="fits",
            plan=self._plan(decision.limit, chosen) if self._request.sizes else None,
            micro_batch_size=size,
            need_bytes=min(need_bytes, result.peak_bytes),
            peak_bytes=self._peak_bytes(chosen),
            tensor_bytes=self._tensor_bytes(chosen),
            reserved_bytes=self._reserved_bytes(chosen),
            lowers_validation=bool(self._validation and (chosen.eval_size or 0) < self._validation.up_to),
            late_oom=self._probe.report(Origin(), Measurements(observations=(late_oom,)), None, 0.0),
        )
        if size == wanted or decision.plan is None:
            return decision
        if wanted % self._work.multiple_of and found.bound == "ceiling":
            shortfall = f"batch {wanted} is not a multiple of {self._work.multiple_of}."
        else:
            shortfall = messages.shortfall(found, wanted, decision.wanted_bytes, self._allowed_bytes)
        gain = messages.sentences(
            decision.limit._expandable_segments_gain(), messages.allows_for(self._probe.budget.excess)
        )
        if not self._request.split:
            message = messages.sentences(shortfall, f"It trains at {size}.", gain)
            return replace(decision, outcome="shrunk", message=message)
        message = messages.sentences(shortfall, f"It trains as {messages.micro_batches(wanted, size)}.", gain)
        decision = replace(decision, outcome="split", message=message)
        return scores.with_split_compared(self._probe, self._request, decision, shortfall)

    def _compare_validation(self, decision: Decision) -> Decision:
        plan, request, validation = decision.plan, self._request, self._validation
        only_warns = request.trainer_eval_size and not request.may_lower_validation
        if not (plan and plan.eval_batch_size and validation) or request.is_for_sampler or only_warns:
            return decision
        wanted = (self._given_eval_size() or self._wanted) if request.most_eval else validation.up_to
        if self._work.eval_data is None:
            wanted = min(wanted, plan.batch_size)
        if plan.eval_batch_size >= min(wanted, validation.sample_count or wanted):
            return decision
        need_bytes = validation.curve().bytes_at(wanted)
        return scores.with_validation_compared(self._probe, request, decision, wanted, need_bytes)

    def _plan(self, limit: Limit, chosen: _Choice) -> Plan:
        size, eval_size = chosen.result.max_batch, chosen.eval_size
        batch_size = self._wanted if self._request.split else size
        if eval_size and self._work.eval_data is None and not self._request.trainer_eval_size:
            eval_size = min(eval_size, batch_size)
        # A rank that ran a batch again by itself would leave the others waiting.
        is_rank = self._work.parallel or self._request.ranks_on_device
        compare = partial(
            scores.compare_after_an_oom,
            may_be_inexact=self._request.may_split_inexactly,
            inline=self._probe.placement.is_inline,
            timeout_s=self._probe.placement.timeout_s,
        )
        return Plan(
            batch_size=batch_size,
            micro_batch_size=size,
            accumulation_steps=math.ceil(batch_size / size),
            eval_batch_size=eval_size,
            device=torch.device(self._probe.device.name),
            limit=limit,
            _work=self._work,
            _redo=Redo(size, compare=compare) if self._request.split and not is_rank else None,
        )

    def _peak_bytes(self, chosen: _Choice) -> int:
        eval_bytes = (
            self._validation.curve().bytes_at(chosen.eval_size)
            if self._validation and chosen.eval_size
            else 0
        )
        return max(chosen.result.peak_bytes, min(eval_bytes, self._allowed_bytes))

    def _tensor_bytes(self, chosen: _Choice) -> int:
        size = chosen.result.max_batch
        tensor_bytes = chosen.result.curve.live_bytes(size)
        if self._probe.device.has_cache:  # scratch memory follows no curve
            traced = self._probe.executor.trace(chosen.search.task, size)
            tensor_bytes = max(tensor_bytes, peak_live(traced.events))
        if self._validation and chosen.eval_size:
            return max(tensor_bytes, self._validation.tensor_bytes(chosen.search, size, chosen.eval_size))
        return tensor_bytes

    def _reserved_bytes(self, chosen: _Choice) -> int:
        peak_bytes, size = self._peak_bytes(chosen), chosen.result.max_batch
        if self._probe.budget.caps_training:
            return headroom.bytes_under_a_cap(
                chosen.search, size, self._validation, chosen.eval_size or 0, peak_bytes
            )
        return headroom.least_bytes(peak_bytes) if self._probe.device.has_cache else peak_bytes
