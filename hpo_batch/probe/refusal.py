"""Say why a request is refused, and what would make it pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hpo_batch.errors import WorkloadError, tolerating
from hpo_batch.probe import messages
from hpo_batch.probe.decision import Decision, Request
from hpo_batch.probe.enough import (
    Need,
    budget_in_words,
    need_of_training,
    need_of_validation,
    smallest_budget,
)
from hpo_batch.probe.probe import Probe
from hpo_batch.probe.search import SearchResult
from hpo_batch.probe.task_search import TaskSearch
from hpo_batch.probe.validation import Validation
from hpo_batch.trace.peak import Peak
from hpo_batch.units import format_bytes
from hpo_batch.workload.accumulation import chunk_size
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.tasks import Task


@dataclass(frozen=True)
class Refusal:
    """Words one request's refusal.

    Attributes:
        sizes: The acceptable batch sizes, ascending.
        whole, split: The searches for whole batches and for micro-batches.
    """

    probe: Probe
    request: Request
    sizes: Sequence[int]
    whole: TaskSearch
    split: TaskSearch
    validation: Validation | None

    def for_training(self, decision: Decision, found: SearchResult) -> str:
        """No acceptable size can train. `found` is the limit for whole batches."""
        probe, is_split = self.probe, self.request.split
        allowed_bytes, least = probe.budget.allowed_bytes, self._least_forward_size()
        if is_split and found.max_batch:
            shortfall = messages.shortfall(found, self.sizes[-1], decision.wanted_bytes, allowed_bytes)
            fix = messages.cannot_be_split(probe.base_trace.has_batch_norm)
        else:
            smallest = 1 if is_split else self.sizes[0]
            shortfall = messages.shortfall(found, smallest, decision.need_bytes, allowed_bytes)
            fix = messages.fix(found, smallest, can_split=probe.executor.work.loss is not None)
        gain = decision.limit._expandable_segments_gain()
        if found.bound == "kernel" or not self.request.sizes:  # no budget would do, or none is told
            return messages.sentences(shortfall, fix)
        search = self.split if is_split and least < self.sizes[-1] else self.whole
        largest = self._largest_tensors(search.task, least)
        what = f"Batch {self.sizes[-1]}, split," if search is self.split else f"Batch {least}"
        budget = self._budget(what, lambda: self._needs(search, least))
        return messages.sentences(shortfall, largest, fix, gain, self._advice(largest), budget)

    def for_validation(self, training: TaskSearch, size: int, need_bytes: int, fitting: int) -> str:
        """Training fits at `size`, and validation does not. It would at `fitting`."""
        validation, needed = self.validation, self.least_eval_size()
        assert validation is not None
        shortfall = messages.validation_shortfall(
            needed, need_bytes, self.probe.budget.allowed_bytes, fitting, validation.growth_in_words()
        )
        largest = self._largest_tensors(validation.task, needed)
        budget = self._budget("It", lambda: self._needs(training, size))
        return messages.sentences(shortfall, largest, self._advice(largest), budget)

    def least_eval_size(self) -> int:
        """Only validation with data of its own refuses a trial. A trainer's adapter decides for itself."""
        validation, request = self.validation, self.request
        has_own_data = validation is not None and self.probe.executor.work.eval_data is not None
        if not (validation and has_own_data and request.sizes) or request.trainer_eval_size:
            return 0
        return validation.up_to if validation.is_given and not request.may_lower_validation else 1

    def _least_forward_size(self) -> int:
        """The fewest samples in a forward pass that the request allows, and that the step takes."""
        multiple, wanted = self.probe.executor.work.multiple_of, self.sizes[-1]
        fewest = max(multiple, 2 if self.probe.base_trace.has_batch_norm else 1)
        if self.request.split and multiple == 1:
            return chunk_size(wanted, fewest, fewest) or chunk_size(wanted, fewest + 1, fewest) or wanted
        sizes = range(multiple, wanted + 1) if self.request.split else self.sizes
        return next((size for size in sizes if size >= fewest and size % multiple == 0), wanted)

    def _needs(self, training: TaskSearch, size: int) -> list[Need | None]:
        needs = [need_of_training(search, size) for search in dict.fromkeys((self.whole, training))]
        if self.validation and (eval_size := self.least_eval_size()):
            needs.append(need_of_validation(self.validation, eval_size, training, size))
        return needs

    def _largest_tensors(self, task: Task, size: int) -> str:
        with tolerating(ShortBatch, WorkloadError, doing="tracing a refused batch"):
            if not (trace := self.probe.executor.labelled_trace(task, size)).error:
                return f"The largest part is {Peak(trace).tensors()[0]}."
        return ""

    def _advice(self, largest: str) -> str:
        explain = f"hb.explain(work, {self.sizes[-1]}) shows what bf16, checkpointing and more would give."
        return messages.sentences(largest and explain, messages.allows_for(self.probe.budget.excess))

    def _budget(self, what: str, find_needs: Callable[[], list[Need | None]]) -> str:
        budget, budget_bytes = self.probe.budget, None
        with tolerating(ShortBatch, WorkloadError, doing="tracing a refused batch"):
            needs = find_needs()
            if all(needs):
                known = [need for need in needs if need]
                budget_bytes = smallest_budget(known, budget.whole_bytes, budget.allowed_under)
        if budget_bytes is None:
            return "Only a probe with more memory shows what budget would do."
        is_beyond = budget.has_cache and budget_bytes > budget.most_bytes
        most = f"{budget.device} can give at most {format_bytes(budget.most_bytes)}." if is_beyond else ""
        return messages.sentences(most, f"{what} would fit in a budget of {budget_in_words(budget_bytes)}.")
