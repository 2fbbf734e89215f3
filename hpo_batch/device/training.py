"""The reservations of this process's trials while they train: one for each thread."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from hpo_batch.device.base import Device
from hpo_batch.device.locks import Claim, withdraw

_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


@dataclass(eq=False)
class _Training:
    claim: Claim
    is_over: Callable[[], bool] | None
    is_guarded: bool
    ending: ExitStack

    def gives_way(self) -> bool:
        """Without a guard, to wait for the main thread or an idle one could be to wait for ever."""
        if self.is_guarded:
            return False
        frame = sys._current_frames().get(self.claim.thread)
        is_idle = frame is None or frame.f_globals.get("__name__") in _THREAD_POOLS
        is_main = self.claim.thread == threading.main_thread().ident
        return is_idle or is_main or bool(self.is_over and self.is_over())


class _Token:
    """Only its thread refers to it, so it goes when the thread does."""


_this_thread = threading.local()
_trainings: list[_Training] = []


def hold(
    device: Device,
    claim: Claim,
    cap: AbstractContextManager[object],
    is_over: Callable[[], bool] | None,
    is_guarded: bool,
) -> None:
    """Keep a claim and a cap until :func:`release`, or the end of this thread.

    Args:
        is_over: Whether the trial has ended, if there is one.
        is_guarded: Whether a guard is going to call :func:`release`.
    """
    training = _Training(claim, is_over, is_guarded, ExitStack())
    _this_thread.token = token = _Token()
    weakref.finalize(token, _end, training, os.getpid()).atexit = False
    _trainings.append(training)
    training.ending.callback(_trainings.remove, training)
    training.ending.callback(withdraw, claim)
    training.ending.callback(device.release_cache)
    training.ending.enter_context(cap)


def release() -> None:
    """End this thread's reservation, and give back the cache."""
    _this_thread.token = None


def release_finished() -> None:
    """End the reservations of other threads whose trials are over."""
    for training in list(_trainings):
        if training.claim.thread != threading.get_ident() and training.gives_way():
            training.ending.close()


def has_no_known_end(claim: Claim) -> bool:
    """To wait for such a training of our own process could be to wait for ourselves."""
    return any(each.claim is claim and not (each.is_over or each.is_guarded) for each in _trainings)


def _end(training: _Training, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not from a forked data loader
        training.ending.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_trainings.clear)
