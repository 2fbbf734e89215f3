"""A split makes one update from the whole batch."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

import hpo_batch as hb
from hpo_batch.micro_batches import chunk_size, chunk_sizes
from hpo_batch.step.accumulation import split_batch
from tests.models import ADAM, MIB, classify, labelled, mlp, uneven_tokens, workload
from tests.oracle import gradient_error, training_peak


def split(work, batch_size, budget="1MiB"):
    plan = hb.check(None, work, batch_size=batch_size, too_big="split", prober=hb.Prober(budget=budget))
    assert plan.accumulation_steps > 1
    assert plan.batch_size == batch_size
    return plan


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(2, 5000), st.integers(1, 5000), st.sampled_from([1, 2]))
def test_chunks_cover_the_batch_fit_the_limit_and_are_equal_when_they_can_be(batch_size, most, fewest):
    most = min(most, batch_size - 1)
    size = chunk_size(batch_size, most, fewest)
    if size is None:
        assert fewest == 2
        assert most == 1 or (most == 2 and batch_size % 2)
        return
    sizes = chunk_sizes(batch_size, size)
    assert sum(sizes) == batch_size
    assert fewest <= min(sizes) <= max(sizes) == size <= most
    if any(batch_size % d == 0 for d in range(fewest, most + 1) if 2 * d >= most):
        assert len(set(sizes)) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch_size", [256, 251])
def test_gradients_equal_the_whole_batchs_with_uneven_token_counts(batch_size):
    work = uneven_tokens()
    plan = split(work, batch_size, "2MiB")
    assert gradient_error(work, plan, work.data(batch_size)) < 1e-5
    assert gradient_error(work, plan, work.data(batch_size - 70)) < 1e-5  # an epoch's last batch
    assert training_peak(work, batch_size, plan=plan) <= 2 * MIB


def test_a_chunk_with_no_tokens_adds_no_nan():
    work = uneven_tokens()
    plan, (tokens, labels) = split(work, 256, "2MiB"), work.data(256)
    labels[:200] = -100
    assert gradient_error(work, plan, (tokens, labels)) < 1e-5


def test_a_split_is_confirmed_as_a_split():
    """Gradients that are alive through a chunk's backward pass leave less room than a whole step has."""
    work = workload(mlp(16, 700, 700, 4), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    whole = hb.Prober(budget="8MiB").probe(work).max_batch
    plan = split(work, 2 * whole, "8MiB")
    assert plan.micro_batch_size < whole
    assert training_peak(work, plan.batch_size, plan=plan) <= 8 * MIB


def test_with_autocast_and_a_gradient_scaler():
    work = workload(autocast=torch.bfloat16)
    plan, batch = split(work, 1024), labelled(1024)
    whole, chunked = copy.deepcopy(work.model), copy.deepcopy(work.model)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        expected = classify(whole, batch)
    expected.backward()
    scaler = torch.amp.GradScaler("cpu")
    loss = plan.backward(chunked, batch, scaler=scaler)
    scaler.unscale_(ADAM(chunked.parameters()))
    assert not loss.requires_grad
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-3, atol=0)
    torch.testing.assert_close(chunked[2].weight.grad, whole[2].weight.grad, rtol=0.02, atol=2e-3)


def test_an_unsplit_plan_gives_the_bits_of_a_plain_backward():
    work, batch = workload(), labelled(32)
    plan = hb.check(None, work, batch_size=32, too_big="split", prober=hb.Prober(budget="4MiB"))
    assert gradient_error(work, plan, batch) == 0


def test_a_batch_that_cannot_be_sliced_is_refused_until_it_is_told_how():
    def time_major(size):
        return torch.randn(5, size, 16)

    def loss(model, batch):
        return model(batch).mean()

    with pytest.raises(hb.Error, match=r"cannot be split.*split="):
        split(workload(data=time_major, loss=loss), 256)
    work = workload(
        data=time_major, loss=loss, split=lambda b, size: b.split(size, 1), weight=lambda b: b.shape[1]
    )
    assert gradient_error(work, split(work, 256), time_major(256)) < 1e-5


def test_a_packed_sequence_and_lists_beside_it_are_split_by_sample():
    sequences = [torch.full((length, 1), float(length)) for length in (2, 5, 3, 4)]
    batch = {
        "x": pack_sequence(sequences, enforce_sorted=False),
        "ids": list("abcd"),
        "scale": torch.tensor(2),
    }
    _, second = split_batch(workload(), batch, 2)
    assert (second["ids"], second["scale"]) == (["c", "d"], 2)
    assert sorted(second["x"].data.flatten().tolist()) == [3] * 3 + [4] * 4


def test_a_custom_step_cannot_be_split():
    with pytest.raises(hb.Error, match="loss="):
        split(workload(step=lambda model, batch, optimizer: None), 512)
