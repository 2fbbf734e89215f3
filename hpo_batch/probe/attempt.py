"""Run real steps at one size, and measure them. This runs in the worker."""

import gc
import io
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import IO, Any

import torch

from hpo_batch._torch.compat import compiler_switched_off
from hpo_batch._torch.hooks import graphs_compiled
from hpo_batch.data.batches import BatchSource, ShortBatch
from hpo_batch.data.containers import copy_to, tensors_of
from hpo_batch.device.base import Device, Run
from hpo_batch.device.failures import OverBudget, classify, headline
from hpo_batch.errors import Error
from hpo_batch.memory.epochs import FULL, SHORT, TRAINING_FIRST, VALIDATION_FIRST, Phase, short_size
from hpo_batch.probe.actions import Attempt, RunAttempt
from hpo_batch.records import Failure, Reading, Survey
from hpo_batch.rng import seed_generators
from hpo_batch.step.accumulation import require_splittable, sample_count, split_batch
from hpo_batch.step.checkpointing import checkpoint_blocks
from hpo_batch.step.growth import RestOfEpoch
from hpo_batch.step.tasks import HostBatches, start_training, validation_steps
from hpo_batch.step.training_loop import TrainingLoop, build_model, placed
from hpo_batch.step.user_loop import Step
from hpo_batch.trace.known_values import checksum_of
from hpo_batch.trace.tracer import no_collections
from hpo_batch.worker.payload import Payload

# Another axis may have the batch's length by chance, so a batch of this size is tried too.
_SECOND_SIZE_TO_SPLIT = 5


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How to run the steps, from their trace."""

    survey: Survey
    compiled: bool
    touched: frozenset[int]  # the payload's storages that the traced steps used
    follows_data: bool  # the trace could not show which parameters a batch may reach
    checks_values: bool  # a trace has followed the batches' integers
    updates: int


def attempt(
    payload: Payload,
    *,
    action: RunAttempt,
    conditions: Conditions,
    device: Device,
    allowed_bytes: int,
    tensor_data: str | bytes,
    own_process: bool,
) -> Attempt:
    result, started, compiled_before = Attempt(), time.perf_counter(), graphs_compiled()
    try:
        with (
            payload.ranks(),
            device.enforce(allowed_bytes, own_process=own_process),
            open(tensor_data, "rb") if isinstance(tensor_data, str) else io.BytesIO(tensor_data) as file,
            no_collections(),
            plainly() if action.is_quick else nullcontext(),
        ):
            RealSteps(payload, device, action, conditions, allowed_bytes, file).run(result)
    except (Error, ShortBatch):
        raise
    except (Exception, OverBudget, SystemExit) as error:
        failed = result.validation or result
        failed.failure, failed.message, failed.traceback = (
            classify(error),
            headline(error),
            traceback.format_exc(),
        )
        if failed.failure is Failure.OTHER and isinstance(error, OSError):
            failed.failure = Failure.OS_ERROR
        if failed.failure is Failure.FORKED:
            raise
    result.seconds = time.perf_counter() - started
    result.has_compiled = graphs_compiled() > compiled_before
    return result


@contextmanager
def plainly() -> Iterator[None]:
    """Autotuning and compiling take seconds for each shape, and save or cost little memory."""
    was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with compiler_switched_off(lambda _: None):
            yield
    finally:
        torch.backends.cudnn.benchmark = was_tuning


@dataclass
class RealSteps:
    payload: Payload
    device: Device
    action: RunAttempt
    conditions: Conditions
    allowed_bytes: int
    tensor_data: IO[bytes]

    def __post_init__(self) -> None:
        self.candidate = self.action.candidate
        self.task = self.candidate.task if self.action.training_key else self.action.task
        self._runs_epochs = self.device.has_cache and not self.action.is_quick

    def run(self, result: Attempt) -> None:
        self.build()
        self.make_batches()
        result.checksum = self._checksum(self.validation if self.task.mode == "eval" else self.training)
        if self.task.mode == "eval":
            with self.measuring(result.reading) as end_step:
                self._start_training(end_step)
                self._validate_whole_epoch(result, end_step)
                if self.loop.validation_graphs:  # the next validation starts beside them
                    self._validate_whole_epoch(result, end_step)
            return
        with self.measuring(result.reading) as end_step:
            end = self._rest_of_epoch(self.training, self.action.pile_copies, result)
            rest = end.of_training() if self.action.watches_training else ()
            self._start_training(end_step, TRAINING_FIRST[0].batches if self._runs_epochs else (), rest)
            del end, rest
        result.resident = self.loop.resident
        if self.candidate.eval_batch_size:
            result.validation = Attempt(
                reading=replace(result.reading, tensor_bytes=0), checksum=self._checksum(self.validation)
            )
            if self.action.is_quick:
                self._take_turns([Phase(False, (FULL, FULL))], result.validation)
                return
            self._take_turns(TRAINING_FIRST[1:], result.validation)
            del self.loop, self.sources, self.touched
            gc.collect()
            self.device.release_workspaces()
            self.build()
            self._take_turns(VALIDATION_FIRST, result.validation)

    def build(self) -> None:
        """A new model and optimizer, as at the start of a training."""
        name = self.device.name
        seed_generators(0)
        work, self.sources, self.touched = self.payload.open_real(
            self.tensor_data, name, self.conditions.touched
        )
        if self.task.mode == "split":
            for size in (self.task.loader_batch_size, _SECOND_SIZE_TO_SPLIT):
                require_splittable(work, self.sources.training.batch(size), size)
        model = build_model(work)
        checkpoint_blocks(model, self.task.checkpointed_blocks)
        self.loop = TrainingLoop(work, placed(work, model, name), name, self.conditions.follows_data)
        self.is_started = False

    def make_batches(self) -> None:
        work, eval_size = self.loop.work, self.candidate.eval_batch_size
        self.training = self._batches(self.sources.training, self.candidate.batch_size)
        self.validation = self._batches(self.sources.validation, eval_size)
        if work.eval_data is None:  # the training data's length is not validation's
            self.validation = replace(self.validation, sample_count=None)
        if self.action.halves and eval_size:
            self.validation = self._halves(self.validation)
        elif self.action.halves:
            self.training = self._halves(self.training)
        self.device.release_cache()  # a data function may have made its batches on the GPU

    def _batches(self, source: BatchSource, size: int) -> HostBatches:
        by_size = {size: source.batches(size)} if size else {}
        if size and self._runs_epochs:
            by_size.setdefault(short := short_size(size, self.action.multiple), [source.batch(short)])
        on_host = {count: [_on_host(batch) for batch in batches] for count, batches in by_size.items()}
        return HostBatches(size, on_host, source.length)

    def _checksum(self, batches: HostBatches) -> int | None:
        return checksum_of(batches.full) if self.conditions.checks_values else None

    def _halves(self, batches: HostBatches) -> HostBatches:
        most = math.ceil(batches.batch_size / 2)
        for batch in batches.full:
            require_splittable(self.loop.work, batch, batches.batch_size)
        halves = [half for batch in batches.full for half in split_batch(self.loop.work, batch, most)]
        usable = [half for half in halves if self.loop.work.split or sample_count(half) > 1]
        return HostBatches(most, {most: usable}, batches.sample_count)

    def measuring(self, reading: Reading) -> AbstractContextManager[Callable[[], None]]:
        run = Run(
            before=[*self.loop.tensors(), *self.touched],
            on_host=[*self.training.tensors(), *self.validation.tensors()],
            allowed_bytes=self.allowed_bytes,
            compiled=self.conditions.compiled,
        )
        return self.device.measure(run, reading)

    def _start_training(
        self, end_step: Callable[[], None], kinds: Sequence[bool] = (), rest: Iterable[Step] = ()
    ) -> None:
        later = chain(self._steps_of(kinds, self.training), rest)
        size, conditions = self.candidate.forward_size, self.conditions
        start_training(
            self.loop, self.task, size, self.training, conditions.survey, end_step, later, conditions.updates
        )
        self.is_started = True

    def _take_turns(self, phases: Sequence[Phase], result: Attempt) -> None:
        """The result gets the peak of all phases, and the tensors of validation's."""
        micro_batch_size = self.candidate.micro_batch_size
        for index, phase in enumerate(phases):
            if self.action.empties_cache:
                self.device.release_cache()
            tensor_bytes = result.reading.tensor_bytes
            with self.measuring(result.reading) as end_step:
                if phase.is_training and not self.is_started:
                    self._start_training(end_step, phase.batches)
                elif phase.is_training:
                    steps = self._steps_of(phase.batches, self.training)
                    self.loop.train(self.training.loader(steps, end_step), micro_batch_size)
                elif self._may_sum_graphs or (phases is VALIDATION_FIRST and index == len(phases) - 1):
                    self._validate_whole_epoch(result, end_step)
                else:
                    steps = self._steps_of(phase.batches, self.validation, is_optional=not self.is_started)
                    self.loop.validate(self.validation.loader(steps, end_step))
            if phase.is_training:
                result.reading.tensor_bytes = tensor_bytes

    @property
    def _may_sum_graphs(self) -> bool:
        """Whether validation may end with the graphs of all its steps, which its next result replaces."""
        return self.action.watches_growth and self.action.leaves_a_graph

    def _validate_whole_epoch(self, result: Attempt, end_step: Callable[[], None]) -> None:
        """Other piles are followed only in the last validation, since we cannot clear what they leave."""
        end = self._rest_of_epoch(self.validation, self.action.eval_pile_copies, result)
        steps = validation_steps(self.validation)
        steps = end.of_validation(steps) if self.action.watches_growth else steps
        self.loop.validate(self.validation.loader(steps, end_step))
        if self._may_sum_graphs and end.rest is not None:
            self.loop.validation_graphs.add(end.rest)

    def _rest_of_epoch(self, batches: HostBatches, copies: float, result: Attempt) -> RestOfEpoch:
        return RestOfEpoch(batches, self.device, copies, partial(setattr, result, "message"))

    def _steps_of(self, kinds: Sequence[bool], batches: HostBatches, is_optional: bool = False) -> list[Step]:
        short = batches.by_size[min(batches.by_size)][0]
        return [
            Step(short, is_optional=True) if kind is SHORT else Step(batches.full[0], is_optional=is_optional)
            for kind in kinds
        ]


def _on_host(batch: Any) -> Any:
    return batch if all(tensor.is_cpu for tensor in tensors_of(batch)) else copy_to(batch, "cpu")
