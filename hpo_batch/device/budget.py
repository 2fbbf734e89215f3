"""The bytes that one call may use on a device, and the bounded wait for them."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from hpo_batch.device.base import Device
from hpo_batch.device.locks import DeviceLock, turn_wait_s
from hpo_batch.device.storages import parked_on_host
from hpo_batch.errors import DeviceBusy
from hpo_batch.units import MIB, Budget, format_bytes

LONGEST_WAIT_FOR_MEMORY_S = 60
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
# Partly filled segments strand a few MiB in any process. More is worth a collection, or moving the model.
_STRANDED_BYTES_WORTH_FREEING = 64 * MIB


@dataclass
class DeviceBudget:
    """What the workload may use, with all that the caller holds on the device counted exactly once.

    Attributes:
        held: The caller's storages on the device that a worker holds copies of: the model, its gradients and
            optimizer state, a teacher. The budget covers the copies, so these count as room.
        is_inline: Whether attempts run in this process, which then needs no further context.
        allowed_bytes: The budget less the margin.
        is_squeezed: The budget is what happened to be free, and others hold a real share of the device.
    """

    device: Device
    lock: DeviceLock
    held: Sequence[torch.UntypedStorage]
    timeout_s: float
    is_inline: bool = False
    allowed_bytes: int = 0
    is_squeezed: bool = False
    _idle_bytes: int = 0
    _budget_bytes: int = 0

    def measure(self, budget: Budget | None, margin: float) -> None:
        """Set `allowed_bytes` from the user's budget or, without one, from what is free."""
        device = self.device
        self._free_stranded_memory()
        if device.worker_bytes:
            self._wait_until(lambda: self.room_bytes() > 0, 1)  # even a trace needs room for a context
        room_bytes = self.room_bytes()
        own_cap_bytes = device.bytes_under_own_cap() + self._held_bytes()
        if budget is None:
            budget_bytes = device.default_budget(int(min(room_bytes, own_cap_bytes)))
        else:
            budget_bytes = device.usable_budget(budget.bytes_of(device.capacity_bytes()), room_bytes)
            if own_cap_bytes < budget_bytes:
                budget_bytes = device.default_budget(int(own_cap_bytes))
        self.allowed_bytes = max(int(budget_bytes * (1 - margin)), 1)
        idle_room_bytes = min(device.capacity_bytes() - 2 * device.worker_bytes, own_cap_bytes)
        self._idle_bytes = int(device.default_budget(int(idle_room_bytes)) * (1 - margin))
        self._budget_bytes = budget_bytes
        self.is_squeezed = budget is None and device.is_crowded(room_bytes)

    def caps(self) -> list[int]:
        """The limits that training may meet: with and without the margin, and with a smaller context.

        More room is not always safer, since the allocator then releases its cache at other moments.
        """
        context_bytes = self.device.worker_bytes
        return [
            self.allowed_bytes,
            *(self._budget_bytes + context_bytes * halves // 2 for halves in range(3)),
        ]

    def room_bytes(self) -> int:
        """What a worker could take now."""
        return max(self.lock.room_bytes() + self._held_bytes() - self.device.worker_bytes, 0)

    def is_refused_by_others(self, need_bytes: int) -> bool:
        """Whether a need that this budget refuses would fit if the device were idle."""
        return self.is_squeezed and need_bytes <= self._idle_bytes

    @contextmanager
    def room_for_worker(self, need_bytes: int) -> Iterator[None]:
        """Take our turn and wait for the bytes. What the caller holds waits on the host if it must."""
        with self.lock.turn(turn_wait_s(self.timeout_s)):
            spared_bytes = self.device.worker_bytes if self.is_inline else 0
            self._wait_until(lambda: self.room_bytes() + spared_bytes >= need_bytes, need_bytes)
            is_in_the_way = self.room_bytes() - self._held_bytes() < self.allowed_bytes
            with parked_on_host(self.held if is_in_the_way else ()):
                self.device.release_cache()
                yield

    def reserve(self, need_bytes: int) -> None:
        """Claim bytes for the training that follows."""
        # The training may have no context yet, unless our own steps have made it.
        claimed_bytes = need_bytes if self.is_inline else need_bytes + self.device.worker_bytes
        self._wait_until(lambda: self.lock.reserve(claimed_bytes, self._held_bytes()), need_bytes)

    def _held_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self.held)

    def _free_stranded_memory(self) -> None:
        """A model that is built after a trial is cut from that trial's segments, and so keeps them all."""
        device = self.device
        device.release_workspaces()
        if device.stranded_bytes() > _STRANDED_BYTES_WORTH_FREEING:
            gc.collect()
            device.release_cache()
        if device.stranded_bytes() > _STRANDED_BYTES_WORTH_FREEING:
            with parked_on_host(self.held):
                device.release_cache()

    def _wait_until(self, is_ready: Callable[[], bool], need_bytes: int) -> None:
        if not any(is_ready() for _ in tries(self.timeout_s)):
            waited_s, room = min(self.timeout_s, LONGEST_WAIT_FOR_MEMORY_S), format_bytes(self.room_bytes())
            raise DeviceBusy(
                f"{self.device.name} is busy: this needs {format_bytes(need_bytes)}, and after "
                f"{waited_s:g} s only {room} is free and not reserved by another worker. "
                'Give each its own share, as in budget="45%".'
            )


def tries(timeout_s: float) -> Iterator[None]:
    """Yields at once, and again after ever longer pauses, for as long as we wait for memory."""
    give_up, pause_s = time.monotonic() + min(timeout_s, LONGEST_WAIT_FOR_MEMORY_S), _FIRST_PAUSE_S
    yield
    while time.monotonic() < give_up:
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        yield
