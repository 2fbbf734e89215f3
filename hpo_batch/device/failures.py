"""Tell the kinds of failure apart by their type and text."""

import re
import traceback
from collections.abc import Iterator

import torch

from hpo_batch.records import Failure
from hpo_batch.units import MIB, parse_budget

_LONGEST_HEADLINE = 500
# A handle, a plan or a kernel's code takes up to about this much, outside torch's allocator.
_ROOM_FOR_A_LIBRARY = 512 * MIB
_PINNING = "in pin memory thread"


class OverBudget(BaseException):
    """A step took more than its budget on a device that would not have refused it.

    It is no ``Exception``, so that a step's own handlers let it through.
    """


_FRAGMENTS = {
    Failure.HOST_MEMORY: (
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        "HOST_ALLOCATION_FAILED",
        "std::bad_alloc",
        "Cannot allocate memory",
        "Failed to CUDA host alloc",  # NCCL
    ),
    Failure.OUT_OF_MEMORY: (
        "CUDA out of memory",
        "would exceed allowed memory",
        "Allocation on device",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "_ALLOC_FAILED",
        "DEVICE_ALLOCATION_FAILED",
        "Not enough memory for workspace",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        "Cuda failure 2 ",  # NCCL
        "Cuda failure 'out of memory'",
        "Failed to CUDA calloc",
        "Failed to CUDA malloc",
    ),
    Failure.AMBIGUOUS: (
        "was unable to find an engine",
        "Unable to find a valid cuDNN algorithm",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "_EXECUTION_FAILED",
        "CUDNN_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_INTERNAL_ERROR",
        "CUBLAS_STATUS_INTERNAL_ERROR",
        "CUFFT_INTERNAL_ERROR",
        "CUSOLVER_STATUS_INTERNAL_ERROR",
        ".is_good() to be true",  # cuDNN's attention
        "could not create a primitive",
        "could not execute a primitive",
    ),
    Failure.BUSY: (
        "busy or unavailable",
        "MPS client failed to connect",
        "between the MPS server and the MPS client failed",
        "MPS server is not ready",
        "required to create MPS client have been exhausted",
        "required to support device connections have been exhausted",
    ),
    Failure.STICKY: (
        "illegal memory access",
        "device-side assert",
        "launch timed out",
        "illegal instruction",
        "misaligned address",
        "unspecified launch failure",
        "MPS client has been terminated",
    ),
    Failure.FORKED: (
        "re-initialize CUDA in forked subprocess",
        "error: initialization error",
        "CUDA driver initialization failed",  # torch's words when another library had started CUDA
    ),
}
_CUDA_CODES = {
    2: Failure.OUT_OF_MEMORY,
    **dict.fromkeys((46, *range(805, 810)), Failure.BUSY),  # from 805 on, an MPS server takes no client
    **dict.fromkeys((226, 700, 702, 710, *range(714, 720), 721, 810, 911), Failure.STICKY),
}
_REQUEST = re.compile(r"Tried to allocate ([\d.]+ [KMG]iB)")


def classify(error: BaseException) -> Failure:
    """The kind of the first error in the cause chain that we know: compilers and frameworks wrap them."""
    kinds = (_kind(link) for link in _chain(error))
    return next((kind for kind in kinds if kind is not Failure.OTHER), Failure.OTHER)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a GPU ran out of memory. A library's vague error counts if a GPU is full."""
    kind = classify(error)
    if kind is Failure.AMBIGUOUS:
        return _is_a_gpu_full()
    return kind in (Failure.OUT_OF_MEMORY, Failure.HOST_MEMORY)


def refused_bytes(error: BaseException) -> int:
    """The request at which CUDA's allocator ran out of memory, as its message rounds it; else 0."""
    request = next(filter(None, (_REQUEST.search(str(link)) for link in _chain(error))), None)
    return parse_budget(request[1]).bytes_of(0) if request else 0


def drop_frames(error: BaseException | None) -> None:
    """The frames of a traceback hold the activations, even if a logger or a debugger keeps the error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:_LONGEST_HEADLINE]


def _is_a_gpu_full() -> bool:
    """Of those that this process uses: asking another would make a context on it."""
    in_use = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    return any(torch.cuda.mem_get_info(index)[0] < _ROOM_FOR_A_LIBRARY for index in in_use)


def _kind(error: BaseException) -> Failure:
    if _PINNING in str(error) and "out of memory" in str(error):  # CUDA's words, for the host's memory
        return Failure.HOST_MEMORY
    if isinstance(error, torch.OutOfMemoryError | OverBudget):
        return Failure.OUT_OF_MEMORY
    if isinstance(error, MemoryError):
        return Failure.HOST_MEMORY
    if not isinstance(error, RuntimeError | OSError):
        return Failure.OTHER
    if isinstance(error, torch.AcceleratorError) and (code := getattr(error, "error_code", 0)) in _CUDA_CODES:
        return _CUDA_CODES[code]
    text = str(error)
    return next((kind for kind, parts in _FRAGMENTS.items() if any(p in text for p in parts)), Failure.OTHER)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None) or _context(error)


def _context(error: BaseException) -> BaseException | None:
    return None if error.__suppress_context__ else error.__context__
