"""The probe beside real training on a real card."""

import os
from contextlib import nullcontext

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from benchmarks.card_workloads import CASES, copies
from benchmarks.workloads import SGD, classifier, mlp
from hpo_batch.device.failures import classify
from hpo_batch.memory.gpus import CONTEXT_BYTES
from hpo_batch.units import GIB, MIB
from studies import digits
from tests.gpu import recording, truth

pytestmark = pytest.mark.gpu


def wide(device, model=None):
    """Much memory for little arithmetic."""
    model = model or nn.Sequential(mlp(4, 512, 1), nn.Flatten())
    return classifier(model, copies(torch.randn(16 if device == "cpu" else 4096, 4), torch.tensor(1)), SGD)


def rows():
    path = os.environ["HPO_BATCH_STORE"]
    return hb.Store(path).results() if os.path.exists(path) else []


@pytest.mark.parametrize("name", ["resnet50", "gpt2_bf16", "lstm"])
def test_the_answer_trains_is_near_the_limit_and_is_remembered(name, device, budget):
    work, prober = CASES[name].build(device == "cpu"), hb.Prober(device=device, budget=budget)
    limit = prober.probe(work)
    again = prober.probe(work)
    assert truth.peak_within(work, limit.max_batch, budget, device, steps=4 if device == "cpu" else 100)
    assert limit.max_batch >= 0.85 * truth.true_limit(work, limit.max_batch, budget, device)
    assert (again.max_batch, again.attempts) == (limit.max_batch, ())


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_probe_keeps_nothing_on_the_card_and_leaves_its_generator(card, budget, isolation):
    truth.peak_within(wide(card), 2, budget, card)  # kernels that are loaded stay in the context
    free_bytes, generator = truth.free_on_card(card), torch.cuda.get_rng_state(card)
    assert hb.Prober(device=card, budget=budget, isolation=isolation).probe(wide(card)).attempts
    assert torch.cuda.memory_reserved(card) == 0
    assert isolation == "inline" or torch.cuda.mem_get_info(card)[0] >= free_bytes
    assert torch.cuda.get_per_process_memory_fraction(card) == 1
    assert torch.equal(torch.cuda.get_rng_state(card), generator)


def test_the_whole_card_is_used_by_default(card):
    free_bytes = truth.free_on_card(card)
    limit = hb.Prober(device=card).probe(wide(card))
    assert limit.budget_bytes >= 0.9 * (free_bytes - CONTEXT_BYTES)
    assert truth.peak_within(wide(card), limit.max_batch, None, card, steps=10)


def test_a_neighbour_survives_and_leaves_no_false_row(device, budget, neighbour):
    """On a card it holds half. The host is not ours to fill, so there it holds a token."""
    free_bytes = 4 * budget if device == "cpu" else truth.free_on_card(device)
    most = hb.Prober(device=device, budget=free_bytes * 3 // 4, timeout=20)
    with neighbour(free_bytes // 2):
        if device != "cpu":
            with pytest.raises(hb.DeviceBusy):
                most.probe(wide(device))
            assert rows() == []
        beside = hb.Prober(device=device, budget=budget if device == "cpu" else None).probe(wide(device))
        assert truth.peak_within(wide(device), beside.max_batch, free_bytes // 2, device)
    alone = most.probe(wide(device))
    assert alone.max_batch >= 0.85 * truth.true_limit(
        wide(device), alone.max_batch, free_bytes * 3 // 4, device
    )
    assert alone.max_batch > 1.3 * beside.max_batch


def test_a_model_that_is_on_the_device_already_is_out_of_the_way_and_unchanged(device, budget, neighbour):
    work = wide(device)
    work.model.register_buffer("table", torch.rand(budget // 4 // 4))
    table = work.model.table.clone()
    work.model.to(device)
    # The neighbour leaves room for the budget and two contexts, but not for the model twice.
    spare_bytes = 0 if device == "cpu" else truth.free_on_card(device) - budget - 2 * CONTEXT_BYTES
    with neighbour(spare_bytes) if spare_bytes > 0 else nullcontext():
        limit = hb.Prober(device=device, budget=budget).probe(work)
    assert work.model.table.device == torch.device(device) and torch.equal(work.model.table.cpu(), table)
    work.model.cpu()
    assert truth.peak_within(work, limit.max_batch, budget, device)
    assert limit.max_batch >= 0.85 * truth.true_limit(work, limit.max_batch, budget, device)


def test_a_study_goes_on_after_a_device_side_assert(device, budget):
    def objective(trial):
        index = torch.tensor(99 if trial.number == 0 else 1)
        work = classifier(nn.Embedding(10, 4), copies(index, torch.tensor(1)))
        plan = hb.check(trial, work, batch_size=8, prober=hb.Prober(device=device, budget=budget))
        return torch.ones(plan.batch_size, device=device).sum().item()

    study = optuna.create_study()
    study.optimize(hb.guard(objective), n_trials=2, catch=hb.WorkloadError)
    assert [trial.value for trial in study.trials] == [None, 8]
    assert [row.max_batch for row in rows()] == [8]


def test_the_demo_trains_with_no_late_oom(device):
    study = digits.main(["--short", "--device", device])
    outcomes = [trial.user_attrs["hpo_batch:outcome"] for trial in study.trials]
    assert set(outcomes) <= {"fits", "shrunk", "too_big"} and study.best_trial.user_attrs["accuracy"] > 0.2


def test_the_allocator_model_follows_release_retry_and_oom(card):
    work = CASES["resnet50"].build(False)
    limit = truth.true_limit(work, 2, 2 * GIB, card)
    traces = [recording.allocator_trace(work, size, 2 * GIB, card) for size in (2, limit, 2 * limit)]
    assert traces[-1]["refused"] and traces[-1]["retries"]
    assert [recording.is_modelled(trace) for trace in traces] == [True] * 3


def test_real_exceptions_are_told_apart(card):
    kinds = [classify(recording.rebuilt(failure)).name for failure in recording.real_failures(card)]
    assert kinds == ["OUT_OF_MEMORY", "OUT_OF_MEMORY", "STICKY"]


def test_nvml_agrees_with_cuda(card):
    replies = recording.card_replies(card)
    assert replies["nvml"]["free_bytes"] == pytest.approx(replies["free_bytes"], abs=64 * MIB)
