"""Small workloads, and a rank's training as a user writes it, which shares no code with the probe."""

import gc
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import hpo_batch as hb
from tests import oracle  # noqa: F401  (it keeps the profiler quiet)


def mlp(width=255):
    hidden = (part for _ in range(4) for part in (nn.Linear(width, width), nn.GELU()))
    return nn.Sequential(nn.Linear(64, width), *hidden, nn.Linear(width, 10))


def shallow(width=256):
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10))


def convnet(width=32):
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    blocks = (*block(3, width), *block(width, 4 * width), *block(4 * width, 6 * width))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(24 * width, 10))


def transformer(width=64):
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Embedding(3001, width), *layers, nn.Flatten(), nn.Linear(16 * width, 10))


# Each with its inputs, and the layers that FSDP shards one by one.
MODELS = {
    "mlp": (mlp, lambda size: torch.randn(size, 64), nn.Linear),
    "convnet": (convnet, lambda size: torch.randn(size, 3, 16, 16), nn.Conv2d),
    "transformer": (transformer, lambda size: torch.randint(3001, (size, 16)), nn.TransformerEncoderLayer),
}
# The options of torch's wrapper. ZeRO is an optimizer under DDP.
STRATEGIES = {
    "ddp": {},
    "ddp-views": {"gradient_as_bucket_view": True},
    "ddp-unused": {"find_unused_parameters": True},
    "zero": {},
    "fsdp": {},
    "fsdp-kept": {"reshard_after_forward": False},
    "fsdp-bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
}
PAIRS = [("mlp", "ddp-views"), ("convnet", "zero"), ("transformer", "fsdp")]


def wider(name, times):
    build = MODELS[name][0]
    return partial(build, times * build.__defaults__[0])


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def optimizer_of(strategy):
    if strategy == "zero":
        return partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    return torch.optim.AdamW


def batch_of(name, size):
    return MODELS[name][1](size), torch.randint(10, (size,))


def workload(name="mlp", strategy="ddp", world_size=2, **changes):
    build, _, layer = MODELS[name]
    options = STRATEGIES[strategy]
    is_sharded = strategy.startswith("fsdp")
    parallel = hb.FSDP(world_size, wrap=layer, **options) if is_sharded else hb.DDP(world_size, **options)
    parts = {"model": build, "data": partial(batch_of, name), "loss": classify, "parallel": parallel}
    return hb.Workload(**parts | {"optimizer": optimizer_of(strategy)} | changes)


def wrapped(model, strategy, layer, device="cpu"):
    options = STRATEGIES[strategy]
    if not strategy.startswith("fsdp"):
        return DistributedDataParallel(model.to(device), **options)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)  # torch 2.8 would start NCCL beside gloo
    for module in model.modules():
        if isinstance(module, layer):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def train(name, strategy, sizes, device="cpu", plan=None, build=None):
    model = wrapped((build or MODELS[name][0])(), strategy, MODELS[name][2], device)
    optimizer = optimizer_of(strategy)(model.parameters())
    for size in sizes:
        inputs, labels = (part.to(device) for part in batch_of(name, size))
        if plan:
            optimizer.zero_grad()
            plan.backward(model, (inputs, labels))
        else:
            output = model(inputs)
            loss = F.cross_entropy(output.float(), labels)
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()


def peak_of_rank(rank, name, strategy, size, plan=None):
    return peak_on_rank(partial(train, name, strategy, [size] * 4, plan=plan), runs=10)


def peak_on_rank(training, runs=1):
    """The most bytes of tensors in this rank's training, without gloo's own copies within a collective.

    The profiler misses a free on one of gloo's threads, and then reads high. Such a run is repeated.
    """
    for _ in range(runs):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            training()
            gc.collect()
        peak_bytes, missed_bytes = _replay(profiler)
        is_clean = torch.tensor(int(missed_bytes < peak_bytes / 200))
        dist.all_reduce(is_clean, dist.ReduceOp.MIN)
        if is_clean:
            break
    return peak_bytes


def _replay(profiler):
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text())["traceEvents"]
    collectives = [(e["ts"], e["ts"] + e["dur"]) for e in events if e.get("name", "").startswith("c10d::")]
    live, total, peak = {}, 0, 0
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda event: event["ts"]):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        if size < 0:
            total -= live.pop(address, 0)
        elif not any(start <= event["ts"] <= end for start, end in collectives):
            live[address] = size
            total += size
        peak = max(peak, total)
    return peak, total
