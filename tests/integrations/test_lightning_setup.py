"""What a fit does before its first step: callbacks, `setup`, loaders and schedules."""

import copy
import threading

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import DataLoader

from hpo_batch.errors import HpoBatchWarning
from hpo_batch.integrations.lightning import check, workload
from tests.integrations.comparisons import SCALARS, assert_same_course
from tests.integrations.lightning_models import Recorder, Tagger, loader, samples, trainer
from tests.oracle import peak_of

MIB = 2**20
pytestmark = [
    pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning"),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|val_dataloader|overfit|weight_norm)"),
]


class Scheduled(Tagger):
    """Its schedule is `make(module, optimizer)`, stepped after each update."""

    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return loader(64, count=256)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": self.make(self, optimizer), "interval": "step"}]


class ScheduledByHand(Scheduled):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        self.lr_schedulers().step()
        return loss


def by_the_loader(module, optimizer):
    return OneCycleLR(optimizer, 0.01, epochs=2, steps_per_epoch=len(module.train_dataloader()))


def by_the_trainer(module, optimizer):
    return OneCycleLR(optimizer, 0.01, total_steps=module.trainer.estimated_stepping_batches)


def by_a_number(module, optimizer):
    return LambdaLR(optimizer, lambda step: 1 - step / 8)


@pytest.fixture
def rates(prober):
    def fit(model, budget, ckpt_path=None, **options):
        recorder = Recorder()
        ours = trainer(callbacks=[recorder, *options.pop("callbacks", [])], **{"max_epochs": 2} | options)
        fit.plan = check(None, ours, model, too_big="shrink", prober=prober(budget, isolation="inline"))
        ours.fit(model, ckpt_path=ckpt_path)
        return [rate for rate, _ in recorder.updates]

    return fit


@pytest.mark.parametrize(
    ("kind", "make", "options"),
    [
        (Scheduled, by_the_loader, {}),
        (Scheduled, by_a_number, {"accumulate_grad_batches": 2}),
        (ScheduledByHand, by_the_loader, {}),
    ],
)
def test_a_shrink_keeps_the_course_of_a_schedule_made_for_the_larger_batch(rates, kind, make, options):
    assert_same_course(rates(kind(make), MIB * 3 // 2, **options), rates(kind(make), "1GiB", **options))


@pytest.mark.parametrize(
    ("make", "options"), [(by_the_trainer, {}), (by_a_number, {"max_steps": 8, "max_epochs": None})]
)
def test_a_schedule_made_for_the_real_number_of_updates_steps_at_each(rates, make, options):
    seen = rates(Scheduled(make), MIB * 3 // 2, **options)
    assert rates.plan.batch_size < 64 and len(set(seen)) == len(seen) >= 8


@pytest.mark.parametrize("make", [by_the_loader, by_the_trainer])
def test_a_shrunk_fit_resumes_the_schedule_of_one_with_larger_batches(rates, tmp_path, make):
    def saving(folder):
        checkpoints = pl.callbacks.ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)
        return {"callbacks": [checkpoints], "enable_checkpointing": True}

    whole = rates(Scheduled(make), "1GiB", **saving("whole"))
    resumed = rates(Scheduled(make), MIB * 3 // 2, tmp_path / "whole/epoch=0.ckpt", **saving("resumed"))
    assert_same_course(resumed, whole[4:])
    saved = torch.load(tmp_path / "resumed/epoch=1.ckpt", weights_only=True)
    assert saved["lr_schedulers"][0]["last_epoch"] == 8


def test_a_shrink_holds_when_overfitting_rebuilds_the_loader(prober):
    data = samples()

    class Module(Tagger):
        def train_dataloader(self):
            return DataLoader(data, 64, shuffle=True)

    ours, model = trainer(overfit_batches=2), Module()
    plan = check(None, ours, model, too_big="shrink", prober=prober(2 * MIB, isolation="inline"))
    assert peak_of(lambda: ours.fit(Module())) <= 2 * MIB
    assert ours.train_dataloader.batch_size == plan.batch_size < 64


def test_the_modules_own_callbacks_count_as_the_trainers_do(prober):
    class Module(Tagger):
        def configure_callbacks(self):
            accumulation = pl.callbacks.GradientAccumulationScheduler({0: 2})
            return [accumulation, pl.callbacks.StochasticWeightAveraging(0.1, device=None)]

    data = loader(32, count=192)
    with pytest.warns(HpoBatchWarning, match=r"StochasticWeightAveraging keeps a copy.* counts 26\d.*KiB"):
        limit = check(None, trainer(), Module(), data, prober=prober(isolation="inline")).limit
    real = peak_of(lambda: trainer().fit(Module(), data))
    assert real - SCALARS <= limit.peak_bytes <= real * 1.01


def test_an_optimizer_that_a_callback_switches_to_training_is_measured(prober):
    class Modal(torch.optim.Adam):
        is_training = False

        def train(self):
            self.is_training = True

        def step(self, closure):
            assert self.is_training
            return super().step(closure)

    class Switch(pl.Callback):
        def on_train_start(self, trainer, module):
            trainer.optimizers[0].train()

    class Module(Tagger):
        def configure_optimizers(self):
            return Modal(self.parameters())

    parts = check(None, trainer(callbacks=[Switch()]), Module(32), loader(), prober=prober()).limit.breakdown
    assert parts.optimizer == pytest.approx(2 * parts.weights, rel=0.01)


@pytest.mark.parametrize(("obstacle", "isolation"), [("weight_norm", "process"), ("lock", "inline")])
def test_a_module_that_deepcopy_refuses_is_set_up_on_a_copy_all_the_same(prober, obstacle, isolation):
    class Module(Tagger):
        def setup(self, stage):
            self.net.append(nn.Linear(3, 3))
            nn.init.zeros_(self.net[0].weight)

    model = Module(32)
    if obstacle == "lock":
        model.net[3].guards = {"writing": threading.Lock()}
    else:
        nn.utils.weight_norm(model.net[3])
    with pytest.raises((TypeError, RuntimeError)):
        copy.deepcopy(model)
    work = workload(trainer(), model, loader())
    assert prober(isolation=isolation).probe(work, up_to=4).max_batch == 4
    assert len(work.model.net) == len(model.net) + 1 == 7
    assert model.net[0].weight.any() and not work.model.net[0].weight.any()
