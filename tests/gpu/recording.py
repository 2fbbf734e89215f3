"""Record what a real GPU does, for tests/device/test_recordings.py to replay where there is none."""

import gzip
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pynvml
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import UsageError
from hpo_batch.memory.allocator import Allocator, OverCap
from hpo_batch.memory.gpus import find_gpu
from tests import null_gpu
from tests.gpu.truth import capped, free_bytes, train

FOLDER = Path(__file__).parents[1] / "recordings"


def save(recording, folder):
    name = re.sub(r"\W+", "-", f"{recording['gpu']['name']} torch {recording['gpu']['torch']}").lower()
    path = Path(folder, f"{name}.json.gz")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(recording, separators=(",", ":")).encode(), mtime=0))
    return path


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def gpu_replies():
    """What torch and NVML say of one GPU. NVML's part is None where it does not know the GPU."""
    properties = torch.cuda.get_device_properties()
    replies = {
        "name": properties.name,
        "uuid": str(properties.uuid),
        "total_bytes": properties.total_memory,
        "free_bytes": torch.cuda.mem_get_info()[0],
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "driver": None,
        "nvml": None,
    }
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        replies["driver"] = pynvml.nvmlSystemGetDriverVersion()
        for uuid in (f"GPU-{properties.uuid}", f"MIG-{properties.uuid}"):
            with suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
                replies["nvml"] = {"uuid": uuid, "total_bytes": memory.total, "free_bytes": memory.free}
        pynvml.nvmlShutdown()
    return replies


def allocator_trace(work, size, cap_bytes):
    """Every request and free of three steps under a cap, with what the real allocator made of them."""
    with capped(cap_bytes):
        assert not torch.cuda.memory_reserved(), "a replay starts from an empty allocator"
        retries = torch.cuda.memory_stats().get("num_alloc_retries", 0)
        torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)
        try:
            with suppress(torch.OutOfMemoryError):
                train(work, size, 3)
            entries = torch.cuda.memory._snapshot()["device_traces"][0]
        finally:
            torch.cuda.memory._record_memory_history(None)
        events, refused = events_of(entries)
        return {
            "cap_bytes": cap_bytes,
            "events": events,
            "refused": refused,
            "retries": torch.cuda.memory_stats()["num_alloc_retries"] - retries,
            "peak_bytes": torch.cuda.max_memory_reserved(),
        }


def events_of(entries):
    """Torch's history as events, and the numbers of the requests that it refused. cuDNN goes on after one."""
    events, refused, numbers, count = [], [], {}, 0
    for entry in entries:
        if entry["action"] in ("alloc", "oom"):
            events.append(entry["size"])
            if entry["action"] == "oom":
                refused.append(count)
            else:
                numbers[entry["addr"]] = count
            count += 1
        elif entry["action"] == "free_completed" and entry["addr"] in numbers:
            events.append(~numbers.pop(entry["addr"]))
    return events, refused


def is_modelled(trace):
    """Whether the allocator model reaches the same peak and refuses the same requests.

    Of two free blocks of one size, torch takes the one at the lower address. Addresses are the driver's
    choice, and an H100 gave them mostly falling and sometimes rising. So either order may be the right one.
    """
    return (trace["peak_bytes"], trace["refused"]) in (replayed(trace, 1), replayed(trace, -1))


def replayed(trace, direction):
    """The peak and the refused requests, if the addresses of new segments rise (1) or fall (-1)."""
    allocator, blocks, refused, number = Allocator(trace["cap_bytes"]), {}, [], 0
    for event in trace["events"]:
        allocator.next_address = (len(trace["events"]) + direction * number) * trace["cap_bytes"]
        try:
            allocator.run([event], blocks, number)
        except OverCap:
            refused.append(number)
        number += event >= 0
    return allocator.peak_reserved, refused


def estimated_bytes(work, size, budget_bytes, gpu_name):
    """What `hb.estimate` says of one size, for this model of GPU if it is in the catalogue."""
    try:
        known = find_gpu(gpu_name.removeprefix("Null ")).name
    except UsageError:
        known = None
    return hb.estimate(work, known, budget_bytes, up_to=size).bytes_at(size)


def costs_and_failures():
    """Measured in a process of their own, which needs a new context and ends by ruining it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {
            "costs": pool.submit(_costs, free_bytes()).result(),
            "failures": pool.submit(_provoke).result(),
        }


def rebuilt(failure):
    error = getattr(torch, failure["type"], RuntimeError)(failure["message"])
    if failure["code"] is not None:
        error.error_code = failure["code"]
    return error


def _costs(free_before):
    """What the allocator does not count, or what only cuDNN knows."""
    started = time.perf_counter()
    torch.cuda.synchronize()
    costs = {"context_seconds": time.perf_counter() - started}
    layers = {
        "convolution": (nn.Conv2d(64, 64, 3, padding=1), torch.ones(32, 64, 56, 56)),
        "lstm": (nn.LSTM(256, 256, 2), torch.ones(128, 32, 256)),
        "linear": (nn.Linear(256, 256), torch.ones(32, 256)),  # so that cuBLAS is in the context too
    }
    for name, (layer, inputs) in layers.items():
        costs[f"{name}_scratch_bytes"] = scratch_bytes(layer.cuda(), inputs.cuda())
    costs["context_bytes"] = free_before - free_bytes() - torch.cuda.memory_reserved()
    if not null_gpu.active():  # it has no NCCL
        costs["nccl_bytes"] = _nccl_bytes()
    return costs


def scratch_bytes(layer, inputs):
    """What a forward pass takes and gives back. An earlier step has chosen the kernels."""
    outputs = layer(inputs)
    (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()
    del outputs
    torch.cuda.reset_peak_memory_stats()
    outputs = layer(inputs)  # noqa: F841  it is kept, and so is no scratch
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _nccl_bytes():
    """What a group of one takes, with its first collective."""
    gradient = torch.ones(2**20, device="cuda")
    before = free_bytes()
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.all_reduce(gradient)
    taken = before - free_bytes()
    torch.distributed.destroy_process_group()
    return taken


def _provoke():
    def over_the_cap():
        with capped(2**30):
            torch.empty(2**31, dtype=torch.uint8, device="cuda")

    def over_the_gpu():
        torch.empty(2**46, dtype=torch.uint8, device="cuda")

    def device_side_assert():
        if null_gpu.active():  # its kernels check nothing
            null_gpu.stage_device_assert()
        torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].cpu()

    failures = []
    for cause, kind in (
        (over_the_cap, "OUT_OF_MEMORY"),
        (over_the_gpu, "OUT_OF_MEMORY"),
        (device_side_assert, "STICKY"),
    ):
        try:
            cause()
        except RuntimeError as error:
            raised = {
                "type": type(error).__name__,
                "message": str(error),
                "code": getattr(error, "error_code", None),
            }
            failures.append({"cause": cause.__name__, "kind": kind} | raised)
    return failures
