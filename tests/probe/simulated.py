"""A simulated device for `next_action` and `decide`. It needs no torch, no process and no store."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hpo_batch.probe.actions import (
    Attempt,
    RecordedSteps,
    RunAttempt,
    RunRecording,
    RunTiming,
    RunTrace,
    ShortData,
    Timing,
)
from hpo_batch.probe.decide import decide
from hpo_batch.probe.evidence import Evidence, WorkloadInfo
from hpo_batch.probe.next_action import next_action
from hpo_batch.probe.step_errors import rows_to_share
from hpo_batch.probe.traces import Traces
from hpo_batch.records import Breakdown, Comparison, Description, Environment, Failure, Reading, Task
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.speeds import next_size_to_time
from hpo_batch.store.exchange import Measurements
from hpo_batch.trace.result import Trace

ALLOWED = 10**9
MOST_ACTIONS = 400
DESCRIPTION = Description(
    name=None, model_class="Net", parameter_count=1, optimizer="SGD", autocast=None, sample_shapes=""
)


@dataclass
class Device:
    """Its traces show `weights` and `slope` bytes for each sample. Its real steps need `need(size)`.

    Attributes:
        is_gpu: A GPU only throws, and validates in training's attempt. The CPU measures a little overshoot.
        eval_need: What validation needs, if the workload has one. Its traces show a third of the slope.
        failure: Makes the real steps at a size fail in another way than for want of memory.
        blocks: The model's. With all of them checkpointed, a sample needs the share of one.
        seconds: The time of a step at each size. `timed` lists the sizes that were timed.
        ran: The candidate of each attempt, and whether all of it passed.
    """

    weights: int
    slope: int
    need: Callable[[int], float] | None = None
    is_gpu: bool = False
    eval_need: Callable[[int], float] | None = None
    failure: Callable[[int], Failure | None] = lambda size: None
    blocks: int = 0
    sample_count: int = 10**6
    comparison: Comparison = field(default_factory=Comparison)
    stored: Measurements = field(default_factory=Measurements)
    seconds: Callable[[int], float] = lambda size: 1.0
    is_idle: bool = True
    timed: list = field(default_factory=list)
    ran: list = field(default_factory=list)

    def ask(self, request, allowed_bytes=ALLOWED):
        """The loop of `hpo_batch/probe/loop.py`."""
        budget = DeviceBudget(
            device="sim",
            whole_bytes=allowed_bytes,
            allowed_bytes=allowed_bytes,
            most_bytes=100 * allowed_bytes,
            caching=self.is_gpu,
            has_cache=self.is_gpu,
        )
        evidence = Evidence(
            workload=WorkloadInfo(default_up_to=65536, has_validation=self.eval_need is not None),
            environment=Environment(kind="cpu", device="sim", capacity_bytes=0, settings={}),
            traces={Task(): Traces({2: self.trace(Task(), 2)}, self.is_gpu)},
        ).with_stored(self.stored)
        for _ in range(MOST_ACTIONS):
            if not (action := next_action(request, evidence, budget)):
                rows = (*self.stored.observations, *rows_to_share(evidence))
                self.stored = Measurements(
                    curves=self.stored.curves | evidence.new_curves(), observations=rows
                )
                return decide(request, evidence, budget)
            evidence = evidence.add(action, self.run(action))
        raise AssertionError(f"The loop does not end. It goes on with {action}")

    def run(self, action):
        if isinstance(action, RunTrace):
            is_short = action.task.loader_size(action.size) > self.sample_count
            return ShortData(self.sample_count, False) if is_short else self.trace(action.task, action.size)
        if isinstance(action, RunRecording):
            return {task: self.record(task, action.size) for task in action.tasks}
        if isinstance(action, RunTiming):
            return tuple(self.time(action))
        return self.attempt(action) if isinstance(action, RunAttempt) else self.comparison

    def record(self, task, below):
        need = self.eval_need if task.mode == "eval" else self.true_need
        sizes = [size for size in {2, below // 16 + 3, below // 8 + 4} if need(size) <= ALLOWED]
        traces = {size: self.trace(task, size, max(int(need(size)) - self.weights, 1)) for size in sizes}
        return {
            size: RecordedSteps(each.events, (1, *each.step_ends), False) for size, each in traces.items()
        }

    def trace(self, task, size, step_bytes=0):
        slope, steps = (self.slope // 3, 5) if task.mode == "eval" else (self.slope, 3)
        slope = int(slope * self.share_kept(task.checkpointed_blocks if task.mode != "eval" else 0))
        return Trace(
            digest=f"{task.mode} {task.loader_batch_size} {task.checkpointed_blocks} {size}",
            block_count=self.blocks,
            events=[
                self.weights,
                *(event for step in range(steps) for event in (step_bytes or slope * size, ~(step + 1))),
            ],
            resident=Breakdown(weights=self.weights),
            description=DESCRIPTION,
            model_end=1,
            step_ends=tuple(range(3, 2 * steps + 2, 2)),
        )

    def attempt(self, action):
        candidate, size = action.candidate, action.candidate.forward_size
        if action.halves:
            return Attempt()
        result = Attempt()
        if action.training_key:
            activations = (self.true_need(size) - self.weights) * self.share_kept(
                candidate.checkpointed_blocks
            )
            result = self.steps(self.weights + activations, self.failure(size), action.allowed_bytes)
        if candidate.eval_batch_size and not result.failure:
            result.validation = self.steps(
                self.eval_need(candidate.eval_batch_size), None, action.allowed_bytes
            )
        last = result.validation or result
        self.ran.append((candidate, not last.failure and last.reading.peak_bytes <= action.allowed_bytes))
        return result

    def time(self, action):
        seconds = dict(action.known_seconds)
        while size := next_size_to_time(action.sizes, seconds):
            self.timed.append(size)
            seconds[size] = self.seconds(size)
            yield Timing(size, seconds[size], Reading(*[self.true_need(size)] * 2), self.is_idle)

    def share_kept(self, count):
        return max(self.blocks - count, 1) / self.blocks if count else 1

    def true_need(self, size):
        return self.need(size) if self.need else self.weights + self.slope * size

    def steps(self, need, failure, allowed_bytes):
        stops_at = allowed_bytes if self.is_gpu else int(1.25 * allowed_bytes)
        if failure:
            return Attempt(
                failure=failure, message="RuntimeError: simulated", traceback="Traceback: simulated"
            )
        if need > stops_at:
            return Attempt(Reading(stops_at), failure=Failure.OUT_OF_MEMORY)
        return Attempt(Reading(int(need), int(need)), Breakdown(weights=self.weights))
