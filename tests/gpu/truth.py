"""What really trains within a budget, in the calling process. It shares no code with the probe."""

import copy
import gc
from contextlib import contextmanager, nullcontext

import torch

from tests.oracle import training_peak


def clear_card():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # one of them can keep a whole large segment
    torch.cuda.empty_cache()


@contextmanager
def capped(device, budget_bytes):
    """From an empty cache, let the allocator reserve no more than the budget. None is the whole card."""
    if device == "cpu":
        yield
        return
    clear_card()
    capacity_bytes = torch.cuda.get_device_properties(device).total_memory
    cap_bytes = torch.cuda.memory_reserved(device) + (budget_bytes or capacity_bytes)
    torch.cuda.set_per_process_memory_fraction(min((cap_bytes + 0.5) / capacity_bytes, 1.0), device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
        clear_card()


def train_on_card(work, size, steps, device):
    model = copy.deepcopy(work.model) if isinstance(work.model, torch.nn.Module) else work.model()
    optimizer, on_host = work.optimizer(model.to(device).train().parameters()), work.data(size)
    for _ in range(steps):
        batch = on_host.to(device) if torch.is_tensor(on_host) else [part.to(device) for part in on_host]
        with torch.autocast("cuda", work.autocast) if work.autocast else nullcontext():
            loss = work.loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize(device)


def peak_within(work, size, budget_bytes, device, steps=3):
    """The peak of real training, or None if it does not stay within the budget."""
    if device == "cpu":
        peak_bytes = training_peak(work, size, steps)
        return peak_bytes if peak_bytes <= budget_bytes else None
    with capped(device, budget_bytes):
        before = torch.cuda.memory_reserved(device)
        try:
            train_on_card(work, size, steps, device)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("out of memory", "ALLOC", "unable to find an engine")):
                raise
            return None
        return torch.cuda.max_memory_reserved(device) - before


def true_limit(work, start, budget_bytes, device):
    """Bisect upwards from a size that trains, to within 1%."""
    low, high = start, start + start // 8 + 1
    while peak_within(work, high, budget_bytes, device):
        low, high = high, high + 2 * (high - low)
    while high - low > max(low // 100, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if peak_within(work, middle, budget_bytes, device) else (low, middle)
    return low


def free_on_card(device):
    """With this process's context made and its cache empty, so that two readings compare."""
    torch.cuda.synchronize(device)
    clear_card()
    return torch.cuda.mem_get_info(device)[0]
