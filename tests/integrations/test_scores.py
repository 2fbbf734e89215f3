"""Under both trainers, memory does not change a loss or a metric."""

import lightning.pytorch as pl
import optuna
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import hpo_batch as hb
from hpo_batch.integrations import lightning, transformers
from tests.integrations import lightning_models
from tests.integrations.transformers_models import QUIET

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|val_dataloader)")

SIZE = 128
GENERATOR = torch.Generator().manual_seed(0)
ROWS = [dict(zip(("x", "labels"), torch.randn(2, 8, generator=GENERATOR), strict=True)) for _ in range(SIZE)]
LOSSES = {
    "mean": F.mse_loss,
    "sum": lambda points, labels: F.mse_loss(points, labels, reduction="sum"),
    "contrastive": lambda points, labels: -(points @ labels.T).log_softmax(1).diagonal().mean(),
}


class Hungry(nn.Module):
    """Its copies of each sample cost memory, and change no value."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.layer = kind, nn.Linear(8, 8)

    def forward(self, x, labels):
        return {"loss": LOSSES[self.kind](self.layer(x[:, None].repeat(1, 512, 1)).tanh().mean(1), labels)}


class Module(pl.LightningModule):
    def __init__(self, kind, reduce_fx="mean"):
        super().__init__()
        self.net, self.reduce_fx = Hungry(kind), reduce_fx

    def training_step(self, batch, batch_idx):
        return self.net(**batch)["loss"]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.net(**batch)["loss"], reduce_fx=self.reduce_fx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.fixture
def tight(prober):
    return prober("2MiB", isolation="inline")


@pytest.fixture
def make_trainer(tmp_path):
    def make(kind, size=SIZE, **options):
        sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": SIZE}
        update = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0}
        args = TrainingArguments(str(tmp_path), use_cpu=True, **QUIET | sizes | update)
        return Trainer(kind and Hungry(kind), args, train_dataset=ROWS, **options)

    return make


@pytest.fixture(params=["transformers", "lightning"])
def run(request, make_trainer):
    """Trains one update and validates, with or without a check. Gives the weights and the validation loss."""

    def with_transformers(kind, size, validates, **options):
        trainer = make_trainer(kind, size, eval_dataset=ROWS if validates else None)
        if options:
            transformers.check(trainer=trainer, **options)
        trainer.train()
        return trainer.model.layer.weight, trainer.evaluate()["eval_loss"] if validates else 0

    def with_lightning(kind, size, validates, **options):
        trainer, module = lightning_models.trainer(limit_train_batches=1), Module(kind)
        loaders = DataLoader(ROWS, size), DataLoader(ROWS, SIZE) if validates else None
        if options:
            lightning.check(options.pop("trial"), trainer, module, *loaders, **options)
        trainer.fit(module, *loaders)
        return module.net.layer.weight, float(trainer.callback_metrics.get("loss", 0))

    return with_transformers if request.param == "transformers" else with_lightning


def test_a_summed_loss_trains_as_the_whole_batch_does(run, tight):
    trial = optuna.create_study().ask()
    split = run("sum", SIZE, False, trial=trial, too_big="split", prober=tight)
    torch.testing.assert_close(split, run("sum", SIZE, False), rtol=0, atol=1e-3)
    assert trial.user_attrs["hpo_batch:outcome"] == "split"


def test_a_contrastive_loss_is_split_only_on_request(run, tight):
    with pytest.raises(hb.DoesNotFit, match="would change the loss"):
        run("contrastive", SIZE, False, trial=None, too_big="split", prober=tight)
    trial = optuna.create_study().ask()
    run("contrastive", SIZE, False, trial=trial, too_big="inexact_split", prober=tight)
    assert "loss differs" in trial.user_attrs["hpo_batch:inexact_split"]


def test_a_mean_is_validated_at_a_lower_size_which_is_recorded(run, tight):
    trial = optuna.create_study().ask()
    lowered = run("mean", 4, True, trial=trial, too_big="shrink", prober=tight)
    torch.testing.assert_close(lowered, run("mean", 4, True), rtol=1e-5, atol=1e-6)
    assert trial.user_attrs["hpo_batch:eval_batch_size"] < SIZE


@pytest.mark.parametrize("kind", ["contrastive", "sum"])
def test_a_validation_loss_that_follows_the_batch_size_is_not_lowered(run, tight, kind):
    with pytest.raises(hb.DoesNotFit, match="lower size would change its result"):
        run(kind, 4, True, trial=None, too_big="shrink", prober=tight)


def test_a_sum_that_lightning_adds_up_is_lowered(tight):
    given = lightning_models.trainer(), Module("sum", "sum"), DataLoader(ROWS, 4), DataLoader(ROWS, SIZE)
    assert lightning.check(None, *given, too_big="shrink", prober=tight).eval_batch_size < SIZE


def test_a_set_that_fits_is_not_lowered_for_the_sake_of_another(tight):
    class TwoSets(Module):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            if dataloader_idx:
                return super().validation_step(batch, batch_idx)
            return self.log("retrieval", LOSSES["contrastive"](self.net.layer(batch["x"]), batch["labels"]))

    given = lightning_models.trainer(), TwoSets("mean"), DataLoader(ROWS, 4), [DataLoader(ROWS, SIZE)] * 2
    with pytest.raises(hb.DoesNotFit, match="retrieval"):
        lightning.check(None, *given, too_big="shrink", prober=tight)


@pytest.mark.parametrize("name", ["per_device_train_batch_size", "batch_size"])
def test_the_best_run_has_the_sizes_that_trained(make_trainer, name):
    sizes = {}

    def build():
        model = Hungry("mean")
        model.layer.register_forward_pre_hook(lambda layer, given: note(layer, len(given[0])))
        return model

    def note(layer, size):
        sizes[layer.training] = max(size, sizes.get(layer.training, 0))

    def space(trial):
        trial.suggest_categorical("width", [SIZE])
        return {"per_device_train_batch_size": trial.suggest_categorical(name, [SIZE])}

    trainer = make_trainer(None, model_init=build, eval_dataset=ROWS)
    isolated = hb.Prober(device="cpu", budget="2MiB")
    best = transformers.hyperparameter_search(trainer, space, n_trials=1, too_big="shrink", prober=isolated)
    assert best.hyperparameters == {
        "width": SIZE,
        name: sizes[True],
        "per_device_eval_batch_size": sizes[False],
    }
    assert sizes[True] < SIZE


@pytest.mark.null_gpu(mib=2048)
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_host_compares_for_a_trainer_whose_gpu_gives_no_values(framework, tmp_path):
    def check(size):
        options = {"too_big": "split", "prober": hb.Prober(budget="128MiB", isolation="inline")}
        rows = ROWS * 64
        if framework == "lightning":
            loaders = DataLoader(rows, size), DataLoader(rows, len(rows))
            return lightning.check(
                None, lightning_models.trainer(), Module("contrastive"), *loaders, **options
            )
        sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": len(rows)}
        args = TrainingArguments(str(tmp_path), **QUIET | sizes)
        trainer = Trainer(Hungry("contrastive"), args, train_dataset=rows, eval_dataset=rows)
        return transformers.check(None, trainer, **options)

    with pytest.raises(hb.DoesNotFit, match="would change the loss"):
        check(4096)
    with pytest.raises(hb.DoesNotFit, match="would change its result"):
        check(4)
