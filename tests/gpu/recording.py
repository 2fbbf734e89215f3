"""Record what a real card does, for tests/device/test_recordings.py to replay where there is none."""

import gzip
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pynvml
import torch

from hpo_batch.memory.allocator import Allocator, OverCap
from tests.gpu.truth import capped, train_on_card

FOLDER = Path(__file__).parents[1] / "recordings"


def save(recording, folder):
    name = re.sub(r"\W+", "-", f"{recording['card']['name']} torch {recording['card']['torch']}").lower()
    path = Path(folder, f"{name}.json.gz")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(recording, separators=(",", ":")).encode(), mtime=0))
    return path


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def card_replies(device):
    """What torch and NVML say of one card. NVML's part is None where it does not know the card."""
    properties = torch.cuda.get_device_properties(device)
    replies = {
        "name": properties.name,
        "uuid": str(properties.uuid),
        "total_bytes": properties.total_memory,
        "free_bytes": torch.cuda.mem_get_info(device)[0],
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


def allocator_trace(work, size, cap_bytes, device):
    """Every request and free of three steps under a cap, with what the real allocator made of them."""
    with capped(device, cap_bytes):
        assert not torch.cuda.memory_reserved(device), "a replay starts from an empty allocator"
        retries = torch.cuda.memory_stats(device).get("num_alloc_retries", 0)
        torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)
        try:
            with suppress(torch.OutOfMemoryError):
                train_on_card(work, size, 3, device)
            entries = torch.cuda.memory._snapshot()["device_traces"][torch.device(device).index]
        finally:
            torch.cuda.memory._record_memory_history(None)
        events, refused = events_of(entries)
        return {
            "cap_bytes": cap_bytes,
            "events": events,
            "refused": refused,
            "retries": torch.cuda.memory_stats(device)["num_alloc_retries"] - retries,
            "peak_bytes": torch.cuda.max_memory_reserved(device),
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
    """Whether the allocator model reaches the same peak and refuses the same requests."""
    allocator, blocks = Allocator(trace["cap_bytes"]), []
    for event in trace["events"]:
        if event >= 0:
            blocks.append(None)
            with suppress(OverCap):
                blocks[-1] = allocator.allocate(event)
        elif blocks[~event]:
            allocator.release(blocks[~event])
    refused = [number for number, block in enumerate(blocks) if block is None]
    return (allocator.peak_reserved, refused) == (trace["peak_bytes"], trace["refused"])


def real_failures(device):
    """Provoked in a process of their own, since the last one costs its context."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_provoke, device).result()


def rebuilt(failure):
    error = getattr(torch, failure["type"], RuntimeError)(failure["message"])
    if failure["code"] is not None:
        error.error_code = failure["code"]
    return error


def _provoke(device):
    def over_the_cap():
        with capped(device, 2**30):
            torch.empty(2**31, dtype=torch.uint8, device=device)

    def over_the_card():
        torch.empty(2**46, dtype=torch.uint8, device=device)

    def device_side_assert():
        torch.ones(2, device=device)[torch.tensor([5], device=device)].cpu()

    failures = []
    for cause, kind in (
        (over_the_cap, "OUT_OF_MEMORY"),
        (over_the_card, "OUT_OF_MEMORY"),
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
