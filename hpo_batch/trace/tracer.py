"""Trace steps on fake tensors. This runs in the worker."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from hpo_batch._torch_compat import compiler_switched_off
from hpo_batch.device.failures import Failure, classify
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.errors import InvalidWorkload
from hpo_batch.records import Breakdown, Description
from hpo_batch.trace.fake_tensors import Faker, fake_mode, quiet_fakes
from hpo_batch.trace.recorder import Recorder, TraceTooLong
from hpo_batch.worker.payload import Payload
from hpo_batch.workload.batches import BatchSource, ShortBatch
from hpo_batch.workload.containers import tensors_of
from hpo_batch.workload.counters import counts_near
from hpo_batch.workload.fixed_draws import Quantiles
from hpo_batch.workload.loop import Task, TrainingLoop
from hpo_batch.workload.rng import host_generators, seed_generators, states_of
from hpo_batch.workload.workload import Workload

_MOST_TRACED_STEPS = 16


@dataclass(frozen=True, kw_only=True)
class Trace:
    digest: str
    events: list[int]
    resident: Breakdown
    description: Description
    error: str = ""  # what stopped it early
    guessed: bool = False  # it needed a value, drew on Python's or NumPy's randomness, or drew its shapes
    compiled: bool = False  # it shows the eager step, and a compiled one will run
    has_batch_norm: bool = False
    touched: frozenset[int] = (
        frozenset()
    )  # the payload's storages that the steps used: a teacher, an EMA copy
    optional: frozenset[int] = frozenset()  # the allocations that a kernel can do without
    quantiles: Quantiles = ()
    step_ends: tuple[int, ...] = ()  # for each finished step, the number of events until then
    batch_count: int = 1  # the steps take this many batches in turn
    keeps_count: bool = False
    draws_on_host: bool = False  # from Python's or NumPy's generators
    draws_in_torch: bool = False  # a single number, and it reads values

    @property
    def is_cut_short(self) -> bool:
        return self.error.startswith(TraceTooLong.__name__)

    @property
    def exact(self) -> bool:
        return not (self.error or self.guessed or self.compiled)


def trace(payload: Payload, *, target: TraceTarget, task: Task, size: int, quantiles: Quantiles) -> Trace:
    """An error in the step is only noted, since it may be the fakes' fault. A real attempt will tell."""
    seed_generators(0)
    recorder, faker = Recorder(target, fake_mode()), Faker(fake_mode(), target.name)
    compiled: list[None] = []
    training, error, randomness, batch, draws_sizes = None, "", None, None, False
    generators: list[Any] = []
    counts: list[object] = []
    batch_count = 1
    with target.tracing(), no_collections(), quiet_fakes(), faker.copyable():
        work, source, storages = payload.open_fake(fake_mode(), target.name)
        try:
            model = faker.model(work)
            _note_structure(recorder, work, source, model, task)
            draws_sizes = source.draws_sizes
            batches = {count: faker.batches(source, count) for count in {size, task.other_size or size}}
            batch, batch_count = batches[size][0], len(batches[task.other_size or size])
            with fake_mode():
                training = TrainingLoop(work, model, target.name)
            faker.count_steps_as_constants(training.optimizers)
            steps = training.steps(task, size, batches.__getitem__, quantiles)
            recorder.leave_out(training.on_host)
            recorder.count(tensor for tensor in training.tensors() if not is_lazy(tensor))
            generators = host_generators(work.loss, work.step, work.evaluate, *model.modules())
            randomness = states_of(generators)
            with ExitStack() as stack:
                stack.callback(steps.close)
                stack.enter_context(compiler_switched_off(lambda: compiled.append(None)))
                for context in (faker.lazy_modules(), fake_mode(), recorder):
                    stack.enter_context(context)
                for _, step in zip(range(_MOST_TRACED_STEPS + len(quantiles)), steps, strict=False):
                    step()
                    recorder.end_step()
                    if not quantiles and len(recorder.step_ends) in (2, 3):  # caches fill in the first
                        counts.append(_counts(work, training))
                if next(steps, None):
                    raise TraceTooLong("an optimizer does not step")
        except ShortBatch:
            raise
        except (Exception, TraceTooLong) as failure:
            is_setup_refused = isinstance(failure, InvalidWorkload) and randomness is None
            if is_setup_refused or classify(failure) is Failure.FORKED:
                raise
            error = headline(failure)
        finally:
            touched = frozenset(index for index, storage in storages.items() if recorder.knows(storage))
            recorder.stop()
    draws_on_host = randomness not in (None, states_of(generators))
    guessed = bool(recorder.guesses or draws_sizes or draws_on_host or any(quantiles))
    recorder.note(bool(error), guessed, bool(compiled))
    return Trace(
        digest=recorder.digest(),
        events=recorder.events,
        resident=training.resident if training else Breakdown(),
        description=_describe(work, training, batch),
        error=error,
        guessed=guessed,
        compiled=bool(compiled),
        has_batch_norm=bool(training and training.has_batch_norm()),
        touched=touched,
        optional=frozenset(recorder.optional),
        quantiles=quantiles,
        step_ends=tuple(recorder.step_ends),
        batch_count=batch_count,
        keeps_count=counts[:1] != counts[-1:],
        draws_on_host=draws_on_host,
        draws_in_torch=recorder.drew_a_number and bool(recorder.guesses),
    )


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:500]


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


def _counts(work: Workload, training: TrainingLoop) -> list[object]:
    states = [next(iter(optimizer.state.values()), None) for optimizer in training.optimizers]
    return counts_near(work.loss, work.step, *training.model.modules(), *training.optimizers, *states)


def _note_structure(
    recorder: Recorder, work: Workload, source: BatchSource, model: nn.Module, task: Task
) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        recorder.note(None if is_lazy(tensor) else tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
    recorder.note(work.autocast, list(source.heaviest_shapes.values()), task.mode, task.other_size)
    if task.mode == "split":  # its rows also say whether it is the same training, which these decide
        recorder.note(
            *(f and getattr(getattr(f, "__code__", f), "co_code", True) for f in (work.weight, work.split))
        )


def _describe(work: Workload, training: TrainingLoop | None, batch: Any) -> Description:
    parameters = training.model.parameters() if training else ()
    shapes = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape[1:])}" for t in tensors_of(batch)[:8]]
    return Description(
        name=work.name,
        model_class=type(training.model).__name__ if training else "",
        parameter_count=sum(parameter.numel() for parameter in parameters if not is_lazy(parameter)),
        optimizer=", ".join(type(optimizer).__name__ for optimizer in training.optimizers)
        if training
        else "",
        autocast=str(work.autocast).removeprefix("torch.") if work.autocast else None,
        sample_shapes=", ".join(shapes),
    )
