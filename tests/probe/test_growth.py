"""Tensors that pile up over an epoch of training are counted to its end, and nothing else is."""

import warnings
from collections import deque

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.gpu import truth
from tests.models import MIB, classify, mlp, workload

CLASSES = 100


def keeping(make_store, keep=torch.Tensor.detach, accumulates=1):
    def epoch(model, loader, optimizer):
        kept, device = make_store(), next(model.parameters()).device
        for index, (inputs,) in enumerate(loader, 1):
            (output := model(inputs.to(device))).square().mean().backward()
            if index % accumulates == 0:
                optimizer.step()
                optimizer.zero_grad()
            kept.append(keep(output))

    return epoch


def work_on(sample_count, epoch, width=1024):
    data = TensorDataset(torch.zeros(1, 16).expand(sample_count, -1))
    return hb.Workload(mlp(16, width, CLASSES), data, train=epoch, optimizer=torch.optim.SGD)


def peak_of_an_epoch(work, size):
    """By the profiler, which the probe's prediction and its stand-in for the pile know nothing of."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work.train(work.model, DataLoader(work.data, size), torch.optim.SGD(work.model.parameters()))
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("accumulates", [1, 4])
def test_room_is_left_for_the_logits_of_a_whole_epoch(accumulates):
    work = work_on(25_000, keeping(list, accumulates=accumulates))  # 9.5 MiB of logits
    limit = hb.Prober(budget="16MiB").probe(work)
    with warnings.catch_warnings(action="ignore"):
        assert 0.8 * 16 * MIB < peak_of_an_epoch(work, limit.max_batch) <= 16 * MIB
    assert hb.Prober(budget="16MiB").probe(work).attempts == ()


def joins_at_the_end(model, loader, optimizer):
    kept = []
    keeping(lambda: kept)(model, loader, optimizer)
    return torch.cat(kept).mean()


def joins_in_each_step(model, loader, optimizer):
    kept = torch.zeros(0, CLASSES, device=next(model.parameters()).device)
    for (inputs,) in loader:
        (output := model(inputs.to(kept.device))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept = torch.cat([kept, output.detach()])


@pytest.mark.parametrize("epoch", [joins_at_the_end, joins_in_each_step])
def test_a_pile_that_is_concatenated_counts_twice(epoch):
    prober, fitting = hb.Prober(budget="16MiB"), work_on(17_000, epoch)
    assert hb.check(None, fitting, 32, prober=prober).batch_size == 32
    assert 0.8 * 16 * MIB < peak_of_an_epoch(fitting, 32) <= 16 * MIB
    with pytest.raises(hb.DoesNotFit, match=r"keeps 9\.5 MiB .* a copy of that takes 9\.\d MiB"):
        hb.check(None, work_on(25_000, epoch), 32, "shrink", prober)
    assert peak_of_an_epoch(work_on(25_000, epoch), 32) > 16 * MIB


def test_a_pass_under_a_larger_budget_does_not_vouch_for_the_copy():
    work = work_on(25_000, joins_at_the_end)
    assert hb.check(None, work, 32, prober=hb.Prober(budget="32MiB")).batch_size == 32
    with pytest.raises(hb.DoesNotFit, match="a copy of that"):
        hb.check(None, work, 32, prober=hb.Prober(budget="17MiB"))


def test_what_a_loop_does_with_its_last_batch_is_no_copy_of_its_pile():
    def shows_the_last_batch(model, loader, optimizer):
        batches = deque(maxlen=1)
        keeping(list)(model, (batches.append(batch) or batch for batch in loader), optimizer)
        return model(batches[0][0]).repeat(1, 50)

    work = work_on(25_000, shows_the_last_batch)
    assert hb.check(None, work, 32, prober=hb.Prober(budget="16MiB")).batch_size == 32


def test_validations_pile_counts_twice_too_and_no_tiny_batch_escapes_that(monkeypatch):
    monkeypatch.setattr("hpo_batch.step.growth._SECONDS_OF_REAL_STEPS", 0)

    @torch.no_grad()
    def validate(model, loader):
        return torch.cat([model(inputs) for (inputs,) in loader]).mean()

    def check(sample_count):
        loader = DataLoader(TensorDataset(torch.zeros(sample_count, 16)), 64)
        work = workload(mlp(16, 64, CLASSES), validate=validate, eval_data=loader)
        return hb.check(None, work, 32, prober=hb.Prober(budget="16MiB", isolation="inline"))

    assert check(17_000).eval_batch_size == 64
    with pytest.raises(hb.DoesNotFit, match=r"Validation keeps 9\.5 MiB .* a copy of that takes 9\.\d MiB"):
        check(25_000)


@pytest.mark.null_gpu(gpu="A100", mib=4096)
def test_on_a_gpu_a_pile_that_is_concatenated_in_each_step_finds_a_larger_block_every_time():
    work = work_on(1_200_000, joins_in_each_step, width=8192)
    with hb.check(None, work, 65536, "shrink", hb.Prober(budget="2GiB")) as plan, truth.capped(2048 * MIB):
        model, batches = work.model.cuda(), work.data.tensors[0].split(plan.batch_size)
        for _ in range(2):
            work.train(model, zip(batches), torch.optim.SGD(model.parameters()))
        assert torch.cuda.max_memory_allocated() > 1024 * MIB


def test_a_shorter_data_set_does_not_speak_for_a_longer_one():
    prober = hb.Prober(budget="16MiB")
    assert hb.check(None, work_on(1000, keeping(list)), 64, prober=prober).batch_size == 64
    with pytest.raises(hb.DoesNotFit, match=r"Training keeps 19\.1 MiB for its 50,000 samples.*to the host"):
        hb.check(None, work_on(50_000, keeping(list)), 64, prober=prober)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "epoch", [keeping(lambda: deque(maxlen=30)), keeping(list, keep=lambda output: output.detach().mean())]
)
def test_a_bounded_queue_and_scalars_are_no_pile(epoch):
    assert hb.check(None, work_on(50_000, epoch), 64, prober=hb.Prober(budget="16MiB")).batch_size == 64


def test_with_no_length_to_project_it_over_a_pile_gets_a_warning_also_on_a_hit():
    kept = []

    def loss(model, batch):
        kept.append(batch[0] * 2)
        return classify(model, batch)

    def data(size):
        return torch.randn(size, 16), torch.zeros(size, dtype=torch.int64)

    for _ in range(2):
        with pytest.warns(UserWarning, match="Training keeps 64 B for each sample.*data="):
            hb.Prober(budget="4MiB").probe(
                hb.Workload(mlp(), data, loss=loss, optimizer=torch.optim.SGD), 512
            )


def test_a_workload_that_only_predicts_is_not_said_to_train():
    @torch.no_grad()
    def predict(model, loader):
        return [model(inputs) for (inputs,) in loader]

    def work(data):
        return hb.Workload(mlp(16, 1024, CLASSES), data, validate=predict)

    prober = hb.Prober(budget="16MiB")
    with pytest.warns(UserWarning, match="^Prediction keeps 400 B for each sample"):
        prober.probe(work(lambda size: (torch.randn(size, 16),)), 256)
    with pytest.raises(hb.DoesNotFit, match=r"Prediction keeps 19\.1 MiB"):
        hb.check(None, work(TensorDataset(torch.zeros(50_000, 16))), 1024, prober=prober)


@pytest.mark.null_gpu(gpu="T4", mib=4096)
@pytest.mark.parametrize("epoch", [keeping(list), joins_at_the_end])
def test_an_epoch_that_keeps_its_logits_trains_on_a_gpu(epoch):
    work = work_on(4_000_000, epoch, width=8192)
    work.model.cuda()  # so that a worker's context is a second one, whose room the training gets back
    plan = hb.check(None, work, 65536, too_big="shrink")
    model, inputs = work.model.cuda(), work.data.tensors[0]
    work.train(model, zip(inputs.split(plan.batch_size)), torch.optim.SGD(model.parameters()))
    assert torch.cuda.max_memory_allocated() > 0.75 * plan.limit.budget_bytes


@pytest.mark.filterwarnings("error")
def test_outputs_that_wait_in_a_reference_cycle_for_the_collector_are_no_pile():
    def forget_in_a_cycle(output):
        cycle = [output.detach()]
        cycle.append(cycle)

    work = work_on(50_000, keeping(list, keep=forget_in_a_cycle))
    assert hb.check(None, work, 64, prober=hb.Prober(budget="16MiB")).batch_size == 64
