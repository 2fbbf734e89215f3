"""Record the allocations of real steps, once an attempt has contradicted the traces. It runs in the worker.

Fake tensors do not show what a kernel takes for itself, and our rules for that may be off on this GPU.
"""

import gc
import io
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby, pairwise
from typing import IO

import torch
from torch import nn

from hpo_batch._torch.cuda import recording_allocations
from hpo_batch.device.base import Device
from hpo_batch.device.failures import is_out_of_memory
from hpo_batch.memory.allocator import live_after, peak_live
from hpo_batch.probe.actions import RecordedSteps, Recording, RunAttempt, RunRecording
from hpo_batch.probe.attempt import Conditions, RealSteps, plainly
from hpo_batch.records import Candidate, Task
from hpo_batch.step.tasks import run_task
from hpo_batch.trace.tracer import no_collections
from hpo_batch.worker.payload import Payload

# The first size is this share of the one that was contradicted. It tells how large the others may be.
_FIRST_SHARE = 1 / 16
# The others aim at these shares of the budget. Kernels take other scratch at small sizes than near the limit.
_SHARES_OF_THE_BUDGET = (0.45, 0.6)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def record(
    payload: Payload,
    *,
    action: RunRecording,
    conditions: Mapping[Task, Conditions],
    device: Device,
    allowed_bytes: int,
    tensor_data: str | bytes,
    own_process: bool,
) -> Recording:
    """The steps that a trace takes, at three or four sizes for each task. An OOM ends that task's part."""
    recording: Recording = {task: {} for task in conditions}

    def run(task: Task, size: int, file: IO[bytes]) -> int:
        gc.collect()
        device.release_workspaces()  # so that each size takes them anew, as a trace does
        torch.cuda.manual_seed(0)  # and, after a new seed, cuDNN's state for the dropout of recurrent layers
        steps = RealSteps(payload, device, _attempt_at(task, size), conditions[task], allowed_bytes, file)
        recording[task][size] = _recorded(steps, size)
        return peak_live(recording[task][size].events)

    def run_at_rising_sizes(task: Task, file: IO[bytes]) -> None:
        size = max(math.ceil(action.size * _FIRST_SHARE / action.multiple) * action.multiple, 2)
        peak_bytes = run(task, size, file)
        weight_bytes = live_after(recording[task][size].events)  # with gradients and optimizer state
        for share in _SHARES_OF_THE_BUDGET:
            room = share * (allowed_bytes - weight_bytes) / max(peak_bytes - weight_bytes, 1)
            larger = int(min(size * room, action.size * share)) // action.multiple * action.multiple
            size = max(larger, size + action.multiple)
            peak_bytes = run(task, size, file)
        # A curve needs two sizes that allocate alike. One with fewer events lacks some scratch.
        ends = {size: steps.ends for size, steps in list(recording[task].items())[1:]}
        fuller = max(ends, key=ends.__getitem__)
        nearby = fuller - max(fuller // 16 // action.multiple, 1) * action.multiple
        if len(set(ends.values())) > 1 and nearby not in recording[task]:
            run(task, nearby, file)

    with (
        payload.ranks(),
        device.enforce(allowed_bytes, own_process=own_process),
        open(tensor_data, "rb") if isinstance(tensor_data, str) else io.BytesIO(tensor_data) as file,
        no_collections(),
        plainly(),
    ):
        for task in conditions:
            try:
                run_at_rising_sizes(task, file)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
    return recording


def _attempt_at(task: Task, size: int) -> RunAttempt:
    candidate = Candidate(task.loader_size(size), size if task.mode == "split" else 0)
    candidate = replace(
        candidate,
        eval_batch_size=size if task.mode == "eval" else 0,
        checkpointed_blocks=task.checkpointed_blocks,
    )
    return RunAttempt(
        candidate=candidate, task=task, training_key=None, allowed_bytes=0, need_bytes=0, is_quick=True
    )


def _recorded(steps: RealSteps, size: int) -> RecordedSteps:
    with recording_allocations(steps.device.name) as history:
        steps.build()
        steps.make_batches()
        history.mark()
        survey = steps.conditions.survey
        run_task(steps.loop, steps.task, size, steps.training, steps.validation, survey, history.mark)
    has_convolutions = any(isinstance(module, _CONVOLUTIONS) for module in steps.loop.model.modules())
    parts = (history.events[start:end] for start, end in pairwise((0, *history.marks, len(history.events))))
    # As in a trace, frees in a row are sorted: autocast's cache is freed in the order of its addresses.
    runs = (run for part in parts for run in groupby(part, key=lambda event: event < 0))
    events = [event for is_free, run in runs for event in (sorted(run) if is_free else run)]
    return RecordedSteps(events, tuple(history.marks), has_convolutions)
