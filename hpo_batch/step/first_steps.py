"""Choose the steps that stand for a whole training: the first few, and those that differ from them.

Three steps would miss the batch in which LayerDrop drops nothing, a penalty on every 16th, a discriminator
that starts at step 100, and a backbone that is unfrozen in the second epoch.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch

from hpo_batch.errors import InvalidWorkload
from hpo_batch.records import Survey
from hpo_batch.rng import host_generators, states_of
from hpo_batch.step.counters import LONGEST_SHORT_PERIOD, Clock, Counts, Place, counts_near
from hpo_batch.step.fixed_draws import Quantile
from hpo_batch.step.user_loop import Step
from hpo_batch.step.workload import functions_of

if TYPE_CHECKING:
    from hpo_batch.step.training_loop import TrainingLoop

# A gradient scaler skips updates until its scale has fallen, and a step may update only now and then.
MOST_STEPS = 64
# The first update builds the optimizer's state, the second runs beside it, and the third shows that it lasts.
UPDATES = 3
_MOST_EPOCHS = _MOST_JUMPS = 16
ALL_STAGES = _MOST_EPOCHS + _MOST_JUMPS
# Two before a counter reaches its number, one at it, one above it, and one beside the state that those built.
_UPDATES_AFTER_A_JUMP = 5
LONGEST_TRAINING = 10**7
# The extremes settle any comparison with a threshold. The eighths reach each of up to eight choices.
FEW_QUANTILES = (1 - 2**-20, 2**-20, 4 / 8)
_MANY_QUANTILES = (*FEW_QUANTILES, *(eighths / 8 for eighths in (2, 6, 1, 3, 5, 7)))
# A step raises these itself, past the end of its schedule. Other errors may be the fault of fake tensors.
_PAST_THE_END = (AssertionError, LookupError, StopIteration, ValueError)


def survey_for(batch_count: int, keeps_count: bool, draws_on_host: bool, draws_in_torch: bool) -> Survey:
    """Each quantile meets each batch. The steps after those try what we can neither fix nor advance."""
    quantiles = _MANY_QUANTILES if draws_on_host else FEW_QUANTILES if draws_in_torch else ()
    fixed = [*quantiles[:1], *(quantile for quantile in quantiles for _ in range(batch_count))]
    count = LONGEST_SHORT_PERIOD + 1 if keeps_count or draws_on_host else 0
    return Survey((*fixed, *[None] * (count - len(fixed))))


class FirstSteps:
    """Gives a new loop its steps. After `watch`, it also notes what may make later steps differ.

    Attributes:
        keeps_count: Whether something counts the steps. The user's own loop does, in local variables.
        stage_starts: The index of each later stage's first step.
        epoch_ends: The indices of the steps that stand for what runs between two epochs.
        is_unsure: Whether a later stage ended in an error that may have hidden its memory.
    """

    def __init__(self, loop: "TrainingLoop") -> None:
        self._loop, self._work = loop, loop.work
        self.keeps_count = self.is_unsure = self._is_watching = False
        self.stage_starts: list[int] = []
        self.epoch_ends: list[int] = []
        self.clock = Clock(loop.work._most_updates or LONGEST_TRAINING)
        self._generators: list[Any] = []
        self._states = states_of([])
        self._counts: list[Counts] = []  # after each of the first updates
        self._counts_at_start: Counts | None = None
        self._taken = 0

    def watch(self, counters: bool) -> None:
        """The generators and, since that takes longer, perhaps the counters."""
        self._generators = host_generators(*functions_of(self._work), *self._loop.model.modules())
        self._states = states_of(self._generators)
        self._is_watching, self.keeps_count = counters, self._work.train is not None
        self._counts_at_start = self._count()[0] if counters and self._work.train else None

    def draws_on_host(self) -> bool:
        """Whether a step drew from Python's or NumPy's generators."""
        return states_of(self._generators) != self._states

    def has_stages(self, may_have_epochs: bool) -> bool:
        """Asked after the last step. The argument says what the user's own loop did at its epoch's end."""
        has_epochs = may_have_epochs or self._work._next_epoch is not None or self._counts_its_calls()
        return self._is_watching and (has_epochs or self.clock.next_time() is not None)

    def steps(self, batches: Sequence[Any], survey: Survey, updates: int) -> Iterator[Step]:
        """Steps until every batch, quantile and stage has had its turn, and every optimizer has updated."""
        loop, torch_state = self._loop, states_of([torch.default_generator]) if survey.is_open else None
        if survey.jumps is not None:
            self.clock.repeat(survey.jumps)
        if survey.stages or survey.is_open:
            self.watch(counters=True)
            updates = UPDATES
        if survey.is_open:
            yield from self._in_turn(batches, (), updates)
            draws_in_torch = states_of([torch.default_generator]) != torch_state
            found = survey_for(len(batches), self.keeps_count, self.draws_on_host(), draws_in_torch)
            survey = Survey(found.quantiles or survey.quantiles, ALL_STAGES)
        if survey.quantiles or not self._taken:
            yield from self._in_turn(batches, survey.quantiles, updates)
        if survey.stages:
            yield from self._later_stages(batches[0], survey.stages)
            if self.stage_starts:
                yield from self._in_turn(batches, survey.quantiles, updates, is_optional=True)
        while min(loop.updates, default=updates) < updates and self._taken < MOST_STEPS:
            yield from self._take(Step(batches[self._taken % len(batches)]))
        # A trainer's fit may end before its second optimizer starts, and validation may come before it.
        if loop.updates and not (max if self._work._most_updates or updates == 1 else min)(loop.updates):
            idle = type(loop.optimizers[loop.updates.index(0)]).__name__
            raise InvalidWorkload(
                f"In {MOST_STEPS} steps the optimizer ({idle}) never stepped with a gradient, so there is "
                "nothing to measure. A step must call backward() and optimizer.step(), on a finite loss "
                "that depends on the optimizer's parameters."
            )

    def _in_turn(
        self, batches: Sequence[Any], quantiles: Sequence[Quantile], updates: int, is_optional: bool = False
    ) -> Iterator[Step]:
        # The first step runs without optimizer state, so its batch comes once more.
        count = max(updates, len(batches) + 1, len(quantiles)) if updates > 1 else 1
        for turn, quantile in zip_longest(range(max(MOST_STEPS, count)), quantiles):
            yield from self._take(Step(batches[turn % len(batches)], quantile, is_optional))
            if turn + 1 >= count and max(self._loop.updates, default=updates) >= updates:
                return

    def _take(self, step: Step) -> Iterator[Step]:
        loop, before = self._loop, sum(self._loop.updates)
        loop.set_frozen_parts_training(self._taken % 2 == 0)
        self._taken += 1
        yield step
        if sum(loop.updates) > before or not loop.updates:
            self.clock.now += 1
            if self._is_watching and self.clock.now <= UPDATES:
                self._compare_counts()

    def _compare_counts(self) -> None:
        """Caches fill in the first updates, so only what still changes in the third is a counter."""
        counts = self._counts
        if len(counts) == 2 and not counts[1].differ_from(counts[0]):
            return
        found, places = self._count()
        counts.append(found)
        if len(counts) == 2:
            for key, stride in found.risen_since(counts[0]).items():
                self.clock.watch(places[key], stride)
            for optimizer in self._loop.optimizers:
                self.clock.watch_tensors(optimizer)
        elif len(counts) == 3:
            self.keeps_count |= counts[2].differ_from(counts[1])

    def _count(self) -> tuple[Counts, dict[object, Place]]:
        work = self._work
        return counts_near(
            [work.loss, work.step, work.train, *self._loop.model.modules()], self._loop.optimizers
        )

    def _counts_its_calls(self) -> bool:
        """Whether the user's epoch function keeps a count of its own that no step changes."""
        if self._counts_at_start is None or len(self._counts) < 2:
            return False
        first, second, now = *self._counts[:2], self._count()[0]
        risen = now.risen_since(self._counts_at_start)
        is_iterator = now.iterators != self._counts_at_start.iterators and first.iterators == second.iterators
        return is_iterator or any(risen[key] == 1 for key in risen.keys() - second.risen_since(first).keys())

    def _later_stages(self, batch: Any, most: int) -> Iterator[Step]:
        with suppress(_StageFailed):
            yield from self._later_epochs(batch, min(most, _MOST_EPOCHS))
        try:
            for _ in range(min(most - len(self.stage_starts), _MOST_JUMPS)):
                if (time := self.clock.next_time()) is None:
                    return
                self.stage_starts.append(self._taken)
                self.clock.advance_to(time)
                for _ in range(_UPDATES_AFTER_A_JUMP):
                    yield from self._one_update(batch)
        except _StageFailed:
            self.clock.stop()

    def _later_epochs(self, batch: Any, most: int) -> Iterator[Step]:
        """Each is cut down to one update, and another if that one has built more state."""
        loop, counts_its_calls = self._loop, False
        for _ in range(most if self._work.train or self._work._next_epoch else 0):
            if self._work._next_epoch and not self._work._next_epoch():
                return
            calls, start = loop.calls_of_train, self._taken
            self.epoch_ends.append(start)
            self._taken += 1
            yield (end := Step(None, is_optional=True, ends_epoch=True))
            has_returned = loop.calls_of_train > calls
            counts_its_calls = counts_its_calls or (has_returned and self._counts_its_calls())
            if has_returned and not counts_its_calls:
                self.is_unsure |= bool(end.errors) and loop.has_frozen_weights()
                return
            self.stage_starts.append(start)
            resident = loop.resident
            yield from self._one_update(batch)
            if loop.resident != resident:
                yield from self._one_update(batch)

    def _one_update(self, batch: Any) -> Iterator[Step]:
        now = self.clock.now
        for _ in range(MOST_STEPS):
            yield from self._take(step := Step(batch, is_optional=True))
            if step.errors:
                self.is_unsure |= not issubclass(step.errors[0], _PAST_THE_END)
                break
            if self.clock.now > now:
                return
        raise _StageFailed


class _StageFailed(Exception):
    """The training does not go on from here."""
