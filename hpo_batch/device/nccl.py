"""What NCCL takes on a GPU, outside torch's allocator."""

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from hpo_batch.device.base import Device
from hpo_batch.memory.gpus import NCCL_BYTES
from hpo_batch.units import MIB

# NCCL sets up an algorithm when it is first used, and chooses one by the size of the message.
_MESSAGE_BYTES = (4096, 32 * MIB)

_measured: WeakKeyDictionary[object, int] = WeakKeyDictionary()


def is_live() -> bool:
    return "cuda:nccl" in dist.get_backend_config()


def start(device: Device) -> int:
    """Run training's collectives, so that NCCL takes its memory now. Returns how much. All ranks call it."""
    world = dist.group.WORLD
    if world not in _measured:
        torch.cuda.synchronize(device.name)  # which makes the context
        own_before, rest_before = device.outside_bytes(), device.free_bytes() + device.resident_bytes()
        for size_bytes in _MESSAGE_BYTES:
            _run_collectives(device, size_bytes)
        torch.cuda.synchronize(device.name)
        device.release_cache()
        if own_before is not None and (own_after := device.outside_bytes()) is not None:
            taken_bytes = own_after - own_before
        else:  # the whole GPU's change includes the neighbours', so it is believed only as far as is likely
            taken_bytes = min(rest_before - device.free_bytes() - device.resident_bytes(), NCCL_BYTES)
        _measured[world] = max(taken_bytes, 0)
    return _measured[world]


def _run_collectives(device: Device, size_bytes: int) -> None:
    count = dist.get_world_size()
    shard = torch.zeros(max(size_bytes // 4 // count, 1), dtype=torch.float32, device=device.name)
    whole = shard.repeat(count)
    dist.broadcast(whole, 0)
    dist.all_reduce(whole)
    dist.all_gather(list(whole.chunk(count)), shard)
    dist.reduce_scatter(shard, list(whole.chunk(count)))
