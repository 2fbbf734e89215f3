import gc
from pathlib import Path

import lightning.pytorch as pl
import optuna
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.integrations.lightning import check, workload
from tests.integrations.comparisons import SCALARS, assert_same_bits, assert_same_training, generator_states
from tests.integrations.lightning_models import (
    Adversaries,
    BuiltLate,
    Data,
    Penalized,
    Recorder,
    Tagger,
    Tagging,
    Validated,
    loader,
    samples,
    trainer,
)
from tests.oracle import peak_of
from tests.sandbox.escape import really_write

MIB = 2**20
pytestmark = [
    pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning"),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|val_dataloader)"),
]


class OldTagger(Tagging, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Tagger, {"gradient_clip_val": 1.0}),
        (Tagger, {"accumulate_grad_batches": 2}),
        (Tagger, {"precision": "bf16-mixed"}),
        (Tagger, {"precision": "64-true"}),
        (OldTagger, {"package": pytorch_lightning}),
        (Adversaries, {}),
        (Penalized, {"accumulate_grad_batches": 2}),
    ],
    ids=["clipped", "accumulated", "mixed", "double", "pytorch_lightning", "manual", "custom backward"],
)
def test_the_measured_peak_is_that_of_a_real_fit_and_is_remembered(prober, make, options):
    data = loader(32, count=192)
    limit = check(None, trainer(**options), make(), data, prober=prober()).limit

    real = peak_of(lambda: trainer(**options).fit(make(), data))
    assert real - SCALARS <= limit.peak_bytes <= real * 1.01
    assert limit.attempts == (32,)
    assert check(None, trainer(**options), make(), data, prober=prober()).limit.attempts == ()


@pytest.mark.parametrize("counter", ["batch_idx", "global_step"])
def test_a_penalty_on_every_eighth_batch_is_measured(prober, counter):
    class ByIndex(Tagger):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.loss(batch) if batch_idx % 8 == 7 else 0)

    class ByStep(Tagger):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.loss(batch) if self.global_step % 8 == 7 else 0)

    make, data = ByIndex if counter == "batch_idx" else ByStep, loader(16, count=160)
    limit = check(None, trainer(), make(), data, prober=prober()).limit
    assert limit.peak_bytes >= peak_of(lambda: trainer().fit(make(), data)) - SCALARS


def test_accumulation_by_a_callback_counts_as_accumulation(prober):
    def signature(**options):
        return prober().probe(workload(trainer(**options), Tagger(8), loader()), up_to=2).signature

    scheduled = signature(callbacks=[pl.callbacks.GradientAccumulationScheduler({3: 2})])
    assert scheduled == signature(accumulate_grad_batches=2) != signature()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda optimizer, scheduler: optimizer,
        lambda optimizer, scheduler: [optimizer],
        lambda optimizer, scheduler: ({"optimizer": optimizer},),
        lambda optimizer, scheduler: ([optimizer], [{"scheduler": scheduler, "monitor": "loss"}]),
        lambda optimizer, scheduler: {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"},
    ],
)
def test_every_form_of_configure_optimizers_has_its_state_counted(prober, wrap):
    class Module(Tagger):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return wrap(optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))

    parts = prober().probe(workload(trainer(), Module(32), loader()), up_to=2).breakdown
    assert parts.optimizer == pytest.approx(2 * parts.weights, rel=0.01)


def test_a_check_fires_no_callback_or_logger_and_leaves_the_same_bits(prober, tmp_path):
    class Tripwire(pl.Callback):
        def setup(self, trainer, module, stage):
            really_write(tmp_path / "fired")

        def on_train_batch_start(self, *_):
            really_write(tmp_path / "fired")

    class Chatty(Tagger):
        def on_train_start(self):
            self.logger.log_metrics({"started": 1.0})
            self.logger.save()

    def fit(*probers):
        model, data = Chatty(32, dropout=0.5), Data()
        ours = trainer(
            callbacks=[Tripwire()], logger=pl.loggers.CSVLogger(tmp_path / "logs"), log_every_n_steps=1
        )
        before = generator_states(), dict(vars(model)), dict(vars(data)), dict(vars(ours.strategy))
        for each in probers:
            check(None, ours, model, data, too_big="split", prober=each)
            assert (generator_states(), vars(model), vars(data), vars(ours.strategy)) == before
            assert not (tmp_path / "fired").exists() and not (tmp_path / "logs").exists()
        ours.fit(model, data)
        return model

    assert_same_bits(fit(prober(), prober(), prober("2GiB", isolation="inline")), fit())


@pytest.mark.parametrize(
    ("options", "drop_last"), [({"gradient_clip_val": 0.1}, False), ({"accumulate_grad_batches": 2}, True)]
)
def test_a_split_fit_makes_the_same_updates_within_the_budget(prober, options, drop_last):
    data = samples()
    data.tensors[1][::3, 2:] = -100  # uneven token counts

    def fit(budget, *callbacks):
        ours = trainer(callbacks=list(callbacks), max_epochs=2 if callbacks else 1, **options)
        batches = DataLoader(data, 97, shuffle=True, drop_last=drop_last)
        if budget:
            tokens = lambda batch: batch[1].ne(-100).sum()  # noqa: E731
            plan = check(None, ours, Tagger(), batches, too_big="split", prober=prober(budget), weight=tokens)
            assert (plan.batch_size, plan.accumulation_steps > 1) == (97, True)
        return lambda: ours.fit(Tagger(), batches)

    split, whole = Recorder(), Recorder()
    fit(3 * MIB, split)()
    fit(None, whole)()
    assert_same_training(split, whole)
    assert peak_of(fit(3 * MIB)) <= 3 * MIB < peak_of(fit(None))


def test_an_optimizer_that_calls_its_closure_again_is_split_too(prober):
    class Module(Tagger):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=2, history_size=2)

    def fit(budget):
        model, ours = Module(16), trainer(max_steps=1)
        plan = check(None, ours, model, loader(200), too_big="split", prober=prober(budget))
        ours.fit(model, loader(200))
        return plan.accumulation_steps, nn.utils.parameters_to_vector(model.parameters())

    (chunks, split), (one, whole) = fit("400KiB"), fit("1GiB")
    assert chunks > one == 1
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("too_big", ["shrink", "split"])
def test_a_data_module_and_layers_made_in_setup_train_within_the_budget(prober, too_big):
    model, data, ours = BuiltLate(), Data(128), trainer()
    plan = check(None, ours, model, datamodule=data, too_big=too_big, prober=prober(MIB, margin=0.05))

    assert plan.micro_batch_size < 128
    assert not list(model.parameters()) and not hasattr(data, "training")
    held = sum(tensor.nbytes for tensor in samples().tensors)
    assert peak_of(lambda: ours.fit(model, data)) - held <= MIB
    assert ours.train_dataloader.batch_size == plan.batch_size
    assert data.batch_size == 128


def test_a_second_check_takes_back_the_first_plan(prober):
    ours, model = trainer(), Tagger()
    assert check(None, ours, model, loader(), too_big="shrink", prober=prober(2 * MIB)).batch_size < 64
    check(None, ours, model, loader(), too_big="shrink", prober=prober())
    ours.fit(model, loader())
    assert ours.train_dataloader.batch_size == 64


@pytest.mark.parametrize("training_size", [32, 2])
def test_validation_that_needs_more_is_lowered_or_warned_of(prober, training_size):
    data, tight = (
        (loader(training_size, count=3 * training_size), loader(32, count=40)),
        prober(4 * MIB, margin=0.05),
    )
    ours, models = trainer(), []
    with pytest.warns(HpoBatchWarning, match="validation at batch 32 does not"):
        check(None, ours, Validated(), *data, prober=tight)
    plan = check(None, ours, Validated(), *data, too_big="split", prober=tight)

    assert peak_of(lambda: (models.append(Validated()), ours.fit(models[0], *data))) <= 4 * MIB
    assert plan.micro_batch_size == training_size
    assert 32 > plan.eval_batch_size == max(models[0].sizes)


def test_a_trial_that_does_not_fit_is_pruned_and_batch_norm_is_warned_of(prober):
    trial, model = optuna.create_study().ask(), Tagger()
    model.net.insert(1, nn.BatchNorm1d(8))
    with pytest.raises(optuna.TrialPruned, match="batch 128 needs"):
        check(trial, trainer(), model, loader(128), prober=prober(3 * MIB))
    assert trial.user_attrs["hpo_batch:outcome"] == "too_big"
    with pytest.warns(HpoBatchWarning, match="BatchNorm1d"):
        check(None, trainer(), model, loader(128), too_big="split", prober=prober(3 * MIB))


def test_a_compiled_module_with_its_own_loader_is_probed_and_left_alone(prober):
    class Module(Tagger):
        def train_dataloader(self):
            return loader(self.trainer.max_epochs * 4)

    model = Module(8)
    before = dict(vars(model))
    plan = check(None, trainer(), torch.compile(model, backend="eager"), prober=prober())
    assert (plan.batch_size, plan.limit.attempts) == (4, (4,))
    assert before.items() <= vars(model).items() and "training_step" not in vars(model)


@pytest.mark.parametrize("has_logger", [True, False])
def test_hooks_find_their_loaders_and_save_to_a_folder_that_is_thrown_away(prober, tmp_path, has_logger):
    class Curious(Tagger):
        def on_train_start(self):
            Path(self.logger.log_dir if has_logger else self.trainer.log_dir, "pictures").mkdir()
            really_write(tmp_path / "where", self.trainer.log_dir)
            self.shapes = {labels.shape for _, labels in self.trainer.train_dataloader.dataset}

        def validation_step(self, batch, batch_idx):
            assert len(self.trainer.val_dataloaders.dataset) == 5
            assert batch_idx < self.trainer.num_val_batches[0]

    logs = tmp_path / "logs"
    ours = trainer(default_root_dir=logs, logger=has_logger and pl.loggers.CSVLogger(logs))
    limit = check(None, ours, Curious(8), loader(4, count=9), loader(4, count=5), prober=prober()).limit
    gc.collect()
    assert limit.max_batch == limit.eval_batch == 4
    assert not logs.exists() and not Path((tmp_path / "where").read_text()).exists()


def test_a_step_that_skips_some_batches_is_measured_on_the_others(prober):
    class Skipping(Tagger):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx % 2 else None

    data = loader()
    limit = check(None, trainer(), Skipping(), data, prober=prober()).limit
    assert peak_of(lambda: trainer().fit(Skipping(), data)) - SCALARS <= limit.peak_bytes


def test_a_split_fit_hands_on_the_whole_batchs_outputs_within_the_budget(prober):
    class Module(Tagger):
        def training_step(self, batch, batch_idx):
            hidden = self.net[:2](batch[0]).detach()
            return {
                "loss": self.loss(batch),
                "hidden": hidden,
                "tags": batch[1].flatten(),
                "mean": hidden.mean(),
            }

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert len(outputs["hidden"]) == len(batch[0])
            assert torch.equal(outputs["tags"], batch[1].flatten())
            assert torch.allclose(outputs["mean"], outputs["hidden"].mean())

    ours, data = trainer(), loader(128)
    plan = check(None, ours, Module(), data, too_big="split", prober=prober(4 * MIB))
    assert plan.accumulation_steps > 1
    assert peak_of(lambda: ours.fit(Module(), data)) <= 4 * MIB


def test_a_callback_that_copies_the_weights_is_warned_of():
    with pytest.warns(HpoBatchWarning, match="StochasticWeightAveraging keeps a copy"):
        workload(trainer(callbacks=[pl.callbacks.StochasticWeightAveraging(0.1)]), Tagger(8), loader())


class Iterating(Tagger):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: check(None, trainer(strategy=ModelParallelStrategy()), Tagger(8), loader()),
            "not supported",
        ),
        (lambda: check(None, Tagger(8), trainer(), loader()), "must be a Lightning Trainer"),
        (lambda: check(None, trainer(), OldTagger(8), loader()), "LightningModule of lightning.pytorch"),
        (lambda: check(None, trainer(), Tagger(8)), "no training data"),
        (lambda: check(None, trainer(), Tagger(8), loader(), datamodule=Data()), "not both"),
        (lambda: check(None, trainer(), Tagger(8), {"a": loader(), "b": range(8)}), "range whose"),
        (lambda: check(None, trainer(), Iterating(8), loader()), "dataloader_iter"),
        (lambda: check(None, trainer(), BuiltLate(), loader()), "Setting up the fit failed"),
        (lambda: check(None, trainer(), Adversaries(), loader(), too_big="split"), "automatic optimization"),
        (
            lambda: check(
                None,
                trainer(),
                Tagger(8),
                DataLoader(samples(), batch_sampler=BatchSampler(range(9), 3, False)),
            ),
            "batch_sampler",
        ),
        (lambda: workload(trainer(), Tagger(8), loader()).loss(None, None), "does not train"),
    ],
)
def test_what_cannot_be_probed_is_refused_with_the_reason(call, words):
    with pytest.raises(hb.Error, match=words):
        call()
