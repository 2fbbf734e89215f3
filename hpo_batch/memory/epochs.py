"""Epochs in miniature, for CUDA's caching allocator: the order of their steps, and a replay of it.

Three equal steps do not show that a size is safe. An epoch's short last batch and validation cut lasting
tensors out of other steps' segments, and such a segment can neither be reused whole nor released.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, cycle, pairwise, product
from typing import NamedTuple

from hpo_batch.memory.allocator import Allocator, Blocks, OverCap
from hpo_batch.memory.curve import Curve

FULL, SHORT = False, True
# The size of the last batch is the data set's business, and rows are shared. This one divides few others.
SHORT_SHARE = 5 / 8
# A replay costs little, so it tries other last batches too.
_REPLAYED_SHARES = (1 / 3, 7 / 8, 1 / 10, SHORT_SHARE)
# A size at which the allocator model fails an epoch is lowered to the first of these shares that passes.
_NEARBY_SHARES = tuple(percent / 100 for percent in (*range(100, 90, -1), *range(90, 49, -2)))
_NOTHING = ~sys.maxsize  # a free that finds no block
# The workspaces that there was no room for, each by its place among a step's and by its bytes.
_Refused = set[tuple[int, int]]


class Phase(NamedTuple):
    """A stretch of training or of validation. The first of training begins with three updates."""

    is_training: bool
    batches: tuple[bool, ...]


TRAINING_FIRST = (
    Phase(True, (SHORT, FULL)),
    Phase(False, (FULL, FULL, SHORT)),
    Phase(True, (FULL, SHORT)),
    Phase(False, (FULL, FULL)),
    Phase(True, (FULL,)),
)
VALIDATION_FIRST = (
    Phase(False, (FULL, FULL)),
    Phase(True, (SHORT,)),
    Phase(False, (FULL, FULL, SHORT)),
    Phase(True, (FULL, FULL)),
    Phase(False, (FULL, FULL)),
)
# A replay also goes on for longer, since a cache may take a whole second epoch to fragment.
_LATER_EPOCHS = (
    Phase(True, (FULL, FULL, FULL, SHORT)),
    Phase(False, (FULL, FULL)),
    Phase(True, (FULL, FULL)),
)
_LONGER_ORDERS = ((*TRAINING_FIRST[:2], *_LATER_EPOCHS), (*VALIDATION_FIRST[:3], *_LATER_EPOCHS))


def short_size(batch_size: int, multiple: int = 1, share: float = SHORT_SHARE) -> int:
    """The size of an epoch's last batch. It is never a single sample, on which BatchNorm raises.

    >>> short_size(64), short_size(64, multiple=16), short_size(2)
    (40, 32, 2)
    """
    return min(max(int(batch_size * share) // multiple * multiple, multiple, 2), batch_size)


def sizes_near(size: int, multiple: int) -> list[int]:
    """The size, and those below it to try if it fails an epoch."""
    return list(dict.fromkeys(int(size * share) // multiple * multiple for share in _NEARBY_SHARES))


def caps_for(allowed_bytes: int, margin: float, context_bytes: int) -> list[int]:
    """The limits that training may meet: with and without the margin, and with a smaller context.

    More room is not always safer, since the allocator then releases its cache at other moments.
    """
    budget_bytes = int(allowed_bytes / (1 - margin))
    return [allowed_bytes, *(budget_bytes + context_bytes * halves // 2 for halves in range(3))]


@dataclass(frozen=True)
class TracedSteps:
    """A curve with its events cut into steps.

    Attributes:
        ends: The number of events until the model is built, and until the end of each step.
        leaves_a_graph: Whether what validation's last step does not free stays alive through training.
    """

    curve: Curve
    ends: tuple[int, ...]
    leaves_a_graph: bool = False

    @cached_property
    def first_numbers(self) -> list[int]:
        """For each part, the number of its first allocation; and the number after the last."""
        counts = (sum(event >= 0 for event in self.curve.events[a:b]) for a, b in pairwise((0, *self.ends)))
        return list(accumulate(counts, initial=0))

    @cached_property
    def lasting(self) -> set[int]:
        """The numbers of the allocations that are never freed."""
        return set(range(self.first_numbers[-1])) - {~event for event in self.curve.events if event < 0}

    @cached_property
    def workspaces(self) -> list[list[tuple[int, int]]]:
        """For each part, its optional allocations: where each is among its events, and its number."""
        parts = (self.curve.events[start:end] for start, end in pairwise((0, *self.ends)))
        found = []
        for events, first in zip(parts, self.first_numbers, strict=False):
            places = enumerate((place for place, event in enumerate(events) if event >= 0), first)
            found.append([(place, number) for number, place in places if number in self.curve.optional])
        return found

    def can_go_on(self) -> bool:
        """Whether the last two steps are alike, so that later steps can be foreseen."""
        if len(self.ends) < 4 or self.ends[-1] > len(self.curve.events):
            return False
        first, second, third = self.first_numbers[-3:]
        return second - first == third - second


@lru_cache(maxsize=128)  # each turn of the probe's loop asks again
def fits_epochs(
    training: TracedSteps,
    batch_size: int,
    validation: TracedSteps | None = None,
    eval_size: int = 0,
    *,
    caps: tuple[int, ...],
    empties_cache: bool = False,
) -> bool:
    """Whether the allocator model serves every phase under each cap, whichever of the two comes first.

    Args:
        validation: Its first two steps were traced before any training, and its last two after.
        caps: In bytes. The first is replayed just as a real attempt runs, and the second, which is the
            budget, with every last batch.
        empties_cache: Whether the loop calls `empty_cache()` at each switch between the two.
    """

    def serves(phases: Sequence[Phase], cap_bytes: int, short_share: float, refused: _Refused) -> bool:
        allocator = Allocator(cap_bytes)
        trainer = _Replay(training, allocator, refused, batch_size, short_share)
        validator = validation and _Replay(validation, allocator, refused, eval_size, short_share)
        try:
            trainer.run_traced(0)
            if refused is in_the_attempt:  # which gives back what building the model has freed
                allocator.empty_cache()
            for index, phase in enumerate(phases):
                if phase.is_training:
                    trainer.train(phase.batches)
                elif validator and index == 0:
                    trainer.taken_already = validator.validate_first()
                elif validator:
                    validator.validate(phase.batches)
                if empties_cache:
                    allocator.empty_cache()
        except OverCap:
            return False
        return True

    orders = (TRAINING_FIRST, VALIDATION_FIRST) if validation else (TRAINING_FIRST[:1],)
    in_the_attempt = _Refused()  # it runs both orders in one process
    if not all(serves(phases, caps[0], SHORT_SHARE, in_the_attempt) for phases in orders):
        return False
    others = [*product(caps[1:2], _REPLAYED_SHARES), *zip(caps[2:], cycle(_REPLAYED_SHARES[1:]))]
    longer = product(_LONGER_ORDERS if validation else _LONGER_ORDERS[:1], others)
    return all(serves(phases, cap_bytes, share, _Refused()) for phases, (cap_bytes, share) in longer)


class _Replay:
    """One mode's steps in an allocator. Steps beyond the traced ones repeat the last."""

    def __init__(
        self, steps: TracedSteps, allocator: Allocator, refused: _Refused, size: int, short_share: float
    ) -> None:
        self.taken_already: list[int] = []  # the sizes of workspaces and caches that the other mode made
        self._steps, self._allocator, self._refused = steps, allocator, refused
        sizes = {FULL: size, SHORT: short_size(size, share=short_share)}
        self._events = {kind: steps.curve.requests(count) for kind, count in sizes.items()}
        self._blocks: Blocks = {}
        self._repeats = 0

    def train(self, batches: Sequence[bool]) -> None:
        if not self._repeats:
            for part in range(1, len(self._steps.ends)):
                self.run_traced(part)
        for kind in batches:
            self._repeat(kind)

    def validate(self, batches: Sequence[bool]) -> None:
        for kind in batches:
            self._repeat(kind)
        self._end_validation()

    def validate_first(self) -> list[int]:
        """Returns the sizes of what stays for good."""
        self.run_traced(1)
        self.run_traced(2)
        sizes = [event for event in self._events[FULL] if event >= 0]
        kept = self._steps.lasting & self._blocks.keys()
        shift = self._steps.first_numbers[-1] - self._steps.first_numbers[3]  # as if it were the last step
        self._blocks = {number + shift: block for number, block in self._blocks.items() if number not in kept}
        self._end_validation()
        return [sizes[number] for number in kept]

    def run_traced(self, part: int) -> None:
        steps, events = self._steps, self._part(part, FULL)
        if self.taken_already:
            places = (place for place, event in enumerate(events) if event >= 0)
            for number, place in enumerate(places, steps.first_numbers[part]):
                if events[place] in self.taken_already and number in steps.lasting:
                    self.taken_already.remove(events[place])
                    events[place] = 0
        self._run(part, events)

    def _repeat(self, kind: bool) -> None:
        self._repeats += 1
        oldest, first, after = self._steps.first_numbers[-3:]
        shift = self._repeats * (after - first)
        last = len(self._steps.ends) - 1
        # What is older than the step before was freed once and for all.
        events = [e if e >= 0 else e - shift if ~e >= oldest else _NOTHING for e in self._part(last, kind)]
        self._run(last, events, shift)

    def _run(self, part: int, events: list[int], shift: int = 0) -> None:
        """For each shape, torch keeps the kernel that it first found room for."""
        optional = {}
        for index, (place, number) in enumerate(self._steps.workspaces[part]):
            if (workspace := (index, events[place])) in self._refused:
                events[place] = 0
            optional[number + shift] = workspace
        self._allocator.refused.clear()
        self._allocator.run(events, self._blocks, self._steps.first_numbers[part] + shift, optional)
        self._refused.update(optional[number] for number in self._allocator.refused)

    def _part(self, part: int, kind: bool) -> list[int]:
        bounds = (0, *self._steps.ends)
        return self._events[kind][bounds[part] : bounds[part + 1]]

    def _end_validation(self) -> None:
        steps = self._steps
        first, after = steps.first_numbers[-2:]
        shift = self._repeats * (after - first)
        graph = {number + shift for number in steps.lasting if steps.leaves_a_graph and number >= first}
        self._allocator.run([~number for number in self._blocks if number not in graph], self._blocks)
