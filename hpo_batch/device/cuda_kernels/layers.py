"""The scratch memory of matrix products, convolutions, norms, activations and losses."""

from functools import partial

import torch
from torch import Tensor

from hpo_batch._torch.compat import is_in_backward
from hpo_batch.device import cpu_kernels
from hpo_batch.device.cuda_kernels.call import FLOAT_BYTES, KernelCall, Rule, parts
from hpo_batch.device.cuda_kernels.reductions import staged_sums, staging_bytes
from hpo_batch.memory.gpus import AMPERE, VOLTA

# Above this many rows, a layer norm sums its parameters' gradients in blocks first.
_MOST_ROWS_SUMMED_AT_ONCE = 65_536
_NORM_BLOCK = 32
_MOST_NORM_BLOCKS = 32_768
# A small filter on an image's three channels would not fill a tensor core's tile, and is applied in place.
_MOST_WEIGHTS_OF_A_DIRECT_FILTER = 64


def _matrix_product(call: KernelCall) -> None:
    call.allocate_results()
    matrices = [arg for arg in call.args[:3] if isinstance(arg, Tensor)][-2:]
    call.scratch(*(matrix.nbytes for matrix in reversed(matrices) if not _suits_blas(matrix)))
    # Forward and backward run on two threads, and cuBLAS takes a workspace for each at its first use.
    # It is traced at that moment, since it is cut from a freed segment and then pins that segment.
    call.memory.workspace(
        "cuBLAS in backward" if is_in_backward() else "cuBLAS", call.gpu.cublas_workspace_bytes
    )


def _suits_blas(matrix: Tensor) -> bool:
    """Whether its rows, or its columns, are contiguous and do not overlap."""
    if matrix.ndim < 2 or matrix.is_contiguous():
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _convolution(call: KernelCall) -> None:
    image, weight = call.args[:2]
    call.contiguous(image, weight, layout=_layout_of(image, weight))
    call.allocate_results()
    _cudnn_workspace(call, image, weight, call.results[0])


def _convolution_backward(call: KernelCall) -> None:
    gradient, image, weight = call.args[:3]
    of_image, of_weight, of_bias = call.results
    layout = _layout_of(image, weight)
    call.contiguous(image, weight, layout=layout)
    copy = call.contiguous(gradient, layout=layout)
    for result in (of_image, of_weight):  # each has a kernel of its own
        if result is not None:
            call.memory.results(result)
            _cudnn_workspace(call, image, weight, gradient)
    call.memory.free(*copy)
    if of_bias is not None:
        call.memory.results(of_bias)
        call.scratch(staging_bytes(call, gradient, [0, *range(2, gradient.ndim)], FLOAT_BYTES))


def _cudnn_workspace(call: KernelCall, image: Tensor, weight: Tensor, output: Tensor) -> None:
    """cuDNN's tensor-core convolutions are channels-last, and copy other tensors into a workspace."""
    has_tensor_cores = call.gpu.capability >= (AMPERE if weight.dtype is torch.float32 else VOLTA)
    # Depthwise convolutions have kernels of their own, and pointwise ones are matrix products.
    is_dense = weight.shape[1] > 1 and weight.shape[2:].numel() > 1
    is_dense &= weight.shape[1:].numel() > _MOST_WEIGHTS_OF_A_DIRECT_FILTER
    is_copied = has_tensor_cores and is_dense and _layout_of(image, weight) is torch.contiguous_format
    if is_copied and torch.backends.cudnn.enabled:
        call.memory.free(call.memory.scratch(image.nbytes + weight.nbytes + output.nbytes, optional=True))


def _layout_of(*images: Tensor) -> torch.memory_format:
    """Channels-last if any of them is."""
    if any(image.ndim > 3 and image.stride(1) == 1 and image.stride(-1) > 1 for image in images):
        return torch.channels_last if images[0].ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _resampling_backward(call: KernelCall) -> None:
    call.allocate_results()
    call.contiguous(call.args[0], layout=_layout_of(call.results[0]))


def _copies_first(count: int, call: KernelCall) -> None:
    call.contiguous(*call.args[:count])


def _copies_last(count: int, call: KernelCall) -> None:
    call.allocate_results()
    call.contiguous(*call.args[:count])


def _layer_norm_backward(call: KernelCall) -> None:
    gradient, tensor, shape = call.args[:3]
    call.contiguous(tensor)
    call.allocate_results()
    call.contiguous(gradient)
    columns = torch.Size(shape).numel()
    rows, across = tensor.numel() // max(columns, 1), parts(columns, _NORM_BLOCK)
    if columns and columns // _NORM_BLOCK < call.gpu.multiprocessors // 2:
        is_tall = rows > _MOST_ROWS_SUMMED_AT_ONCE
        blocks = min(parts(rows, _NORM_BLOCK), _MOST_NORM_BLOCKS // across) if is_tall else 0
        wanted = [result for result in call.results[1:] if result is not None]
        call.scratch(*(blocks * result.nbytes for result in wanted))
        if wanted:
            call.scratch(staged_sums(call, blocks, columns, columns) * FLOAT_BYTES if blocks else 0)


def _softmax_backward(call: KernelCall) -> None:
    """The kernel multiplies the gradient by the output first."""
    call.allocate_results()
    call.scratch(call.args[0].nbytes)
    if all(call.args[0].stride()):  # else the product is laid out as the output is
        call.contiguous(call.args[0])


def _safe_softmax(call: KernelCall) -> None:
    """The kernel makes a mask of the scores that are left out."""
    _copies_last(1, call)
    call.scratch(call.args[0].numel())


def _dropout(call: KernelCall) -> None:
    call.memory.results(*reversed(call.results))


def _log_sigmoid(call: KernelCall) -> None:
    """Only the CPU keeps a buffer for backward."""
    call.memory.results(call.results[0])
    call.memory.results(call.results[1], true_bytes=0)


def _roll(call: KernelCall) -> None:
    """The kernel rolls along one dimension at a time."""
    if len(call.args[1]) > 1:
        call.scratch(call.args[0].nbytes)


def _unfold(call: KernelCall) -> None:
    """The kernel allocates a result like its input, and then resizes it."""
    call.scratch(call.args[0].nbytes)


def _fold(call: KernelCall) -> None:
    """Likewise, and a storage never shrinks."""
    call.memory.results(call.results[0], true_bytes=max(call.args[0].nbytes, call.results[0].nbytes))


def _add(call: KernelCall) -> None:
    """In backward, this adds up the gradients of a tensor that was used twice."""
    left, right = call.args[:2]
    if isinstance(right, Tensor) and (left.shape, left.dtype) == (right.shape, right.dtype):
        call.overwrite_in_backward()


def _loss(call: KernelCall) -> None:
    cpu_kernels.kernel_memory(call.op, call.args, call.results, call.memory)


_UPSAMPLINGS = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")

RULES: dict[str, Rule] = {
    **dict.fromkeys(["mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm"], _matrix_product),
    **dict.fromkeys(["mv", "addmv", "dot"], _matrix_product),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys([f"upsample_{kind}_backward" for kind in _UPSAMPLINGS], _resampling_backward),
    **dict.fromkeys(["max_pool2d_with_indices_backward", "avg_pool2d_backward"], _resampling_backward),
    **dict.fromkeys(["native_layer_norm", "_fused_rms_norm"], partial(_copies_first, 1)),
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm_backward": partial(_copies_first, 2),
    **dict.fromkeys(["native_group_norm", "_softmax", "_log_softmax"], partial(_copies_last, 1)),
    "_log_softmax_backward_data": partial(_copies_last, 2),
    "_softmax_backward_data": _softmax_backward,
    "_safe_softmax": _safe_softmax,
    "native_dropout": _dropout,
    "log_sigmoid_forward": _log_sigmoid,
    "roll": _roll,
    "im2col": _unfold,
    "col2im": _fold,
    "add": _add,
    # The two devices share the code that reduces these.
    **dict.fromkeys([op.overloadpacket.__name__ for op in cpu_kernels.LOSSES], _loss),
}
