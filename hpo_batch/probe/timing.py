"""Time real steps at several sizes. This runs in the worker."""

import gc
import io
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.nvml import bytes_by_process
from hpo_batch.errors import tolerating
from hpo_batch.probe.actions import RunAttempt, RunTiming, Timing
from hpo_batch.probe.attempt import Conditions, RealSteps
from hpo_batch.records import Candidate, Reading, Task
from hpo_batch.speeds import next_size_to_time
from hpo_batch.step.user_loop import Step
from hpo_batch.trace.tracer import no_collections
from hpo_batch.worker.payload import Payload

# The steps are timed in this many runs, and the median run counts. A run's mean includes an update that a
# loop makes only now and then.
_RUNS = 3
_SECONDS_FOR_A_SIZE, _MOST_STEPS = 0.6, 300
# Steps that have waited for a core for more than this share of their time were slowed by other work.
_MOST_WAITING = 0.1


def time_steps(
    payload: Payload,
    *,
    action: RunTiming,
    conditions: Conditions,
    device: Device,
    allowed_bytes: int,
    tensor_data: str | bytes,
    own_process: bool,
) -> tuple[Timing, ...]:
    seconds, timings = dict(action.known_seconds), []
    with (
        device.enforce(allowed_bytes, own_process=own_process),
        open(tensor_data, "rb") if isinstance(tensor_data, str) else io.BytesIO(tensor_data) as file,
        no_collections(),
    ):
        while size := next_size_to_time(action.sizes, seconds):
            # A new model for each size, so that the peak is that size's alone.
            one_size = RunAttempt(
                candidate=Candidate(size),
                task=Task(),
                training_key=None,
                allowed_bytes=0,
                need_bytes=0,
                is_quick=True,
            )
            timings.append(
                _time(
                    RealSteps(payload, device, one_size, conditions, allowed_bytes, file), action.own_contexts
                )
            )
            seconds[size] = timings[-1].step_seconds
            gc.collect()
            device.release_workspaces()
    return tuple(timings)


def _time(real: RealSteps, own_contexts: int) -> Timing:
    real.build()
    real.make_batches()
    loop, batches, device, reading = real.loop, real.training, real.device, Reading()
    # Measuring memory slows a step, so it is done in the warm-up, which also tunes and compiles.
    with real.measuring(reading) as end_step:
        loop.train(batches.loader(loop.first_steps(batches.full), end_step))
    ends: list[float] = []

    def note_the_time() -> None:
        if device.has_cache:
            torch.cuda.synchronize(device.name)
        ends.append(time.perf_counter())

    def steps() -> Iterator[Step]:
        """The first is not counted, since the user's loop may do something before it."""
        count = 0
        while count <= _RUNS or (count <= _MOST_STEPS and ends[-1] - ends[0] < _SECONDS_FOR_A_SIZE):
            yield Step(batches.full[0])
            count += 1

    def has_neighbours() -> bool:
        return device.has_cache and len(bytes_by_process(device.identity())) > own_contexts

    had_neighbours, started, waited_s = has_neighbours(), time.perf_counter(), _seconds_waited_for_a_core()
    loop.train(batches.loader(steps(), note_the_time), is_timed=True)
    waiting = (_seconds_waited_for_a_core() - waited_s) / (time.perf_counter() - started)
    length = (len(ends) - 1) // _RUNS
    step_seconds = median(end - start for start, end in pairwise(ends[::-length][: _RUNS + 1][::-1])) / length
    is_disturbed = had_neighbours or has_neighbours() or (not device.has_cache and waiting > _MOST_WAITING)
    return Timing(batches.batch_size, step_seconds, reading, is_alone=not is_disturbed)


def _seconds_waited_for_a_core() -> float:
    """By this thread, while it was ready to run. Only Linux tells."""
    with tolerating(OSError, doing="reading the scheduler's statistics"):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
