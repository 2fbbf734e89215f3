"""Steps that differ from each other. Each answer is trained for many steps, and judged by the oracle."""

import itertools
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import hpo_batch as hb
from tests.models import MIB, classify, mlp, workload
from tests.oracle import training_peak
from tests.sandbox.escape import really_write

BUDGET_BYTES = 8 * MIB


def share_used(work, limit, steps=40):
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)
    return training_peak(work, limit.max_batch, steps) / BUDGET_BYTES


def repeated(model, batch, times):
    return classify(model, [part.repeat_interleave(times, 0) for part in batch])


class Lazy(nn.Module):
    """Regularises on every `period`th call, as StyleGAN2 does."""

    def __init__(self, period):
        super().__init__()
        self.inner, self.period, self.calls = mlp(), period, 0

    def forward(self, x):
        self.calls += 1
        logits = self.inner(x)
        return logits + self.inner(x + 1) + self.inner(x - 1) if self.calls % self.period == 0 else logits


def counted_by_a_module(period):
    return workload(Lazy(period))


def counted_in_a_closure(period):
    calls = itertools.count(1)
    return workload(loss=lambda model, batch: repeated(model, batch, 1 if next(calls) % period else 3))


def counted_in_a_dict(period):
    state = {"step": 0}

    def step(model, batch, optimizer):
        state["step"] += 1
        optimizer.zero_grad()
        repeated(model, batch, 1 if state["step"] % period else 3).backward()
        optimizer.step()

    return workload(step=step)


@pytest.mark.parametrize(
    ("build", "period"),
    [(counted_by_a_module, 4), (counted_by_a_module, 16), (counted_in_a_closure, 7), (counted_in_a_dict, 10)],
)
def test_a_heavy_step_that_comes_now_and_then_decides(build, period):
    prober = hb.Prober(budget=BUDGET_BYTES)
    limit = prober.probe(build(period))
    assert 0.85 <= share_used(build(period), limit) <= 1
    again = prober.probe(build(period))
    assert (again.max_batch, again.attempts) == (limit.max_batch, ())


class CountedByItsClass(Lazy):
    made = 0

    def forward(self, x):
        self.calls = type(self).made
        type(self).made += 1
        return super().forward(x)


def test_a_count_that_outlasts_a_trace():
    work = workload(CountedByItsClass(10))
    assert 0.85 <= share_used(work, hb.Prober(budget=BUDGET_BYTES).probe(work)) <= 1


def test_a_later_step_that_no_trace_can_follow_is_run():
    def build():
        calls = itertools.count(1)

        def loss(model, batch):
            return repeated(model, batch, 1 if next(calls) % 6 else 3 + int(batch[1].numpy().min() < 0))

        return workload(loss=loss)

    assert 0.85 <= share_used(build(), hb.Prober(budget=BUDGET_BYTES).probe(build())) <= 1


def test_a_count_that_changes_nothing_costs_no_more_real_steps(tmp_path):
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if type(x) is torch.Tensor:
                really_write(tmp_path / "calls", str(self.calls))
            return super().forward(x)

    hb.Prober(budget=BUDGET_BYTES).probe(workload(Counting(mlp())), up_to=8)
    assert (tmp_path / "calls").read_text() == "2"


class LayerDrop(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.first, self.last, self.draw = nn.Linear(16, 128), nn.Linear(128, 4), draw
        self.layers = nn.ModuleList(mlp(128, 128, 128) for _ in range(4))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            if self.draw() > 0.4:
                x = x + layer(x)
        return self.last(x)


DRAWS = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.uniform(0, 1),
    "torch": lambda: torch.rand([]),
    "torch_item": lambda: torch.rand(1).item(),
    "torch_in_place": lambda: torch.empty(1).uniform_().item(),
}


@pytest.mark.parametrize("source", DRAWS)
def test_the_step_that_drops_no_layer_decides(source):
    work, prober = workload(LayerDrop(DRAWS[source])), hb.Prober(budget=BUDGET_BYTES)
    limit = prober.probe(work)
    assert 0.85 <= share_used(work, limit) <= 1
    assert prober.probe(work).attempts == (limit.max_batch,)


def test_layers_that_are_drawn_for_all_at_once():
    class AtOnce(LayerDrop):
        def forward(self, x):
            self.draw = iter(torch.empty(len(self.layers)).uniform_()).__next__
            return super().forward(x)

    work = workload(AtOnce(None))
    assert 0.85 <= share_used(work, hb.Prober(budget=BUDGET_BYTES).probe(work)) <= 1


def test_a_compiled_model_that_draws():
    compiled = torch.compile(LayerDrop(DRAWS["python"]), backend="eager")
    limit = hb.Prober(budget=BUDGET_BYTES).probe(workload(compiled))
    assert 0.85 <= share_used(workload(LayerDrop(DRAWS["python"])), limit) <= 1


SCALES = {
    "choice": lambda: random.choice([1, 1, 2, 5, 1, 2]),
    "keywords": lambda: random.randint(a=1, b=5),
    "numpy": lambda: int(np.random.randint(1, 6)),
    "torch": lambda: torch.randint(1, 6, ()).item(),
    "torch_keywords": lambda: int(torch.randint(low=1, high=6, size=(1,))),
    "numpy_choice": lambda: int(np.random.choice([1] * 7 + [4])),
    "rarely": lambda: 4 if random.random() < 0.1 else 1,
    "own_generator": lambda rng=random.Random(0): rng.choice([1, 1, 3]),  # noqa: B008
}


@pytest.mark.parametrize("source", SCALES)
def test_the_largest_scale_that_a_step_may_draw_decides(source):
    scale = SCALES[source]
    work = workload(loss=lambda model, batch: repeated(model, batch, scale()))
    assert 0.85 <= share_used(work, hb.Prober(budget=BUDGET_BYTES).probe(work)) <= 1


def test_a_step_that_cannot_run_with_every_layer_dropped():
    def loss(model, batch):
        kept = [classify(model, batch) for _ in range(4) if random.random() > 0.1]
        return torch.stack(kept).sum()

    work = workload(loss=loss)
    assert 0.85 <= share_used(work, hb.Prober(budget=BUDGET_BYTES).probe(work), 10) <= 1


def test_a_step_that_draws_until_it_gets_another_number():
    def loss(model, batch):
        first = random.randrange(4)
        while random.randrange(4) == first:
            pass
        return classify(model, batch)

    assert hb.Prober(budget=BUDGET_BYTES).probe(workload(loss=loss), up_to=8).max_batch == 8


class Remembering(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.first, self.last, self.seen = nn.Linear(16, 256), nn.Linear(256, 4), deque(maxlen=longest)

    def forward(self, x):
        features = self.first(x).relu()
        self.seen.append(features.detach())
        return self.last(features)


def test_a_queue_counts_when_it_is_full():
    work = workload(Remembering(8))
    assert 0.85 <= share_used(work, hb.Prober(budget=BUDGET_BYTES).probe(work)) <= 1


def test_a_split_is_confirmed_on_the_heavy_step():
    work = counted_in_a_closure(12)
    plan = hb.check(None, work, batch_size=2048, too_big="split", prober=hb.Prober(budget=BUDGET_BYTES))
    assert training_peak(work, 2048, 12, plan) <= BUDGET_BYTES


def test_an_inline_survey_leaves_the_generators_as_they_were():
    before = random.random, np.random.rand, torch.rand, torch.Tensor.uniform_, random.getstate()
    work = workload(LayerDrop(DRAWS["python"]))
    hb.Prober(budget=BUDGET_BYTES, isolation="inline").probe(work, up_to=8)
    assert (random.random, np.random.rand, torch.rand, torch.Tensor.uniform_, random.getstate()) == before
