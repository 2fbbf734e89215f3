"""`Prober.speeds` beside a plain loop, on the CPU. Run it on an idle host.

    python -m benchmarks.speeds

It fails if a speed is more than 15% from the plain loop's.
"""

import statistics
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

import hpo_batch as hb

TOLERANCE = 0.15


def convnet():
    layers = [part for width in (3, 16) for part in (nn.Conv2d(width, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(32 * 64, 10))


MODELS = {
    "MLP": (lambda: nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10)), (64,), 4096),
    "ConvNet": (convnet, (3, 32, 32), 128),
    "transformer": (transformer, (32, 64), 64),
}


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def plain_seconds(model, batch):
    optimizer, times = torch.optim.Adam(model.parameters()), []
    while len(times) < 8 or sum(times) < 1:
        started = time.perf_counter()
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        times.append(time.perf_counter() - started)
    return statistics.mean(times[3:])


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget="1GiB")
        for name, (build, shape, up_to) in MODELS.items():

            def data(size, shape=shape):
                return torch.randn(size, *shape), torch.randint(10, (size,))

            work = hb.Workload(build, data, loss=loss_of, optimizer=torch.optim.Adam)
            for row in prober.speeds(work, up_to):
                ratios.append(plain_seconds(build(), data(row.batch_size)) / row.step_seconds)
                print(f"{name:12} batch {row.batch_size:5}: {ratios[-1]:.2f} of the plain loop's speed")
    print(f"From {min(ratios):.2f} to {max(ratios):.2f}, and {statistics.median(ratios):.2f} in the median.")
    return any(abs(ratio - 1) > TOLERANCE for ratio in ratios)


if __name__ == "__main__":
    sys.exit(main())
