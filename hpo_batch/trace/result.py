"""What a trace gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, count, pairwise
from typing import TYPE_CHECKING, NamedTuple

from hpo_batch.memory.allocator import peak_live, without_optional
from hpo_batch.memory.growth import growth_in
from hpo_batch.records import NO_SURVEY, Breakdown, Description, Survey
from hpo_batch.trace.repeated_steps import StepEntries

if TYPE_CHECKING:  # the probe's decisions read traces without torch
    from hpo_batch.trace.op_cache import SharedShortcuts

_SCALAR_BYTES = 8
IDLE_OPTIMIZER = "an optimizer does not step"


class TraceTooLong(BaseException):
    """It is no `Exception`, so that the step's own handlers let it through."""


class NeedsValues(TraceTooLong):
    """Ends a task's first trace early, since one that follows the batch's integers will take its place."""


class StepBytes(NamedTuple):
    """One step's tensors, with scalars left out."""

    allocated_bytes: int  # at the base size the update makes the peak, which hides the activations
    peak_bytes: int
    kept_bytes: int  # alive at its start
    left_bytes: int  # alive at its end


@dataclass(frozen=True, kw_only=True)
class Trace:
    """What steps at one size allocate, and what else they showed.

    Attributes:
        error: What stopped it early.
        is_sticky: Whether that error has spoilt the worker's CUDA context.
        guessed: Whether it needed a value, drew on Python's or NumPy's randomness, or drew its shapes.
        lacks_values: Whether a value had to be made up.
        checksum: Of the batches' integers, if it followed them. Its real steps must have the same.
        compiled: Whether it shows the eager step, where a compiled one will run.
        block_count: How many of the model's blocks could be checkpointed. Only the base trace counts them.
        touched: The payload's storages that the steps used: a teacher, an EMA copy.
        optional: The allocations that a kernel can do without.
        model_end: The number of events until the model is built.
        step_ends: For each finished step, the number of events until then.
        batch_count: The steps take this many batches in turn.
        last_epoch_steps: How many steps the user's own loop took in its last epoch; else 0.
        has_stages: Whether a later epoch, or a counter's later value, may change the step.
        stage_starts, epoch_ends: Those of :class:`hpo_batch.step.first_steps.FirstSteps`.
        jumps: The updates to which it has advanced the counters.
        hides_a_stage: Whether a later stage raised an error that may be the fakes' fault.
        draws_on_host: Whether it draws from Python's or NumPy's generators.
        draws_in_torch: Whether it draws a single number in torch, and reads values.
        leaves_a_graph: Whether its validation ends with a graph alive, which the next training runs beside.
        repeats_a_step: Whether the last step ran the same operations as the one before.
        notes: What it has digested, if traces at other sizes may take their last step from it.
        shortcuts: What it has learned of torch's operations, for later traces.
        labels: What a subclass of the recorder has noted about the allocations.
    """

    digest: str
    events: list[int]
    resident: Breakdown
    description: Description
    error: str = ""
    is_sticky: bool = False
    guessed: bool = False
    lacks_values: bool = False
    checksum: int | None = None
    compiled: bool = False
    has_batch_norm: bool = False
    block_count: int = 0
    touched: frozenset[int] = frozenset()
    optional: frozenset[int] = frozenset()
    survey: Survey = NO_SURVEY
    model_end: int = 0
    step_ends: tuple[int, ...] = ()
    batch_count: int = 1
    last_epoch_steps: int = 0
    keeps_count: bool = False
    has_stages: bool = False
    stage_starts: tuple[int, ...] = ()
    epoch_ends: tuple[int, ...] = ()
    jumps: tuple[int, ...] = ()
    hides_a_stage: bool = False
    draws_on_host: bool = False
    draws_in_torch: bool = False
    leaves_a_graph: bool = False
    repeats_a_step: bool = False
    notes: StepEntries | None = field(default=None, compare=False, repr=False)
    shortcuts: "SharedShortcuts" = field(default_factory=dict, compare=False, repr=False)
    labels: object = field(default=None, compare=False, repr=False)

    @cached_property
    def peak_bytes(self) -> int:
        """Without what a kernel can do without."""
        return peak_live(self.needed_events)

    @cached_property
    def steps(self) -> list[StepBytes]:
        sizes: list[int] = []
        steps, live = [], 0
        for start, end in pairwise((0, *self.step_ends)):
            first, kept, peak = len(sizes), live, live
            for event in self.events[start:end]:
                if event >= 0:
                    sizes.append(event if event > _SCALAR_BYTES else 0)
                live += sizes[-1] if event >= 0 else -sizes[~event]
                peak = max(peak, live)
            steps.append(StepBytes(sum(sizes[first:]), peak, kept, live))
        return steps

    @cached_property
    def lasting_bytes(self) -> list[int]:
        """For each step, what it allocates and nothing frees."""
        freed, numbers = {~event for event in self.events if event < 0}, count()
        steps = (self.events[start:end] for start, end in pairwise((0, *self.step_ends)))
        return [sum(event for event in step if event >= 0 and next(numbers) not in freed) for step in steps]

    @property
    def held_after_steps(self) -> list[int]:
        return [step.left_bytes for step in self.steps]

    @cached_property
    def growth_bytes(self) -> int:
        """What each step of training leaves alive beyond what the one before it did."""
        held, period = self.held_after_steps, self.batch_count
        if self.error or len(held) <= period:
            return 0
        # Batches of several shapes take turns, so only the steps on one of them can be compared.
        return growth_in(held) if len(held) >= 3 * period else max(held[-1] - held[-1 - period], 0) // period

    def copied_bytes(self, pile_bytes: int) -> int:
        """The most that is alive after the last step in tensors that may be copies of a pile.

        Those are at most as large as the pile in a wider type, and not of a size that the steps allocate.
        """
        end, sizes = self.step_ends[-1], [event for event in self.events if event >= 0]
        of_steps = set(self.events[:end])
        changes = (event if event >= 0 else -sizes[~event] for event in self.events[end:])
        copies = (
            change for change in changes if abs(change) <= 2 * pile_bytes and abs(change) not in of_steps
        )
        return max(accumulate(copies, initial=0))

    @property
    def needed_events(self) -> list[int]:
        """With no bytes for what a kernel can do without."""
        return without_optional(self.events, self.optional)

    @property
    def is_cut_short(self) -> bool:
        return self.error.startswith((TraceTooLong.__name__, NeedsValues.__name__))

    @property
    def needs_values(self) -> bool:
        return self.error.startswith(NeedsValues.__name__)

    @property
    def exact(self) -> bool:
        return not (self.error or self.guessed)

    @property
    def follows_data(self) -> bool:
        """Whether another batch may take another route, and reach other parameters."""
        return bool(self.error) or self.guessed or self.checksum is not None
