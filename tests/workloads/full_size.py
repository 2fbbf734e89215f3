"""The workloads of the GPU benchmark: at their usual size, and small for a quick run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

import hpo_batch as hb
from tests.models import mlp
from tests.workloads.cpu import ADAMW, SGD, Recurrent, UNet, classifier, classify_pixels, predict_tokens


@dataclass(frozen=True)
class Case:
    training: Callable[[bool], hb.Workload]  # its argument asks for the small form
    cudnn_benchmark: bool = False
    environ: dict[str, str] = field(default_factory=dict)

    def with_validation(self, is_small):
        work = self.training(is_small)
        return replace(work, evaluate=work.loss)


def copies(*sample):
    """Batches that cost next to nothing to make, so that no finder is timed on its data."""
    return lambda size: [part.expand(size, *part.shape).contiguous() for part in sample]


def images(side):
    return copies(torch.randn(3, side, side), torch.tensor(1))


def resnet50(is_small):
    from transformers import ResNetConfig, ResNetForImageClassification

    small = {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16} if is_small else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **small))
    return hb.Workload(model, images(64 if is_small else 224), loss=classify_pixels, optimizer=SGD)


def encoder_sizes(is_small):
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    return small if is_small else {}


def vit(is_small):
    from transformers import ViTConfig, ViTForImageClassification

    side = 128 if is_small else 224
    model = ViTForImageClassification(ViTConfig(image_size=side, num_labels=1000, **encoder_sizes(is_small)))
    return hb.Workload(model, images(side), loss=classify_pixels, optimizer=ADAMW)


def gpt2(is_small):
    from transformers import GPT2Config, GPT2LMHeadModel

    small = (
        {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
        if is_small
        else {}
    )
    model, text = GPT2LMHeadModel(GPT2Config(use_cache=False, **small)), torch.arange(32 if is_small else 256)
    return hb.Workload(model, lambda size: text.repeat(size, 1), loss=predict_tokens, optimizer=ADAMW)


def bert(is_small):
    from transformers import BertConfig, BertForSequenceClassification

    def loss(model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss

    config = BertConfig(vocab_size=1000 if is_small else 30522, **encoder_sizes(is_small))
    data = copies(torch.arange(1, 65 if is_small else 257), torch.tensor(1))
    return hb.Workload(BertForSequenceClassification(config), data, loss=loss, optimizer=ADAMW)


def lstm(is_small):
    return classifier(Recurrent(nn.LSTM), copies(torch.randn(20 if is_small else 256, 32), torch.tensor(1)))


def unet(is_small):
    side = 32 if is_small else 256
    return classifier(UNet(), copies(torch.randn(3, side, side), torch.randint(5, (side, side))))


def compiled_mlp(is_small):
    width, length = (32, 64) if is_small else (512, 256)

    def model():
        layers = nn.Sequential(mlp(width, 4 * width, 4 * width, 10), nn.Flatten())
        # Inductor takes half a minute, however small the model.
        return torch.compile(layers, backend="aot_eager" if is_small else "inductor", dynamic=True)

    return classifier(model, copies(torch.randn(length, width), torch.tensor(1)))


def in_bf16(build, is_small):
    return replace(build(is_small), autocast=torch.bfloat16)


CASES = {
    "resnet50": Case(resnet50),
    "gpt2": Case(gpt2),
    "vit_bf16": Case(partial(in_bf16, vit)),
    "bert_bf16": Case(partial(in_bf16, bert)),
    "gpt2_bf16": Case(partial(in_bf16, gpt2)),
    "lstm": Case(lstm),
    "unet": Case(unet),
    "resnet50_bf16_benchmark": Case(partial(in_bf16, resnet50), cudnn_benchmark=True),
    "mlp_compiled": Case(compiled_mlp),
    "bert_expandable": Case(bert, environ={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
}
