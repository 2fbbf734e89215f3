import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hpo_batch as hb
from tests.models import ADAM, classify, labelled, mlp, workload


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": None}, "optimizer is required"),
        ({"optimizer": "adam"}, "an optimizer or a function"),
        ({"optimizer": ADAM(mlp().parameters())}, "none of the model's parameters"),
        ({"model": mlp, "optimizer": ADAM(mlp().parameters())}, "another model's"),
        ({"loss": None}, "exactly one of loss"),
        ({"loss": classify, "step": print}, "exactly one of loss"),
        ({"loss": nn.CrossEntropyLoss()}, "criterion"),
        ({"loss": lambda batch: 0}, r"function of \(model, batch\)"),
        ({"model": "resnet"}, "an nn.Module or a function"),
        ({"model": lambda trial: mlp()}, "missing a required argument"),
        ({"data": torch.ones(4, 16)}, "a DataLoader, a Dataset or a function"),
        ({"data": labelled(100)}, "TensorDataset"),
        ({"data": iter([])}, "a DataLoader, a Dataset or a function"),
        ({"data": DataLoader([1], batch_size=None)}, "batch_size=None"),
        ({"autocast": "bf16"}, "torch.bfloat16"),
        ({"split": lambda batch, size: [batch]}, "needs weight"),
    ],
)
def test_a_mistake_is_named_when_the_workload_is_made(options, cause):
    with pytest.raises(hb.Error, match=cause):
        workload(**options)
