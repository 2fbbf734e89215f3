"""Each answer is trained for real, and judged by the oracle."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hpo_batch as hb
from tests.models import MIB, classify, labelled, mlp, workload
from tests.oracle import training_peak
from tests.sandbox.escape import really_write
from tests.workloads.cpu import WORKLOADS

# The benchmark's workloads under smaller budgets, in MiB.
EXACT = {
    "multi_head": 24,
    "wide_grid": 256,
    "convnet": 48,
    "lstm": 32,
    "gru": 12,
    "contrastive": 8,
    "checkpointed": 12,
    "chunked_loop": 20,
    "gradient_penalty": 8,
    "lora": 12,
    "encoder_bf16": 32,
    "lazy": 8,
    "gan": 8,
}
INEXACT = {"routed_experts": 12, "sparse_embedding": 16, "branch_on_data": 8}


def assert_safe_and_full(work, budget_mib, least_share=0.85):
    prober = hb.Prober(budget=budget_mib * MIB)
    limit = prober.probe(work)
    assert least_share <= training_peak(work, limit.max_batch) / (budget_mib * MIB) <= 1
    assert limit.bound == "memory"
    assert sum(limit.breakdown.values()) == limit.peak_bytes <= limit.budget_bytes
    assert 1 <= len(limit.attempts) <= 8
    return prober, limit


@pytest.mark.parametrize("name", EXACT)
def test_a_traceable_model_is_safe_full_and_then_a_hit(name):
    prober, limit = assert_safe_and_full(WORKLOADS[name].build(), EXACT[name])
    again = prober.probe(WORKLOADS[name].build())
    assert (again.attempts, again.max_batch, again.signature) == ((), limit.max_batch, limit.signature)


@pytest.mark.parametrize("name", INEXACT)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_model_that_follows_its_data_is_safe_and_confirmed_each_time(name):
    work = WORKLOADS[name].build()
    prober, limit = assert_safe_and_full(work, INEXACT[name])
    assert prober.probe(work).attempts == (limit.max_batch,)


def test_a_step_that_no_trace_can_follow():
    def loss(model, batch):
        kept = torch.from_numpy((batch[1].numpy() >= 0).nonzero()[0])
        return classify(model, (batch[0][kept], batch[1][kept]))

    assert_safe_and_full(workload(loss=loss), 8)


def test_a_loss_over_all_triplets():
    def loss(model, batch):
        distances = torch.cdist(*[model(batch[0])] * 2, p=1)
        return (distances[:, :, None] - distances[:, None, :] + 1).relu().mean()

    assert len(assert_safe_and_full(workload(loss=loss), 32)[1].attempts) <= 2


def test_a_teacher_in_a_closure_counts():
    teacher = mlp(16, 1024, 1024, 4).requires_grad_(False)
    work = workload(loss=lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0])))
    limit = hb.Prober(budget="8MiB").probe(work)
    teacher_bytes = sum(parameter.nbytes for parameter in teacher.parameters())
    assert 0.85 <= (training_peak(work, limit.max_batch) + teacher_bytes) / (8 * MIB) <= 1


def test_an_expert_that_our_batches_miss_still_counts():
    def loss(model, batch):
        return classify(model["rare" if batch[0].sum() > 1e6 else "usual"], batch)

    model = nn.ModuleDict({"usual": mlp(), "rare": mlp(16, 20000, 4)})
    limit = hb.Prober(budget="16MiB").probe(workload(model, loss=loss), up_to=8)
    assert limit.breakdown.optimizer >= 2 * limit.breakdown.weights


def test_steps_that_a_gradient_scaler_skips_do_not_count():
    def scaled(scaler):
        def step(model, batch, optimizer):
            optimizer.zero_grad()
            scaler.scale(classify(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()

        return step

    overflowing = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    work = workload(mlp(16, 4096, 4), step=scaled(overflowing), autocast=torch.float16)
    limit = hb.Prober(budget="16MiB").probe(work, up_to=4)
    assert limit.breakdown.optimizer >= 2 * limit.breakdown.weights


@pytest.mark.parametrize("way", ["module", "in_place", "function", "in_the_worker"])
def test_steps_with_a_backend_of_the_users_run_compiled_and_are_confirmed_each_time(way, tmp_path):
    def backend(graph, inputs):
        really_write(tmp_path / "compiled")
        return graph.forward

    model, loss = mlp(), classify
    if way == "module":
        model = torch.compile(model, backend=backend)
    elif way == "in_place":
        model = Wrapped()
        model.compile(backend=backend)
    elif way == "function":
        loss = torch.compile(classify, backend=backend)
    else:
        model = lambda: torch.compile(mlp(), backend=backend)  # noqa: E731
    prober = hb.Prober(budget="4MiB")
    limit = prober.probe(workload(model, loss=loss))
    assert (tmp_path / "compiled").exists()
    assert 0.85 <= training_peak(workload(), limit.max_batch) / (4 * MIB) <= 1
    assert prober.probe(workload(model, loss=loss)).attempts


def test_a_model_that_torch_compiles_is_a_hit_under_the_same_options_alone():
    def attempts(**options):
        return hb.Prober(budget="4MiB").probe(workload(torch.compile(mlp(), **options)), up_to=8).attempts

    assert attempts(backend="eager") and not attempts(backend="eager")
    assert attempts(backend="eager", dynamic=True)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, x):
        return self.inner(x)


def test_adam_has_a_lower_limit_than_sgd_on_a_heavy_model():
    prober, model = hb.Prober(budget="24MiB"), mlp(16, 1024, 900, 4)
    adam = prober.probe(workload(model))
    sgd = prober.probe(workload(model, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)))
    assert 0 < adam.max_batch < sgd.max_batch
    assert (adam.breakdown.optimizer // adam.breakdown.weights, sgd.breakdown.optimizer) == (2, 0)


def test_validation_that_needs_more_than_training_has_a_lower_limit():
    def evaluate(model, batch):
        assert not model.training
        assert not torch.is_grad_enabled()
        return model(batch[0].repeat(10, 1))

    prober = hb.Prober(budget="4MiB")
    limit = prober.probe(workload(evaluate=evaluate))
    assert 0 < limit.eval_batch < limit.max_batch / 3
    cheap = prober.probe(workload(evaluate=lambda model, batch: model(batch[0])))
    assert cheap.eval_batch > cheap.max_batch == limit.max_batch
    assert prober.probe(workload(evaluate=evaluate)).attempts == ()
    assert prober.probe(workload()).eval_batch is None


def test_a_step_that_needs_more_at_a_smaller_size_is_not_vouched_for_by_a_larger():
    def loss(model, batch):
        if 100 < len(batch[0]) <= 200:
            return classify(model, [part.repeat_interleave(50, 0) for part in batch])
        return classify(model, batch)

    prober, work = hb.Prober(budget="4MiB"), workload(data=labelled, loss=loss)
    assert prober.probe(work).max_batch > 200
    assert prober.probe(work, up_to=150).max_batch <= 100


def test_a_part_in_eval_mode_is_run_both_ways():
    class Moody(nn.Module):
        def forward(self, x):
            return x if self.training else x.repeat(1, 500).tanh()[:, :16]

    frozen = nn.Sequential(nn.Linear(16, 16), Moody().eval(), mlp())
    prober = hb.Prober(budget="4MiB")
    assert prober.probe(workload(frozen)).max_batch < prober.probe(workload(frozen.train())).max_batch / 10


def test_a_copy_that_is_first_touched_in_a_later_step_counts():
    average, steps = mlp(16, 1024, 1024, 4), itertools.count()

    def step(model, batch, optimizer):
        classify(model, batch).backward()
        optimizer.step()
        if next(steps) == 1:
            average[2].weight.data.mul_(0.99)

    assert hb.Prober(budget="16MiB").probe(workload(step=step), up_to=2).peak_bytes > 4 * MIB


def test_autocast_around_the_call_is_the_workloads():
    prober = hb.Prober(budget="4MiB")
    with torch.autocast("cpu", torch.bfloat16):
        inside = prober.probe(workload(), up_to=8)
    assert inside.signature == prober.probe(workload(autocast=torch.bfloat16), up_to=8).signature
