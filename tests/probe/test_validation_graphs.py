"""Validation that differentiates leaves a graph in a loop's variable, until its next step replaces that."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.gpu import truth
from tests.models import MIB
from tests.oracle import peak_of

EVAL_SAMPLES = 96
ON_A_GPU = pytest.mark.null_gpu(mib=3072, shared=True)
EXPANDABLE = pytest.mark.null_gpu(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def build(width):
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4)
    )


def points(size):
    return [torch.zeros(size, 256, 4)]


def loss(model, batch):
    return model(batch[0]).square().mean()


def on_device_of(model, batch):
    return batch[0].to(next(model.parameters()).device)


def curvature(model, batch):
    with torch.enable_grad():
        inputs = on_device_of(model, batch).detach().requires_grad_()
        slope = grad(model(inputs).sum(), inputs, create_graph=True)[0]
        return grad(slope.square().sum(), inputs, create_graph=True)[0]


def with_gradients(model, batch):
    with torch.enable_grad():
        return model(on_device_of(model, batch))


def last_loss(model, loader):
    for batch in loader:
        result = curvature(model, batch).square().mean()
    return {"loss": result}


def summed_loss(model, loader):
    return sum(with_gradients(model, batch).square().mean() for batch in loader)


def workload(width, **options):
    return hb.Workload(partial(build, width), points, loss=loss, optimizer=torch.optim.Adam, **options)


def script(work, size, eval_size, device):
    """Three epochs with no functions around them, so that every variable lasts."""
    model = work.model().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for count in (size, size, size, size // 3):
            output = model(points(count)[0].to(device))
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
        batches = [points(eval_size)] * 3
        if work.eval_data:
            batches = DataLoader(work.eval_data, eval_size)
        if work.validate:
            result = work.validate(model, batches)
        else:
            for batch in batches:
                result = work.evaluate(model, batch)
    return result


VALIDATIONS = {
    "derivative": {"evaluate": curvature},
    "output": {"evaluate": with_gradients},
    "returned": {"validate": last_loss},
    "summed": {"validate": summed_loss, "eval_data": TensorDataset(*points(EVAL_SAMPLES))},
}


@pytest.mark.parametrize("name", VALIDATIONS)
@pytest.mark.parametrize(
    "segments", [pytest.param("fixed", marks=ON_A_GPU), pytest.param("expandable", marks=EXPANDABLE)]
)
def test_on_a_gpu_the_next_epoch_trains_beside_the_graph(name, segments):
    prober, work = hb.Prober(budget="1GiB"), workload(1024, **VALIDATIONS[name])
    limit = prober.probe(work)
    with truth.capped(2**30):
        script(work, limit.max_batch, limit.eval_batch, "cuda")
        assert torch.cuda.max_memory_allocated() > 0.7 * 2**30
    assert len(limit.attempts) <= 3
    if not work.eval_data:  # an epoch of one or two batches may be given a larger size later
        again = prober.probe(work)
        assert (again.max_batch, again.eval_batch, again.attempts) == (limit.max_batch, limit.eval_batch, ())


@pytest.mark.parametrize("name", VALIDATIONS)
def test_on_the_cpu_the_next_epoch_trains_beside_the_graph(name):
    work = workload(32, **VALIDATIONS[name])
    limit = hb.Prober(budget=32 * MIB).probe(work)
    assert limit.eval_batch >= 4
    assert (
        0.8 * 32 * MIB < peak_of(lambda: script(work, limit.max_batch, limit.eval_batch, "cpu")) <= 32 * MIB
    )


def test_a_refusal_names_the_graph_and_a_loop_that_lets_it_go_is_accepted():
    prober = hb.Prober(budget=32 * MIB)
    size = prober.probe(workload(32)).max_batch
    options = {"evaluate": with_gradients, "eval_data": DataLoader(TensorDataset(*points(64)), 64)}
    with pytest.raises(hb.DoesNotFit, match=r"batch 64 needs .* a graph of 4\.\d MiB.*keeps_outputs=False"):
        hb.check(None, workload(32, **options), size, prober=prober)
    assert (
        hb.check(None, workload(32, keeps_outputs=False, **options), size, prober=prober).eval_batch_size
        == 64
    )
