"""One call of a CUDA kernel, as a rule sees it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hpo_batch._torch.compat import is_in_backward
from hpo_batch.device.trace_target import KernelMemory

if TYPE_CHECKING:
    from hpo_batch.device.cuda_kernels import CudaKernels

FLOAT_BYTES = 4  # kernels accumulate half precision in float32
INDEX_BYTES = 8


class KernelCall(NamedTuple):
    gpu: "CudaKernels"
    op: Any
    args: Sequence[Any]
    results: Sequence[Any]
    memory: KernelMemory

    def argument(self, index: int, default: Any = None) -> Any:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        return self.args[index] if index < len(self.args) else default

    def allocate_results(self) -> None:
        self.memory.results(*self.results)

    def scratch(self, *sizes: int) -> list[int]:
        return [self.memory.scratch(size) for size in sizes]

    def contiguous(
        self, *tensors: Tensor, layout: torch.memory_format = torch.contiguous_format
    ) -> list[int]:
        """Copies of those that are laid out otherwise, which a tensor is at every batch size or at none."""
        return self.scratch(*(t.nbytes for t in tensors if not t.is_contiguous(memory_format=layout)))

    def overwrite_in_backward(self) -> None:
        """Autograd writes into a first argument that nothing else holds, but not if it is a fake tensor."""
        if is_in_backward() and not torch.is_grad_enabled():
            self.memory.overwrite(self.args[0], self.results[0])


Rule = Callable[[KernelCall], None]


def parts(whole: int, part: int) -> int:
    """How many parts cover the whole."""
    return -(-whole // part)


def padded(length: int, multiple: int) -> int:
    return parts(length, multiple) * multiple
