"""An independent measure of real training. It shares no code with the probe.

It runs a plain loop under the public profiler, and reads the allocator's running total from the exported
trace. The model is built under the profiler, so nothing has to be counted by hand.
"""

import copy
import json
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes to standard error


def peak_of(run):
    """The most bytes of CPU tensors that `run()` holds at once, beyond those that were there before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = [e for e in json.loads(path.read_text())["traceEvents"] if e.get("name") == "[memory]"]
    live, total, peak = {}, 0, 0
    for event in sorted(events, key=lambda event: event["ts"]):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        if size > 0:
            live[address] = size
        total += size if size > 0 else -live.pop(address, 0)
        peak = max(peak, total)
    return peak


def batches_of(work, batch_size, steps):
    """Fresh batches from a data function, or one shuffled epoch (at most `steps` batches) of a data set."""
    if not hasattr(work.data, "__len__") and not isinstance(work.data, torch.utils.data.Dataset):
        return (work.data(batch_size) for _ in range(steps))
    dataset = work.data.dataset if isinstance(work.data, DataLoader) else work.data
    collate = work.data.collate_fn if isinstance(work.data, DataLoader) else None
    shuffle = not isinstance(dataset, torch.utils.data.IterableDataset)
    loader = DataLoader(dataset, batch_size, shuffle=shuffle, collate_fn=collate)
    return (batch for _, batch in zip(range(steps), _epochs(loader), strict=False))


def _epochs(loader):
    while True:
        yield from loader


def keep_output(model):
    """What `output = model(x)` does in a loop, for a loss function that hides that line."""
    variables = {}
    torch.nn.Module.register_forward_hook(model, lambda _, __, output: variables.update(output=output))


def train(work, batch_size, steps=4, plan=None):
    """Train a fresh copy of the workload's model as a user would, and return it."""
    model = copy.deepcopy(work.model) if isinstance(work.model, torch.nn.Module) else work.model()
    model.train()
    try:
        optimizer = work.optimizer(model.parameters())
    except (AttributeError, TypeError):
        optimizer = work.optimizer(model)
    if work.loss and work.keeps_outputs and not plan:
        keep_output(model)
    for batch in batches_of(work, batch_size, steps):
        autocast = torch.autocast("cpu", dtype=work.autocast) if work.autocast else nullcontext()
        if work.step:
            with autocast:
                work.step(model, batch, optimizer)
            continue
        if plan:
            optimizer.zero_grad()
            loss = plan.backward(model, batch)
        else:
            with autocast:
                loss = work.loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
    return model


def training_peak(work, batch_size, steps=4, plan=None):
    """The peak bytes of real training at a batch size. The workload's optimizer must be a function."""
    return peak_of(lambda: train(work, batch_size, steps, plan))


def gradient_error(work, plan, batch):
    """The distance between the two gradients, over the length of the whole batch's."""
    whole, chunked = copy.deepcopy(work.model), copy.deepcopy(work.model)
    work.loss(whole, batch).backward()
    plan.backward(chunked, batch)
    expected, got = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (whole, chunked))
    return float((got - expected).norm() / expected.norm())
