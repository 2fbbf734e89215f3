"""A trace whose later steps are filled in must have the events of one that ran them."""

import pytest
import torch
from torch import nn

from hpo_batch.device.emulation.gpu import EmulatedGpu
from hpo_batch.memory.gpus import find_gpu
from hpo_batch.probe.executor import open_executor
from hpo_batch.workload.tasks import Task
from tests.models import classify, mlp, workload


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return workload(nn.Sequential(nn.Unflatten(1, (2, 8)), layer, nn.Flatten()), autocast=torch.bfloat16)


def in_chunks():
    return workload(loss=lambda model, batch: sum(model(part).sum() for part in batch[0].split(4)))


def alike_at_the_base_size():
    def loss(model, batch):
        return classify(model, batch) + torch.ones(2, 9).sum() + torch.ones(len(batch[0]), 9).sum()

    return workload(mlp(16, 4), loss=loss)


@pytest.mark.parametrize(
    ("build", "is_filled_in"), [(encoder, True), (in_chunks, False), (alike_at_the_base_size, False)]
)
def test_a_sketch_has_the_events_of_a_whole_trace(build, is_filled_in):
    with open_executor(build(), EmulatedGpu(find_gpu("A100")), inline=True, timeout_s=600) as executor:
        size = 3000 if is_filled_in else 9
        sketch, whole = executor.sketch(Task(), size), executor.trace(Task(), size)
    assert sketch.events == whole.events
    assert (sketch is not whole) == is_filled_in
