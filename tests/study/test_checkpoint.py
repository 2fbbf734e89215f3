"""`too_big="checkpoint"` with real training."""

import copy
import gc
import io
import pickle
import random
import weakref
from multiprocessing.reduction import ForkingPickler

import optuna
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hpo_batch as hb
from hpo_batch.errors import UsageError
from hpo_batch.step.checkpointing import checkpoint_blocks
from hpo_batch.store.queries.trials import trials_of
from tests import oracle
from tests.models import MIB, classify, labelled, workload

BUDGET = 4 * MIB
SIZE = 1024


def deep(depth=6, first=nn.Identity):
    def block():
        hidden = nn.Linear(16, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(0.2)
        return nn.Sequential(first(), *hidden, nn.Linear(128, 16))

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), *(block() for _ in range(depth)), nn.Linear(16, 4))


def checkpointed(model):
    return sum("forward" in vars(module) for module in model.modules())


@pytest.fixture
def prober():
    return hb.Prober(budget=2 * BUDGET, isolation="inline")


def assert_trains_alike(first, second, loss=classify):
    """Two passes in each update show what a block's first pass has left to its second."""
    states = []
    for model in (first, second):
        torch.manual_seed(1)
        random.seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (loss(model, labelled(8)) + loss(model, labelled(8))).backward()
            optimizer.step()
        states.append((list(model.state_dict().items()), torch.rand(()).item(), random.random()))
    assert states[0][1:] == states[1][1:]
    for (name, ours), (other_name, theirs) in zip(states[0][0], states[1][0], strict=True):
        assert name == other_name and torch.equal(ours, theirs), name


def test_it_rescues_a_trial_with_the_fewest_blocks_and_the_same_training():
    model, study, prober = deep(), optuna.create_study(study_name="deep"), hb.Prober(budget=2 * BUDGET)
    work = workload(model, evaluate=classify, name="deep")
    plan = hb.check(trial := study.ask(), work, SIZE, "checkpoint", prober)
    study.tell(trial, 1.0)

    count = plan.checkpointed_blocks
    assert (plan.batch_size, plan.accumulation_steps, checkpointed(model)) == (SIZE, 1, count)
    checkpoint_blocks(fewer := deep(), count - 1)
    limit_bytes = plan.limit.budget_bytes
    assert (
        oracle.training_peak(work, SIZE) <= limit_bytes < oracle.training_peak(workload(fewer), SIZE) * 1.02
    )
    assert_trains_alike(model, deep())

    attrs = study.trials[0].user_attrs
    assert (attrs["hpo_batch:outcome"], attrs["hpo_batch:checkpointed_blocks"]) == ("checkpointed", count)
    assert f"with {count} of its 6 blocks checkpointed" in attrs["hpo_batch:message"]
    assert "1 checkpointed" in str(hb.summary(study))
    store = hb.Store()
    with store.database.reading() as connection:
        assert [one.outcome for one in trials_of(connection, "deep")] == ["checkpointed"]
    assert store.results()[0].max_batch == plan.limit.max_batch < SIZE
    assert "cpu" not in [gpu.device for gpu in store.fits("deep", SIZE)]

    again = hb.check(None, workload(deep(), evaluate=classify), SIZE, "checkpoint", prober)
    assert (again.checkpointed_blocks, again.limit.attempts) == (count, ())
    with pytest.raises(hb.DoesNotFit, match='pass too_big="checkpoint"'):
        hb.check(None, workload(deep(), evaluate=classify), SIZE, prober=prober)


def test_it_is_the_exact_remedy_for_a_contrastive_batch(prober):
    def contrastive(model, batch):
        views = model(batch[0])
        return F.cross_entropy(views @ views[:64].T, torch.arange(len(views)) % min(len(views), 64))

    work = workload(deep(), loss=contrastive)
    plan = hb.check(None, work, SIZE, ("split", "checkpoint", "shrink"), prober)
    assert (plan.micro_batch_size, plan.checkpointed_blocks > 0) == (SIZE, True)
    assert oracle.training_peak(work, SIZE, plan=plan) <= plan.limit.budget_bytes


@pytest.mark.filterwarnings("ignore:A split batch is not the same")
def test_it_joins_a_split_where_not_even_the_smallest_batch_fits(prober):
    def long_samples(model, batch):
        return classify(model, (batch[0].repeat_interleave(600, 0), batch[1].repeat_interleave(600)))

    work = workload(deep(), loss=long_samples, evaluate=long_samples)
    plan = hb.check(None, work, 16, ["split", "checkpoint"], prober)
    assert (plan.batch_size, plan.checkpointed_blocks) == (16, 6) and plan.accumulation_steps > 1
    assert oracle.training_peak(work, 16, plan=plan) <= plan.limit.budget_bytes


def test_real_steps_choose_the_blocks_where_the_step_cannot_be_traced(prober):
    work = workload(deep(), loss=lambda model, batch: classify(model, batch) * batch[0].numpy().std())
    plan = hb.check(None, work, SIZE, "checkpoint", prober)
    assert 0 < plan.checkpointed_blocks < 6
    assert oracle.training_peak(work, SIZE) <= plan.limit.budget_bytes


def test_a_block_that_cannot_take_it_leaves_the_trial_to_the_next_remedy(prober):
    model = deep(first=lambda: nn.ReLU(inplace=True))
    with pytest.raises(hb.DoesNotFit, match=r"checkpointed, the step fails .*inplace"):
        hb.check(None, workload(model), SIZE, "checkpoint", prober)
    assert hb.check(None, workload(model), SIZE, ("checkpoint", "shrink"), prober).batch_size < SIZE
    assert not checkpointed(model)


def test_a_shared_model_keeps_it_within_a_trial_and_loses_it_in_the_next(prober):
    model, study = deep(), optuna.create_study()
    first = study.ask()
    count = hb.check(first, workload(model), SIZE, "checkpoint", prober).checkpointed_blocks
    hb.check(first, workload(model), 8, "checkpoint", prober)
    assert checkpointed(model) == count > 0
    study.tell(first, 1.0)
    hb.check(study.ask(), workload(model), 8, "checkpoint", prober)
    assert not checkpointed(model)


def test_after_an_oom_in_training_the_retry_checkpoints_more_blocks(prober):
    @hb.guard
    def objective(trial):
        plan = hb.check(trial, workload(deep()), SIZE, "checkpoint", prober)
        if not trial.number:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return plan.checkpointed_blocks

    (study := optuna.create_study()).optimize(objective, 2)
    first, retry = study.trials
    assert retry.user_attrs["hpo_batch:retry_of"] == 0
    assert retry.value == first.user_attrs["hpo_batch:checkpointed_blocks"] + 1


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_a_compiled_model_trains_alike(has_graph_break):
    class Break(nn.Module):
        def forward(self, inputs):
            torch._dynamo.graph_break()
            return inputs

    def build():
        return deep(2, Break if has_graph_break else nn.Identity)

    torch.compiler.reset()
    checkpoint_blocks(model := build())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not has_graph_break)
    for each in (compiled, plain := build()):
        torch.manual_seed(1)
        classify(each, labelled(8)).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


class Awkward(nn.Module):
    """It has buffers that its forward pass reads and writes, draws from Python, and takes a list."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        self.norm = nn.BatchNorm1d(16, momentum=None)

    def forward(self, *, features):
        return F.dropout(self.norm(self.layer(sum(features))) * random.random()).tanh()


def test_a_second_pass_sees_what_the_first_saw_and_changes_nothing():
    def dense(blocks, batch):
        features = [batch[0]]
        for block in blocks:
            features.append(block(features=features))
        return F.cross_entropy(features[-1], batch[1])

    plain = nn.ModuleList(Awkward() for _ in range(3))
    checkpoint_blocks(model := copy.deepcopy(plain))
    assert checkpointed(model) == 3
    assert_trains_alike(model, plain, dense)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_saved_model_can_be_compiled_to_torchscript():
    checkpoint_blocks(model := deep().eval())
    inputs = torch.randn(4, next(model.parameters()).shape[1])
    assert torch.equal(torch.jit.script(pickle.loads(pickle.dumps(model)))(inputs), model(inputs))


def test_copies_keep_it_and_a_saved_model_does_not_need_the_package():
    checkpoint_blocks(model := deep())
    torch.save(model, saved := io.BytesIO())
    assert b"hpo_batch" not in saved.getvalue()
    assert_trains_alike(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), deep())
    plain_bytes = oracle.training_peak(workload(deep()), 256)
    for twin in (copy.deepcopy(model), pickle.loads(ForkingPickler.dumps(model))):
        assert oracle.training_peak(workload(twin), 256) < plain_bytes / 2
    gc.disable()
    try:
        weight = weakref.ref(model[1][1].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "too_big", [("prune", "split"), {"split"}, ["split", "chekpoint"], [["split"]], None]
)
def test_bad_remedies_are_named(too_big):
    with pytest.raises(UsageError, match="too_big must be"):
        hb.check(None, workload(), 8, too_big)


def test_it_needs_the_model_itself():
    with pytest.raises(UsageError, match="Pass the model itself"):
        hb.check(None, workload(deep), 8, "checkpoint")
