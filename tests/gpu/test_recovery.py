"""What follows an OOM or a refusal. A cap makes the OOM real on a GPU of any size."""

import copy
import re

import optuna
import pytest
import torch

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.units import MIB, parse_budget
from tests import null_gpu
from tests.gpu import truth
from tests.workloads.cpu import SGD, classifier, classify, mlp
from tests.workloads.full_size import copies

pytestmark = pytest.mark.null_gpu(gpu="H100", shared=True)
BUDGET = 512 * MIB


def wide():
    model = torch.nn.Sequential(mlp(4, 4096, 1), torch.nn.Flatten())
    return classifier(model, copies(torch.randn(64, 4), torch.tensor(1)), SGD)


def undescribed(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def test_a_point_that_holds_more_than_it_describes_is_retried_and_its_peak_is_recorded():
    def objective(trial):
        plan = hb.check(trial, wide(), 4096, "shrink", hb.Prober(device="auto", budget=BUDGET))
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.device(plan.device):
            held = undescribed(BUDGET // 4)
            truth.train(wide(), plan.batch_size, steps=3)
        del held
        return torch.cuda.max_memory_allocated()

    study = optuna.create_study()
    with pytest.warns(HpoBatchWarning, match="its workload describes"):
        study.optimize(hb.guard(objective), n_trials=2)
    assert [trial.user_attrs["hpo_batch:outcome"] for trial in study.trials] == ["late_oom", "shrunk"]
    assert 0.7 * BUDGET < study.best_trial.user_attrs["hpo_batch:peak_bytes"] == study.best_value <= BUDGET
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_split_that_runs_out_of_memory_is_run_again_to_the_same_gradients():
    work = wide()
    plan, batch = hb.check(None, work, 512, "split", hb.Prober(budget=BUDGET)), work.data(512)
    split, whole = copy.deepcopy(work.model).cuda(), copy.deepcopy(work.model).cuda()
    with truth.capped(BUDGET), pytest.warns(HpoBatchWarning, match="ran out of memory"):
        held = undescribed(BUDGET * 5 // 8)
        plan.backward(split, batch)
        del held
    if not null_gpu.active():  # it computes no values
        classify(whole, [part.cuda() for part in batch]).backward()
        ours, theirs = ([each.grad for each in model.parameters()] for model in (split, whole))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_refusals_budget_does_and_explain_foresees_the_limit():
    with pytest.raises(hb.DoesNotFit) as refused:
        hb.check(None, wide(), 512, prober=hb.Prober(budget="1MiB"))
    budget = re.search(r"a budget of (.+)\.$", str(refused.value))[1]
    assert hb.check(None, wide(), 512, prober=hb.Prober(budget=budget)).batch_size == 512
    budget_bytes = parse_budget(budget).bytes_of(0)
    assert truth.peak_within(wide(), 512, budget_bytes) > 0.8 * budget_bytes
    limit = hb.Prober(budget=BUDGET).probe(wide())
    assert hb.explain(wide(), 512, budget=BUDGET).max_batch == pytest.approx(limit.max_batch, rel=0.05)
