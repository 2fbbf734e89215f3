"""Trainings that change after many steps. The oracle trains each answer past the change."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.models import ADAM, MIB, classify, labelled, mlp, workload
from tests.oracle import peak_of, training_peak

BUDGET_BYTES = 4 * MIB


def probe(work, **options):
    return hb.Prober(budget=BUDGET_BYTES, isolation="inline").probe(work, **options)


def heavy_when(is_heavy, untraceable=False):
    state = {"step": 0}

    def loss(model, batch):
        state["step"] += 1
        if untraceable:
            batch[1].numpy().view("int8")
            batch[0].numpy()
        return classify(
            model, [part.repeat_interleave(3 if is_heavy(state["step"]) else 1, 0) for part in batch]
        )

    return workload(loss=loss)


RULES = {
    "from": lambda step: step > 60,
    "once": lambda step: step == 45,
    "period": lambda step: (step + 1) % 50 == 0,
    "window": lambda step: 30 <= step < 40,
    "period after a start": lambda step: step % 20 == 0 and step >= 50,
}


@pytest.mark.parametrize(("rule", "untraceable"), [*((rule, False) for rule in RULES), ("from", True)])
def test_a_counter_is_advanced_to_its_heaviest_stage(rule, untraceable):
    limit = probe(heavy_when(RULES[rule], untraceable))
    assert 0.85 * BUDGET_BYTES <= training_peak(heavy_when(RULES[rule]), limit.max_batch, 64) <= BUDGET_BYTES
    assert untraceable or probe(heavy_when(RULES[rule])).attempts == ()


def test_a_stage_that_needs_no_more_leaves_the_signature_alone():
    def ends(step):
        assert step < 5000
        return step % 100 == 0 and False

    assert probe(heavy_when(ends), up_to=4).signature == probe(heavy_when(lambda _: False), up_to=4).signature


class Refreshing(torch.optim.Optimizer):
    """Now and then it needs a large matrix, as Shampoo does."""

    def __init__(self, parameters, first):
        super().__init__(parameters, {"every": 200, "first": first})

    def step(self):
        group = self.param_groups[0]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["step"] = torch.tensor(0.0) if group["first"] == "tensor" else 0
            state["step"] += 1
            if (
                int(state["step"]) % group["every"] == 0
                if group["first"] == "tensor"
                else state["step"] % 200 == 0
            ):
                torch.ones(2 * MIB // 4)


@pytest.mark.parametrize("kind", ["int", "tensor"])
def test_an_optimizers_rare_heavy_step_counts(kind):
    assert probe(workload(optimizer=lambda weights: Refreshing(weights, kind)), up_to=4).peak_bytes > 2 * MIB


def with_frozen_backbone():
    return nn.Sequential(mlp(16, 256, 256).requires_grad_(False), nn.Linear(256, 4))


def one_epoch(model, loader, optimizer):
    for batch in loader:
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()


def fit_that_validates(at):
    held_out = DataLoader(TensorDataset(*labelled(400)), 4)

    def fit(model, loader, optimizer):
        for epoch in range(8):
            if epoch == at:
                model.requires_grad_(True)
            one_epoch(model, loader, optimizer)
            with torch.no_grad():
                sum(classify(model, batch).item() for batch in held_out)

    return fit, 1


def epoch_that_counts_its_calls(at):
    calls = 0

    def train(model, loader, optimizer):
        nonlocal calls
        model.requires_grad_(True) if calls == at else None
        one_epoch(model, loader, optimizer)
        calls += 1

    return train, 8


@pytest.mark.parametrize(
    ("make", "at"), [(fit_that_validates, 1), (fit_that_validates, 7), (epoch_that_counts_its_calls, 3)]
)
def test_a_backbone_that_is_unfrozen_in_a_later_epoch_counts(make, at):
    work = lambda: hb.Workload(with_frozen_backbone, labelled, train=make(at)[0], optimizer=ADAM)  # noqa: E731
    size, (train, calls) = probe(work()).max_batch, make(at)

    def run():
        model = with_frozen_backbone()
        optimizer = ADAM(model.parameters())
        for _ in range(calls):
            train(model, DataLoader(TensorDataset(*data), size), optimizer)

    data = labelled(2 * size)
    assert 0.85 * BUDGET_BYTES <= peak_of(run) <= BUDGET_BYTES
    assert probe(work()).attempts == ()


def test_an_epoch_of_one_batch_is_never_left_empty():
    def fit(model, loader, optimizer):
        for epoch in range(12):
            model.requires_grad_(True) if epoch == 10 else None
            losses = []
            for batch in loader:
                one_epoch(model, [batch], optimizer)
                losses.append(0.0)
            sum(losses) / len(losses)

    data = TensorDataset(*labelled(16))
    frozen = probe(hb.Workload(with_frozen_backbone, data, train=one_epoch, optimizer=ADAM))
    limit = probe(hb.Workload(with_frozen_backbone, data, train=fit, optimizer=ADAM))
    assert limit.max_batch == 16 and limit.peak_bytes > 3 * frozen.peak_bytes


def test_a_compiled_module_may_count():
    class Late(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) + (torch.ones(MIB // 4).sum() if self.calls > 100 else 0)

    compiled = torch.compile(Late(16, 4), backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=64):  # each count is compiled anew
        assert probe(workload(compiled), up_to=4).peak_bytes > MIB


def test_a_second_optimizer_that_starts_late_has_its_state_counted():
    def step(model, batch, optimizers):
        model.steps += 1
        model.zero_grad()
        classify(model, batch).backward()
        for optimizer in optimizers[: 1 + (model.steps >= 20_000)]:
            optimizer.step()

    model = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 4))
    model.steps = 0
    optimizers = lambda model: [ADAM(part.parameters()) for part in model.children()]  # noqa: E731
    limit = probe(workload(model, step=step, optimizer=optimizers, evaluate=classify), up_to=4)
    assert limit.breakdown.optimizer >= 2 * limit.breakdown.weights and model.steps == 0
