"""The probe follows Lightning's own loops: their hooks, their several loaders, and testing."""

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from lightning.pytorch.utilities import CombinedLoader

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.integrations.lightning import check
from tests.integrations.comparisons import assert_same_training
from tests.integrations.lightning_models import Recorder, Tagger, Validated, loader, trainer
from tests.oracle import peak_of

MIB = 2**20
pytestmark = [
    pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning"),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|val_dataloader|infer the `batch_size`)"),
]


@pytest.mark.parametrize("hook", ["on_validation_model_eval", "on_validation_epoch_start"])
def test_a_hook_may_switch_gradients_on_for_all_of_validation(inline, hook):
    class Forces(Tagger):
        def validation_step(self, batch):
            positions = batch[0].clone().requires_grad_()
            torch.autograd.grad(self.net(positions).sum(), positions)

    setattr(Forces, hook, lambda self: (self.eval(), torch.set_grad_enabled(True)))
    ours, data = trainer(), (loader(2, count=6), loader(256, count=512))
    plan = check(None, ours, Forces(), *data, too_big="shrink", prober=inline(4 * MIB))
    assert plan.eval_batch_size < 256
    assert 0.8 * 4 * MIB <= peak_of(lambda: ours.fit(Forces(), *data)) <= 4 * MIB


class TwoLoaders(Tagger):
    def training_step(self, batch):
        labelled, unlabelled = batch["labelled"], batch["others"][0]
        self.sizes = getattr(self, "sizes", None) or (len(labelled[0]), len(unlabelled[0]))
        return self.loss(labelled) + self.net(unlabelled[0]).square().mean()


def two_loaders(counts=(128, 384)):
    return {"labelled": loader(32, count=counts[0]), "others": [loader(96, count=counts[1])]}


@pytest.mark.parametrize("mode", [None, "min_size"])
def test_several_training_loaders_shrink_in_proportion(inline, mode):
    data = CombinedLoader(two_loaders(), mode) if mode else two_loaders()
    ours, trained = trainer(), []
    plan = check(None, ours, TwoLoaders(), data, too_big="shrink", prober=inline(4 * MIB))
    peak = peak_of(lambda: (trained.append(TwoLoaders()), ours.fit(trained[0], data)))

    assert 0.8 * 4 * MIB <= peak <= 4 * MIB
    assert trained[0].sizes == pytest.approx((plan.batch_size / 3, plan.batch_size), abs=1.5)
    assert check(None, trainer(), TwoLoaders(), data, prober=inline("1GiB")).batch_size == 96


def test_a_split_of_several_loaders_makes_the_same_updates(inline):
    split, whole, data = Recorder(), Recorder(), two_loaders((80, 240))
    ours = trainer(callbacks=split)
    plan = check(None, ours, TwoLoaders(), data, too_big="split", prober=inline(4 * MIB))
    ours.fit(TwoLoaders(), data)
    trainer(callbacks=whole).fit(TwoLoaders(), data)

    assert plan.accumulation_steps > 1
    assert_same_training(split, whole)
    with pytest.raises(hb.Error, match="drop_last=True"):
        check(None, trainer(), TwoLoaders(), two_loaders((70, 240)), too_big="split")


def test_a_shrink_keeps_to_the_multiple_that_is_asked_for(inline):
    plan = check(
        None, trainer(), Tagger(), loader(280), too_big="shrink", multiple_of=7, prober=inline(4 * MIB)
    )
    assert plan.batch_size < 280 and plan.batch_size % 7 == 0


class Tested(Validated):
    __test__ = False

    def validation_step(self, batch):
        self.log("size", self.net(batch[0].repeat(1, 16, 1)).square().mean())

    def test_step(self, batch):
        self.log("mean", self.net(batch[0].repeat(1, 16, 1)).mean())

    def predict_step(self, batch):
        return self.net(batch[0].repeat(1, 16, 1))[:, 0].clone()


def test_testing_and_prediction_are_lowered_with_validation(inline):
    ours, data = trainer(), loader(64, count=128)
    check(None, ours, Tested(), loader(2, count=6), data, too_big="shrink", prober=inline(4 * MIB))
    assert (
        peak_of(lambda: (ours.test(Tested(), data, verbose=False), ours.predict(Tested(), data))) <= 4 * MIB
    )


def test_a_test_whose_metric_depends_on_the_batch_size_is_not_lowered(inline):
    class Ranked(Tested):
        def test_step(self, batch):
            scores = self.net(batch[0]).flatten(1)
            self.log("in_batch", (scores @ scores.T).logsumexp(1).mean())

    ours, data = trainer(), loader(64, count=128)
    with pytest.warns(HpoBatchWarning, match=r"trainer\.test is not.*in_batch"):
        check(None, ours, Ranked(), loader(2, count=6), data, too_big="shrink", prober=inline(4 * MIB))
    assert ours.test(Ranked(), data, verbose=False) == trainer().test(Ranked(), data, verbose=False)
    assert len(ours.predict(Ranked(), data)) > 2


class Staged(Tagger):
    def __init__(self, step=10**6, epoch=10**6):
        super().__init__()
        self.step, self.epoch, self.backbone = step, epoch, self.net[:-1].requires_grad_(False)

    def on_train_epoch_end(self):
        if self.current_epoch == self.epoch:
            self.requires_grad_(True)

    def training_step(self, batch):
        return self.loss(
            [part.repeat_interleave(3 if self.global_step > self.step else 1, 0) for part in batch]
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize(
    ("start", "callbacks"),
    [({"step": 30}, list), ({"epoch": 18}, list), ({}, lambda: [BackboneFinetuning(19)]), ({}, list)],
    ids=["global_step", "current_epoch", "callback", "never reached"],
)
@pytest.mark.filterwarnings("ignore:The provided params")
def test_the_heaviest_stage_that_a_fit_reaches_decides(inline, start, callbacks):
    ours, data = trainer(max_epochs=20, limit_train_batches=2, callbacks=callbacks()), loader(300, count=600)
    check(None, ours, Staged(**start), data, too_big="shrink", prober=inline(4 * MIB))
    assert 0.8 * 4 * MIB <= peak_of(lambda: ours.fit(Staged(**start), data)) <= 4 * MIB
