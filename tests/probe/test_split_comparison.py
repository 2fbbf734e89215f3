"""A split is made only if it gives the whole batch's loss and gradients."""

import copy
import dataclasses
import random
import warnings

import numpy as np
import optuna
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from tests.models import classify, labelled, mlp, uneven_tokens, workload
from tests.oracle import gradient_error

SIZE = 512


def split(work, trial=None, too_big="split", budget="1MiB", size=SIZE):
    plan = hb.check(trial, work, size, too_big, hb.Prober(budget=budget, isolation="inline"))
    assert plan.accumulation_steps > 1
    return plan


def contrastive(model, batch):
    return F.cross_entropy(model(batch[0]) @ batch[0][:, :4].T, torch.arange(len(batch[0])))


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def partial_likelihood(model, batch):
    risks = model(batch[0])[batch[0][:, 0].argsort(), 0]
    return (risks.logcumsumexp(0) - risks).mean()


def ranking(model, batch):
    scores, is_above = model(batch[0])[:, 0], batch[1][:, None] > batch[1]
    return (F.softplus(scores - scores[:, None]) * is_above).sum() / is_above.sum().clamp(min=1)


def dice(model, batch):
    predicted, truth = model(batch[0]).sigmoid(), F.one_hot(batch[1], 4)
    return 1 - 2 * (predicted * truth).sum() / (predicted.sum() + truth.sum())


def hardest(model, batch):
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return losses.topk(min(len(losses), 20)).values.mean()


def log_of_mean(model, batch):
    return model(batch[0]).square().mean().log()


def zero_head():
    model = mlp()
    nn.init.zeros_(model[-1].weight), nn.init.zeros_(model[-1].bias)
    return model


def with_spread(model, batch):
    return classify(model, batch) + model(batch[0]).var(0, correction=0).mean()


def noisy(loss, draw):
    return lambda model, batch: loss(model, (batch[0] + draw(batch[0]), batch[1]))


def sorted_by_label():
    return TensorDataset(torch.randn(800, 16), torch.arange(800) // 400)


COUPLED = {
    "contrastive": {"loss": contrastive},
    "partial likelihood": {"loss": partial_likelihood},
    "ranking": {"loss": ranking},
    "ranking on sorted data": {"loss": ranking, "data": sorted_by_label()},
    "Dice": {"loss": dice},
    "Dice under autocast": {"loss": dice, "autocast": torch.bfloat16},
    "hardest samples": {"loss": hardest},
    "log of a mean": {"loss": log_of_mean},
    "log of a mean of ones": {"loss": log_of_mean, "data": lambda size: (torch.ones(size, 16),)},
    "a small term": {"loss": lambda *given: classify(*given) + 1e-3 * contrastive(*given)},
    "a zero head": {"loss": with_spread, "model": zero_head()},
    "beside BatchNorm": {"loss": dice, "model": nn.Sequential(nn.BatchNorm1d(16), mlp())},
    "beside noise": {
        "loss": noisy(log_of_mean, torch.randn_like),
        "model": nn.Sequential(nn.Dropout(), mlp()),
    },
    "a sum beside a mean": {"loss": lambda *given: classify(*given) + summed(*given) / 8},
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_its_samples_is_not_split(name):
    with pytest.raises(hb.DoesNotFit, match=r"would change the loss.*inexact_split"):
        split(workload(**COUPLED[name]), size=2 * SIZE)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.rest = nn.TransformerEncoderLayer(4, 1, 8, dropout=0.3), mlp()

    def forward(self, x):  # with the samples on the second axis
        return self.rest(self.layer(x.view(-1, 4, 4).transpose(0, 1)).transpose(0, 1).flatten(1))


class Recomputing(nn.Sequential):
    def forward(self, x):
        return self[1](checkpoint(lambda x: F.dropout(self[0](x), 0.5), x, use_reentrant=False))


def mixup(model, batch):
    share, partners = random.betavariate(1, 1), torch.randperm(len(batch[0]))
    outputs = model(share * batch[0] + (1 - share) * batch[0][partners])
    return share * F.cross_entropy(outputs, batch[1]) + (1 - share) * F.cross_entropy(
        outputs, batch[1][partners]
    )


def denoising(model, batch):
    noise, level = torch.randn_like(batch[0]), torch.randint(1000, (len(batch[0]), 1)) / 1000
    return F.mse_loss(model(batch[0] + level * noise), noise[:, :4])


def penalized(model, batch):
    return classify(model, batch) + sum(parameter.square().sum() for parameter in model.parameters())


SEPARABLE = {
    "dropout": {"model": Attending()},
    "dropout that is recomputed": {"model": Recomputing(nn.Linear(16, 16), mlp())},
    "frozen BatchNorm": {"model": nn.Sequential(nn.BatchNorm1d(16).eval(), mlp())},
    "spectral norm": {
        "model": nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), mlp())
    },
    "denoising": {"loss": denoising},
    "Mixup": {"loss": mixup},
    "NumPy's noise": {"loss": noisy(classify, lambda x: torch.from_numpy(np.random.randn(*x.shape)).float())},
    "a regularizer": {"loss": penalized},
    "a zero head": {"model": zero_head()},
    "autocast": {"autocast": torch.bfloat16},
    "weights in half precision": {
        "model": mlp(16, 512, 4).bfloat16(),
        "loss": lambda model, batch: classify(model, (batch[0].bfloat16(), batch[1])),
    },
}


@pytest.mark.parametrize("name", SEPARABLE)
def test_a_mean_over_samples_is_split_with_no_warning(name):
    with warnings.catch_warnings(action="error", category=HpoBatchWarning):
        assert not split(workload(**SEPARABLE[name]), size=2 * SIZE)._is_summed


@pytest.mark.parametrize("size", [SIZE, SIZE - 3])
def test_a_summed_loss_is_added_up(size):
    work = workload(loss=summed)
    plan, batch = split(work, size=size), labelled(size)
    assert gradient_error(work, plan, batch) < 1e-5
    torch.testing.assert_close(plan.backward(work.model, batch), summed(work.model, batch).detach())


def test_a_mean_over_tokens_needs_its_weight():
    work = uneven_tokens()
    split(work, budget="2MiB", size=256)
    with pytest.raises(hb.DoesNotFit, match="weight="):
        split(dataclasses.replace(work, weight=None), budget="2MiB", size=256)


def test_each_trial_is_compared_afresh_though_the_store_answers():
    def work(coefficient):
        return workload(loss=lambda *given: classify(*given) + coefficient * log_of_mean(*given))

    split(work(0.0))
    assert not split(work(0.5), too_big="inexact_split").limit.attempts
    with pytest.raises(hb.DoesNotFit, match="would change the loss"):
        split(work(0.5))
    split(work(0.0))


def test_a_split_that_raises_is_refused():
    class Bags(nn.Sequential):
        def forward(self, ids, offsets):
            return self[1](self[0](ids, offsets))

    loader = DataLoader(range(SIZE), SIZE, collate_fn=lambda ids: (torch.tensor(ids), torch.arange(len(ids))))
    work = workload(Bags(nn.EmbeddingBag(SIZE, 16), mlp()), loader, loss=lambda model, b: model(*b).mean())
    with pytest.raises(hb.DoesNotFit, match=r"is not split.*raised.*offsets.*split="):
        split(work)


def test_trials_record_an_inexact_split_and_batch_norm_warns_once():
    cases = [
        (workload(), "split"),
        (workload(loss=log_of_mean), "inexact_split"),
        *[(workload(nn.Sequential(nn.BatchNorm1d(16), mlp())), "split")] * 2,
    ]
    study = optuna.create_study()
    with pytest.warns(HpoBatchWarning, match="not the same training.*BatchNorm1d") as heard:
        for work, too_big in cases:
            split(work, study.ask(), too_big)
    assert len(heard) == 1
    causes = hb.summary(study).inexact_splits
    assert causes == {t.number: t.user_attrs["hpo_batch:inexact_split"] for t in study.trials[1:]}
    assert "loss differs" in causes[1] and "BatchNorm1d" in causes[3]
    assert "Inexact:     3 of the splits" in str(hb.summary(study))


def test_all_completed_trials_of_a_contrastive_model_score_the_same_at_any_budget():
    model, batch, budgets = mlp(), labelled(256), ["512KiB", "1MiB", "4MiB", "16MiB"]

    def objective(trial):
        prober, own = hb.Prober(budget=trial.suggest_categorical("budget", budgets)), copy.deepcopy(model)
        work = workload(own, loss=contrastive)
        return hb.check(trial, work, 256, "split", prober).backward(own, batch).item()

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"budget": budgets}))
    study.optimize(objective)
    scores = [trial.value for trial in study.trials if trial.value is not None]
    assert scores == [contrastive(model, batch).item()] * 2
    assert all("would change the loss" in message for message in hb.summary(study).prunes.values())


@pytest.mark.null_gpu(mib=2048)
def test_a_gpu_that_gives_no_values_leaves_the_comparison_to_the_host():
    def split_on_gpu(loss):
        return hb.check(
            None, workload(mlp(16, 8192, 4), loss=loss), 16384, "split", hb.Prober(budget="512MiB")
        )

    assert split_on_gpu(summed)._is_summed
    with pytest.raises(hb.DoesNotFit, match="would change the loss"):
        split_on_gpu(log_of_mean)
