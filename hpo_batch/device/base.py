"""What the probe needs of a device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from hpo_batch.device.flags import read_flags
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.records import Environment, Reading


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a device must know of the real steps that it measures."""

    before: Sequence[torch.Tensor]  # these exist already, and count against the budget
    on_host: Sequence[torch.Tensor]  # these do not count: each step copies its batch from them
    allowed_bytes: int
    compiled: bool


class Device(TraceTarget, ABC):
    """A device that is present. It pickles, so the caller and the worker use the same one."""

    has_cache: bool  # whether what one step frees shapes the memory of the next

    @property
    def worker_bytes(self) -> int:
        """What a worker holds here outside the budget, even one that only traces. It can rise."""
        return 0

    def outside_bytes(self) -> int | None:
        """What this process alone holds here outside the allocator, if that can be measured."""
        return None

    @abstractmethod
    def identity(self) -> str:
        """The same for every process on this host that uses this device."""

    @abstractmethod
    def environment(self) -> Environment: ...

    @abstractmethod
    def capacity_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int:
        """What nobody holds now."""

    @abstractmethod
    def default_budget(self, room_bytes: int) -> int: ...

    def usable_budget(self, budget_bytes: int, room_bytes: int) -> int:
        """A budget that the user chose, lowered to what the device can ever give."""
        return budget_bytes

    def bytes_under_own_cap(self) -> float:
        """How much more this process may take under a limit that the user has set on it."""
        return math.inf

    @abstractmethod
    def held_bytes(self) -> int:
        """The live tensors of this process."""

    @abstractmethod
    def is_crowded(self, room_bytes: int) -> bool:
        """Whether others hold a real share of the device."""

    def has_context(self) -> bool:
        """Whether this process has paid its `worker_bytes` here."""
        return False

    def resident_bytes(self) -> int:
        """All that this process holds here, as far as other workers must allow for it."""
        return 0

    def allocation_count(self) -> int:
        """How many allocations this process has made here, if that is counted."""
        return 0

    def set_cap(self, size_bytes: int) -> None:
        """Hold this process's allocator to so many bytes, or to the user's own limit if that is lower."""

    def lift_cap(self) -> None:
        """Go back to the user's own limit."""

    def as_current(self) -> AbstractContextManager[object]:
        """Make this the thread's current device."""
        return nullcontext()

    def holds(self, storage: torch.UntypedStorage) -> bool:
        """Whether a storage of the caller's is in a worker's way, and could wait on the host."""
        return False

    def may_move_shared_tensors(self) -> bool:
        """Whether nothing else in this process can be using a tensor or a workspace, or hold its address."""
        return False

    def release_cache(self) -> None:
        """Give back the memory that no tensor uses."""

    def release_workspaces(self) -> None:
        """Free what libraries keep between calls, and release the cache."""

    def stranded_bytes(self) -> int:
        """What the cache cannot release, since live tensors lie in the same segments."""
        return 0

    @abstractmethod
    def enforce(self, allowed_bytes: int, *, own_process: bool) -> AbstractContextManager[object]:
        """Entered before the model is built. Raises `DeviceBusy` for an OOM that others caused."""

    @abstractmethod
    def measure(self, run: Run, reading: Reading) -> AbstractContextManager[Callable[[], None]]:
        """Entered around the steps, inside :meth:`enforce`. It gives a function to call after each step."""


def common_settings() -> dict[str, str]:
    return {"torch": str(torch.__version__)} | {name: str(value) for name, value in read_flags().items()}
