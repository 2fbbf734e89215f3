"""The fused operations that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` use in eval mode.

With a mask they hold every attention score twice, which training's kernels never do.
"""

from torch import Tensor

from hpo_batch.device.cuda_kernels.call import KernelCall, Rule


def _multi_head_attention(call: KernelCall) -> None:
    needs_weights = call.argument(10, True)
    heads, others = _attend(call, call.args[4], call.argument(9), needs_weights)
    call.memory.results(call.results[0])
    call.memory.free(heads)
    call.allocate_results()
    call.memory.free(*others)


def _encoder_layer(call: KernelCall) -> None:
    inputs, is_norm_first, hidden_width = call.args[0], call.args[8], len(call.args[14])
    memory, size_bytes = call.memory, inputs.nbytes
    normed = call.scratch(size_bytes) if is_norm_first else []
    heads, others = _attend(call, call.args[2], call.argument(18), needs_weights=False)
    attended = memory.scratch(size_bytes)
    memory.free(heads, *others, *normed)
    memory.scratch(size_bytes)  # the norm before the feed-forward block
    if not is_norm_first:
        memory.free(attended)
    hidden = memory.scratch(size_bytes // inputs.shape[-1] * hidden_width)
    if not is_norm_first:
        memory.scratch(size_bytes)
        memory.free(hidden)
    call.allocate_results()


def _attend(
    call: KernelCall, head_count: int, mask: Tensor | None, needs_weights: bool
) -> tuple[int, list[int]]:
    """Up to the output projection. Returns the allocation of the heads, and the others still alive."""
    inputs, memory = call.args[0], call.memory
    projected = memory.scratch(3 * inputs.nbytes)
    memory.workspace("cuBLAS", call.gpu.cublas_workspace_bytes)
    if mask is None and not needs_weights:
        return memory.scratch(inputs.nbytes), [projected]
    by_head = memory.scratch(3 * inputs.nbytes)
    memory.free(projected)
    score_bytes = len(inputs) * head_count * inputs.shape[1] ** 2 * inputs.itemsize
    scores = call.scratch(score_bytes)
    if mask is not None:
        flags, masked = call.scratch(mask.numel(), score_bytes)
        memory.free(*scores, flags)
        scores = [masked]
    if not needs_weights:
        memory.free(*scores)
    return memory.scratch(inputs.nbytes), [by_head, *(scores if needs_weights else ())]


RULES: dict[str, Rule] = {
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
