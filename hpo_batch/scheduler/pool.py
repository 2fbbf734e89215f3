"""This process as one of the workers of `hb.optimize`. In any other process, these functions do nothing.

A worker keeps its CUDA context from trial to trial, and only its end frees that. So that a large trial still
gets the batch that it would get alone, a check counts those contexts as room. When it really needs that
room, it says so, and from then on each worker that has a context ends with its trial. If the check's own
context is in the way, its trial starts again in a new process.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from hpo_batch._torch import cuda
from hpo_batch.device.base import Device
from hpo_batch.scheduler import ledger, policy
from hpo_batch.scheduler.policy import Entry


class StartAgain(BaseException):
    """The trial must start again in a new process. An objective's ``except Exception`` lets this through."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """What a worker tells the caller of its trial.

    Attributes:
        early_bytes: What the study's trials put on a GPU before they check; None if they do not touch one.
    """

    state: Literal["starting", "checking", "waiting", "training"] = "starting"
    device: str = ""
    reserved_bytes: int = 0
    has_checked: bool = False
    needs_contexts: bool = False
    early_bytes: int | None = None


@dataclass(kw_only=True)
class PoolTrial:
    """The trial that this worker runs.

    Attributes:
        kept: For each GPU on which earlier trials have left a context, the bytes of their tensors.
        until_check: Closed when its first check begins.
    """

    status: Status
    tell: Callable[[Status], None]
    has_reported: Callable[[], bool]
    kept: dict[int, int]
    until_check: ExitStack = field(default_factory=ExitStack)
    has_trained: bool = False

    def update(self, status: Status) -> None:
        if status != self.status:
            self.status = status
            self.tell(status)


trial: PoolTrial | None = None


def tensors_on_gpus() -> dict[int, int]:
    """The bytes of this process's tensors on each GPU on which it has a context."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return {index: torch.cuda.memory_allocated(index) for index in indices if cuda.has_context(index)}


def has_context() -> bool:
    return bool(trial and tensors_on_gpus())


def begin_check(trains: bool) -> bool:
    """Returns whether the trial has come too far to start again."""
    if not trial:
        return False
    status = trial.status
    if status.state == "starting":
        trial.until_check.close()
        for index, size_bytes in tensors_on_gpus().items():
            if (new_bytes := size_bytes - trial.kept.get(index, 0)) > 0 or index not in trial.kept:
                status = replace(status, early_bytes=max(status.early_bytes or 0, new_bytes))
    trial.update(replace(status, state="checking", has_checked=status.has_checked or trains))
    is_main = threading.current_thread() is threading.main_thread()
    return trial.has_trained or trial.has_reported() or not is_main


def report(state: Literal["checking", "waiting", "training"], device: str = "", size_bytes: int = 0) -> None:
    if trial:
        trial.has_trained |= state == "training"
        trial.update(replace(trial.status, state=state, device=device, reserved_bytes=size_bytes))


def leftover_bytes(device: Device, entry: Entry) -> int:
    """This process's context, if the trial would not have one here in a new process."""
    return device.worker_bytes if _has_leftover(entry) and device.has_context() else 0


def ask_for_contexts(entry: Entry) -> None:
    """For a check that waits for the room of contexts. Raises :class:`StartAgain` if its own has to go."""
    assert trial
    trial.update(replace(trial.status, needs_contexts=True))
    with ledger.editing() as own:
        others = [process for process in ledger.processes()[1:] if process.pool == own.pool]
    if _has_leftover(entry) or (
        not entry.is_pinned and policy.must_yield(entry, policy.live_entries(others))
    ):
        raise StartAgain


def _has_leftover(entry: Entry) -> bool:
    return bool(trial and trial.kept and trial.status.early_bytes is None and not entry.is_pinned)


def _forget() -> None:
    global trial
    trial = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
