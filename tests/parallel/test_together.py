"""Real ranks with unequal budgets: rank 1 has less."""

import warnings
from functools import partial

import optuna
import pytest
import torch
from optuna_integration import TorchDistributedTrial
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning, UsageError
from tests import models
from tests.models import ADAM, MIB, labelled
from tests.parallel import workloads
from tests.parallel.ranks import outcome_of
from tests.parallel.workloads import batch_of, classify, shallow
from tests.study.test_checkpoint import assert_trains_alike, checkpointed, deep

BUDGETS = (3 * MIB, 2 * MIB)
small = partial(workloads.workload, model=shallow)


def prober(rank, budgets=BUDGETS):
    return hb.Prober(budget=budgets[rank], isolation="inline")


def search(rank, objective, trials, guard=hb.guard, **first):
    """Optuna's own pattern. Rank 0 returns its trials, and the other how each ended."""
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    guarded = guard(lambda trial: objective(rank, TorchDistributedTrial(trial)))
    if rank:
        return [outcome_of(partial(guarded, None)) for _ in range(trials)]
    study = optuna.create_study()
    study.enqueue_trial(first)
    study.optimize(guarded, trials)
    return study.trials


def test_all_get_the_smallest_answer_for_training_and_validation(ranks):
    def ask(rank):
        work = small(evaluate=lambda model, batch: model(batch[0].repeat(8, 1)))
        plan = hb.check(None, work, 4096, "shrink", prober(rank))
        alone = prober(rank).probe(work, 4096)
        return (plan.batch_size, plan.eval_batch_size), (alone.max_batch, alone.eval_batch)

    (first, roomy), (second, tight) = ranks(ask)

    assert first == second == tight
    assert roomy[0] > tight[0] > tight[1] > 0


@pytest.mark.parametrize("guard", [hb.guard, lambda objective: objective], ids=["guarded", "plain"])
def test_a_study_shrinks_and_prunes_by_the_rank_with_the_least_room(ranks, guard):
    def objective(rank, trial):
        if trial.number:
            hb.check(trial, small(), 600, prober=prober(rank))  # which fits on rank 0
        plan = hb.suggest_batch(trial, small(), 1, 4096, prober=prober(rank))
        assert trial.params["batch_size"] == plan.batch_size
        return plan.batch_size

    (shrunk, pruned), (size, (kind, message)) = ranks(
        partial(search, batch_size_request=3000), objective, 2, guard
    )

    assert shrunk.params == {"batch_size_request": 3000, "batch_size": size}
    assert (shrunk.value, shrunk.user_attrs["hpo_batch:outcome"]) == (size, "shrunk")
    assert (pruned.state.name, pruned.user_attrs["hpo_batch:max_batch"]) == ("PRUNED", size)
    assert kind is optuna.TrialPruned and message.startswith("Rank 1: ")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_split_gives_the_gradients_of_the_global_batch(ranks, strategy):
    """The ranks have unequal batches, and unequally many labels that count."""
    if strategy == "fsdp" and torch.__version__ < "2.9":
        pytest.skip("this torch's gloo sums where FSDP asks for the mean")

    def gradients(rank):
        torch.manual_seed(0)
        alone, (inputs, labels) = shallow(), batch_of("mlp", 2300)
        labels[:900:2] = -100
        work = small(strategy=strategy, weight=lambda batch: batch[1].ne(-100).sum())
        plan = hb.check(None, work, 1500, "split", prober(rank))
        model = shallow()
        model.load_state_dict(alone.state_dict())
        model, reduced = workloads.wrapped(model, strategy, nn.Linear), []
        if strategy == "ddp":
            model.register_comm_hook(
                None, lambda _, bucket: reduced.append(1) or allreduce_hook(None, bucket)
            )
        rows = slice(1500, None) if rank else slice(1500)
        plan.backward(model, (inputs[rows], labels[rows]))
        F.cross_entropy(alone(inputs), labels).backward()
        ours = [p.grad if strategy == "ddp" else p.grad.full_tensor() for p in model.parameters()]
        torch.testing.assert_close(ours, [p.grad for p in alone.parameters()], rtol=1e-4, atol=1e-7)
        return plan.micro_batch_size, len(reduced)

    first, second = ranks(gradients)

    assert first == second and first[0] < 750
    assert first[1] == (strategy == "ddp")  # its one bucket, once


def test_a_split_of_a_summed_loss_gives_the_gradients_of_whole_batches(ranks):
    def summed(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    def gradients(rank):
        torch.manual_seed(0)
        model, (inputs, labels) = workloads.wrapped(shallow(), "ddp", nn.Linear), batch_of("mlp", 2300)
        plan = hb.check(None, small(loss=summed), 1500, "split", prober(rank))
        rows = slice(1500, None) if rank else slice(1500)
        summed(model, (inputs[rows], labels[rows])).backward()
        expected = [p.grad.clone() for p in model.parameters()]
        model.zero_grad()
        plan.backward(model, (inputs[rows], labels[rows]))
        torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=1e-4, atol=1e-3)
        return plan.accumulation_steps

    assert min(ranks(gradients)) > 1


def test_a_rank_does_not_redo_a_batch_alone(ranks):
    def backward(rank):
        def loss(model, batch):
            if is_training:
                calls.append(len(batch[0]))
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return classify(model, batch)

        is_training, calls = False, []
        with pytest.warns(HpoBatchWarning, match=r"parallel=hb.DDP\(2\)"):
            trial = TorchDistributedTrial(None if rank else optuna.trial.FixedTrial({}))
            plan = hb.check(trial, small(loss=loss, parallel=None), 1500, "split", prober(rank))
        is_training = True
        return outcome_of(lambda: plan.backward(shallow(), batch_of("mlp", 1500)))[0], len(calls)

    assert ranks(backward) == [(torch.OutOfMemoryError, 1)] * 2


def test_ranks_prune_and_retry_together_when_one_runs_out_of_memory(ranks):
    def objective(rank, trial):
        if rank and trial.number == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")  # as its model moves to the GPU
        plan = hb.check(trial, small(), 4096, "shrink", prober(rank))
        workloads.train("mlp", "ddp", [8], build=shallow)
        if rank and trial.number == 0:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return plan.batch_size

    (failed, retried, unbuilt), (first, size, last) = ranks(search, objective, 3)

    assert [trial.state.name for trial in (failed, retried, unbuilt)] == ["PRUNED", "COMPLETE", "PRUNED"]
    assert first[0] is last[0] is optuna.TrialPruned
    assert failed.user_attrs["hpo_batch:outcome"] == unbuilt.user_attrs["hpo_batch:outcome"] == "late_oom"
    assert retried.user_attrs["hpo_batch:retry_of"] == 0
    assert retried.value == size < 0.85 * failed.user_attrs["hpo_batch:max_batch"]


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"loss": lambda model, batch: 1 / 0}, hb.WorkloadError, "ZeroDivisionError"),
        ({"batch_size": 9}, UsageError, "different batches"),
        ({"too_big": "skip"}, UsageError, "too_big must be"),
        ({"world_size": 8}, UsageError, "2 ranks check together"),
    ],
)
def test_what_fails_on_one_rank_fails_on_all_and_the_next_check_works(ranks, changes, kind, words):
    def ask(rank, changes):
        own = dict(changes) if rank else {}
        size, too_big = own.pop("batch_size", 8), own.pop("too_big", "prune")
        return outcome_of(lambda: hb.check(None, small(**own), size, too_big, prober(rank)).batch_size)

    for raised, message in ranks(ask, changes):
        assert issubclass(raised, kind) and words in message
    assert ranks(ask, {}) == [8, 8]


def test_a_check_on_rank_0_alone_is_no_collective(ranks):
    def ask(rank):
        return rank or hb.check(None, small(parallel=None), 8, prober=prober(rank)).batch_size

    assert ranks(ask) == [8, 1]


def test_ranks_on_one_device_share_its_default_budget(ranks):
    def ask(rank):
        ours = hb.Prober(isolation="inline")
        return (
            hb.check(None, small(), 8, prober=ours).limit.budget_bytes / ours.probe(small(), 8).budget_bytes
        )

    assert ranks(ask) == [pytest.approx(0.5, abs=0.1)] * 2


@pytest.mark.parametrize("budgets", [(64 * MIB, 8 * MIB), (10 * MIB, 6 * MIB)], ids=["one fits", "neither"])
def test_all_checkpoint_the_blocks_of_the_tightest_rank_and_train_as_without(ranks, budgets):
    def train(rank):
        model = deep()
        work = hb.Workload(model, labelled, loss=models.classify, optimizer=ADAM, parallel=hb.DDP(2))
        plan = hb.check(None, work, 1024, ("checkpoint", "shrink"), prober(rank, budgets))
        assert_trains_alike(*map(nn.parallel.DistributedDataParallel, (model, deep())), loss=own_batch)
        return plan.batch_size, plan.checkpointed_blocks, checkpointed(model)

    def own_batch(model, batch):
        model.broadcast_buffers = False  # DDP would write to them between the two passes of an update
        return models.classify(model, (batch[0] + torch.distributed.get_rank(), batch[1]))

    first, second = ranks(train)
    assert first == second and first[0] == 1024 and 0 < first[1] == first[2] < 6
