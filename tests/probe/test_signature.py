"""A miss is acceptable, and a wrong hit is not."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import hpo_batch as hb
from tests.models import MIB, classify, mlp, workload
from tests.oracle import training_peak

TWINS = {
    "heads": {"heads": 4},
    "length": {"length": 24},
    "optimizer": {"optimizer": torch.optim.RMSprop},
    "frozen layers": {"frozen": True},
    "an unused buffer": {"buffer": 1000},
    "chunk size": {"chunk": 16},
    "autocast": {"autocast": torch.bfloat16},
    "dropout": {"dropout": 0.0},
}
SAME = {
    "seed": {"seed": 1},
    "learning rate": {"lr": 0.5},
    "dropout rate": {"dropout": 0.3},
    "name": {"name": "x"},
}


def encoder(
    *,
    heads=1,
    length=16,
    optimizer=torch.optim.Adam,
    frozen=False,
    buffer=0,
    chunk=1024,
    dropout=0.1,
    seed=0,
    lr=1e-3,
    **options,
):
    torch.manual_seed(seed)
    model = nn.TransformerEncoderLayer(32, heads, 64, dropout, batch_first=True)
    model.linear1.requires_grad_(not frozen)
    if buffer:
        model.register_buffer("unused", torch.zeros(buffer))

    def loss(model, batch):
        return sum(
            checkpoint(model, part, use_reentrant=False).square().mean() for part in batch.split(chunk)
        )

    return hb.Workload(
        model,
        lambda size: torch.randn(size, length, 32),
        loss=loss,
        optimizer=lambda parameters: optimizer(parameters, lr=lr),
        **options,
    )


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    prober = hb.Prober(store=tmp_path_factory.mktemp("store") / "s.db", device="cpu", budget="16MiB")
    return prober, prober.probe(encoder(), up_to=8)


@pytest.mark.parametrize("change", TWINS)
def test_a_change_to_the_step_misses(warm, change):
    prober, first = warm
    limit = prober.probe(encoder(**TWINS[change]), up_to=8)
    assert limit.attempts
    assert limit.signature != first.signature


@pytest.mark.parametrize("change", SAME)
def test_a_change_of_values_or_names_hits(warm, change):
    prober, first = warm
    limit = prober.probe(encoder(**SAME[change]), up_to=8)
    assert (limit.attempts, limit.signature) == ((), first.signature)


def test_a_model_and_its_factory_have_one_signature():
    prober = hb.Prober(budget="4MiB")
    assert prober.probe(workload(mlp()), up_to=8).signature == prober.probe(workload(mlp), up_to=8).signature


def test_steps_that_are_alike_at_size_two_are_told_apart_at_their_own_size():
    def chunked(most):
        def loss(model, batch):
            size = min(most, len(batch[0]))
            parts = zip(batch[0].split(size), batch[1].split(size), strict=True)
            return sum(checkpoint(classify, model, part, use_reentrant=False) for part in parts)

        return workload(loss=loss)

    prober = hb.Prober(budget="2MiB")
    frugal = prober.probe(chunked(256), up_to=2000)
    greedy = prober.probe(chunked(4096), up_to=2000)
    assert greedy.signature == frugal.signature
    assert greedy.max_batch < frugal.max_batch == 2000
    assert training_peak(chunked(4096), greedy.max_batch) <= 2 * MIB
    assert prober.probe(chunked(256), up_to=2000).max_batch == 2000
    assert prober.probe(chunked(4096), up_to=2000).max_batch == greedy.max_batch


def test_steps_that_differ_only_at_a_large_size_and_beside_optimizer_state_are_told_apart():
    def step(scratch_bytes, model, batch, optimizer):
        if len(batch[0]) > 16 and optimizer.state:
            torch.empty(scratch_bytes, dtype=torch.uint8)
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()

    prober = hb.Prober(budget=16 * MIB)
    light, heavy = (prober.probe(workload(step=partial(step, size)), up_to=64) for size in (1, 32 * MIB))
    assert light.signature == heavy.signature
    assert light.max_batch == 64 and heavy.max_batch <= 16


def test_a_loop_count_in_a_buffer_is_never_a_hit():
    def looping(count):
        model = nn.Sequential(nn.Linear(16, 16))
        model.register_buffer("count", torch.tensor(count))

        def loss(model, batch):
            x = batch[0]
            for _ in range(int(model.count)):
                x = model(x).tanh()
            return x.mean()

        return workload(model, loss=loss)

    prober = hb.Prober(budget="1MiB")
    short, long = prober.probe(looping(1)), prober.probe(looping(20))
    assert short.signature == long.signature
    assert training_peak(looping(20), long.max_batch) <= MIB
    assert prober.probe(looping(1)).max_batch >= 0.9 * short.max_batch


def test_a_step_that_draws_on_pythons_randomness_is_confirmed_again():
    work = workload(loss=lambda model, batch: classify(model, batch) * random.random())
    prober = hb.Prober(budget="4MiB")
    assert prober.probe(work, up_to=8).attempts == prober.probe(work, up_to=8).attempts == (8,)


def test_torchs_flags_are_part_of_the_key():
    prober = hb.Prober(budget="4MiB")
    first = prober.probe(workload(), up_to=8)
    torch.backends.mkldnn.enabled = False
    try:
        other = prober.probe(workload(), up_to=8)
    finally:
        torch.backends.mkldnn.enabled = True
    assert other.signature == first.signature
    assert other.attempts


def test_a_cost_that_comes_every_third_step_is_in_the_signature():
    def periodic(repeats):
        calls = itertools.count(1)

        def loss(model, batch):
            return classify(
                model,
                [part.repeat_interleave(repeats, 0) for part in batch] if next(calls) % 3 == 0 else batch,
            )

        return workload(loss=loss)

    prober = hb.Prober(budget="4MiB")
    assert prober.probe(periodic(10)).max_batch < prober.probe(periodic(1)).max_batch / 5


def test_a_generator_that_the_model_owns_makes_the_trace_inexact():
    model = mlp()
    model.chance = np.random.default_rng(0)
    work = workload(model, loss=lambda model, batch: classify(model, batch) * model.chance.random())
    prober = hb.Prober(budget="4MiB")
    assert prober.probe(work, up_to=8).attempts == prober.probe(work, up_to=8).attempts == (8,)


def test_a_data_set_that_needs_padding_is_not_one_that_does_not():
    def collate(rows):
        is_ragged = len({len(row) for row in rows}) > 1
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), is_ragged

    def loss(model, batch):
        return model(batch[0].repeat(1, 4, 1) if batch[1] else batch[0]).mean()

    even, prober = [torch.ones(8, 16)] * 500, hb.Prober(budget="4MiB")
    limits = [
        prober.probe(workload(data=DataLoader(rows, collate_fn=collate), loss=loss))
        for rows in (even, [*even, torch.ones(2, 16)])
    ]
    assert limits[1].max_batch < limits[0].max_batch / 3


def test_a_distributions_argument_checks_are_no_guess():
    work = workload(loss=lambda m, b: -torch.distributions.Categorical(logits=m(b[0])).log_prob(b[1]).mean())
    prober = hb.Prober(budget="4MiB")
    assert (prober.probe(work, up_to=8).attempts, prober.probe(work, up_to=8).attempts) == ((8,), ())
