"""A study on CUDA whose objective holds more memory than its workload describes."""

import gc
import math
import random
from functools import cache, partial

import optuna
import torch
from torch import nn

import hpo_batch as hb

POINTS, EARLY, MOST_OOMS, TOKENS = 40, 10, 2, 64
# The bytes held besides, from the bytes of the weights, of the described step and of the GPU.
KINDS = {
    "10% of the step": lambda weights, step, gpu: 0.1 * step,
    "35% of the step": lambda weights, step, gpu: 0.35 * step,
    "60% of the step": lambda weights, step, gpu: 0.6 * step,
    "30% of the GPU": lambda weights, step, gpu: 0.3 * gpu,
    "2 copies of the weights": lambda weights, step, gpu: 2 * weights,
}


def build(width, depth):
    with torch.device("meta"):  # values mean nothing here, and to draw them takes seconds
        layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.GELU())]
        model = nn.Sequential(nn.Linear(4, width), *layers, nn.Linear(width, 4))
    return model.to_empty(device="cuda")


def data(size):
    return torch.zeros(size, TOKENS, 4)


def loss(model, batch):
    return model(batch).square().mean()


def train(model, size, kind):
    optimizer = torch.optim.AdamW(model.parameters())
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    width, depth = model[0].out_features, (len(model) - 2) // 2
    step_bytes = 4 * weight_bytes + 4 * size * TOKENS * width * (2 * depth + 2)
    extra_bytes = KINDS[kind](weight_bytes, step_bytes, torch.cuda.get_device_properties().total_memory)
    undescribed = torch.empty(int(extra_bytes), dtype=torch.uint8, device="cuda")
    for _ in range(3):
        value = loss(model, data(size).cuda())
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    del undescribed


def clear_gpu():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def trains(width, depth, size, kind):
    try:
        train(build(width, depth), size, kind)
    except torch.OutOfMemoryError:
        return False
    finally:
        torch._C._cuda_clearCublasWorkspaces()
    return True


@cache
def true_limit(width, depth, wanted, kind):
    low, high = 0, wanted + 1
    size = wanted
    while high - low > max(low // 50, 1):
        torch.cuda.empty_cache()
        low, high = (size, high) if trains(width, depth, size, kind) else (low, size)
        size = (low + high) // 2
    return low


def points(count):
    draw = random.Random(0)
    return [
        {
            "width": draw.randrange(512, 3584, 128),
            "depth": draw.randint(2, 6),
            "wanted": draw.choice([64, 512, 2048]),
        }
        for _ in range(count)
    ]


def objective(trial, kind, prober):
    model = build(trial.suggest_int("width", 512, 3584), trial.suggest_int("depth", 2, 6))
    size = trial.suggest_int("wanted", 1, 2048)
    if prober:
        work = hb.Workload(model, data, loss=loss, optimizer=torch.optim.AdamW)
        size = hb.check(trial, work, size, too_big="shrink", prober=prober).batch_size
    try:
        train(model, size, kind)
    except torch.OutOfMemoryError:
        trial.set_user_attr("oom", True)
        if prober:
            raise
        raise optuna.TrialPruned from None
    return size


def run_study(kind, method, store, count=POINTS):
    """The OOMs, the points that could train and did not, and later trials' shares of their true limits."""
    study, prober = optuna.create_study(), hb.Prober(store=store, isolation="inline")
    run = hb.guard(partial(objective, kind=kind, prober=prober))
    if method == "catch":
        run = partial(objective, kind=kind, prober=None)
    sizes, queue = [], points(count)
    if method == "largest":
        queue.sort(key=lambda point: -math.prod(point.values()))
    for point in queue:
        study.enqueue_trial(point)
        while study.get_trials(states=[optuna.trial.TrialState.WAITING]):
            study.optimize(run, n_trials=1, gc_after_trial=method == "catch")
        sizes.append(study.trials[-1].value or 0)
    clear_gpu()
    limits = [true_limit(*point.values(), kind) for point in queue]
    rows = list(zip(queue, sizes, limits, strict=True))
    lost = sum(limit > 0 and not size for _, size, limit in rows)
    later = rows[count * EARLY // POINTS :] if method != "largest" else rows[MOST_OOMS:]
    shares = [size / limit for point, size, limit in later if size and limit < point["wanted"]]
    return sum("oom" in trial.user_attrs for trial in study.trials), lost, shares
