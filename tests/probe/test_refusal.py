"""A refusal names its largest tensors, and ends with a budget that does when it is followed."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from hpo_batch.units import parse_budget
from tests import oracle
from tests.models import classify, failing_above, labelled, language_model, mlp, workload


def refusal(work, size, budget, too_big="prune", **options):
    with pytest.raises(hb.DoesNotFit) as refused:
        hb.check(None, work, size, too_big, hb.Prober(budget=budget, **options))
    return str(refused.value)


def budget_in(message):
    return re.search(r"would fit in a budget of ([\d.]+ [KMG]iB)\.$", message)[1]


def follow(message, work, size, too_big="prune", **options):
    """The plan under the budget that the message ends with, and that budget's bytes."""
    budget = budget_in(message)
    plan = hb.check(None, work, size, too_big, hb.Prober(budget=budget, **options))
    return plan, parse_budget(budget).bytes_of(0)


def with_batch_norm(width):
    return nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.Linear(width, 4))


def validated(width, size):
    data = DataLoader(TensorDataset(*labelled(size)), size)
    return workload(partial(mlp, 16, width, 4), evaluate=classify, eval_data=data)


def untraceable(model, batch):
    return classify(model, batch) * (1 + float(batch[0].numpy().max()))


def test_it_names_the_logits_and_points_to_explain():
    message = refusal(language_model(), 64, "8MiB")
    assert re.search(r"is 31\.2 MiB in 4 x float32\[64, 16, 2000\] of head \(addmm, log_softmax", message)
    assert "hb.explain(work, 64)" in message
    assert refusal(language_model(), 64, "8MiB").endswith(message[-40:])  # from the store


@pytest.mark.parametrize(
    ("work", "size", "too_big", "margin"),
    [
        (language_model(), 64, "prune", 0.3),
        (workload(partial(mlp, 16, 1024, 1024, 4)), 8, "prune", 0.05),
        (workload(partial(with_batch_norm, 2**16)), 8, "shrink", 0.05),
        (workload(partial(with_batch_norm, 2**16)), 63, "split", 0.05),
        (workload(loss=untraceable), 4096, "prune", 0.05),
    ],
    ids=["activations", "weights", "shrink", "split", "untraceable"],
)
def test_the_budget_does_and_real_training_nearly_fills_it(work, size, too_big, margin):
    options = {"margin": margin, "isolation": "inline"}
    plan, budget_bytes = follow(
        refusal(work, size, "4MiB", too_big, **options), work, size, too_big, **options
    )
    peak_bytes = oracle.training_peak(work, plan.batch_size, plan=plan if too_big == "split" else None)
    assert 0.85 < peak_bytes / (budget_bytes * (1 - margin)) <= 1


@pytest.mark.parametrize(("size", "cause"), [(8, "validation at batch 4096"), (2048, "batch 2048")])
def test_the_budget_does_for_validation_too(size, cause):
    work = validated(256, 4096)
    message = refusal(work, size, "2MiB", isolation="inline")
    assert message.startswith(cause) and " x float32[" in message
    assert follow(message, work, size, isolation="inline")[0].eval_batch_size == 4096


def test_no_budget_is_named_where_none_would_do_or_none_is_known():
    def fail():
        raise RuntimeError("canUse32BitIndexMath")

    assert "budget" not in refusal(failing_above(5, fail), 8, "8MiB", isolation="inline")
    too_wide = workload(partial(mlp, 16, 2**16, 4), loss=untraceable)
    assert refusal(too_wide, 8, "1MiB", isolation="inline").endswith("shows what budget would do.")


@pytest.mark.null_gpu(gpu="T4", mib=4096, shared=True)
@pytest.mark.parametrize(
    ("work", "size"), [(language_model(), 1000), (validated(2**14, 4096), 1000)], ids=["alone", "validated"]
)
def test_the_budget_does_on_a_gpu(work, size):
    plan, budget_bytes = follow(
        refusal(work, size, "256MiB", isolation="inline"), work, size, isolation="inline"
    )
    assert plan.batch_size == size and plan.device == torch.device("cuda", 0) and budget_bytes < 2**30


@pytest.mark.null_gpu(gpu="T4", mib=4096, shared=True)
def test_it_says_when_the_gpu_cannot_give_that_budget():
    message = refusal(language_model(), 20_000, "256MiB", isolation="inline")
    assert re.search(
        r"cuda:0 can give at most [23]\.\d GiB\. Batch 20000 would fit in a budget of 1\d", message
    )
