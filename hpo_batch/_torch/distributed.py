"""Every private API of `torch.distributed` that we use. `tests/parallel/` notices when one changes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from hpo_batch.errors import tolerating
from hpo_batch.patching import patched, patched_in_this_thread

_BACKEND = "hpo_batch"
_GROUP_TABLES = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag")
# Groups are named by a count, and ours must not take the name of one that is live in this process.
_FIRST_GROUP_NUMBER = 1_000_000


class _CopiesOfThisRank(dist.ProcessGroup):
    """A process group whose other ranks hold what this one holds. It allocates nothing and sends nothing."""

    def __init__(self, _store: object, rank: int, size: int, _timeout: object) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]

    def getBackendName(self) -> str:
        return _BACKEND

    @property
    def group_name(self) -> Any:
        return c10d._world.pg_names[self]

    def barrier(self, *_: Any, **__: Any) -> Any:
        return _finished([])

    def broadcast(self, tensors: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return _finished(tensors)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        if opts is None or opts.reduceOp == dist.ReduceOp.SUM:
            for tensor in tensors:
                if tensor.dtype is not torch.bool:
                    tensor.detach().mul_(self.size())
        return _finished(tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        for copies, tensor in zip(outputs, inputs, strict=False):
            for copy in copies:
                copy.detach().copy_(tensor.detach().view_as(copy))
        return _finished(inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.allgather([output.view(self.size(), -1).unbind()], [tensor])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self.allgather([output.view(self.size(), -1).unbind() for output in outputs], inputs)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        for output, parts in zip(outputs, inputs, strict=True):
            output.detach().copy_(parts[self.rank()].detach().view_as(output))
        return self.allreduce(outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self.reduce_scatter(outputs, [tensor.view(self.size(), -1) for tensor in inputs], opts)

    def all_to_all_single(self, output: Tensor, tensor: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if output.shape == tensor.shape:
            output.detach().copy_(tensor.detach())
        return _finished([output])

    allreduce_coalesced = reduce = allreduce  # type: ignore[assignment]
    gather = allgather  # type: ignore[assignment]
    # The names of these methods in older versions of torch.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced
    alltoall_base: Any = all_to_all_single


class _CopiesOverGloo(_CopiesOfThisRank):
    """Unlike NCCL, gloo gathers into a buffer of its own on the GPU, and reduces a copy of the input.

    One of its threads frees them, at worst after the next collective has begun.
    """

    buffers: Sequence[Tensor] = ()

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        self._allocate(outputs)
        return super().allgather(outputs, inputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        self._allocate(inputs)
        return super().reduce_scatter(outputs, inputs, opts)

    def _allocate(self, wholes: Sequence[Sequence[Tensor]]) -> None:
        _CopiesOverGloo.buffers = [
            parts[0].new_empty(sum(map(Tensor.numel, parts))) for parts in wholes if parts[0].is_cuda
        ]


def is_gloo_on_gpus() -> bool:
    is_live = dist.is_available() and dist.is_initialized()
    return is_live and "cuda:gloo" in dist.get_backend_config() and torch.cuda.is_available()


def _finished(tensors: Sequence[Tensor]) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)


@contextmanager
def as_first_rank(world_size: int, *, over_gloo: bool = False) -> Iterator[None]:
    """Make this process rank 0 of so many copies of itself. A group that is live here is set aside."""
    group = _CopiesOverGloo if over_gloo else _CopiesOfThisRank
    dist.Backend.register_backend(_BACKEND, group, devices=["cpu", "cuda"])
    with ExitStack() as stack:
        stack.callback(c10d._update_default_pg, dist.group.WORLD)
        c10d._update_default_pg(None)
        for name in _GROUP_TABLES:
            stack.enter_context(patched(c10d, name, {}))
        stack.enter_context(patched(c10d, "_group_count", _FIRST_GROUP_NUMBER))
        stack.enter_context(patched(c10d, "_is_barrier_after_init", lambda: 0))
        stack.enter_context(patched(_CopiesOverGloo, "buffers", ()))
        stack.enter_context(patched(sys, "excepthook", sys.excepthook))
        dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=0, world_size=world_size)
        try:
            yield
        finally:
            for name in c10d._world.pg_names.values():
                c10d._unregister_process_group(name)


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # by name, since its module takes long to import


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a `DTensor`, with no operation that a dispatch mode would see. Else the tensor."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_offloaded(tensor: Any) -> bool:
    """Whether it is a shard that FSDP keeps on the host, for a mesh of GPUs."""
    return is_sharded(tensor) and tensor._local_tensor.device.type != tensor.device_mesh.device_type


def watching_resizes(after: Callable[[torch.UntypedStorage], None]) -> AbstractContextManager[None]:
    """FSDP frees and refills its gathered weights by resizing storages, which no dispatch mode sees."""
    resize = torch.UntypedStorage.resize_

    def resize_and_tell(storage: torch.UntypedStorage, size_bytes: int) -> torch.UntypedStorage:
        resize(storage, size_bytes)
        after(storage)
        return storage

    return patched_in_this_thread(torch.UntypedStorage, "resize_", resize_and_tell)


def is_zero_redundancy(optimizer: object) -> bool:
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def take_largest_partition(optimizer: Any) -> None:
    """Make a `ZeroRedundancyOptimizer` keep the state of the rank that has the most."""
    sizes = [
        sum(p.numel() for group in groups for p in group["params"] if p.requires_grad)
        for groups in optimizer._partition_parameters()
    ]
    optimizer.rank = optimizer.global_rank = sizes.index(max(sizes))
    optimizer._init_local_optimizer()


def bucket_indices(parameters: list[Any], cap_mb: float | None) -> list[list[int]]:
    """How DDP groups these parameters' gradients. By default the first bucket is a small one."""
    limits = [dist._DEFAULT_FIRST_BUCKET_BYTES, 25 * 2**20] if cap_mb is None else [int(cap_mb * 2**20)]
    return dist._compute_bucket_assignment_by_size(parameters, limits)[0]


def timeout_of(group: Any) -> timedelta:
    return min(group._get_backend(device).options._timeout for device in group._device_types)  # type: ignore[no-any-return]


def collective_counts(*, but: Any) -> dict[str, int]:
    """How many collectives this rank has started in each of its groups, by a name that their ranks share."""
    counts = {}
    for group, name in c10d._world.pg_names.items():
        if group is not but and (ranks := dist.get_process_group_ranks(group)):
            for device in group._device_types:
                backend: Any = group._get_backend(device)
                with tolerating(RuntimeError, doing="counting collectives"):  # nccl-lazy keeps no count
                    counts[f"{name} {ranks} {device}"] = backend._get_sequence_number_for_group()
    return counts
