"""Trace steps on fake tensors. This runs in the worker."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.machinery import SourceFileLoader
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from hpo_batch._torch.compat import (
    batch_norms,
    compiler_switched_off,
    nms_in_one_call,
    without_dispatch,
    without_function_modes,
)
from hpo_batch._torch.distributed import watching_resizes
from hpo_batch.data.batches import BatchSource, ShortBatch
from hpo_batch.data.containers import tensors_of
from hpo_batch.device.failures import classify, headline
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import InvalidWorkload
from hpo_batch.memory.growth import LEAST_PILE_BYTES
from hpo_batch.patching import patched
from hpo_batch.records import Breakdown, Description, Failure, Survey, Task
from hpo_batch.rng import seed_generators
from hpo_batch.sandbox.intercept import intercepted
from hpo_batch.sandbox.refusals import raise_if_refused
from hpo_batch.step.checkpointing import checkpoint_blocks, checkpointable_blocks
from hpo_batch.step.first_steps import MOST_STEPS
from hpo_batch.step.tasks import HostBatches, Sources, run_task
from hpo_batch.step.training_loop import TrainingLoop, placed
from hpo_batch.step.workload import Workload, functions_of, only_predicts
from hpo_batch.trace.fake_tensors import Faker, fake_mode, quiet_fakes
from hpo_batch.trace.known_values import KnownValues
from hpo_batch.trace.op_cache import SharedShortcuts, share_shortcuts
from hpo_batch.trace.recorder import Recorder
from hpo_batch.trace.result import IDLE_OPTIMIZER, Trace, TraceTooLong
from hpo_batch.trace.saved_fakes import saving_fakes
from hpo_batch.trace.sequences import sequence_kernels
from hpo_batch.trace.transformers_masks import real_mask_choices
from hpo_batch.trace.triton_kernels import recording_triton_kernels
from hpo_batch.trace.unknown_numbers import NumberTracker
from hpo_batch.trace.varying_steps import is_steady
from hpo_batch.worker.payload import FakeWeights, Payload, Samples

# A step that has not updated by then never will on fake tensors. The user's own loop may accumulate longer.
_MOST_TRACED_STEPS = 16
# One sample takes other paths and breaks BatchNorm, so this is the size that stands for a step.
_BASE_SIZE = 2


class _Completed(BaseException):
    """Ends the steps once the base trace has given the last."""


def trace(
    payload: Payload,
    *,
    target: TraceTarget,
    task: Task,
    size: int,
    survey: Survey,
    recorder: type[Recorder],
    base: Trace | None = None,
    samples: Samples | None = None,
    shortcuts: SharedShortcuts | None = None,
) -> Trace:
    """An error in the step is only noted, since it may be the fakes' fault. A real attempt will tell.

    Args:
        base: The trace at the base size, if this one may take its last step from that.
        samples: With these, the trace follows the values of its batches' integers.
    """
    share_shortcuts(shortcuts or {})
    new_tracer = partial(_Tracer, target, task, size, survey, recorder, base=base, samples=samples)
    tracer = new_tracer(tracks_numbers=True)
    found = _trace_with(tracer, payload)
    if found.error and tracer.numbers.has_interfered and not (found.is_sticky or found.is_cut_short):
        return _trace_with(new_tracer(tracks_numbers=False), payload)
    return found


def base_size_of(work: Workload) -> int:
    return max(_BASE_SIZE, work.multiple_of)


def _trace_with(tracer: "_Tracer", payload: Payload) -> Trace:
    seed_generators(0)
    target, recorder, error = tracer.target, tracer.recorder, ""
    with payload.ranks(), target.tracing(), no_collections(), quiet_fakes(), tracer.faker.copyable():
        work, sources, fakes = payload.open_fake(fake_mode(), target.name, tracer.samples)
        try:
            with _real_imports():
                tracer.build(work, sources, fakes)
                tracer.run()
        except _Completed:
            pass
        except ShortBatch:
            raise
        except (Exception, TraceTooLong) as failure:
            raise_if_refused(failure)
            is_setup_refused = isinstance(failure, InvalidWorkload) and not tracer.is_built
            if is_setup_refused or classify(failure) is Failure.FORKED:
                raise
            error = headline(failure)
        finally:
            touched = frozenset(index for index, storage in fakes.storages.items() if recorder.knows(storage))
            recorder.stop()
        sticky_error = _sticky_error(target)
    return tracer.result(work, sticky_error or error, bool(sticky_error), touched)


class _Tracer:
    def __init__(
        self,
        target: TraceTarget,
        task: Task,
        size: int,
        survey: Survey,
        recorder: type[Recorder],
        *,
        tracks_numbers: bool,
        base: Trace | None,
        samples: Samples | None,
    ) -> None:
        self.base, self.samples = base, samples
        self.target, self.task, self.size, self.survey = target, task, size, survey
        self.recorder = recorder(target, fake_mode())
        self.recorder.values = KnownValues() if samples else None
        self.faker = Faker(fake_mode(), target.name)
        self.numbers = NumberTracker(self.recorder, is_on=tracks_numbers)
        self.loop: TrainingLoop | None = None
        self.is_built = self.may_have_epochs = False
        self.training = self.validation = HostBatches(0, {0: [None]}, None)
        self.compiled = self.is_unsure = False
        self.model_end = self.checksum = self.block_count = self.last_epoch_steps = 0

    def build(self, work: Workload, sources: Sources, fakes: FakeWeights) -> None:
        recorder, task = self.recorder, self.task
        model = self.faker.model(work)
        if self.size == base_size_of(work) and not only_predicts(work):
            self.block_count = len(checkpointable_blocks(model))
        checkpoint_blocks(model, task.checkpointed_blocks)
        source = sources.validation if task.mode == "eval" else sources.training
        _note_structure(recorder, work, source, model, task)
        if work.parallel:
            placed(work, model, self.target.name)
        self.is_unsure = source.draws_sizes
        self.training = self._batches(sources.training, task.loader_size(self.size))
        if task.mode == "eval":
            self.validation = self._batches(sources.validation, self.size)
        with fake_mode():
            self.loop = TrainingLoop(work, model, self.target.name)
        self.faker.count_steps_as_constants(self.loop.optimizers)
        recorder.leave_out([*self.training.tensors(), *self.validation.tensors()])
        recorder.count(tensor for tensor in self.loop.tensors() if not is_lazy(tensor))
        recorder.count(fakes.on_gpu.values())  # a worker loads these, whether or not the step uses them
        self.model_end = len(recorder.events)
        self.is_built = True
        # Only the trace at the base size, which is the smallest, decides how many steps the others take.
        self.loop.start.watch(
            counters=not self.survey and task.mode != "eval" and self.size <= base_size_of(work)
        )

    def run(self) -> None:
        assert self.loop is not None
        loop, task, validation = self.loop, self.task, self.validation
        with (
            compiler_switched_off(self._note_compiled_call),
            self.faker.lazy_modules(),
            saving_fakes(),
            nms_in_one_call(),
            self.numbers.tracking(*functions_of(loop.work)),
            self._following_wrappers(),
            self._following_values(),
            recording_triton_kernels(self.recorder),
            self.recorder.watching(loop),
            fake_mode(),
            self.recorder,
        ):
            loader = run_task(loop, task, self.size, self.training, validation, self.survey, self._end_step)
        self.last_epoch_steps = loader.last_epoch_steps
        self.is_unsure |= not loader.is_followed_to_the_end or loop.start.is_unsure
        self.may_have_epochs = loader.is_ended_from_outside or (
            loader.has_raised_at_the_end and loop.has_frozen_weights()
        )

    def result(self, work: Workload, error: str, is_sticky: bool, touched: frozenset[int]) -> Trace:
        recorder, loop, start = self.recorder, self.loop, self.loop and self.loop.start
        draws_on_host = bool(start and start.draws_on_host())
        guessed = bool(recorder.guesses or self.is_unsure or draws_on_host or any(self.survey.quantiles))
        notes = recorder.digest.by_step()
        recorder.note(bool(error), guessed, self.compiled)
        batches = self.validation if self.task.mode == "eval" else self.training
        found = Trace(
            digest="",
            events=recorder.events,
            resident=loop.resident if loop else Breakdown(),
            description=_describe(work, loop, batches.full[0]),
            error=error,
            is_sticky=is_sticky,
            guessed=guessed,
            lacks_values=bool(recorder.guesses),
            checksum=self.checksum if recorder.values else None,
            compiled=self.compiled,
            has_batch_norm=bool(loop and batch_norms(loop.model)),
            block_count=self.block_count,
            touched=touched,
            optional=frozenset(recorder.optional),
            survey=self.survey,
            model_end=self.model_end,
            step_ends=tuple(recorder.step_ends),
            batch_count=len(self.training.full),
            last_epoch_steps=self.last_epoch_steps,
            keeps_count=bool(start and start.keeps_count),
            has_stages=bool(start and start.has_stages(self.may_have_epochs)),
            stage_starts=tuple(start.stage_starts if start else ()),
            epoch_ends=tuple(start.epoch_ends if start else ()),
            jumps=tuple(start.clock.jumps if start else ()),
            hides_a_stage=bool(start and start.is_unsure),
            draws_on_host=draws_on_host,
            draws_in_torch=recorder.drew_a_number and bool(recorder.guesses),
            leaves_a_graph=bool(loop and loop.validation_graphs) and self.task.mode == "eval" and not error,
            repeats_a_step=recorder.digest.repeats_a_step(),
            shortcuts=recorder.shortcuts.learned,
            labels=recorder.labels,
        )
        # Rows are shared between data sets, unless what piles up makes the need depend on an epoch's length.
        pile_bytes = (
            found.growth_bytes * (self.training.sample_count or 0) / self.training.batch_size if loop else 0
        )
        if self.task.mode != "eval" and pile_bytes >= LEAST_PILE_BYTES:
            recorder.note(self.training.sample_count)
        is_base = self.size == base_size_of(work) and self.task.mode != "eval" and not only_predicts(work)
        may_vary = found.keeps_count or found.has_stages or not found.exact
        is_repeatable = is_base and not may_vary and is_steady(found)
        return replace(found, digest=recorder.digest.hexdigest(), notes=notes if is_repeatable else None)

    def _note_compiled_call(self, backend: str) -> None:
        """What a backend of the user's own makes of the step cannot be told from its name."""
        self.compiled = True
        self.is_unsure |= not backend
        self.recorder.note(backend)

    def _following_wrappers(self) -> ExitStack:
        stack = ExitStack()
        if self.loop and self.loop.work.parallel:
            stack.enter_context(watching_resizes(self.recorder.resized))
            # Its kernels need a GPU and values. It keeps what a plain one does.
            stack.enter_context(patched(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward))
        return stack

    def _following_values(self) -> ExitStack:
        stack, recorder, kind = ExitStack(), self.recorder, torch.device(self.target.name).type
        is_first = self.loop and self.size == base_size_of(self.loop.work) and not self.survey.quantiles
        if recorder.values or is_first:
            stack.enter_context(real_mask_choices(has_values=recorder.values is not None))
        if recorder.values:
            stack.enter_context(recorder.values.readable())
            stack.enter_context(sequence_kernels(kind, recorder.read_lengths, recorder.note))
        return stack

    def _batches(self, source: BatchSource, size: int) -> HostBatches:
        batches, self.checksum = self.faker.batches(source, size, self.recorder.values)
        return HostBatches(size, {size: batches}, source.length)

    def _end_step(self) -> None:
        assert self.loop is not None
        self.recorder.end_step()
        is_plain = len(self.training.full) == 1 and not self.recorder.guesses
        if self.base and is_plain and self.recorder.complete_from(self.base):
            raise _Completed
        most_steps = (
            MOST_STEPS * 2 if self.loop.work.train else _MOST_TRACED_STEPS + len(self.survey.quantiles)
        )
        if len(self.recorder.step_ends) > most_steps and not self.loop.start.stage_starts:
            raise TraceTooLong(IDLE_OPTIMIZER)


def _sticky_error(target: TraceTarget) -> str:
    """A kernel that was launched on a fake tensor fails later, and so does every call after it."""
    try:
        if torch.device(target.name).type == "cuda":
            torch.cuda.synchronize(target.name)
    except RuntimeError as error:
        return headline(error)
    return ""


@contextmanager
def no_collections() -> Iterator[None]:
    """When the collector runs must not decide when a tensor is freed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _real_imports() -> AbstractContextManager[None]:
    """A module that the step imports outlasts the trace, so its tensors must be real, and no part of it."""
    thread = threading.get_ident()

    def execute(original: Callable[..., None], *args: Any) -> None:
        with ExitStack() as stack:
            if threading.get_ident() == thread:
                stack.enter_context(without_dispatch())
                stack.enter_context(without_function_modes())
            original(*args)

    return intercepted(SourceFileLoader.exec_module, execute)


def _note_structure(
    recorder: Recorder, work: Workload, source: BatchSource, model: nn.Module, task: Task
) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        recorder.note(None if is_lazy(tensor) else tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
    recorder.note(work.autocast, list(source.heaviest_shapes.values()), task.mode, task.loader_batch_size)
    if work.parallel:
        recorder.note(
            repr(work.parallel), [isinstance(norm, nn.SyncBatchNorm) for norm in batch_norms(model)]
        )
    if task.checkpointed_blocks:
        recorder.note("checkpointed", task.checkpointed_blocks)
    if task.mode == "split":  # these decide how its batches are cut
        recorder.note(
            *(f and getattr(getattr(f, "__code__", f), "co_code", True) for f in (work.weight, work.split))
        )


def _describe(work: Workload, loop: TrainingLoop | None, batch: Any) -> Description:
    parameters = loop.model.parameters() if loop else ()
    shapes = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape[1:])}" for t in tensors_of(batch)[:8]]
    model_class = type(loop.model).__name__ if loop else ""
    if loop and work.parallel:  # fully_shard puts its letters before the name of a module's class
        model_class = f"{model_class.removeprefix('FSDP')} under {work.parallel!r}"
    return Description(
        name=work.name,
        model_class=model_class,
        parameter_count=sum(parameter.numel() for parameter in parameters if not is_lazy(parameter)),
        optimizer=", ".join(type(optimizer).__name__ for optimizer in loop.optimizers) if loop else "",
        autocast=str(work.autocast).removeprefix("torch.") if work.autocast else None,
        sample_shapes=", ".join(shapes),
    )
