"""The scratch memory of fused attention's backward. Its tensors are (batch, head, position, feature)."""

from torch import Tensor

from hpo_batch.device.cuda_kernels.call import FLOAT_BYTES, KernelCall, Rule, padded, parts
from hpo_batch.memory.gpus import AMPERE, has_large_shared_memory

_FLASH_BLOCK = 128
_TILE_LOCK_BYTES = 16
_MOST_SPILLING_BLOCKS = 200  # keys are split among blocks of threads until there are this many


def _flash(call: KernelCall) -> None:
    gradient, query, key, value, output = call.args[:5]
    batch, heads, length, features = query.shape
    _copy_by_position(call, gradient, output)
    call.allocate_results()
    row_bytes = batch * heads * padded(length, _FLASH_BLOCK) * FLOAT_BYTES
    call.scratch(row_bytes, row_bytes * (padded(features, 32) if features <= 192 else 256))
    _ungroup(call, heads, key, value)


def _efficient(call: KernelCall) -> None:
    gradient, query, key, value = call.args[:4]
    batch, heads, length, _ = query.shape
    _copy_by_position(call, gradient)
    call.allocate_results()
    _ungroup(call, heads, key, value)
    row_bytes = batch * heads * length * FLOAT_BYTES
    if query.itemsize < FLOAT_BYTES:
        call.scratch(row_bytes)
    else:  # the kernel does not sum the output times its gradient itself
        product, sums, _ = call.scratch(gradient.nbytes, row_bytes, row_bytes)
        call.memory.free(product, sums)
    call.scratch(batch * heads * _accumulator_bytes(call.gpu.capability, query, value))


def _accumulator_bytes(capability: tuple[int, int], query: Tensor, value: Tensor) -> int:
    """One head's gradients, in tiles of float32. Those of keys and values stay in registers if they fit."""
    (batch, heads, length, features), (keys, value_features) = query.shape, value.shape[2:]
    widest, is_half = max(features, value_features), query.itemsize < FLOAT_BYTES
    has_large_memory = has_large_shared_memory(capability)
    spills = is_half and widest > (96 if capability >= AMPERE and not has_large_memory else 128)
    rows = 128 if (has_large_memory and widest > 64) or (is_half and widest > (128 if spills else 64)) else 64
    columns = 128 if has_large_memory and is_half and 64 < widest <= 128 else 64
    tile_bytes = rows * columns * FLOAT_BYTES + _TILE_LOCK_BYTES
    splits = (
        max(min(parts(keys, columns), _MOST_SPILLING_BLOCKS // max(batch * heads, 1)), 1) if spills else 0
    )
    spilled = splits * columns * (padded(features, rows) + padded(value_features, rows))
    return parts(length, rows) * parts(features, columns) * tile_bytes + spilled * FLOAT_BYTES


def _cudnn(call: KernelCall) -> None:
    """The query's gradient in float32, and a sum for each row."""
    query = call.args[1]
    call.allocate_results()
    call.scratch((query.numel() + query.shape[:-1].numel()) * FLOAT_BYTES)


def _copy_by_position(call: KernelCall, *tensors: Tensor) -> None:
    """The kernels want the heads of a position side by side."""
    for tensor in tensors:
        _, heads, length, features = tensor.shape
        wanted = (length * heads * features, features, heads * features, 1)
        if any(size > 1 and a != b for size, a, b in zip(tensor.shape, tensor.stride(), wanted, strict=True)):
            call.scratch(tensor.nbytes)


def _ungroup(call: KernelCall, heads: int, key: Tensor, value: Tensor) -> None:
    """With grouped queries, each head first gets its own gradients of the keys and values."""
    if key.shape[1] != heads:
        call.scratch(*(tensor.nbytes // tensor.shape[1] * heads for tensor in (key, value)))


RULES: dict[str, Rule] = {
    "_scaled_dot_product_flash_attention_backward": _flash,
    "_scaled_dot_product_efficient_attention_backward": _efficient,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn,
}
