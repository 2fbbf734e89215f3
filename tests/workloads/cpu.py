"""Architectures and kinds of step, each with a budget that a CPU fills in seconds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpo_batch as hb
from tests.models import classify, mlp

ADAMW = partial(torch.optim.AdamW, lr=1e-4)
SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)


@dataclass(frozen=True)
class Case:
    build: Callable[[], hb.Workload]
    budget: str


WORKLOADS: dict[str, Case] = {}


def case(budget):
    def register(build):
        WORKLOADS[build.__name__] = Case(build, budget)
        return build

    return register


def labelled(*shape, classes=10):
    return lambda size: (torch.randn(size, *shape), torch.randint(classes, (size,)))


def tokens(length, vocabulary):
    return lambda size: torch.randint(vocabulary, (size, length))


def classify_pixels(model, batch):
    return model(pixel_values=batch[0], labels=batch[1]).loss


def predict_tokens(model, batch):
    return model(input_ids=batch, labels=batch).loss


def classifier(model, data, optimizer=ADAMW, **options):
    return hb.Workload(model, data, loss=classify, optimizer=optimizer, **options)


@case("600MiB")
def resnet18(side=112):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = ResNetForImageClassification(config)
    return hb.Workload(model, labelled(3, side, side), loss=classify_pixels, optimizer=SGD)


@case("400MiB")
def vision_transformer():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        image_size=128, hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=10
    )
    model = ViTForImageClassification(config)
    return hb.Workload(model, labelled(3, 128, 128), loss=classify_pixels, optimizer=ADAMW)


@case("1GiB")
def gpt2(layers=4, width=256, length=64):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64, use_cache=False))
    return hb.Workload(model, tokens(length, 50257), loss=predict_tokens, optimizer=ADAMW)


@case("600MiB")
def bert():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)

    def batch(size):
        mask = torch.ones(size, 128, dtype=torch.long)
        mask[0, 100:] = 0
        labels = torch.randint(2, (size,))
        return {"input_ids": torch.randint(30522, (size, 128)), "attention_mask": mask, "labels": labels}

    model = BertForSequenceClassification(config)
    return hb.Workload(model, batch, loss=lambda model, batch: model(**batch).loss, optimizer=ADAMW)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells, self.head = kind(32, 128, num_layers=2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


@case("128MiB")
def lstm():
    return classifier(Recurrent(nn.LSTM), labelled(40, 32))


@case("64MiB")
def gru():
    return classifier(Recurrent(nn.GRU), labelled(20, 32))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = mlp(64, 256, 256), nn.ModuleList(mlp(256, 512, n) for n in (10, 100, 300))

    def forward(self, x):
        shared = self.trunk(x)
        return [head(shared) for head in self.heads]


@case("64MiB")
def multi_head():
    def loss(model, batch):
        return sum(F.cross_entropy(logits, batch[1]) for logits in model(batch[0]))

    return hb.Workload(Heads(), labelled(64), loss=loss, optimizer=ADAMW)


@case("256MiB")
def wide_grid():
    """9,833 parameters and huge activations."""

    def batch(size):
        return torch.randn(size, 50, 45, 1), torch.randn(size, 50, 45, 279)

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    return hb.Workload(mlp(1, 34, 279), batch, loss=loss, optimizer=ADAMW)


@case("128MiB")
def convnet():
    layers = [m for a, b in ((3, 16), (16, 32), (32, 64)) for m in (nn.Conv2d(a, b, 3), nn.ReLU())]
    return classifier(nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 24 * 24, 10)), labelled(3, 30, 30))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(a, b):
            return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(inplace=True))

        self.top, self.bottom, self.merge = block(3, 16), block(16, 32), block(32, 16)
        self.up, self.head = nn.ConvTranspose2d(32, 16, 2, stride=2), nn.Conv2d(16, 5, 1)

    def forward(self, x):
        top = self.top(x)
        return self.head(self.merge(torch.cat([top, self.up(self.bottom(F.max_pool2d(top, 2)))], 1)))


@case("192MiB")
def unet():
    return classifier(UNet(), lambda size: (torch.randn(size, 3, 64, 64), torch.randint(5, (size, 64, 64))))


@case("64MiB")
def contrastive():
    def loss(model, batch):
        first, second = (F.normalize(model(view)) for view in batch)
        return F.cross_entropy(first @ second.T * 10, torch.arange(len(first), device=first.device))

    def batch(size):
        return torch.randn(size, 32), torch.randn(size, 32)

    return hb.Workload(mlp(32, 128, 64), batch, loss=loss, optimizer=ADAMW)


class Checkpointed(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@case("64MiB")
def checkpointed():
    return classifier(Checkpointed(mlp(64, 512, 64) for _ in range(6)), labelled(64))


@case("32MiB")
def chunked_loop():
    def loss(model, batch):
        parts = zip(batch[0].split(1024), batch[1].split(1024), strict=True)
        return sum(checkpoint(classify, model, part, use_reentrant=False) for part in parts)

    return hb.Workload(mlp(256, 1024, 10), labelled(256), loss=loss, optimizer=ADAMW, keeps_outputs=False)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 4), nn.ModuleList(mlp(64, 512, 64) for _ in range(4))

    def forward(self, x):
        weight, route = self.gate(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mixed[route == index] = expert(x[route == index])
        return mixed * weight[:, None]


@case("48MiB")
def routed_experts():
    return classifier(Experts(), labelled(64))


@case("48MiB")
def gradient_penalty():
    def loss(model, batch):
        x = batch[0].requires_grad_()
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    return hb.Workload(model, labelled(64), loss=loss, optimizer=ADAMW)


class LoRA(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 8, bias=False), nn.Linear(8, width, bias=False)

    def forward(self, x):
        return F.gelu(self.frozen(x) + self.up(self.down(x)))


@case("48MiB")
def lora():
    return classifier(nn.Sequential(*(LoRA(512) for _ in range(4))), labelled(512))


@case("48MiB")
def sparse_embedding():
    def loss(model, batch):
        return model(batch).square().mean()

    optimizer = partial(torch.optim.Adagrad, lr=1e-2)
    return hb.Workload(
        nn.Embedding(20000, 64, sparse=True), tokens(16, 20000), loss=loss, optimizer=optimizer
    )


@case("128MiB")
def encoder_bf16():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(32 * 128, 10))
    return classifier(model, labelled(32, 128), autocast=torch.bfloat16)


@case("48MiB")
def lazy():
    def model():
        return nn.Sequential(nn.LazyLinear(512), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(10))

    return classifier(model, labelled(100))


@case("48MiB")
def gan():
    def step(model, batch, optimizers):
        real, fake = batch[0], model["maker"](torch.randn_like(batch[0]))
        judged = F.softplus(-model["judge"](real)).mean() + F.softplus(model["judge"](fake.detach())).mean()
        optimizers[1].zero_grad()
        judged.backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-model["judge"](fake)).mean().backward()
        optimizers[0].step()

    def optimizers(model):
        return [ADAMW(model["maker"].parameters()), SGD(model["judge"].parameters())]

    model = nn.ModuleDict({"maker": mlp(64, 512, 64), "judge": mlp(64, 512, 1)})
    return hb.Workload(model, labelled(64), step=step, optimizer=optimizers)


@case("48MiB")
def branch_on_data():
    def loss(model, batch):
        value = classify(model, batch)
        return value * 0.5 if value.item() > 100 else value

    return hb.Workload(mlp(64, 1024, 10), labelled(64), loss=loss, optimizer=ADAMW)
