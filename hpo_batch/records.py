"""The plain values that pass between the layers."""

import enum
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from hpo_batch.units import format_bytes

Bound = Literal["memory", "ceiling", "kernel"]
Mode = Literal["train", "split", "eval"]
Outcome = Literal["fits", "oom", "kernel", "late_oom"]
TrialOutcome = Literal["fits", "shrunk", "split", "checkpointed", "too_big", "device_busy", "late_oom"]
# The outcomes of a trial that was let through to training: with a remedy, and with or without one.
REMEDIED = ("shrunk", "split", "checkpointed")
ADMITTED = ("fits", *REMEDIED)
Remedy = Literal["shrink", "split", "inexact_split", "checkpoint"]
SPLITS = frozenset({"split", "inexact_split"})
QUICK_STEPS = "Confirmed in quick steps, which hold only where three times their peak is allowed."
# The mode and variant of an observation whose `seconds` are those of one step. It shows no size to be safe.
TIMED: tuple[Mode, str] = ("train", "timed")
DeviceKind = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Task:
    """What is being sized. A bare `Task()` is training on whole batches.

    Attributes:
        loader_batch_size: A split's whole batch, or that of the update that precedes validation.
        checkpointed_blocks: How many of the model's blocks recompute their activations.
        change: One that `explain` tries. It takes the new training loop, which then runs within it.
    """

    mode: Mode = "train"
    loader_batch_size: int = 0
    # The signature of a step that crashes its tracer is made from the repr.
    checkpointed_blocks: int = field(default=0, repr=False)
    change: Callable[[Any], AbstractContextManager[object]] | None = field(default=None, repr=False)

    def loader_size(self, size: int) -> int:
        """The batch size of the training loader, when this task runs at `size`."""
        return size if self.mode == "train" else self.loader_batch_size


@dataclass(frozen=True)
class Survey:
    """The steps to run beyond the first few, where chance or a counter makes some differ.

    Attributes:
        quantiles: For each of the first steps, where its random choices fall. At least that many are run.
        stages: At most so many later stages follow. Each is a later epoch, or a jump of the counters.
        jumps: The updates to jump to. With None, the counters show them as the steps run.
        is_open: No trace could tell, so the first real steps decide the rest.
    """

    quantiles: tuple[float | None, ...] = ()
    stages: int = 0
    jumps: tuple[int, ...] | None = None
    is_open: bool = False

    def __bool__(self) -> bool:
        return bool(self.quantiles or self.stages or self.is_open)


NO_SURVEY = Survey()


@dataclass(frozen=True)
class Candidate:
    """One way to run a workload.

    Attributes:
        batch_size: The samples in one update.
        micro_batch_size: The most samples in one forward pass, if the batch is split; else 0.
        eval_batch_size: That of validation, or 0 without one.
        checkpointed_blocks: How many of the model's blocks recompute their activations.
    """

    batch_size: int
    micro_batch_size: int = 0
    eval_batch_size: int = 0
    checkpointed_blocks: int = 0

    @property
    def forward_size(self) -> int:
        return self.micro_batch_size or self.batch_size

    @property
    def task(self) -> Task:
        """That of its training."""
        whole = Task(checkpointed_blocks=self.checkpointed_blocks)
        return (
            replace(whole, mode="split", loader_batch_size=self.batch_size)
            if self.micro_batch_size
            else whole
        )


class Failure(enum.Enum):
    """Why real steps did not run to their end."""

    OUT_OF_MEMORY = enum.auto()  # the allocator, or a library on the device, was refused memory
    HOST_MEMORY = enum.auto()
    AMBIGUOUS = enum.auto()  # memory or a bug: it is a limit only if a smaller batch passes
    BUSY = enum.auto()  # another process has the GPU to itself
    STICKY = enum.auto()  # the CUDA context is lost, and only a new process gets another
    FORKED = enum.auto()  # CUDA was started before the fork
    OS_ERROR = enum.auto()  # such as a full disk, which no batch size explains
    WORKER_LOST = enum.auto()  # it crashed or was killed
    TIMED_OUT = enum.auto()
    OTHER = enum.auto()


@dataclass
class Reading:
    """Filled in by ``Device.measure``, also when the steps fail."""

    peak_bytes: int = 0  # what the budget bounds
    tensor_bytes: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Breakdown(Mapping[str, int]):
    """Where the bytes of a peak go. Read it by attribute or as a mapping."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0

    def __getitem__(self, part: str) -> int:
        return int(vars(self)[part])

    def __iter__(self) -> Iterator[str]:
        return (part.name for part in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def __hash__(self) -> int:
        return hash(tuple(self.values()))

    def __str__(self) -> str:
        return ", ".join(f"{part} {format_bytes(size)}" for part, size in self.items() if size)


@dataclass(frozen=True, kw_only=True)
class Limit:
    """What a probe found.

    Attributes:
        max_batch: The largest safe size found; 0 when nothing fits.
        bound: What stops a larger size: ``"memory"``, ``"ceiling"`` (``up_to`` fits) or ``"kernel"``.
        eval_batch: The same as ``max_batch`` for validation beside that training, or ``None`` without one.
        peak_bytes: The peak at ``max_batch``; when nothing fits, what one sample would need.
        budget_bytes: The budget less the margin.
        breakdown: ``peak_bytes`` by use.
        signature: The digest of the traced step, in hex.
        attempts: The sizes that this call really ran; empty on a cache hit.
        message: The error that larger sizes meet, when ``bound`` is ``"kernel"``.
    """

    max_batch: int
    bound: Bound
    eval_batch: int | None
    peak_bytes: int
    budget_bytes: int
    breakdown: Breakdown
    signature: str
    attempts: tuple[int, ...]
    message: str = ""
    _expandable_batch: int = field(default=0, repr=False, compare=False)

    def __str__(self) -> str:
        memory = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.budget_bytes)} ({self.breakdown})"
        if not self.max_batch:
            return f"No batch fits: the smallest needs {memory}. {self._expandable_segments_gain()}".strip()
        lead = "At least" if self.bound == "ceiling" else "At most"
        text = f"{lead} {self.max_batch} in a batch, using {memory}."
        if self.eval_batch is not None:
            text += f" Evaluation fits {self.eval_batch}."
        if self.message:
            return f"{text} Larger sizes fail with: {self.message}"
        return f"{text} {self._expandable_segments_gain()}".strip()

    def _expandable_segments_gain(self) -> str:
        if not self._expandable_batch:
            return ""
        setting = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        return f"With {setting}, about {self._expandable_batch} would fit."


@dataclass(frozen=True, kw_only=True)
class Environment:
    """All that changes a step's memory besides the step itself. With the signature, it is the store's key."""

    kind: DeviceKind
    device: str  # the GPU's model, or "cpu"
    capacity_bytes: int  # 0 for the CPU, whose measurements do not depend on it
    settings: Mapping[str, str]  # library versions, torch's flags, allocator settings, threads

    @property
    def key(self) -> str:
        parts = [self.kind, self.device, self.capacity_bytes, sorted(self.settings.items())]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One fact from real steps at one size."""

    mode: Mode
    variant: str  # tells one `evaluate`, split or checkpointing from another; "" for plain training
    batch_size: int  # for a split, the size of a micro-batch
    digest: str  # of the trace at this size
    exact: bool  # if not, the row is only a hint
    outcome: Outcome
    allowed_bytes: int  # the limit that it ran under
    peak_bytes: int  # what the budget bounds; for a failure, as much as was seen
    tensor_bytes: int  # the peak of live tensors over all steps; 0 if the steps were cut short
    seconds: float = 0.0
    message: str = ""  # a kernel's error, what piles up over an epoch, or `QUICK_STEPS`

    @property
    def is_quick(self) -> bool:
        """Whether it passed in the few, plain steps that do where there is room to spare."""
        return self.message == QUICK_STEPS

    @property
    def key(self) -> tuple[Mode, str]:
        return self.mode, self.variant


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What smaller batches do to a loss or to validation's result. It looks at values, so it is never stored.

    Attributes:
        difference: How the result changes; empty if it was not seen to.
        obstacle: Why nothing could be compared; empty if it could.
        is_summed: The loss is a sum over samples, so micro-batches add up with no weights.
        batch_norm: The class of a layer that takes its statistics from the batch; empty if there is none.
    """

    difference: str = ""
    obstacle: str = ""
    is_summed: bool = False
    batch_norm: str = ""

    @property
    def is_same(self) -> bool:
        return not (self.difference or self.obstacle)


@dataclass(frozen=True, kw_only=True)
class Description:
    """A workload in words, for people who query the store. No part of any key."""

    name: str | None
    model_class: str
    parameter_count: int
    optimizer: str
    autocast: str | None
    sample_shapes: str


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The trial that asked. The store adds the host, the user, our version and the time."""

    study: str | None = None
    trial: int | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
