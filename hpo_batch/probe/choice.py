"""Choose the candidate that answers a request: whole, smaller, split or checkpointed, and its validation.

Each function gives its result or, while the evidence cannot tell, the action that will show more.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from hpo_batch.micro_batches import chunk_size
from hpo_batch.probe.actions import Action, RunAttempt, RunComparison
from hpo_batch.probe.bracket import SearchResult
from hpo_batch.probe.checkpointing import fewest_blocks, with_all_blocks
from hpo_batch.probe.evidence import Evidence
from hpo_batch.probe.request import Request
from hpo_batch.probe.search import confirm, largest_safe, lowered_for_epochs
from hpo_batch.probe.series import Series, eval_size_wanted, first_traces, sizes_accepted
from hpo_batch.probe.validation_series import ValidationSeries
from hpo_batch.records import Candidate, Task
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.speeds import Speeds, sizes_to_time, speeds_in

# If no validation size fits beside training, training is lowered to these shares, one after another.
# The first is for a replay of real allocations, which can tell sizes apart that are so near.
_SHARES_FOR_VALIDATION = (0.99, 0.9, 0.7, 0.4)

Result = TypeVar("Result", bound=SearchResult | Action)


@dataclass(frozen=True)
class Training:
    """The largest safe size of a series, and the largest safe validation size beside it."""

    series: Series
    found: SearchResult
    eval_size: int | None = None

    @property
    def size(self) -> int:
        return self.found.max_batch

    @cached_property
    def validation(self) -> ValidationSeries:
        return ValidationSeries.beside(self.series, self.size)

    @cached_property
    def candidate(self) -> Candidate:
        candidate, request = self.series.candidate(self.size), self.series.request
        eval_size = self.eval_size or 0
        if not (self.series.evidence.workload.has_eval_data or request.trainer_eval_size):
            eval_size = min(eval_size, candidate.batch_size)  # it validates on the training loader
        return replace(candidate, eval_batch_size=eval_size)

    @property
    def peak_bytes(self) -> int:
        eval_bytes = self.validation.need_bytes(self.eval_size) if self.eval_size else 0
        predicted_bytes = max(eval_bytes, self.series.epochs_end_bytes)
        return max(self.found.peak_bytes, min(predicted_bytes, self.series.allowed_bytes))


@dataclass(frozen=True)
class Choice:
    """What memory allows.

    Attributes:
        request: The option of the caller's request that this is the answer to.
        whole: The limit for whole batches, with no checkpointing.
        chosen: How to train. None if no size that the request accepts is safe.
    """

    request: Request
    evidence: Evidence
    whole: Training
    chosen: Training | None

    @property
    def least_eval_size(self) -> int:
        """Only validation with data of its own refuses a trial. A trainer's adapter decides for itself."""
        request, workload = self.request, self.evidence.workload
        if (
            not (workload.has_validation and workload.has_eval_data and request.sizes)
            or request.trainer_eval_size
        ):
            return 0
        is_fixed = workload.eval_loader_size and not request.may_lower_validation
        return eval_size_wanted(request, self.evidence) if is_fixed else 1

    @property
    def fits_with_validation(self) -> bool:
        return self.chosen is not None and (self.chosen.eval_size or 0) >= self.least_eval_size

    @property
    def smallest_candidate(self) -> Candidate:
        """The one that needs the least memory among those that the request accepts and the step takes."""
        multiple, sizes = self.evidence.workload.multiple_of, sizes_accepted(self.request, self.evidence)
        fewest, wanted = max(multiple, 2 if self.evidence.base_trace.has_batch_norm else 1), sizes[-1]
        if not self.request.split:
            size = next((size for size in sizes if size >= fewest and size % multiple == 0), wanted)
            return Candidate(size, 0, self.least_eval_size)
        micro = (
            fewest if multiple > 1 else chunk_size(wanted, fewest, fewest) or chunk_size(wanted, 3, fewest)
        )
        return Candidate(wanted, micro if micro and micro < wanted else 0, self.least_eval_size)

    @property
    def split_comparison(self) -> RunComparison | None:
        """A split must give the whole batch's loss."""
        if self.chosen and self.fits_with_validation and self.chosen.candidate.micro_batch_size:
            return RunComparison("split", self.chosen.candidate, self.chosen.peak_bytes)
        return None

    @property
    def validation_comparison(self) -> RunComparison | None:
        """A validation size that is lower than the one wanted must give the same result."""
        request, chosen = self.request, self.chosen
        only_warns = request.trainer_eval_size and not request.may_lower_validation
        if (
            not (chosen and request.sizes and self.fits_with_validation)
            or request.is_for_sampler
            or only_warns
        ):
            return None
        size, sample_count = chosen.candidate.eval_batch_size, self.evidence.workload.eval_sample_count
        is_lower = 0 < size < min(self.eval_size_unlowered, sample_count or self.eval_size_unlowered)
        return RunComparison("validation", chosen.candidate, chosen.peak_bytes) if is_lower else None

    @property
    def open_comparison(self) -> RunComparison | None:
        """Memory must not change a score, so each check looks at what smaller batches do to a result."""
        wanted = self.split_comparison, None if self.is_split_refused else self.validation_comparison
        return next((each for each in wanted if each and each not in self.evidence.comparisons), None)

    @property
    def is_split_refused(self) -> bool:
        compared = self.split_comparison and self.evidence.comparisons.get(self.split_comparison)
        return bool(compared and not (compared.is_same or self.request.may_split_inexactly))

    @property
    def validation_difference(self) -> str:
        """How the lower validation size changes its result; empty if it does not."""
        compared = self.validation_comparison and self.evidence.comparisons.get(self.validation_comparison)
        return compared.difference if compared else ""

    @property
    def is_accepted(self) -> bool:
        is_validation_refused = self.validation_difference and not self.request.can_make_room_for_validation
        return self.fits_with_validation and not (self.is_split_refused or is_validation_refused)

    @property
    def sizes_to_time(self) -> tuple[int, ...]:
        """A single sample is among them only if its trace shows that the step takes one."""
        single, multiple = self.whole.series.traces.by_size.get(1), self.whole.found.multiple
        smallest = multiple if multiple > 1 or (single and not single.error) else 2
        return sizes_to_time(smallest, self.whole.size) if self.request.is_timed else ()

    @property
    def speeds(self) -> Speeds:
        """Stored times count only if they are surely this program's."""
        evidence, sizes = self.evidence, self.sizes_to_time
        is_ours = evidence.base_trace.exact and not self.whole.series.shares_its_signature
        rows = [*(evidence.stored.observations if is_ours else ()), *map(evidence.row_of, evidence.timings)]
        return speeds_in(row for row in rows if row.batch_size in sizes)

    @property
    def eval_size_unlowered(self) -> int:
        """The size that validation would have if memory, and the other ranks, set no limit."""
        assert self.chosen
        wanted = eval_size_wanted(replace(self.request, most_eval=0), self.evidence)
        return (
            wanted if self.evidence.workload.has_eval_data else min(wanted, self.chosen.candidate.batch_size)
        )


def choose(request: Request, evidence: Evidence, budget: DeviceBudget) -> Choice | Action:
    """By the first of the request's options that does. If none does, by the first one that came near."""
    refused = []
    for option in request.options()[request.first_option :]:
        choice = _choose_with_room_for_validation(Series(option, evidence, budget, Task()))
        if isinstance(choice, Action):
            return choice
        if choice.open_comparison or choice.is_accepted:
            return choice.open_comparison or choice
        refused.append(choice)
    return min(refused, key=lambda choice: (choice.chosen is None, choice.request.may_checkpoint))


def _choose_with_room_for_validation(whole: Series) -> Choice | Action:
    most = whole.request.most or sizes_accepted(whole.request, whole.evidence)[-1]
    choice = _choose_up_to(whole, most)
    if isinstance(choice, Action) or whole.request.is_yes_or_no:
        return choice
    if choice.chosen and choice.chosen.eval_size == 0 and choice.chosen.validation.fits_alone:
        is_replayed = whole.traces.curve.step_ends and not choice.chosen.validation.is_replayed_wrongly
        shares = _SHARES_FOR_VALIDATION[0 if is_replayed else 1 :]
        for size in filter(None, (int(choice.chosen.size * share) for share in shares)):
            lower = _choose_up_to(whole, lowered_for_epochs(whole, size))
            if isinstance(lower, Action) or (
                lower.whole.eval_size and (lower.chosen or lower.whole).eval_size
            ):
                return lower
    return choice


def _choose_up_to(series: Series, most: int) -> Choice | Action:
    """With at most so many samples in a forward pass."""
    request, whole = series.request, _largest_whole(series, most)
    if isinstance(whole, Action):
        return whole
    chosen = _checkpointed(whole, most) if request.may_checkpoint else _remedied(whole, most)
    if isinstance(chosen, Action):
        return chosen
    if chosen and chosen.series is series and chosen.size > whole.size:
        whole = Training(series, replace(chosen.found, bound="memory"))
    validated = _with_validation(whole)
    chosen = validated if chosen is whole else chosen and _with_validation(chosen)
    if isinstance(validated, Action):
        return validated
    return chosen if isinstance(chosen, Action) else Choice(request, series.evidence, validated, chosen)


def _largest_whole(series: Series, most: int) -> Training | Action:
    search = confirm if series.request.is_yes_or_no else largest_safe
    found = series.first_traces(most) or _joined_by_validation(series, search(series, most))
    if isinstance(found, Action):
        return found
    if most < sizes_accepted(series.request, series.evidence)[-1] and found.bound == "ceiling":
        found = replace(found, bound="memory")
    return Training(series, found)


def _remedied(whole: Training, most: int) -> Training | Action | None:
    request = whole.series.request
    if not request.sizes or whole.size == request.sizes[-1]:
        return whole if whole.size else None
    return _largest_micro_batch(whole, request.sizes[-1]) if request.split else _largest_accepted(whole, most)


def _checkpointed(whole: Training, most: int) -> Training | Action | None:
    """Alone, it takes as few blocks as the batch needs. With another remedy it takes all."""
    plain, request = whole.series, whole.series.request
    wanted = sizes_accepted(request, plain.evidence)[-1]
    if whole.size == wanted and not request.fewest_blocks:
        return whole
    series = with_all_blocks(plain, most)
    if not isinstance(series, Series):
        return series
    if len(request.remedies) > 1:
        largest = _largest_whole(series, most)
        return largest if isinstance(largest, Action) else _remedied(largest, most)
    if most < wanted or wanted % plain.multiple:
        return None
    found = fewest_blocks(series, wanted, lambda each: _joined_by_validation(each, confirm(each, wanted)))
    return Training(*found) if isinstance(found, tuple) else found


def _largest_accepted(whole: Training, most: int) -> Training | Action | None:
    series, found = whole.series, whole.found
    sizes = sizes_accepted(series.request, series.evidence)
    count = bisect_right(sizes, found.max_batch)
    if count and sizes[count - 1] == found.max_batch:
        return whole
    # A search stops a little short of the limit, and an error at a size not offered proves nothing.
    failure = found.first_failure
    is_stray_error = found.bound == "kernel" and failure and failure.batch_size not in sizes
    above = [size for size in sizes[count : None if is_stray_error else count + 1] if size <= most]
    promising = [size for size in above if found.curve.fits(size, series.allowed_bytes)][-1:]
    for size in (size for size in (*promising, *reversed(sizes[:count])) if size % found.multiple == 0):
        confirmed = _joined_by_validation(series, confirm(series, size))
        if isinstance(confirmed, Action):
            return confirmed
        if confirmed.max_batch:
            return Training(series, confirmed)
    return None


def _largest_micro_batch(whole: Training, wanted: int) -> Training | Action | None:
    """A split holds the gradients and the whole batch throughout, so it is confirmed as a split."""
    series = replace(whole.series, task=replace(whole.series.task, mode="split", loader_batch_size=wanted))
    most, multiple = whole.size, series.multiple
    fewest = 2 if series.evidence.base_trace.has_batch_norm and multiple == 1 else 1
    while most >= multiple and (count := chunk_size(wanted // multiple, most // multiple, fewest)):
        size = count * multiple
        found = first_traces(series.evidence, series.task, size) or largest_safe(series, size)
        if isinstance(found, Action):
            return _joined_by_validation(series, found)
        if found.max_batch == size:
            return Training(series, found)
        most = found.max_batch
    return None


def _with_validation(training: Training) -> Training | Action:
    if not training.series.evidence.workload.has_validation:
        return training
    eval_size = training.size and _largest_eval_size(training.validation)
    return eval_size if isinstance(eval_size, Action) else replace(training, eval_size=eval_size)


def _largest_eval_size(series: ValidationSeries) -> int | Action:
    is_only = series.request.is_yes_or_no
    if is_only and series.most_for_training < series.up_to:
        return 0
    found = confirm(series, series.up_to) if is_only or series.tries_given_size else None
    if found is None or not (isinstance(found, Action) or found.max_batch or is_only):
        if not series.ceiling:
            return 0
        found = largest_safe(series, series.ceiling)
    return found if isinstance(found, Action) else found.max_batch


def _joined_by_validation(series: Series, found: Result) -> Result | Action:
    """On a GPU, an attempt at validation runs its training too. So one attempt can confirm both sizes."""
    is_joint = series.evidence.workload.has_validation and series.budget.has_cache
    if not (is_joint and isinstance(found, RunAttempt)) or found.halves:
        return found
    with_validation = _largest_eval_size(ValidationSeries.beside(series, found.size))
    if isinstance(with_validation, RunAttempt):
        return replace(with_validation, task=found.task, multiple=found.multiple, need_bytes=found.need_bytes)
    return with_validation if isinstance(with_validation, Action) else found
