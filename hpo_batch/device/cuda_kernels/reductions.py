"""The scratch memory of sums and other reductions."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from hpo_batch.device.cuda_kernels.call import FLOAT_BYTES, KernelCall, Rule, parts

# These follow `setReduceConfig` in torch's `Reduce.cuh`.
_THREADS_IN_A_BLOCK = 512
_THREADS_IN_A_WARP = 32
_LEAST_ROWS_OF_A_THREAD = 16
_MOST_ROWS_OF_A_THREAD = 256
_WIDEST_VECTOR = 4
_MOST_INDEXED_BYTES = 2**31  # a larger tensor is reduced in halves
_THREADS_IN_A_MULTIPROCESSOR = {(7, 5): 1024} | dict.fromkeys(
    [(8, 6), (8, 7), (8, 9), (12, 0), (12, 1)], 1536
)
_USUAL_THREADS_IN_A_MULTIPROCESSOR = 2048


def staging_bytes(call: KernelCall, tensor: Tensor, dims: Sequence[int], sum_bytes: int) -> int:
    """The partial sums of a reduction. Along the innermost dimension they take next to nothing."""
    dims = [dim % tensor.ndim for dim in dims] if tensor.ndim else []
    strides = {dim: stride for dim, stride in enumerate(tensor.stride()) if tensor.shape[dim] > 1}
    summed = [stride for dim, stride in strides.items() if dim in dims]
    kept = [stride for dim, stride in strides.items() if dim not in dims]
    if not (summed and kept and tensor.numel()) or min(summed) < kept[-1]:
        return 0
    rows = math.prod(tensor.shape[dim] for dim in dims)
    columns = tensor.numel() // rows
    while rows > 1 and rows * columns * tensor.itemsize > _MOST_INDEXED_BYTES:
        rows = parts(rows, 2)
    return sum_bytes * staged_sums(call, rows, columns, math.gcd(*summed) if kept[-1] == 1 else 1)


def staged_sums(call: KernelCall, rows: int, columns: int, alignment: int) -> int:
    """Blocks of threads share long columns, as in a bias's gradient. This can be twice the whole tensor."""
    vector = math.gcd(_WIDEST_VECTOR, columns, alignment)
    most_threads = _THREADS_IN_A_BLOCK // vector
    widest = min(_power_of_two(columns // vector), most_threads)
    height = min(_power_of_two(rows), most_threads // min(widest, _THREADS_IN_A_WARP))
    width = min(widest, most_threads // height)
    thread_rows, blocks_across = parts(rows, height), parts(columns // vector, width)
    threads = _THREADS_IN_A_MULTIPROCESSOR.get(call.gpu.capability, _USUAL_THREADS_IN_A_MULTIPROCESSOR)
    resident_blocks = call.gpu.multiprocessors * (threads // (width * height))
    if thread_rows < _MOST_ROWS_OF_A_THREAD or blocks_across > resident_blocks:
        return 0
    blocks_down = max(parts(resident_blocks, blocks_across), parts(thread_rows, _MOST_ROWS_OF_A_THREAD))
    blocks_down = min(blocks_down, parts(thread_rows, _LEAST_ROWS_OF_A_THREAD))
    return columns * blocks_down * width * vector if blocks_down > 1 else 0


def _power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def _reduction(call: KernelCall, dims_at: int = 1, sums: int = 1) -> None:
    tensor, result = call.args[0], call.results[0]
    call.allocate_results()
    is_widened_on_the_fly = tensor.is_floating_point() and (tensor.itemsize, result.itemsize) == (2, 4)
    if tensor.dtype is not result.dtype and not is_widened_on_the_fly and not tensor.is_complex():
        call.scratch(tensor.numel() * result.itemsize)
    dims = call.argument(dims_at)
    if isinstance(dims, list | tuple):
        call.scratch(staging_bytes(call, tensor, dims, sums * max(result.itemsize, FLOAT_BYTES)))


def _scan(call: KernelCall) -> None:
    call.allocate_results()
    if call.args[0].dtype is call.results[0].dtype:
        call.contiguous(call.args[0])
    else:
        call.scratch(call.results[0].nbytes)


def _logsumexp(call: KernelCall) -> None:
    call.allocate_results()
    call.scratch(call.args[0].nbytes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["sum", "mean", "amax", "amin"], _reduction),
    # Welford's algorithm keeps a mean, a sum of squares and two counts.
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], partial(_reduction, sums=4)),
    "linalg_vector_norm": partial(_reduction, dims_at=2),
    **dict.fromkeys(["cumsum", "cumprod"], _scan),
    "logsumexp": _logsumexp,
}
