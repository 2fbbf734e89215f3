"""`too_big="checkpoint"` under both trainers."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from transformers import GPT2LMHeadModel

import hpo_batch as hb
from hpo_batch.integrations import lightning, transformers
from tests.integrations import lightning_models, transformers_models
from tests.integrations.comparisons import SCALARS, assert_same_bits
from tests.oracle import peak_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


def tight(plain_bytes):
    return hb.Prober(budget=int(0.75 * plain_bytes), isolation="inline")


def gpt():
    config = transformers_models.gpt(dropout=0.1).config
    config.n_layer = 6
    torch.manual_seed(0)
    return GPT2LMHeadModel(config)


@pytest.mark.parametrize("is_built_by_the_trainer", [False, True])
def test_a_transformers_model_gets_its_own_switch_in_some_layers(tmp_path, is_built_by_the_trainer):
    def make():
        model = {"model_init": gpt} if is_built_by_the_trainer else {"model": gpt()}
        return transformers_models.trainer(tmp_path, arguments={"max_steps": 3}, **model)

    prober = tight(peak_of((plain := make()).train))
    trainer = make()  # which seeds the generators anew
    plan = transformers.check(None, trainer, too_big=("checkpoint", "shrink"), prober=prober)
    weight_bytes = 0 if is_built_by_the_trainer else plan.limit.breakdown.weights

    assert peak_of(trainer.train) + weight_bytes - SCALARS <= plan.limit.budget_bytes
    flags = [layer.gradient_checkpointing for layer in trainer.model.transformer.h]
    assert plan.batch_size == 16 and 0 < sum(flags) == plan.checkpointed_blocks < 6
    assert_same_bits(trainer.model, plain.model)

    transformers.check(None, trainer, too_big="checkpoint", prober=hb.Prober(isolation="inline"))
    model = trainer.call_model_init() if trainer.model_init else trainer.model
    assert not any(layer.gradient_checkpointing for layer in model.transformer.h)


class DeepTagger(lightning_models.Tagging, pl.LightningModule):
    def __init__(self, is_late):
        super().__init__()
        self.net = None
        if not is_late:
            self.configure_model()

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            hidden = [
                (nn.Linear(4, 128), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(128, 4)) for _ in range(6)
            ]
            self.net = nn.Sequential(*(nn.Sequential(*layers) for layers in hidden), nn.Linear(4, 3))


@pytest.mark.parametrize("is_late", [False, True], ids=["built", "built in configure_model"])
def test_lightning_trains_the_same_bits_within_the_budget(is_late):
    def fit(trainer, model):
        torch.manual_seed(1)
        return peak_of(lambda: trainer.fit(model, data))

    data, plain, model = lightning_models.loader(count=192), DeepTagger(is_late), DeepTagger(is_late)
    prober, trainer = tight(fit(lightning_models.trainer(), plain)), lightning_models.trainer()
    plan = lightning.check(None, trainer, model, data, too_big=["checkpoint"], prober=prober)

    assert fit(trainer, model) <= plan.limit.budget_bytes
    assert plan.batch_size == 64 and 0 < plan.checkpointed_blocks < 6
    assert_same_bits(model, plain)
