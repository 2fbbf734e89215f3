"""The scratch memory of sorting, and of the kernels that sort their indices to sum gradients."""

import torch

from hpo_batch.device.cuda_kernels.call import FLOAT_BYTES, INDEX_BYTES, KernelCall, Rule

_MOST_UNSORTED_INDICES = 3072  # an embedding's backward has a simpler kernel for so few
_ROWS_IN_A_PARTIAL_SUM = 10
_LONGEST_SORTED_IN_PLACE = 4096
_SHORTEST_SORTED_ALONE = 1_000_000
_FEWEST_SORTED_AS_SEGMENTS = 128
_BAG_MAXIMUM = 2  # the `mode` of an EmbeddingBag that needs no sort


def _embedding_backward(call: KernelCall) -> None:
    gradient, indices, _, _, is_scaled = call.args
    call.contiguous(indices, gradient)
    _sum_rows(call, indices.numel() if is_scaled or indices.numel() > _MOST_UNSORTED_INDICES else 0)


def _embedding_bag_backward(call: KernelCall) -> None:
    call.contiguous(call.args[0])
    if call.args[8] != _BAG_MAXIMUM:
        _sum_rows(call, call.args[1].numel())


def _sum_rows(call: KernelCall, count: int) -> None:
    """Sum the gradients of each row of a table, a few at a time."""
    rows, width = call.results[0].shape
    call.memory.free(*_sort_indices(call, count))
    call.allocate_results()
    _, positions = call.scratch(count * INDEX_BYTES, count * INDEX_BYTES)
    call.memory.free(positions)
    distinct = min(count, rows)
    sums = count // _ROWS_IN_A_PARTIAL_SUM + distinct
    sum_bytes = max(call.results[0].itemsize, FLOAT_BYTES)
    call.scratch(distinct * INDEX_BYTES, distinct * INDEX_BYTES, sums * INDEX_BYTES, sums * width * sum_bytes)


def _sort_indices(call: KernelCall, count: int) -> list[int]:
    """Allocate sorted indices and their positions. Returns the rest, which only the sort itself needs."""
    call.scratch(count * INDEX_BYTES, count * INDEX_BYTES)
    return call.scratch(count * INDEX_BYTES, 2 * count * INDEX_BYTES)


def _index_put(call: KernelCall) -> None:
    if not call.argument(3):  # it does not accumulate
        return
    if call.op is torch.ops.aten.index_put.default:
        call.overwrite_in_backward()
    call.allocate_results()
    indices = [index for index in call.args[1] if index is not None]
    if not any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        count = torch.broadcast_shapes(*(index.shape for index in indices)).numel()
        call.contiguous(call.args[2])
        call.scratch(count * INDEX_BYTES)
        _sort_indices(call, count)


def _scatter(call: KernelCall) -> None:
    if isinstance(call.args[3], torch.Tensor):  # the backward of a gather, a sort or a maximum, into zeros
        call.overwrite_in_backward()


def _sort(call: KernelCall) -> None:
    call.allocate_results()
    _sort_slices(call, call.args[0], call.argument(1, -1))


def _topk(call: KernelCall) -> None:
    values, indices = call.results
    dim, is_sorted = call.argument(2, -1), call.argument(4, True)
    call.allocate_results()
    call.memory.free(*call.contiguous(call.args[0]))
    if is_sorted and values.ndim:
        is_long = values.shape[dim] > _LONGEST_SORTED_IN_PLACE
        call.scratch(*(tensor.nbytes if is_long else 0 for tensor in (indices, values)))
        _sort_slices(call, values, dim)


def _sort_slices(call: KernelCall, tensor: torch.Tensor, dim: int) -> None:
    """A radix sort keeps a second copy of its keys and their indices."""
    if not tensor.ndim:
        return
    length, key_bytes = tensor.shape[dim], tensor.itemsize
    count = tensor.numel() if length > _LONGEST_SORTED_IN_PLACE else 0
    if tensor.stride(dim) != 1:
        call.scratch(count * key_bytes, count * key_bytes, count * INDEX_BYTES)
    if length >= _SHORTEST_SORTED_ALONE:
        count = length
    # A few slices are sorted as one, by value and then by slice.
    joined = count if length < count < length * _FEWEST_SORTED_AS_SEGMENTS else 0
    call.scratch(
        count * INDEX_BYTES, joined * INDEX_BYTES, joined * key_bytes, count * (key_bytes + INDEX_BYTES)
    )


RULES: dict[str, Rule] = {
    "embedding_dense_backward": _embedding_backward,
    "_embedding_bag_backward": _embedding_bag_backward,
    **dict.fromkeys(["index_put", "index_put_", "_index_put_impl_"], _index_put),
    **dict.fromkeys(["scatter", "scatter_add", "index_add"], _scatter),
    "sort": _sort,
    "topk": _topk,
}
