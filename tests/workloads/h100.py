"""The workloads whose peaks were measured on an H100, in `tests/recordings/h100/peaks.jsonl`.

Weights and samples are random. Left out are those whose work follows their data: two detectors, routed
experts and wav2vec2.
"""

from functools import partial
from importlib import import_module
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

import hpo_batch as hb

SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-5)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def energy(model, batch):
    return model(batch[0]).float().square().mean()


def residual_of_a_pde(model, batch):
    points = batch[0].requires_grad_()
    slope = torch.autograd.grad(model(points).sum(), points, create_graph=True)[0]
    return torch.autograd.grad(slope.square().sum(), points, create_graph=True)[0].square().mean()


def workload(model, *shape, loss=classify, optimizer=ADAMW, **options):
    def data(size):
        return [torch.zeros(size, *shape), torch.ones(size, dtype=torch.long)]

    return hb.Workload(model, data, loss=loss, optimizer=optimizer, **options)


def vision(name, *shape, **options):
    def model():
        return import_module("torchvision.models").get_model(name)

    return workload(model, *(shape or (3, 224, 224)), **options)


def language(family, head, length, config, optimizer=ADAMW, **options):
    def model():
        transformers = import_module("transformers")
        sizes = getattr(transformers, f"{family}Config")(use_cache=False, **config)
        return getattr(transformers, family + head)(sizes)

    def data(size):
        tokens = torch.randint(3, 32000, (size, length))
        return {"input_ids": tokens, "labels": tokens.clone()}

    def loss(model, batch):
        return model(**batch).loss

    return hb.Workload(model, data, loss=loss, optimizer=optimizer, **options)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(128, 1024, 2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(1024, 10)

    def forward(self, rows):
        return self.head(self.rnn(rows)[0].mean(1))


class Fourier(nn.Module):
    def __init__(self, width=32, modes=12):
        super().__init__()
        self.modes, self.lift = modes, nn.Conv2d(3, width, 1)
        self.skip = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(4))
        self.mix = nn.ParameterList(
            torch.randn(width, width, modes, modes, dtype=torch.cfloat) for _ in range(4)
        )

    def forward(self, field):
        field = self.lift(field)
        for mix, skip in zip(self.mix, self.skip, strict=True):
            low = torch.einsum(
                "bixy,ioxy->boxy", torch.fft.rfft2(field)[..., : self.modes, : self.modes], mix
            )
            field = F.gelu(torch.fft.irfft2(low, s=field.shape[-2:]) + skip(field))
        return field


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(200_000, 64) for _ in range(8))
        self.top = mlp(64 * 8 + 64, 1024, 1024, 2)

    def forward(self, ids):
        vectors = torch.stack([table(ids[:, i]) for i, table in enumerate(self.tables)], 1)
        return self.top(torch.cat([vectors.flatten(1), (vectors @ vectors.mT).flatten(1)], 1))


def clicks(size):
    return [torch.randint(200_000, (size, 8)), torch.ones(size, dtype=torch.long)]


def mlp(*widths, activation=nn.ReLU):
    return nn.Sequential(
        *[part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())][:-1]
    )


def small_cnn():
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in pairwise((3, 64, 128, 256))
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4096, 10))


def generator():
    blocks = [
        nn.Sequential(nn.ConvTranspose2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in pairwise((512, 256, 128, 64))
    ]
    return nn.Sequential(
        nn.ConvTranspose2d(100, 512, 4), *blocks, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()
    )


def temporal_convolutions():
    blocks = [
        nn.Sequential(nn.Conv1d(128, 128, 5, padding=2 << i, dilation=1 << i), nn.GELU()) for i in range(8)
    ]
    return nn.Sequential(nn.Conv1d(16, 128, 1), *blocks)


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


def vit():
    return import_module("timm").create_model("vit_base_patch16_224")


LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
CASES = {
    "wide_mlp": workload(partial(mlp, 256, 8192, 8192, 8192, 10), 256),
    "pde": workload(
        partial(mlp, 3, 256, 256, 256, 256, 1, activation=nn.Tanh), 128, 3, loss=residual_of_a_pde
    ),
    "recommender": hb.Workload(Recommender, clicks, loss=classify, optimizer=ADAMW),
    "lstm": workload(Recurrent, 200, 128),
    "fourier": workload(Fourier, 3, 85, 85, loss=energy),
    "small_cnn": workload(small_cnn, 3, 32, 32, optimizer=SGD),
    "generator": workload(generator, 100, 1, 1, loss=energy),
    "temporal_convolutions": workload(temporal_convolutions, 16, 2048, loss=energy),
    "encoder": workload(encoder, 512, 512, loss=energy),
    "resnet50": vision("resnet50", optimizer=SGD),
    "densenet": vision("densenet121", optimizer=SGD),
    "mobilenet_v3": vision("mobilenet_v3_large"),
    "video_resnet": vision("r3d_18", 3, 16, 112, 112, optimizer=SGD),
    "vit_bf16": workload(vit, 3, 224, 224, autocast=torch.bfloat16),
    "gpt2_bf16": language("GPT2", "LMHeadModel", 256, {}, autocast=torch.bfloat16),
    "gpt2_fused_adam": language(
        "GPT2", "LMHeadModel", 1024, {"n_layer": 6}, partial(ADAMW, fused=True), autocast=torch.bfloat16
    ),
    "llama_fp32": language("Llama", "ForCausalLM", 256, LLAMA),
    "t5_small": language("T5", "ForConditionalGeneration", 256, {"decoder_start_token_id": 0}),
}
