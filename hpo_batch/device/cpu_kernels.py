"""Memory that CPU kernels take and fake tensors do not show, as the profiler reports it.

A wrong rule costs an attempt, never safety.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpo_batch._torch.compat import fused_encoder_layer
from hpo_batch.device.trace_target import KernelMemory

aten = torch.ops.aten
Rule = Callable[[Sequence[Any], Sequence[Any], KernelMemory], int]  # it returns the bytes of scratch


def kernel_memory(op: Any, args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> None:
    if (rule := _RULES_BY_ID.get(id(op))) and (scratch_bytes := rule(args, results, memory)):
        memory.results(*results)
        memory.scratch(scratch_bytes)


def _is_reordered(image: torch.Tensor) -> bool:
    """oneDNN copies a contiguous image to a blocked layout and back. It takes channels-last as it is."""
    return image.is_contiguous() and bool(torch.backends.mkldnn.enabled) and image.dtype is not torch.float64


def _blocked_bytes(image: torch.Tensor) -> int:
    """The blocked layout pads the channels to the width of a vector, unless they are a picture's few."""
    channels, width = image.shape[1], 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return image.nbytes if channels <= 4 else image.nbytes // channels * -(-channels // width) * width


def _convolution(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
    image, weight, is_transposed, output = args[0], args[1], args[6], results[0]
    beside_bytes = max(
        _blocked_bytes(image) + weight.nbytes - output.nbytes, output.nbytes if is_transposed else 0
    )
    return _blocked_bytes(output) + beside_bytes if _is_reordered(image) else 0


def _convolution_backward(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
    gradient, image, weight, stride = args[0], args[1], args[2], args[4]
    scratch_bytes, image_bytes = _blocked_bytes(gradient) + weight.nbytes, _blocked_bytes(image)
    if results[0] is not None:
        scratch_bytes = max(scratch_bytes + image_bytes, 2 * image_bytes if max(stride) > 1 else 0)
    return scratch_bytes if _is_reordered(image) else 0


def _batch_norm_backward(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
    return int(args[1].nbytes)


def _loss(scratch_copies: int, *, keeps_buffer: bool) -> Rule:
    """A reduced loss is computed element by element first. Some keep that buffer under their scalar."""

    def rule(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
        if results[0].ndim:
            return 0
        if keeps_buffer:
            memory.results(results[0], true_bytes=args[0].nbytes)
        return int(scratch_copies * args[0].nbytes)

    return rule


def _lstm(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
    """The workspace holds every step's gates and states, and lives until backward."""
    output, is_training = results[0], args[-1]
    states_bytes = max(args[0].nbytes, output.nbytes)
    if is_training:
        memory.results(*results[:3])
        memory.results(results[3], true_bytes=6 * states_bytes + 19 * output.nbytes // 2)
    return int(9 * output.nbytes // 2)


def _lstm_backward(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
    return int(9 * args[7].nbytes // 2)


def _encoder_layer(args: Sequence[Any], results: Sequence[Any], memory: KernelMemory) -> int:
    """The fast path of eval mode holds every attention score, and under a mask twice."""
    inputs, head_count, hidden_width, has_mask = args[0], args[2], len(args[14]), len(args) > 18
    score_bytes = len(inputs) * head_count * inputs.shape[1] ** 2 * inputs.itemsize * (1 + has_mask)
    hidden_bytes = inputs.nbytes // inputs.shape[-1] * hidden_width
    return int(max(5 * inputs.nbytes, 2 * inputs.nbytes + score_bytes, inputs.nbytes + hidden_bytes))


LOSSES: dict[Any, Rule] = {
    aten.mse_loss.default: _loss(1, keeps_buffer=True),
    aten.smooth_l1_loss.default: _loss(1, keeps_buffer=True),
    aten.binary_cross_entropy.default: _loss(0, keeps_buffer=True),
    aten.soft_margin_loss.default: _loss(0, keeps_buffer=True),
    aten.huber_loss.default: _loss(1, keeps_buffer=False),
    aten.binary_cross_entropy_with_logits.default: _loss(2, keeps_buffer=False),
}
_RULES: dict[Any, Rule] = LOSSES | {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    fused_encoder_layer: _encoder_layer,
    aten.mkldnn_rnn_layer.default: _lstm,
    aten.mkldnn_rnn_layer_backward.default: _lstm_backward,
}
_RULES_BY_ID = {id(op): rule for op, rule in _RULES.items()}  # an operation hashes slowly
