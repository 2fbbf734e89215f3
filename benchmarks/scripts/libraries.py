"""Scripts around ignite, Accelerate, timm and torchvision's detectors."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.models import VisionTransformer
from timm.optim import create_optimizer_v2
from timm.utils import AverageMeter, ModelEmaV3, accuracy
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import hpo_batch as hb
from benchmarks.scripts import ASKED, EPOCHS, images, scale, script
from benchmarks.scripts.plain import conv_net


@script(images)
def ignite_engines(training, validation, device):
    model = conv_net(device).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(model, loader, optimizer):
        create_supervised_trainer(model, optimizer, F.cross_entropy, device).run(loader)

    def validate(model, loader):
        metrics = {"accuracy": Accuracy(), "loss": Loss(F.cross_entropy)}
        return create_supervised_evaluator(model, metrics, device).run(loader).metrics

    work = hb.Workload(model, training, train=train, validate=validate, optimizer=optimizer)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        train(model, DataLoader(training, plan.batch_size, shuffle=True), optimizer)
        validate(model, DataLoader(validation, plan.eval_batch_size))


@script(images)
def accelerate_prepared(training, validation, device):
    """Everything is prepared, so the loader moves the batches and the loop does not."""
    accelerator = Accelerator(cpu=device.type == "cpu", gradient_accumulation_steps=2)
    model = conv_net(device)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(training)
    )

    def train(model, loader, optimizer):
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            accelerator.log({"loss": loss.item()})
        accelerator.save_state("state")

    work = hb.Workload(model, loader, train=train, optimizer=optimizer)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    loader = accelerator.prepare(DataLoader(training, plan.batch_size, shuffle=True))
    for _ in range(EPOCHS):
        train(model, loader, optimizer)


@script(images)
def timm_mixup_ema(training, validation, device):
    """Mixup asserts that a batch is even."""
    shape = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depth": 1, "num_heads": 2}
    model = VisionTransformer(**shape, mlp_ratio=24 * scale(device), num_classes=10).to(device)
    ema, optimizer = ModelEmaV3(model), create_optimizer_v2(model, "adamw", lr=1e-3)
    mixup, criterion = Mixup(0.8, cutmix_alpha=1.0, num_classes=10), SoftTargetCrossEntropy()

    def train(model, loader, optimizer):
        model.train()
        losses = AverageMeter()
        for step, (x, y) in enumerate(loader):
            x, y = mixup(x.to(device), y.to(device))
            loss = criterion(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ema.update(model, step=step)
            losses.update(loss.item(), len(x))
        return losses.avg

    @torch.no_grad()
    def validate(model, loader):
        return sum(accuracy(ema.module(x.to(device)), y.to(device))[0].item() for x, y in loader) / len(
            loader
        )

    work = hb.Workload(model, training, train=train, validate=validate, optimizer=optimizer, multiple_of=2)
    yield (plan := hb.check(None, work, ASKED, too_big="shrink"))

    for _ in range(EPOCHS):
        train(model, DataLoader(training, plan.batch_size, shuffle=True, drop_last=True), optimizer)
        validate(model, DataLoader(validation, plan.eval_batch_size))


def scenes(count):
    """Images of two shapes with one to three boxes. There are few, since a detector loops over them."""
    boxes = torch.tensor([[1.0, 1, 12, 12], [4, 4, 20, 20], [8, 2, 22, 14]])
    return [
        (
            torch.rand(3, 32, 24 + index % 2 * 8),
            {"boxes": boxes[: 1 + index % 3], "labels": torch.arange(1 + index % 3)},
        )
        for index in range(count // 10)
    ]


def as_lists(rows):
    return tuple(zip(*rows, strict=True))


@script(scenes)
def detection(training, validation, device):
    """The loop of torchvision's reference script, around a small FCOS."""
    channels = 224 * scale(device)
    backbone = nn.Sequential(nn.Conv2d(3, channels, 1), nn.ReLU(), nn.Conv2d(channels, 8, 1, stride=4))
    backbone.out_channels = 8
    parts = {"anchor_generator": AnchorGenerator(((4,),), ((1.0,),)), "head": FCOSHead(8, 1, 3, num_convs=0)}
    model = FCOS(backbone, 3, min_size=32, max_size=32, **parts).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def train(model, loader, optimizer):
        model.train()
        for pictures, targets in loader:
            pictures = [picture.to(device) for picture in pictures]
            targets = [{name: value.to(device) for name, value in target.items()} for target in targets]
            losses = sum(model(pictures, targets).values())
            optimizer.zero_grad()
            losses.backward()
            optimizer.step()

    work = hb.Workload(model, DataLoader(training, collate_fn=as_lists), train=train, optimizer=optimizer)
    yield (plan := hb.check(None, work, len(training), too_big="shrink"))

    for _ in range(EPOCHS):
        train(model, DataLoader(training, plan.batch_size, shuffle=True, collate_fn=as_lists), optimizer)
