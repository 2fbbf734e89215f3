"""Training and validation share one allocator, and each pins the other's segments."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests import null_gpu
from tests.gpu import truth

pytestmark = pytest.mark.null_gpu(mib=3072, shared=True)


def build():
    return nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 4))


def mean_output(model, batch):
    return model(batch[0]).square().mean()


def rows(size, length=256):
    return [torch.zeros(size, length, 4)]


def workload(**options):
    options = {"loss": mean_output, "evaluate": mean_output, "optimizer": torch.optim.AdamW} | options
    return hb.Workload(build, rows, **options)


def validation_set(batch_size, length=256):
    return DataLoader(TensorDataset(torch.zeros(1, length, 4).expand(4 * batch_size, -1, -1)), batch_size)


@pytest.fixture(autouse=True)
def empty_gpu():
    truth.free_bytes()


def test_one_attempt_confirms_both_sizes_and_epochs_run_at_them():
    limit = hb.Prober().probe(workload())
    assert len(limit.attempts) == 1
    assert limit.max_batch / 2 <= limit.eval_batch <= limit.max_batch
    assert truth.peak_within(workload(), limit.max_batch, None, eval_size=limit.eval_batch)
    assert limit.max_batch >= 0.9 * truth.true_limit(workload(), limit.max_batch, limit.budget_bytes, 2)
    again = hb.Prober().probe(workload())
    assert (again.max_batch, again.eval_batch, again.attempts) == (limit.max_batch, limit.eval_batch, ())


def test_a_pass_beside_larger_training_serves_a_smaller_request():
    limit = hb.Prober().probe(workload())
    contexts = null_gpu.contexts_made()
    plan = hb.check(None, workload(), limit.max_batch // 3)
    assert (plan.eval_batch_size, plan.limit.attempts) == (plan.batch_size, ())
    assert null_gpu.contexts_made() == contexts + 1, "the tracer's"


def test_a_pass_beside_larger_training_is_run_again_where_the_allocator_model_doubts_it(monkeypatch):
    prober = hb.Prober(budget="1GiB")
    limit = prober.probe(work := workload(eval_data=validation_set(16)))
    monkeypatch.setattr("hpo_batch.memory.model.fits_epochs", lambda *given, **_: given[2] is None)
    plan = hb.check(None, work, limit.max_batch - 1, prober=prober)
    assert (plan.eval_batch_size, plan.limit.attempts) == (16, (limit.max_batch - 1,))


def test_validation_is_larger_than_training_only_where_both_fit_side_by_side():
    limit = hb.Prober().probe(workload())
    asked = int(1.5 * limit.max_batch)
    work = workload(eval_data=validation_set(asked))
    assert hb.check(None, work, 8, too_big="shrink").eval_batch_size == asked
    plan = hb.check(None, work, limit.max_batch, too_big="shrink")
    assert plan.batch_size == limit.max_batch >= plan.eval_batch_size


def test_heavier_validation_is_lowered_before_training_and_the_user_hears_of_expandable_segments():
    alone = hb.Prober().probe(workload(evaluate=None))
    work = workload(eval_data=validation_set(alone.max_batch, length=1024))
    with pytest.warns(UserWarning, match="differ in shape.*expandable_segments:True"):
        plan = hb.check(None, work, 2 * alone.max_batch, too_big="shrink")
    assert plan.batch_size >= 0.9 * alone.max_batch
    assert 0 < plan.eval_batch_size < plan.batch_size
    heavier = workload(evaluate=lambda model, batch: mean_output(model, [batch[0].repeat(1, 4, 1)]))
    assert truth.peak_within(heavier, plan.batch_size, None, eval_size=plan.eval_batch_size)
    with pytest.raises(hb.DoesNotFit, match=f"validation at batch {alone.max_batch} needs"):
        hb.check(None, work, plan.batch_size)


def test_validation_is_confirmed_beside_a_split():
    limit = hb.Prober().probe(workload())
    with warnings.catch_warnings(action="ignore"):  # the null GPU's gradients have no values to compare
        plan = hb.check(None, workload(), 4 * limit.max_batch, too_big="split")
    assert plan.accumulation_steps > 1
    assert plan.micro_batch_size / 2 <= plan.eval_batch_size < plan.batch_size


@pytest.mark.null_gpu(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
def test_with_expandable_segments_validation_may_be_larger_than_training():
    limit = hb.Prober().probe(workload())
    assert limit.eval_batch > 1.5 * limit.max_batch
    assert "expandable" not in str(limit)
    assert truth.peak_within(workload(), limit.max_batch, None, eval_size=limit.eval_batch)
