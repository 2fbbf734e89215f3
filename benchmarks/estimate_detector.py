"""Seconds for `hb.estimate` of RetinaNet, beside one plain step on torch's fake tensors.

    python -m benchmarks.estimate_detector

It needs no GPU. The plain step leaves out the matching of boxes and the loss, which read values that fake
tensors lack. So it is shorter than a whole step, and the ratio is an upper bound.
"""

import sys
import time
from functools import partial

import torch
from torch._subclasses import FakeTensorMode
from torchvision.models.detection import retinanet_resnet50_fpn

import hpo_batch as hb

MOST_RATIO = 20
SIDE = 320
build = partial(
    retinanet_resnet50_fpn, weights=None, weights_backbone=None, num_classes=5, min_size=SIDE, max_size=SIDE
)
sgd = partial(torch.optim.SGD, lr=1e-6, momentum=0.9)


def data(size):
    corners = torch.rand(size, 20, 2) * 200
    boxes, labels = torch.cat([corners, corners + 60], 2), torch.ones(size, 20, dtype=torch.long)
    return torch.zeros(size, 3, SIDE, SIDE), boxes, labels


def loss(model, batch):
    targets = [{"boxes": boxes, "labels": labels} for boxes, labels in zip(*batch[1:], strict=True)]
    return sum(model(list(batch[0]), targets).values())


def plain_step_seconds():
    model = build()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model._apply(mode.from_tensor)
        optimizer, start = sgd(model.parameters()), time.perf_counter()
        features = model.backbone(torch.zeros(2, 3, SIDE, SIDE))
        sum(output.mean() for output in model.head(list(features.values())).values()).backward()
        optimizer.step()
        return time.perf_counter() - start


def main():
    small = hb.Workload(torch.nn.Conv2d(3, 4, 3), data, loss=lambda m, b: m(b[0]).mean(), optimizer=sgd)
    hb.estimate(small, "H100")  # so that imports are not counted
    work, start = hb.Workload(build(), data, loss=loss, optimizer=sgd), time.perf_counter()
    guess = hb.estimate(work, "H100")
    seconds, plain = time.perf_counter() - start, plain_step_seconds()
    print(f"Limit {guess.max_batch} in {seconds:.1f} s: {seconds / plain:.1f} plain steps of {plain:.2f} s.")
    return seconds > MOST_RATIO * plain


if __name__ == "__main__":
    sys.exit(main())
