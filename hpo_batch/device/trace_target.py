"""What the tracer needs of a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor


class KernelMemory(ABC):
    """Takes down what a kernel allocates, in the kernel's own order.

    When the kernel returns, the results that it has not named are allocated, and its scratch is freed.
    """

    @abstractmethod
    def counts(self, tensor: Tensor) -> bool:
        """Whether a tensor is dense, and on the device that is traced."""

    @abstractmethod
    def results(self, *tensors: Tensor | None, true_bytes: int | None = None) -> None:
        """Allocate results now. `true_bytes` is for one whose fake has a storage of the wrong size."""

    @abstractmethod
    def library_buffer(self, result: Tensor, size_bytes: int) -> None:
        """Allocate a result whose size a library chooses. The signature has the size of the fake."""

    @abstractmethod
    def overwrite(self, argument: Tensor, result: Tensor) -> None:
        """Let a result take an argument's place, if the argument is freed before the next operation."""

    @abstractmethod
    def scratch(self, size_bytes: int, *, optional: bool = False) -> int:
        """Allocate a temporary, and return its number. A slower kernel can do without an `optional` one."""

    @abstractmethod
    def free(self, *numbers: int) -> None:
        """Free scratch before the kernel returns."""

    @abstractmethod
    def workspace(self, name: str, size_bytes: int) -> None:
        """Allocate what a library keeps for good, unless it already has the workspace of this name."""


class TraceTarget:
    """A device as the tracer sees it. It need not be present."""

    name: str  # as torch names it
    caching: bool  # whether a caching allocator stands between the tensors and the budget
    # On CUDA the sizes of scratch follow from the GPU, and a step has one signature on all that run it alike.
    scratch_in_signature = False

    def tracing(self) -> AbstractContextManager[object]:
        """Entered around a whole trace, from before the model is built."""
        return nullcontext()

    def kernel_memory(
        self, op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory
    ) -> None:
        """Tell `memory` what an operation takes beyond the results that fake tensors show."""
