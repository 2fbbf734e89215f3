"""Objects that went through `Accelerator.prepare`, in a plain workload."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.integrations.comparisons import generator_states
from tests.oracle import peak_of

BUDGET = 2 * 2**20


@pytest.fixture(autouse=True)
def new_accelerator_state():
    """It is one for the process, and refuses another precision."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.parametrize(
    ("options", "isolation"),
    [({"mixed_precision": "bf16"}, "process"), ({"gradient_accumulation_steps": 2}, "inline")],
)
def test_a_prepared_step_is_measured_as_it_trains_and_left_alone(prober, options, isolation):
    accelerator, data = Accelerator(cpu=True, **options), TensorDataset(torch.randn(2048, 64))
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, DataLoader(data, 16))

    def step(model, batch, optimizer):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch[0]).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    def state():
        counts = accelerator.step, schedule.scheduler.last_epoch, loader.iteration, len(optimizer.state)
        return generator_states(), counts, repr(vars(GradientState())), model[0].weight.tolist()

    next(iter(loader))  # a look at one batch leaves the loader running
    before = state()
    work = hb.Workload(model, loader, step=step, optimizer=optimizer)
    size = prober(BUDGET, isolation=isolation).probe(work).max_batch
    assert state() == before

    batches = accelerator.prepare(DataLoader(data, size))
    peak = peak_of(lambda: [step(model, batch, optimizer) for batch in batches])
    ahead = size * data.tensors[0][0].nbytes  # on the CPU, the batch that accelerate reads ahead counts too
    assert 0.9 * BUDGET <= peak - ahead + sum(weight.nbytes for weight in model.parameters()) <= BUDGET
