"""A labelled trace is the same trace, and its labels say what each tensor is."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpo_batch as hb
from hpo_batch.device.cpu import Cpu
from hpo_batch.memory.allocator import peak_live
from hpo_batch.predict.explain.peak import Peak
from hpo_batch.predict.labels import LabellingRecorder
from hpo_batch.probe.worker import open_worker
from hpo_batch.records import Task
from tests.models import language_model, mlp, workload


def traces_of(work, size):
    with open_worker(work, Cpu(), inline=True, timeout_s=60) as worker:
        return worker.trace(Task(), size), worker.labelled_trace(Task(), size, LabellingRecorder)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return hb.Workload(
        nn.TransformerEncoder(layer, 2),
        lambda size: torch.randn(size, 8, 16),
        loss=lambda model, batch: checkpoint(model, batch, use_reentrant=False).square().mean(),
        optimizer=torch.optim.AdamW,
        autocast=torch.bfloat16,
    )


@pytest.mark.parametrize("make", [language_model, encoder])
def test_labels_change_neither_the_events_nor_the_signature(make):
    plain, labelled = traces_of(make(), 8)
    assert plain.labels is None and not plain.error
    assert (labelled.digest, labelled.events) == (plain.digest, plain.events)
    assert len(labelled.labels.allocations) == sum(event >= 0 for event in plain.events)
    peak = Peak(labelled)
    assert sum(group.bytes for group in peak.tensors()) == peak_live(plain.events)
    assert max(sum(moment.live.values()) for moment in peak.step()) == peak_live(plain.events)


@pytest.mark.parametrize("criterion", [F.cross_entropy, nn.CrossEntropyLoss()])
@pytest.mark.parametrize(("keeps_outputs", "copies"), [(False, 3), (True, 4)])
def test_the_copies_of_the_logits_are_one_group(criterion, keeps_outputs, copies):
    def loss(model, tokens):
        return criterion(model(tokens).flatten(0, 1), tokens.flatten())

    logits, *others = Peak(traces_of(language_model(loss=loss, keeps_outputs=keeps_outputs), 32)[1]).tensors()
    assert (logits.module, logits.shape, logits.dtype) == ("head", (32, 16, 2000), torch.float32)
    assert (logits.count, logits.bytes) == (copies, copies * math.prod(logits.shape) * 4)
    assert {"log_softmax", "nll_loss_backward"} <= set(logits.operation.split(", "))
    hidden = next(group for group in others if group.module == "blocks.[0-2].fc1" and group.shape[0] == 32)
    assert (hidden.count, hidden.shape) == (3, (32, 16, 128))


def test_a_layers_weights_gradient_and_optimizer_state_are_one_group():
    largest = Peak(traces_of(workload(mlp(16, 512, 512, 4)), 2)[1]).tensors()[0]
    assert (largest.module, largest.shape) == ("2", (512, 512))
    assert f"MiB in {largest.count} x float32[512, 512] of Linear 2 (" in str(largest)
    assert {"weights", "gradient", "optimizer state"} <= set(largest.operation.split(", "))


def test_a_tensor_of_the_backward_pass_belongs_to_the_module_whose_gradient_it_serves():
    labels = traces_of(language_model(), 4)[1].labels.allocations
    made = {(label.module, label.operation) for label in labels if label.phase == "backward"}
    assert {("blocks.1", "gelu_backward"), ("blocks.2.fc2", "mm in backward")} <= made
