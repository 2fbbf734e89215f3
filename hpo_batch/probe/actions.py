"""What the probe can ask of a worker, and what comes back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hpo_batch.records import Breakdown, Candidate, Failure, Mode, Reading, Task

# The mode and variant of a task's rows in the store.
RowKey = tuple[Mode, str]


@dataclass(frozen=True)
class RunTrace:
    """Run a task's steps on fake tensors. The result is a `Trace`."""

    task: Task
    size: int


@dataclass(frozen=True, kw_only=True)
class RunAttempt:
    """Run a candidate's steps on real tensors. The result is an `Attempt`.

    Attributes:
        task: What is being sized. A worker that is lost counts against its size.
        training_key: That of the training's row. None if one small update only prepares for validation.
        eval_key: That of the validation's row, if the candidate has one.
        need_bytes: What the steps are predicted to need; 0 if there is no telling.
        multiple: The step takes only multiples of this, so a short last batch is one too.
        empties_cache: Whether the real loop empties the cache between training and validation.
        watches_growth: Whether to look for tensors that pile up over a validation epoch.
        watches_training: The same for an epoch of training.
        pile_copies, eval_pile_copies: How many of its pile a step of training, or of validation, makes.
        leaves_a_graph: Whether validation's trace ends with a graph alive.
        is_quick: There is room to spare, so fewer and plainer steps do: no short batch, no turns with
            validation, no autotuning and no compiling.
        halves: Run the batch's halves instead, to tell a fault in its values from a limit on its size.
    """

    candidate: Candidate
    task: Task
    training_key: RowKey | None
    eval_key: RowKey | None = None
    allowed_bytes: int
    need_bytes: int
    multiple: int = 1
    empties_cache: bool = False
    watches_growth: bool = False
    watches_training: bool = False
    pile_copies: float = 0
    eval_pile_copies: float = 0
    leaves_a_graph: bool = False
    is_quick: bool = False
    halves: bool = False

    @property
    def size(self) -> int:
        """The size that is in question."""
        return self.candidate.eval_batch_size if self.task.mode == "eval" else self.candidate.forward_size


@dataclass(frozen=True)
class RunComparison:
    """Find out whether a candidate's smaller batches change a result. That gives a `Comparison`."""

    of: Literal["split", "validation"]
    candidate: Candidate
    need_bytes: int = field(compare=False)


@dataclass(frozen=True)
class RunRecording:
    """Run tasks on real tensors well below `size`, at which an attempt has contradicted their traces.

    The result is a `Recording` of their allocations, from which the curves are fitted anew.
    """

    tasks: tuple[Task, ...]
    size: int
    multiple: int
    need_bytes: int = 0


class RecordedSteps(NamedTuple):
    events: list[int]
    ends: tuple[int, ...]  # the number of events until the model is built, and until the end of each step
    has_convolutions: bool  # for which cuDNN takes a workspace only while there is room


Recording = dict[Task, dict[int, RecordedSteps]]


@dataclass(frozen=True)
class RunTiming:
    """Time steps at as few of these sizes as show the efficient one. That gives a `Timing` for each.

    Attributes:
        known_seconds: The sizes that need no timing, each with the time of its step.
        own_contexts: How many of the GPU's processes are ours: the worker, and those that wait.
    """

    sizes: tuple[int, ...]
    known_seconds: tuple[tuple[int, float], ...]
    need_bytes: int
    own_contexts: int = 1


Action = RunTrace | RunAttempt | RunComparison | RunRecording | RunTiming


@dataclass
class Attempt:
    """What real steps showed.

    Attributes:
        message: The error, or what piles up over an epoch.
        checksum: Of the batches' integers, where a step may read them.
        has_compiled: The steps compiled a graph that a later process will load from the compiler's cache.
        validation: The validation steps, which follow if training has passed.
    """

    reading: Reading = field(default_factory=Reading)
    resident: Breakdown = field(default_factory=Breakdown)
    seconds: float = 0.0
    failure: Failure | None = None
    message: str = ""
    traceback: str = ""
    checksum: int | None = None
    has_compiled: bool = False
    validation: "Attempt | None" = None


@dataclass(frozen=True)
class Timing:
    """How long one step takes at a size, and whether no other work was seen beside it."""

    size: int
    step_seconds: float
    reading: Reading
    is_alone: bool


@dataclass(frozen=True)
class ShortData:
    """The result of any action for which a data function had too few samples, as `X[:size]` may."""

    sample_count: int
    is_validation: bool
