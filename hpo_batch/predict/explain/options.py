"""For each change: whether it applies, what it gives when it is traced, and what to write."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch

from hpo_batch.data.batches import ShortBatch
from hpo_batch.errors import InvalidWorkload, WorkloadError, tolerating
from hpo_batch.memory.gpus import AMPERE, Gpu
from hpo_batch.micro_batches import chunk_size, describe_split
from hpo_batch.predict.changes import (
    Change,
    Parts,
    accumulating,
    checkpointed,
    fused,
    in_bf16,
    trainer_step_of,
)
from hpo_batch.predict.explain.hardware import MOST_RANKS, fewest_ranks, smallest_gpu
from hpo_batch.predict.explain.peak import Peak
from hpo_batch.predict.explain.result import Option
from hpo_batch.predict.explain.sizer import SizeEstimate, Sizer, open_sizer
from hpo_batch.predict.labels import Labels
from hpo_batch.probe.worker import TraceMemo, logger
from hpo_batch.records import Task
from hpo_batch.rng import preserve_rng_state
from hpo_batch.step.accumulation import require_splittable
from hpo_batch.step.blocks import is_inside, is_of_kind
from hpo_batch.step.parallel import FSDP
from hpo_batch.step.workload import Workload, only_predicts
from hpo_batch.trace.result import Trace
from hpo_batch.units import format_bytes

_RANKS_IN_A_NODE = 8
_SIZES_TO_SLICE = (2, 3)  # another axis may have one of these lengths by chance
_SPLIT = """\
plan = hb.check(trial, work, {batch_size}, too_big="split")
loss = plan.backward(model, batch)  # in place of forward and backward"""
_AUTOCAST = """\
with torch.autocast("{kind}", dtype=torch.bfloat16):
    loss = ...  # the forward pass and the loss"""
_ACCUMULATING_LOOP = """\
# with a loader of batch size {size}
(loss / {count}).backward()
if (index + 1) % {count} == 0:
    optimizer.step()
    optimizer.zero_grad()"""


class LeftOut(Exception):
    """Why a change does not apply to this workload."""


class Options:
    """The changes to one workload at one size.

    Args:
        trace: Its labelled trace at that size.
        unchanged: What it gives as it is.
    """

    def __init__(self, work: Workload, batch_size: int, trace: Trace, unchanged: SizeEstimate) -> None:
        self._work, self._size, self._trace, self._unchanged = work, batch_size, trace, unchanged
        self._trainer = trainer_step_of(work)

    def on_this_device(self, sizer: Sizer) -> dict[Change, Option | LeftOut]:
        return self._each(
            {
                "accumulation": partial(self._accumulation, sizer),
                "bf16": partial(self._bf16, sizer),
                "checkpointing": partial(self._checkpointing, sizer),
                "fused_optimizer": partial(self._fused_optimizer, sizer),
            }
        )

    def on_other_devices(
        self, closed: Sizer, gpu: Gpu | None, budget: float | str | None
    ) -> dict[Change, Option | LeftOut]:
        """`closed` is the sizer that `gpu` and `budget` gave."""
        return self._each(
            {"fsdp": partial(self._fsdp, closed, gpu, budget), "gpu": partial(self._gpu, closed)}
        )

    def _each(self, tries: dict[Change, Callable[[], Option]]) -> dict[Change, Option | LeftOut]:
        found: dict[Change, Option | LeftOut] = {}
        obstacles = self._trainer.obstacles() if self._trainer else {}
        code = self._trainer.code_for_changes() if self._trainer else {}
        for change, trace_it in tries.items():
            logger.info("Trying %s", change)
            try:
                if self._trace.error:
                    raise LeftOut("Fake tensors cannot follow the step.")
                if only_predicts(self._work) and change not in ("bf16", "gpu"):
                    raise LeftOut("The workload only predicts.")
                if change in obstacles:
                    raise LeftOut(obstacles[change])
                option = trace_it()
                found[change] = replace(option, code=code.get(change, option.code))
            except LeftOut as reason:
                found[change] = reason
            except WorkloadError as error:  # the step as it is has been traced, so the change is the cause
                found[change] = _fails(str(error))
        return found

    def _accumulation(self, sizer: Sizer) -> Option:
        """The option's limit assumes a loop that keeps the count of micro-batches that this batch needs."""
        multiple, has_batch_norm = self._work.multiple_of, self._trace.has_batch_norm
        units, fewest = self._size // multiple, 2 if has_batch_norm and multiple == 1 else 1
        if units < 2 * fewest:
            raise LeftOut(f"A batch of {self._size} is too small to split.")
        task = self._accumulating_task(sizer)
        most = _traced(sizer, task, sizer.worker.info.base_size).max_batch
        size = (chunk_size(units, min(most // multiple, math.ceil(units / 2)), fewest) or fewest) * multiple
        count, answer = math.ceil(self._size / size), _traced(sizer, task, size)
        if task.mode == "split" and answer.fits:
            # The whole batch waits on the device, so a larger one leaves less for each micro-batch.
            larger = min(count * max(self._unchanged.max_batch, most), sizer.up_to)
            most = _traced(sizer, Task("split", larger), size).max_batch if larger > self._size else most
        largest = max(min(count * most, sizer.up_to), self._size) if answer.fits else 0
        code = _SPLIT if task.mode == "split" else _ACCUMULATING_LOOP
        return _option(
            "accumulation",
            answer._replace(max_batch=largest),
            summary=f"gradient accumulation, {describe_split(self._size, size)}",
            code=code.format(batch_size=self._size, size=size, count=count),
            note="BatchNorm takes its statistics from each micro-batch."
            if has_batch_norm
            else "The gradients stay the same, if the loss is a mean over samples.",
            changes_training=has_batch_norm,
        )

    def _accumulating_task(self, sizer: Sizer) -> Task:
        if self._work.loss:
            self._require_splittable(sizer)
            return Task("split", self._size)
        if self._trainer:
            raise LeftOut("The trainer runs an update of your own, which cannot be traced in micro-batches.")
        if self._parts.optimizer_count > 1:
            raise LeftOut("With several optimizers, only you can tell which passes may be accumulated.")
        if self._labels.updates < len(self._trace.step_ends):
            raise LeftOut("Your loop accumulates already. Lower its batch size, and raise its count.")
        return Task(change=accumulating)

    def _bf16(self, sizer: Sizer) -> Option:
        made = (label for label in self._labels.allocations if label.module in self._labels.classes)
        if self._work.autocast or any(label.dtype in (torch.float16, torch.bfloat16) for label in made):
            raise LeftOut("The step computes in 16 bits already.")
        code = _AUTOCAST.format(kind="cuda" if sizer.capability else "cpu")
        note = "Products are rounded to 8 bits of precision. The weights and the optimizer stay as they are."
        if sizer.capability and sizer.capability < AMPERE:
            note += f" The {sizer.name} has no fast bfloat16: there, use float16 with a GradScaler."
        return _option(
            "bf16",
            _traced(sizer, Task(change=in_bf16), self._size),
            summary="bf16 mixed precision",
            code=f"{code}\nwork = hb.Workload(..., autocast=torch.bfloat16)" if self._work.loss else code,
            note=note,
            changes_training=True,
        )

    def _checkpointing(self, sizer: Sizer) -> Option:
        parts = self._parts
        if not (parts.blocks or parts.switches_code):
            raise LeftOut("The model has no repeated blocks.")
        if any(is_inside(name, block) for name in self._labels.recomputed for block in parts.blocks):
            raise LeftOut("Its blocks are checkpointed already.")
        code = "\n".join(parts.switches_code) or (
            "from functools import partial\nfrom torch.utils.checkpoint import checkpoint\n"
            f"for block in {parts.blocks_code}:\n"
            "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
        )
        note = "The gradients stay the same, and each block's forward pass runs twice."
        if parts.blocks_have_batch_norm:
            note += (
                ' So with this code BatchNorm updates its statistics twice; too_big="checkpoint" does not.'
            )
        return _option(
            "checkpointing",
            _traced(sizer, Task(change=checkpointed), self._size),
            summary="activation checkpointing",
            code=code,
            note=note,
            changes_training=parts.blocks_have_batch_norm,
        )

    def _fused_optimizer(self, sizer: Sizer) -> Option:
        if not self._parts.unfused:
            name = self._trace.description.optimizer
            raise LeftOut(
                f"{name} is fused already." if self._parts.is_fused else f"{name} has no fused form."
            )
        return _option(
            "fused_optimizer",
            _traced(sizer, Task(change=fused), self._size),
            summary="fused optimizer",
            code="\n".join(f"{name}(..., fused=True)" for name in self._parts.unfused),
            note="The same update, up to rounding, with no temporary copies. It helps if the peak is there.",
            changes_training=False,
        )

    def _fsdp(self, closed: Sizer, gpu: Gpu | None, budget: float | str | None) -> Option:
        memo: TraceMemo = {}

        def fits(count: int) -> bool:
            with open_sizer(self._sharded(count), self._size, gpu, budget, memo) as sizer:
                _require_a_trace(sizer, Task(), self._size)
                return sizer.fits(self._size)

        # A wrapper's buffers look like activations, so its step rules no count out.
        step = () if self._work.parallel else Peak(self._trace).step()
        count = fewest_ranks(fits, step, closed.allowed_bytes) or _RANKS_IN_A_NODE
        with open_sizer(self._sharded(count), self._size, gpu, budget, memo) as sizer:
            answer = _traced(sizer, Task(), self._size)
        note = f"Each rank takes a batch of its own, so an update sees {count} times the samples."
        if not answer.fits:
            note += (
                f" The batch does not fit even on {MOST_RANKS} ranks, since each holds its activations and a "
                "whole block."
            )
        layers, code = self._parts.units_code, f"torchrun --nproc-per-node {count}"
        if not isinstance(self._work.parallel, FSDP):
            code = (
                f"# {code} train.py\nfrom torch.distributed.fsdp import fully_shard\n"
                + (f"for block in {layers}:\n    fully_shard(block)\n" if layers else "")
                + "fully_shard(model)  # before the optimizer is made"
            )
        summary = f"FSDP over {count} {'GPUs' if sizer.capability else 'ranks'}"
        option = _option("fsdp", answer, summary=summary, code=code, note=note, changes_training=True)
        return replace(option, world_size=count)

    def _gpu(self, closed: Sizer) -> Option:
        memo: TraceMemo = {}
        gpu = smallest_gpu(self._work, self._size, self._trace, closed.capability, memo)
        with open_sizer(self._work, self._size, gpu, None, memo) as sizer:
            answer = _traced(sizer, Task(), self._size)
        allowed = format_bytes(sizer.allowed_bytes)
        option = _option(
            "gpu",
            answer,
            summary=f"{gpu.name}, {gpu.label_gb} GB".replace(f"-{gpu.label_gb}GB", ""),
            code=f'hb.estimate(work, gpu="{gpu.name}")  # the code stays as it is',
            note=f"It is the smallest GPU of the catalogue that fits this batch, and allows {allowed}."
            if answer.fits
            else f"Even the catalogue's largest GPU allows only {allowed}.",
            changes_training=False,
        )
        return replace(option, gpu=gpu.name)

    def _sharded(self, count: int) -> Workload:
        if isinstance(self._work.parallel, FSDP):
            parallel = copy.copy(self._work.parallel)
            parallel.world_size = count
        else:
            kinds = self._parts.unit_kinds
            parallel = FSDP(count, wrap=partial(is_of_kind, kinds) if kinds else None)
        return replace(self._work, parallel=parallel)

    def _require_splittable(self, sizer: Sizer) -> None:
        """A trace would cut a time-major batch without a word. The data may need a GPU that is not here."""
        with (
            tolerating(RuntimeError, AssertionError, ShortBatch, doing="making a batch"),
            preserve_rng_state(),
        ):
            for size in (count * self._work.multiple_of for count in _SIZES_TO_SLICE):
                try:
                    require_splittable(self._work, sizer.worker.writer.sources.training.batch(size), size)
                except InvalidWorkload as error:
                    raise LeftOut(str(error)) from None

    @cached_property
    def _labels(self) -> Labels:
        assert isinstance(self._trace.labels, Labels)
        return self._trace.labels

    @cached_property
    def _parts(self) -> Parts:
        assert self._labels.parts is not None
        return self._labels.parts


def _option(
    change: Change, answer: SizeEstimate, *, summary: str, code: str, note: str, changes_training: bool
) -> Option:
    return Option(
        change=change,
        max_batch=answer.max_batch,
        bytes=answer.size_bytes,
        fits=answer.fits,
        changes_training=changes_training,
        summary=summary,
        code=code,
        note=note,
    )


def _traced(sizer: Sizer, task: Task, size: int) -> SizeEstimate:
    _require_a_trace(sizer, task, size)
    return sizer.size(task, size)


def _require_a_trace(sizer: Sizer, task: Task, size: int) -> None:
    worker = sizer.worker
    if error := worker.trace(task).error or worker.trace(task, max(size, worker.info.base_size)).error:
        raise _fails(error)


def _fails(error: str) -> LeftOut:
    return LeftOut(f"With it, the trace stops at: {error.strip().splitlines()[-1]}")
