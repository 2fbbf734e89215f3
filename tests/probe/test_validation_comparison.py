"""A validation size is lowered only if validation's result stays the same."""

import time

import optuna
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.models import classify, labelled, workload

SIZE = 256


def outputs(model, batch):
    """It takes far more memory than training does."""
    return model(batch[0][:, None].expand(-1, 16, -1)).mean(1)


def mean(model, batch):
    return F.cross_entropy(outputs(model, batch), batch[1])


def over_tokens(model, batch):
    counts = batch[0] > 0
    return (outputs(model, batch).repeat(1, 4).square() * counts).sum() / counts.sum()


def correct(model, batch):
    return (outputs(model, batch).argmax(1) == batch[1]).sum().item()


def contrastive(model, batch):
    return F.cross_entropy(outputs(model, batch) @ batch[0][:, :4].T, torch.arange(len(batch[0])))


def ranking(model, batch):
    scores, is_above = outputs(model, batch)[:, 0], batch[0][:, :1] > batch[0][:, 0]
    return (F.softplus(10 * (scores - scores[:, None])) * is_above).sum() / is_above.sum()


def averaged(evaluate):
    return lambda model, loader: sum(evaluate(model, batch).item() for batch in loader) / len(loader)


def root_of_epoch(model, loader):
    return torch.cat([outputs(model, batch).detach() for batch in loader]).square().mean().sqrt().item()


def check(trial=None, too_big="shrink", **options):
    options.setdefault("eval_data", DataLoader(TensorDataset(*labelled(2 * SIZE)), SIZE))
    size = 8 if options["eval_data"] else SIZE
    return hb.check(trial, workload(**options), size, too_big, hb.Prober(budget="2MiB", isolation="inline"))


UNCHANGED = {
    "mean": {"evaluate": mean},
    "mean under autocast": {"evaluate": mean, "autocast": torch.bfloat16},
    "mean over tokens": {"evaluate": over_tokens},
    "sums and a mean": {"evaluate": lambda m, b: {"loss": mean(m, b), "counts": [correct(m, b), len(b[1])]}},
    "predictions": {"evaluate": lambda model, batch: (outputs(model, batch).numpy(), batch[1].tolist())},
    "maximum": {"evaluate": lambda model, batch: outputs(model, batch).max()},
    "noise": {
        "evaluate": lambda model, batch: mean(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))
    },
    "a time": {"evaluate": lambda model, batch: (mean(model, batch), time.time_ns() % 1000003)},
    "no number": {"evaluate": lambda model, batch: str(contrastive(model, batch).shape)},
    "our own size": {"evaluate": mean, "eval_data": None},
    "loop": {"validate": averaged(mean)},
    "loop over tokens": {"validate": averaged(over_tokens)},
    "loop with a metric of the epoch": {"validate": root_of_epoch},
}
CHANGED = {
    "contrastive": {"evaluate": contrastive},
    "beside a mean": {
        "evaluate": lambda model, batch: {"a": mean(model, batch), "b": contrastive(model, batch)}
    },
    "ranking": {"evaluate": ranking},
    "predictions that share a softmax": {"evaluate": lambda model, batch: outputs(model, batch).softmax(0)},
    "a data function": {"evaluate": contrastive, "eval_data": labelled},
    "our own size": {"evaluate": contrastive, "eval_data": None},
    "loop": {"validate": averaged(contrastive)},
    "loop that averages sums": {
        "validate": averaged(lambda model, batch: outputs(model, batch).square().sum())
    },
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_result_that_stays_the_same_is_validated_at_a_lower_size(name):
    torch.manual_seed(0)
    trial = optuna.create_study().ask()
    assert (
        0
        < check(trial, **UNCHANGED[name]).eval_batch_size
        == trial.user_attrs["hpo_batch:eval_batch_size"]
        < SIZE
    )


@pytest.mark.parametrize("name", CHANGED)
def test_a_result_that_would_change_refuses_the_trial(name):
    torch.manual_seed(0)
    options = {"eval_data": DataLoader(TensorDataset(*labelled(2 * SIZE)), SIZE), **CHANGED[name]}
    with pytest.raises(hb.DoesNotFit, match=r"A lower size would change its result.*every trial"):
        hb.check(None, workload(**options), SIZE, "shrink", hb.Prober(budget="2MiB", isolation="inline"))


def test_the_size_that_a_refusal_names_is_admitted():
    with pytest.raises(hb.DoesNotFit) as refusal:
        check(evaluate=contrastive)
    size = int(str(refusal.value).partition("one batch size of ")[2].split()[0])
    plan = check(evaluate=contrastive, eval_data=DataLoader(TensorDataset(*labelled(SIZE)), size))
    assert plan.eval_batch_size == size


def test_the_summary_shows_lower_sizes_only():
    study = optuna.create_study()
    check(study.ask(), evaluate=classify)
    size = check(study.ask(), evaluate=mean).eval_batch_size
    assert hb.summary(study).eval_batch_sizes == {1: size}
    assert f"lowered in 1 of the trials, down to {size} in trial 1" in str(hb.summary(study))
