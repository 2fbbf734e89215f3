"""A refusal gives need, budget and what fits in one sentence, and then one fix that works when followed."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from hpo_batch.units import parse_budget
from tests import oracle
from tests.models import LanguageModel, classify, failing_above, labelled, language_model, mlp, workload
from tests.probe import released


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


own_step = workload(step=released.clipped_step)


def validated(width, size):
    data = DataLoader(TensorDataset(*labelled(size)), size)
    return workload(partial(mlp, 16, width, 4), evaluate=classify, eval_data=data)


def untraceable(model, batch):
    return classify(model, batch) * (1 + float(batch[0].numpy().max()))


def test_where_a_smaller_batch_fits_the_fix_is_to_split_or_lower_it():
    message = refusal(language_model(), 64, "8MiB")
    first = r"batch 64 needs [\d.]+ MiB and 7.6 MiB is allowed \(weights [^)]*\); (\d+) fits\."
    fitting = int(re.fullmatch(first + r' Pass too_big="split" to train it as 8 x 8\.', message)[1])
    assert hb.check(None, language_model(), fitting, prober=hb.Prober(budget="8MiB")).batch_size == fitting
    assert refusal(language_model(), 64, "8MiB") == message  # from the store
    assert re.search(r"; (\d+) fits. Allow a batch size of \1 or less.$", refusal(own_step, 4096, "4MiB"))


@pytest.mark.parametrize(
    ("work", "size", "too_big", "margin"),
    [
        (language_model(partial(LanguageModel, 20_000)), 4, "prune", 0.3),
        (workload(partial(mlp, 16, 1024, 1024, 4)), 8, "prune", 0.05),
        (workload(partial(with_batch_norm, 2**16)), 8, "shrink", 0.05),
        (workload(partial(with_batch_norm, 2**16)), 63, "split", 0.05),
    ],
    ids=["activations", "weights", "shrink", "split"],
)
def test_the_budget_does_and_real_training_nearly_fills_it(work, size, too_big, margin):
    options = {"margin": margin, "isolation": "inline"}
    plan, budget_bytes = follow(
        refusal(work, size, "4MiB", too_big, **options), work, size, too_big, **options
    )
    peak_bytes = oracle.training_peak(work, plan.batch_size, plan=plan if too_big == "split" else None)
    assert 0.85 < peak_bytes / (budget_bytes * (1 - margin)) <= 1


def test_the_budget_does_for_validation_too():
    work = validated(2**14, 64)
    message = refusal(work, 8, "2MiB", isolation="inline")
    assert follow(message, work, 8, isolation="inline")[0].eval_batch_size == 64


def test_no_budget_is_named_where_none_would_do_or_none_is_known():
    def fail():
        raise RuntimeError("canUse32BitIndexMath")

    assert "budget" not in refusal(failing_above(5, fail), 8, "8MiB", isolation="inline")
    too_wide = workload(partial(mlp, 16, 2**16, 4), loss=untraceable)
    assert refusal(too_wide, 8, "1MiB", isolation="inline").endswith("checkpointing and more would give.")


@pytest.mark.null_gpu(gpu="T4", mib=4096, shared=True)
@pytest.mark.parametrize(
    "work",
    [language_model(partial(LanguageModel, 100_000)), validated(2**18, 64)],
    ids=["alone", "validated"],
)
def test_the_budget_does_on_a_gpu(work):
    plan, budget_bytes = follow(refusal(work, 16, "64MiB", isolation="inline"), work, 16, isolation="inline")
    assert plan.batch_size == 16 and plan.device == torch.device("cuda", 0) and budget_bytes < 2**30


@pytest.mark.null_gpu(gpu="T4", mib=4096, shared=True)
def test_no_budget_is_named_that_the_gpu_cannot_give():
    message = refusal(language_model(partial(LanguageModel, 100_000)), 2000, "64MiB", isolation="inline")
    assert "budget" not in message and "hb.explain(work, 2000)" in message
