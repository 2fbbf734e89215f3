"""`Prober.largest`, and workloads that only predict."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning, UsageError
from hpo_batch.probe.largest import Measurement, largest_input
from hpo_batch.probe.series import Forecast
from tests import oracle
from tests.models import MIB, mlp, workload
from tests.probe.test_next_action import seeded

BUDGET = 8 * MIB
ALLOWED = int(0.95 * BUDGET)


@pytest.fixture
def prober():
    return hb.Prober(budget=BUDGET, isolation="inline")


@pytest.fixture
def attempts(caplog):
    caplog.set_level(logging.INFO, "hpo_batch.probe")
    return lambda: sum(record.message.startswith("Running") for record in caplog.records)


def simulate(sizes, true_share, traced_share):
    """A GPU, which shows no more of a failure than that it is one."""
    ran = []

    def run(size):
        ran.append(size)
        return Measurement(true_share(size) <= 1, min(true_share(size), 1))

    def forecast(size):
        return Forecast(traced_share(size)) if traced_share else Forecast(0, error="untraceable")

    return largest_input(sizes, forecast, run), ran


@seeded
@given(
    st.floats(0, 0.9),
    st.sampled_from([1, 2, 3]),
    st.integers(1, 200_000),
    st.sampled_from([1, 8, 64]),
    st.one_of(st.floats(0.92, 1.3), st.floats(0.1, 10), st.none()),
)
def test_it_reaches_nine_tenths_of_the_limit_and_a_good_trace_in_three_attempts(
    fixed, power, limit, step, error
):
    def share(size, error=1):
        return fixed + (1 - fixed) * error * (size / (limit + 0.5)) ** power

    sizes = range(step, 100_001, step)
    found, ran = simulate(sizes, share, error and (lambda size: share(size, error)))
    true_limit = min(limit // step * step, sizes[-1])
    assert 0.9 * true_limit <= found <= true_limit and found % step == 0
    assert found in ran or not found
    assert len(ran) <= (3 if error and 0.92 <= error <= 1.3 else 20)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)

    def forward(self, tokens):
        return (self.mix(tokens) @ tokens.mT).softmax(-1) @ tokens


def mean_square(model, batch):
    return model(batch).square().mean()


def attending(length, **options):
    return workload(Attention, lambda size: torch.randn(size, length, 16), loss=mean_square, **options)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_it_finds_the_longest_sequence_where_memory_grows_with_the_square(prober, attempts, batch_size):
    def work(length):
        return attending(length, evaluate=mean_square if batch_size == 1 else None)

    state = torch.get_rng_state()
    length = prober.largest(work, 16, 100_000, batch_size)
    assert torch.equal(state, torch.get_rng_state())
    peaks = [oracle.training_peak(work(n), batch_size) for n in (length, int(length / 0.9))]
    assert peaks[0] <= ALLOWED < peaks[1]
    assert 1 <= (count := attempts()) <= 3
    assert (prober.largest(work, 16, 100_000, batch_size), attempts()) == (length, count)


def test_the_ends_of_the_range(prober):
    assert prober.largest(attending, 20, 100, multiple_of=32) == 96
    assert prober.largest(attending, 600, 700) == 0
    assert [result.max_batch for result in hb.Store().results()] == [8], "a failure at 8 is no limit of 0"


def test_an_error_is_told_from_a_lack_of_memory(prober):
    def with_positions(length):
        def loss(model, batch):
            return mean_square(model, batch + torch.zeros(64, 16)[:length])

        return workload(Attention, attending(length).data, loss=loss)

    with pytest.warns(HpoBatchWarning, match="bounded by an error"):
        assert prober.largest(with_positions, 16, 4096, multiple_of=16) == 64
    with pytest.raises(hb.WorkloadError, match="smallest size, 80"):
        prober.largest(with_positions, 80, 4096)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((attending(8), 1, 2), "function from n"),
        ((mlp, 9, 8), "low=9 is above high=8"),
        ((mlp, 9, 15, 8, 8), "no multiple of 8 from low=9"),
        ((lambda n: hb.Workload(mlp, torch.randn, evaluate=print, multiple_of=3), 1, 8), r"one that is\.$"),
        ((attending, 0, 8), "low"),
        ((str, 1, 8), "Expected a hb.Workload"),
    ],
)
def test_bad_arguments(prober, arguments, words):
    with pytest.raises(UsageError, match=words):
        prober.largest(*arguments)


def test_it_sizes_an_image_for_a_workload_that_only_predicts():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 3))

    def work(side):
        return hb.Workload(model, lambda size: torch.randn(size, 3, side, side), evaluate=mean_square)

    @torch.no_grad()
    def predict(side):
        for _ in range(3):
            batch = work(side).data(2)
            mean_square(model, batch)

    side = hb.Prober(budget=BUDGET).largest(work, 16, 10_000, batch_size=2)
    assert model.training and not model[1].num_batches_tracked
    model.eval()
    assert oracle.peak_of(lambda: predict(side)) <= ALLOWED < oracle.peak_of(lambda: predict(int(side / 0.9)))


def test_predictions_that_pile_up_are_counted_for_the_whole_data_set(prober):
    @torch.no_grad()
    def collect(model, loader):
        return [model(inputs) for (inputs,) in loader]

    model, limits = mlp(16, 2048, 64), []
    for count in (4000, 20_000):
        data = TensorDataset(torch.randn(count, 16))
        limit = prober.probe(hb.Workload(model, data, validate=collect))
        loader = DataLoader(data, limit.max_batch)
        real_bytes = oracle.peak_of(lambda loader=loader: collect(model, loader)) + limit.breakdown.weights
        assert 0.85 * ALLOWED < real_bytes <= ALLOWED
        assert (limit.eval_batch, limit.breakdown.gradients, limit.breakdown.optimizer) == (None, 0, 0)
        limits.append(limit)
    assert limits[0].signature != limits[1].signature
    with pytest.warns(HpoBatchWarning, match="number of samples is unknown"):
        prober.probe(hb.Workload(model, lambda size: (torch.randn(size, 16),), validate=collect), 8)


def test_a_workload_that_only_predicts_is_offered_nothing_that_needs_a_backward_pass(prober):
    work = hb.Workload(mlp(16, 2048, 4), lambda size: torch.randn(size, 16), evaluate=mean_square)
    assert 0 < hb.check(None, work, 4096, "shrink", prober).batch_size < 4096
    with pytest.raises(UsageError, match="only predicts"):
        hb.check(None, work, 4096, "checkpoint", prober)
    assert {option.change for option in hb.explain(work, 8, budget=BUDGET).options} <= {"bf16", "gpu"}
