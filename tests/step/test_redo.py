"""After an OOM inside `plan.backward`, a split goes on with the whole batch's gradients."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from tests.models import classify, labelled, mlp, workload

pytestmark = pytest.mark.filterwarnings("ignore:A micro-batch of")
SIZE = 48


class RunsOut:
    """A loss that runs out of memory above a size, from its `first` call on, going forward or backward."""

    def __init__(self, most, when, first=0, loss=classify):
        self.most, self.when, self.first, self.loss, self.sizes = most, when, first, loss, []

    def __call__(self, model, batch):
        self.sizes.append(len(batch[0]))
        if len(batch[0]) <= self.most or len(self.sizes) <= self.first:
            return self.loss(model, batch)
        if self.when == "forward":
            self.fail()
        # Halfway back, when the last layer has its gradients and the first has not.
        hook = model[0].register_forward_hook(lambda _, __, output: output.register_hook(self.fail) and None)
        with hook:
            return self.loss(model, batch)

    def fail(self, *_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    prober = hb.Prober(store=tmp_path_factory.mktemp("redo") / "store.db", budget="8MiB", isolation="inline")
    return {too_big: hb.check(None, workload(), SIZE, too_big, prober) for too_big in ("split", "shrink")}


@pytest.fixture
def plan_with(plans):
    def make(loss, micro_batch_size=SIZE, **options):
        plan = plans["split"]
        redo = replace(plan._redo, micro_batch_size=micro_batch_size, compare=None)
        return replace(plan, _work=workload(loss=loss, **options), _redo=redo)

    return make


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def whole(model, *batches, loss=classify):
    twin = copy.deepcopy(model)
    twin.zero_grad()
    losses = [loss(twin, batch) for batch in batches]
    sum(losses).backward()
    return losses[-1].detach(), gradients(twin)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(("micro_batch_size", "first"), [(SIZE, 0), (16, 0), (16, 2)])
def test_the_gradients_are_the_whole_batchs(plan_with, micro_batch_size, first, when, set_to_none):
    model, loss = mlp(), RunsOut(5, when, first)
    plan = plan_with(loss, micro_batch_size)
    classify(model, labelled(4)).backward()
    for step, size in enumerate([SIZE, SIZE - 7]):
        model.zero_grad(set_to_none)
        batch, loss.sizes[:] = labelled(size), loss.sizes if step == 0 else [0] * first
        value = plan.backward(model, batch)
        torch.testing.assert_close((value, gradients(model)), whole(model, batch), rtol=1e-5, atol=1e-7)
    assert max(loss.sizes) <= 5, "the second batch starts at the size that the first ended with"


def test_weights_of_tokens_hold_in_the_smaller_micro_batches(plan_with):
    model, (inputs, labels) = mlp(), labelled(SIZE)
    labels[3:29] = -100
    plan = plan_with(RunsOut(5, "forward", first=1), 16, weight=lambda batch: (batch[1] != -100).sum())
    value = plan.backward(model, (inputs, labels))
    torch.testing.assert_close(
        (value, gradients(model)), whole(model, (inputs, labels)), rtol=1e-5, atol=1e-7
    )


def test_earlier_gradients_survive_an_oom_in_the_forward_pass(plan_with):
    model, batches = mlp(), (labelled(SIZE), labelled(SIZE))
    plan = plan_with(RunsOut(12, "forward", first=3), 24)
    plan.backward(model, batches[0])
    with pytest.warns(HpoBatchWarning, match="micro-batch of 24 ran out of memory.* at most 12"):
        plan.backward(model, batches[1])
    torch.testing.assert_close(gradients(model), whole(model, *batches)[1], rtol=1e-5, atol=1e-7)


def test_the_oom_is_raised_where_earlier_gradients_would_be_lost(plan_with):
    model, plan = mlp(), plan_with(RunsOut(5, "backward", first=1))
    plan.backward(model, labelled(SIZE))
    with pytest.raises(torch.OutOfMemoryError):
        plan.backward(model, labelled(SIZE))


def test_or_where_a_parameter_of_the_loss_would_count_twice(plan_with):
    scale = nn.Parameter(torch.ones(()))
    plan = plan_with(RunsOut(5, "backward", loss=lambda model, batch: scale * classify(model, batch)))
    with pytest.raises(torch.OutOfMemoryError):
        plan.backward(mlp(), labelled(SIZE))


@pytest.mark.parametrize(("model", "smallest"), [(mlp(), 1), (nn.Sequential(nn.BatchNorm1d(16), mlp()), 3)])
def test_or_where_no_micro_batch_is_smaller(plan_with, model, smallest):
    loss = RunsOut(0, "forward")
    with pytest.raises(torch.OutOfMemoryError):
        plan_with(loss).backward(model, labelled(SIZE))
    assert loss.sizes[-1] in (smallest, max(smallest - 1, 1))


def summed(model, batch):
    return classify(model, batch) * len(batch[0])


def test_a_batch_that_was_to_train_whole_is_compared_before_it_is_split(plans):
    def plan_for(loss):
        return replace(plans["split"], _work=workload(loss=loss), _redo=replace(plans["split"]._redo))

    model, batch = mlp(), labelled(SIZE)
    value = plan_for(RunsOut(12, "forward", loss=summed)).backward(model, batch)
    torch.testing.assert_close(
        (value, gradients(model)), whole(model, batch, loss=summed), rtol=1e-4, atol=1e-5
    )
    with pytest.raises(torch.OutOfMemoryError, match="could change its loss"):
        plan_for(RunsOut(12, "forward", loss=lambda *given: classify(*given).log())).backward(mlp(), batch)


def test_a_batch_is_not_split_unless_that_was_allowed(plans):
    loss = RunsOut(5, "forward")
    with pytest.raises(torch.OutOfMemoryError):
        replace(plans["shrink"], _work=workload(loss=loss)).backward(mlp(), labelled(SIZE))
    assert loss.sizes == [SIZE]


@pytest.mark.null_gpu(mib=2048)
def test_a_real_oom_of_the_allocator_is_survived():
    model = mlp(16, 4096, 4).cuda()
    work = workload(model, lambda size: torch.zeros(size, 64, 16), loss=lambda model, x: model(x).mean())
    plan = hb.check(None, work, 1024, "split", hb.Prober(isolation="inline"))
    undescribed = torch.empty(900 * 2**20, dtype=torch.uint8, device="cuda")
    with pytest.warns(HpoBatchWarning, match="ran out of memory"):
        plan.backward(model, work.data(1024))
    ooms = torch.cuda.memory_stats()["num_ooms"]
    model.zero_grad()
    plan.backward(model, work.data(1024))
    assert torch.cuda.memory_stats()["num_ooms"] == ooms > 0
    del undescribed
