"""Run real steps at one size, and measure them. This runs in the worker."""

import io
import time
import traceback
from contextlib import closing
from dataclasses import dataclass, field

from hpo_batch.device.base import Device, Reading, Run
from hpo_batch.device.failures import Failure, OverBudget, classify, is_out_of_memory
from hpo_batch.errors import Error
from hpo_batch.records import Breakdown
from hpo_batch.trace.tracer import headline, no_collections
from hpo_batch.worker.payload import Payload
from hpo_batch.workload.accumulation import require_splittable, split_difference
from hpo_batch.workload.batches import BatchSource, ShortBatch
from hpo_batch.workload.fixed_draws import Quantiles
from hpo_batch.workload.loop import Task, TrainingLoop, build_model
from hpo_batch.workload.rng import seed_generators
from hpo_batch.workload.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Order:
    task: Task
    size: int
    quantiles: Quantiles
    allowed_bytes: int
    tensor_data: str | bytes
    compiled: bool
    touched: frozenset[int]  # the payload's storages that the traced steps used
    follows_data: bool  # the trace could not show which parameters a batch may reach
    own_process: bool


@dataclass
class Attempt:
    reading: Reading = field(default_factory=Reading)
    resident: Breakdown = field(default_factory=Breakdown)
    seconds: float = 0.0
    failure: Failure | None = None
    message: str = ""  # the error, or why a split is not the same training
    traceback: str = ""


def attempt(payload: Payload, *, device: Device, order: Order) -> Attempt:
    result, started = Attempt(), time.perf_counter()
    try:
        with device.enforce(order.allowed_bytes, own_process=order.own_process):
            _run(payload, device, order, result)
    except (Error, ShortBatch):
        raise
    except (Exception, OverBudget, SystemExit) as error:
        result.failure, result.message, result.traceback = (
            classify(error),
            headline(error),
            traceback.format_exc(),
        )
        if result.failure is Failure.FORKED:
            raise
    result.seconds = time.perf_counter() - started
    return result


def _run(payload: Payload, device: Device, order: Order, result: Attempt) -> None:
    seed_generators(0)
    with (
        open(order.tensor_data, "rb")
        if isinstance(order.tensor_data, str)
        else io.BytesIO(order.tensor_data) as tensor_data
    ):
        work, source, touched = payload.open_real(tensor_data, device.name, order.touched)
    if order.task.mode == "split":
        for size in (order.task.other_size, 5):  # another axis may have the batch's length by chance
            require_splittable(work, source.batch(size), size)
    training = TrainingLoop(work, build_model(work).to(device.name), device.name, order.follows_data)
    steps = training.steps(order.task, order.size, source.batches, order.quantiles)
    with no_collections(), closing(steps):
        run = Run(
            steps=steps,
            before=[*training.tensors(), *touched],
            on_host=training.on_host,
            allowed_bytes=order.allowed_bytes,
            compiled=order.compiled,
        )
        device.measure(run, result.reading)
    result.resident = training.resident
    if order.task.mode == "split" and result.reading.peak_bytes <= order.allowed_bytes:
        result.message = _compare_split(work, source, training, order)


def _compare_split(work: Workload, source: BatchSource, training: TrainingLoop, order: Order) -> str:
    training.forget_optimizers()  # their state makes room for the whole batch
    chunk = 2 if order.size >= 2 and order.task.other_size >= 4 else 1
    batch = source.varied_batch(2 * chunk)
    training.model.train()
    for norm in training.frozen_norms:
        norm.eval()
    try:
        return split_difference(work, training.model, batch, chunk, training.device)
    except Exception as error:
        if isinstance(error, Error):
            raise
        cause = (
            "there is no room" if is_out_of_memory(error) else f"a batch of {2 * chunk} met {headline(error)}"
        )
        return f"its gradients could not be compared with the whole batch's, since {cause}"
