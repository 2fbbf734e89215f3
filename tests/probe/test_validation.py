"""Validation with its own data and size, on the CPU."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.models import ADAM, MIB, classify, labelled, mlp, workload
from tests.oracle import peak_of

BUDGET = 8 * MIB
LONG = TensorDataset(torch.randn(4000, 8, 16), torch.zeros(4000))  # eight times a training sample


def check(work, size=32, **options):
    return hb.check(None, work, size, prober=hb.Prober(budget=BUDGET), **options)


def predict(model, batch):
    return model(batch[0])


def collect(model, loader):
    with torch.no_grad():
        return [model(inputs) for inputs, _ in loader]


def script(build, size, validate, loader):
    model = build()
    optimizer = ADAM(model.parameters())
    for _ in range(2):
        classify(model, labelled(size)).backward()
        optimizer.step()
    validate(model, loader)


def test_without_eval_data_the_size_is_at_most_the_batch_size():
    assert check(workload()).eval_batch_size is None
    plan = check(workload(evaluate=predict), 60_000, too_big="shrink")
    assert plan.eval_batch_size == plan.batch_size < plan.limit.eval_batch


def test_a_loaders_size_is_checked_lowered_or_refused():
    def validate(model, loader):
        with torch.no_grad():
            for batch in loader:
                predict(model, batch)

    assert check(workload(validate=validate, eval_data=DataLoader(LONG, 200))).eval_batch_size == 200
    work = workload(evaluate=predict, eval_data=DataLoader(LONG, 1000))
    with pytest.raises(hb.DoesNotFit, match=r"validation at batch 1000 needs .* fits\. Give eval_data that"):
        check(work)
    plan = check(work, too_big="shrink")
    assert plan.batch_size == 32
    used = peak_of(lambda: script(mlp, 32, validate, DataLoader(LONG, plan.eval_batch_size)))
    assert 0.8 * BUDGET < used <= BUDGET


@pytest.mark.parametrize("seconds_of_real_steps", [0, 5])
def test_what_piles_up_is_counted_to_the_epochs_end(monkeypatch, seconds_of_real_steps):
    monkeypatch.setattr("hpo_batch.step.growth._SECONDS_OF_REAL_STEPS", seconds_of_real_steps)

    def build():
        return mlp(16, 256, 40)  # 5 MiB of outputs over the epoch

    work = workload(build, validate=collect, eval_data=DataLoader(LONG, 400))
    plan = hb.check(None, work, 32, "shrink", hb.Prober(budget=BUDGET, isolation="inline"))
    used = peak_of(lambda: script(build, 32, collect, DataLoader(LONG, plan.eval_batch_size)))
    assert 0.8 * BUDGET < used <= BUDGET


def test_a_bad_validation_sample_is_the_workloads_error():
    inputs, labels = labelled(64)
    labels[50] = 99
    work = workload(evaluate=classify, eval_data=lambda size: (inputs[:size], labels[:size]))
    with pytest.raises(hb.WorkloadError, match="Target 99 is out of bounds"):
        check(work, 64, too_big="shrink")


def test_a_data_function_that_runs_out_of_samples_lowers_its_own_ceiling():
    inputs, labels = labelled(50)

    def few(size):
        return inputs[:size], labels[:size]

    plan = check(workload(evaluate=predict, eval_data=few), 64)
    assert (plan.batch_size, plan.eval_batch_size) == (64, 50)
    limit = hb.Prober(budget=BUDGET).probe(workload(data=few, evaluate=predict), 100)
    assert (limit.max_batch, limit.eval_batch) == (50, 50)


def test_a_pile_that_no_size_can_hold_is_refused_with_its_bytes():
    work = workload(mlp(16, 256, 100), validate=collect, eval_data=DataLoader(LONG, 16))
    with pytest.raises(hb.DoesNotFit, match=r"keeps 12.2 MiB for its 4,000 samples.*to the host"):
        check(work, too_big="shrink")


def test_a_pile_over_an_unknown_number_of_samples_is_a_warning_also_on_a_hit():
    for _ in range(2):
        with pytest.warns(UserWarning, match="keeps 400 B for each sample.*eval_data="):
            check(workload(mlp(16, 256, 100), validate=collect))
