"""What really trains within a budget on the first GPU, in this process. It shares no code with the probe."""

import copy
import gc
from contextlib import contextmanager

import torch

STEPS_IN_AN_EPOCH = 25
LAST_SHARES = (1 / 3, 0.6, 0.9)  # of the batch size, in the last batch of an epoch
SIGNS_OF_NO_MEMORY = ("out of memory", "ALLOC", "unable to find an engine")


def clear_gpu():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # one of them can keep a whole large segment
    torch.cuda.empty_cache()


def free_bytes():
    """With this process's context made and its cache empty, so that two readings compare."""
    torch.cuda.synchronize()
    clear_gpu()
    return torch.cuda.mem_get_info()[0]


@contextmanager
def capped(budget_bytes):
    """From an empty cache, let the allocator reserve no more than the budget. None is the whole GPU."""
    clear_gpu()
    capacity_bytes = torch.cuda.get_device_properties().total_memory
    cap_bytes = torch.cuda.memory_reserved() + (budget_bytes or capacity_bytes)
    torch.cuda.set_per_process_memory_fraction(min((cap_bytes + 0.5) / capacity_bytes, 1.0))
    torch.cuda.reset_peak_memory_stats()
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        clear_gpu()


def train(work, size, steps, eval_size=None, last_share=None):
    """Train a copy of the model. With `eval_size`, validate first and after each epoch.

    With that or `last_share`, each epoch ends on a short batch.
    """
    model = copy.deepcopy(work.model) if isinstance(work.model, torch.nn.Module) else work.model()
    optimizer = work.optimizer(model.cuda().parameters())
    epochs = [min(steps - done, STEPS_IN_AN_EPOCH) for done in range(0, steps, STEPS_IN_AN_EPOCH)]
    if eval_size:
        _validate(work, model, eval_size)
        last_share = last_share or LAST_SHARES[0]
    if last_share and len(epochs) == 1:
        epochs *= 2  # training must also fit in what a short batch and validation leave of its cache
    for length in epochs:
        _train_epoch(work, model, optimizer, _batches(work, size, length, last_share))
        if eval_size:
            _validate(work, model, eval_size)
    torch.cuda.synchronize()


def _train_epoch(work, model, optimizer, batches):
    model.train()
    latest = {}  # as `output = model(x)` holds it, until the next forward pass has ended
    hook = model.register_forward_hook(lambda model, inputs, output: latest.update(output=output))
    if not work.keeps_outputs:
        hook.remove()
    for batch in batches:
        with _autocast(work):
            loss = work.loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    hook.remove()


def _validate(work, model, size):
    model.eval()
    for batch in _batches(work, size, 2, LAST_SHARES[0]):
        with torch.no_grad(), _autocast(work):
            work.evaluate(model, batch)


def _batches(work, size, count, last_share):
    on_host = [work.data(size)] * count
    if last_share:
        on_host.append(work.data(max(int(size * last_share), min(size, 2))))  # BatchNorm needs two samples
    for batch in on_host:
        yield batch.cuda() if torch.is_tensor(batch) else [part.cuda() for part in batch]


def _autocast(work):
    return torch.autocast("cuda", work.autocast, enabled=work.autocast is not None)


def peak_within(work, size, budget_bytes, steps=3, eval_size=None, last_share=None):
    """The peak reserved bytes of real training, or None if it does not stay within the budget."""
    with capped(budget_bytes):
        before = torch.cuda.memory_reserved()
        try:
            train(work, size, steps, eval_size, last_share)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in SIGNS_OF_NO_MEMORY):
                raise
            return None
        return torch.cuda.max_memory_reserved() - before


def true_limit(work, start, budget_bytes, eval_size=None):
    """Bisect upwards from a size that trains, to within 1%.

    A size counts if any data set's epochs run, whether validation or training comes first.
    """

    def trains(size):
        runs = [(None, LAST_SHARES[0]), *((eval_size, share) for share in LAST_SHARES)]
        return all(peak_within(work, size, budget_bytes, 3, *run) for run in runs)

    low, high = start, start + start // 8 + 1
    while trains(high):
        low, high = high, high + 2 * (high - low)
    while high - low > max(low // 100, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if trains(middle) else (low, middle)
    return low
