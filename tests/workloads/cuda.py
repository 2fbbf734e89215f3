"""Common architectures at their usual widths, with few layers, and a plain loop that trains them on CUDA.

Only `workload` uses `hpo_batch`, so that the loop can serve as an oracle.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import hpo_batch as hb
from tests.models import ADAM, classify

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-4)
FUSED_ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
VOCABULARY = 8000


@dataclass(frozen=True)
class Case:
    """A workload in parts. It names no device, and its batches are tuples of tensors on the host."""

    name: str
    model: Callable[[], nn.Module]
    data: Callable[[int], tuple]  # size -> batch
    loss: Callable[[nn.Module, tuple], torch.Tensor]  # (model, batch) -> loss. It calls the model once.
    optimizer: Callable  # parameters -> optimizer
    autocast: torch.dtype | None


def train(case, size):
    model = case.model().cuda()
    optimizer = case.optimizer(model.parameters())
    for _ in range(3):
        batch = [tensor.cuda() for tensor in case.data(size)]
        with torch.autocast("cuda", case.autocast, enabled=case.autocast is not None):
            loss = case.loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def real_peaks(case, size, cap_bytes):
    """The most bytes that are allocated and reserved, or None if the loop runs out of memory."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        train(case, size)
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def workload(case):
    """`train` lets the model's outputs go."""
    options = {"loss": case.loss, "optimizer": case.optimizer, "autocast": case.autocast}
    return hb.Workload(case.model, case.data, keeps_outputs=False, **options)


def features(shape, size):
    return torch.zeros(size, *shape), torch.zeros(size, dtype=torch.int64)


def pixel_labels(side, size):
    return torch.zeros(size, 3, side, side), torch.zeros(size, side, side, dtype=torch.int64)


def tokens(length, size):
    return (torch.ones(size, length, dtype=torch.int64),)


def labelled_tokens(length, size):
    return *tokens(length, size), torch.zeros(size, dtype=torch.int64)


def token_pairs(source, target, size):
    return *tokens(source, size), *tokens(target, size)


def own_loss(model, batch):
    """A model of transformers, with its labels last in the batch. A language model's are its inputs."""
    return model(batch[0], labels=batch[-1]).loss


def mlp():
    hidden = [nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 16)]
    return nn.Sequential(*hidden, nn.Flatten(), nn.Linear(128 * 16, 10))


def convnet():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1)

    head = nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128 * 16, 10)
    return nn.Sequential(*stage(3, 32), *stage(32, 64), *stage(64, 128), *head)


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=100)


def mobilenet():
    from torchvision.models import MobileNetV2

    return MobileNetV2(100, inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 1, 2]])


def convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(96, 192, 1), CNBlockConfig(192, None, 1)], num_classes=100)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = self.stage(3, 32), self.stage(32, 64), self.stage(96, 32)
        self.head = nn.Conv2d(32, 5, 1)

    @staticmethod
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())

    def forward(self, images):
        skip = self.down(images)
        coarse = self.bottom(functional.max_pool2d(skip, 2))
        return self.head(self.up(torch.cat([skip, functional.interpolate(coarse, scale_factor=2)], 1)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2)
        self.head = nn.Linear(256, 10)

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids)).mean(1))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return ViTForImageClassification(ViTConfig(num_hidden_layers=2, image_size=128, num_labels=100, **sizes))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
    return BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 384, "n_head": 6, "vocab_size": VOCABULARY}
    return GPT2LMHeadModel(GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes, **heads))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 256, "d_ff": 1024, "num_heads": 4, "vocab_size": VOCABULARY}
    config = T5Config(num_layers=1, use_cache=False, decoder_start_token_id=0, **sizes)
    return T5ForConditionalGeneration(config)


CASES = {
    f"{model.__name__.lower()}_{precision}": Case(
        f"{model.__name__.lower()}_{precision}", model, data, loss, optimizer, AUTOCAST[precision]
    )
    for model, data, loss, optimizer, precisions in (
        (mlp, partial(features, (128, 64)), classify, ADAMW, "fp32 bf16"),
        (convnet, partial(features, (3, 64, 64)), classify, ADAM, "fp32 fp16"),
        (resnet, partial(features, (3, 128, 128)), classify, SGD, "fp32 bf16 fp16"),
        (mobilenet, partial(features, (3, 96, 96)), classify, SGD, "fp32 bf16"),
        (convnext, partial(features, (3, 128, 128)), classify, ADAMW, "fp32 bf16"),
        (UNet, partial(pixel_labels, 128), classify, ADAM, "fp32 fp16"),
        (Encoder, partial(labelled_tokens, 256), classify, ADAMW, "fp32 bf16"),
        (vit, partial(features, (3, 128, 128)), own_loss, FUSED_ADAMW, "fp32 bf16"),
        (bert, partial(labelled_tokens, 128), own_loss, ADAMW, "fp32 fp16"),
        (gpt2, partial(tokens, 256), own_loss, ADAMW, "fp32 bf16 fp16"),
        (llama, partial(tokens, 512), own_loss, FUSED_ADAMW, "fp32 bf16 fp16"),
        (t5, partial(token_pairs, 200, 50), own_loss, ADAMW, "fp32 bf16"),
        (Lstm, partial(labelled_tokens, 200), classify, ADAM, "fp32 fp16"),
    )
    for precision in precisions.split()
}
