import pytest
import torch

from hpo_batch.device.failures import classify, is_out_of_memory
from hpo_batch.records import Failure


def with_code(code):
    error = torch.AcceleratorError("CUDA error")
    error.error_code = code
    return error


def nccl_error(last):
    return torch.distributed.DistBackendError(f"NCCL error, unhandled cuda error\nLast error:\n{last}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("Not enough memory for workspace!"), Failure.OUT_OF_MEMORY),
        (RuntimeError("CUDA driver error: out of memory"), Failure.OUT_OF_MEMORY),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            Failure.OUT_OF_MEMORY,
        ),
        (RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"), Failure.OUT_OF_MEMORY),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), Failure.OUT_OF_MEMORY),
        (RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED"), Failure.OUT_OF_MEMORY),
        (with_code(2), Failure.OUT_OF_MEMORY),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"), Failure.HOST_MEMORY),
        (MemoryError(), Failure.HOST_MEMORY),
        (RuntimeError("FIND was unable to find an engine to execute this computation"), Failure.AMBIGUOUS),
        (RuntimeError("could not create a primitive"), Failure.AMBIGUOUS),
        (with_code(46), Failure.BUSY),
        (with_code(808), Failure.BUSY),
        (RuntimeError("CUDA error: MPS server is not ready to accept new MPS client requests"), Failure.BUSY),
        (nccl_error("Cuda failure 2 'out of memory'"), Failure.OUT_OF_MEMORY),
        (nccl_error("Cuda failure 'out of memory'"), Failure.OUT_OF_MEMORY),
        (nccl_error("Failed to CUDA calloc 10485760 bytes"), Failure.OUT_OF_MEMORY),
        (nccl_error("Failed to CUDA host alloc 4096 bytes"), Failure.HOST_MEMORY),
        (nccl_error("Cuda failure 217 'peer access is not supported'"), Failure.OTHER),
        (with_code(700), Failure.STICKY),
        (RuntimeError("CUDA error: device-side assert triggered"), Failure.STICKY),
        (RuntimeError("CUDA driver initialization failed, you might not have a CUDA gpu."), Failure.FORKED),
        (with_code(9), Failure.OTHER),
        (RuntimeError("Expected canUse32BitIndexMath(input) to be true"), Failure.OTHER),
        (ValueError("CUDA out of memory is a title of a book"), Failure.OTHER),
    ],
)
def test_kinds(error, kind):
    assert classify(error) is kind


def test_real_failures_of_the_cpu_allocator():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as overflowed:
        torch.empty(2**40, 2**40)
    assert classify(refused.value) is Failure.HOST_MEMORY
    assert classify(overflowed.value) is Failure.OTHER


def test_a_wrapped_oom_is_found():
    wrapper = ValueError("the backend failed")
    wrapper.__cause__ = torch.OutOfMemoryError("CUDA out of memory.")
    assert is_out_of_memory(wrapper)
