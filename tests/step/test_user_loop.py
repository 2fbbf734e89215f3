"""`train=` and `validate=`: the user's own functions are what is measured."""

import copy
import itertools
from functools import partial

import optuna
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import hpo_batch as hb
from hpo_batch.errors import UsageError
from tests.models import ADAM, MIB, classify, labelled, mlp, workload
from tests.oracle import peak_of

BUDGET = 8 * MIB
DATA = TensorDataset(*labelled(20_000))


def prober(**options):
    return hb.Prober(budget=BUDGET, **options)


def epoch(model, loader, optimizer):
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        output = model(inputs)
        F.cross_entropy(output, labels).backward()
        optimizer.step()


def elaborate_epoch(model, loader, optimizer):
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda old, new, _: 0.9 * old + 0.1 * new)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(loader))
    for step, (inputs, labels) in enumerate(tqdm(loader, disable=False)):
        output = model(inputs)
        (F.cross_entropy(output, labels) / 2).backward()
        if step % 2 or step + 1 == len(loader):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            average.update_parameters(model)
    return len(loader.dataset)


def heavy_now_and_then(model, loader, optimizer):
    for step, (inputs, labels) in enumerate(loader):
        optimizer.zero_grad()
        views = 3 if step % 6 == 5 else 1
        sum(F.cross_entropy(model(inputs + view), labels) for view in range(views)).backward()
        optimizer.step()


@pytest.mark.parametrize("train", [epoch, elaborate_epoch, heavy_now_and_then])
def test_the_users_epoch_stays_within_the_budget_and_fills_it(train):
    def script(size):
        model = mlp(16, 1024, 4)
        train(model, DataLoader(DATA, size), ADAM(model.parameters()))

    limit = prober().probe(workload(mlp(16, 1024, 4), DATA, train=train))
    assert 0.8 * BUDGET < peak_of(lambda: script(limit.max_batch)) <= BUDGET


def test_a_loop_hits_and_leaves_the_model_alone():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    first, second = (prober().probe(workload(model, DATA, train=epoch), up_to=64) for _ in range(2))
    assert (first.attempts, second.attempts) == ((64,), ())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def usual_epoch(model, loader, optimizer, scaler, after_update):
    total, device = 0.0, next(model.parameters()).device
    for step, (inputs, labels) in enumerate(bar := tqdm(loader), 1):
        loss = F.cross_entropy(model(inputs.to(device, non_blocking=True)), labels.to(device))
        scaler.scale(loss / 2).backward()
        if step % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            after_update(loss)
        total += loss.item() * len(inputs)
        bar.set_postfix(loss=loss.item())
    return total / len(loader.dataset)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.null_gpu(mib=2048))])
def test_a_loop_with_an_average_a_scaler_and_schedules_from_outside_hits(device):
    def attempts(rate):
        model = mlp(16, 4).to(device)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        average = torch.optim.swa_utils.AveragedModel(model)
        short = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=2)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

        def after_update(loss):
            short.step()
            plateau.step(loss.item())
            average.update_parameters(model)

        train = partial(usual_epoch, scaler=torch.amp.GradScaler(device), after_update=after_update)
        work = workload(model, DATA, train=train, optimizer=optimizer)
        limit = hb.Prober(budget="256MiB", isolation="inline").probe(work, up_to=64)
        assert (average.n_averaged.item(), short.last_epoch) == (0, 0)
        return limit.attempts

    assert [attempts(0.1), attempts(0.2)] == [(64,), ()]


@pytest.mark.null_gpu(mib=2048)
def test_a_loop_that_leaves_the_moving_to_its_loader_gets_batches_on_the_gpu():
    def probe(train):
        work = workload(mlp(), lambda size: [part.cuda() for part in labelled(size)], train=train)
        return hb.Prober(budget="256MiB", isolation="inline").probe(work, up_to=8)

    def with_a_bug(model, loader, optimizer):
        for inputs, _ in loader:
            raise ValueError(f"A bug at a batch on {inputs.device}")

    assert probe(epoch).max_batch == 8
    with pytest.raises(hb.WorkloadError, match="A bug at a batch on cpu"):
        probe(with_a_bug)


def test_reading_more_than_the_data_sets_length_says_what_to_do():
    def train(model, loader, optimizer):
        epoch(model, loader, optimizer if loader.dataset.classes else None)

    with pytest.raises(hb.WorkloadError, match="Read 'classes' from the data set itself"):
        prober().probe(workload(mlp(), DATA, train=train), up_to=8)


def endless(model, loader, optimizer):
    while True:
        epoch(model, loader, optimizer)


def cycling(model, loader, optimizer):
    epoch(model, itertools.cycle(loader), optimizer)


def one_batch_a_call(model, loader, optimizer):
    epoch(model, [next(iter(loader))], optimizer)


def with_a_metric_that_raises(model, loader, optimizer):
    epoch(model, loader, optimizer)
    raise ValueError("Only one class is present.")


@pytest.mark.parametrize("train", [endless, cycling, one_batch_a_call, with_a_metric_that_raises])
def test_a_loop_is_ended_or_called_again_from_outside(train):
    assert prober(isolation="inline").probe(workload(mlp(), DATA, train=train), up_to=32).max_batch == 32


def test_the_loader_has_the_real_length():
    def train(model, loader, optimizer):
        assert (len(loader), len(loader.dataset)) == (-(-20_000 // loader.batch_size), 20_000)
        epoch(model, loader, optimizer)

    assert prober().probe(workload(mlp(), DATA, train=train), up_to=64).max_batch == 64


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_the_trial_and_checkpoints_are_untouched(tmp_path, isolation):
    def objective(trial):
        def train(model, loader, optimizer):
            epoch(model, loader, optimizer)
            trial.report(0.5, 0)
            torch.save(model.state_dict(), tmp_path / "best.pt")

        return hb.check(
            trial, workload(mlp(), DATA, train=train), 16, prober=prober(isolation=isolation)
        ).batch_size

    study = optuna.create_study()
    study.optimize(objective, 1)
    assert (study.best_value, study.best_trial.intermediate_values) == (16, {})
    assert not (tmp_path / "best.pt").exists()


def test_a_loop_that_ignores_its_loader_and_a_split_are_usage_errors():
    own = workload(
        mlp(), DATA, train=lambda model, _, optimizer: endless(model, DataLoader(DATA, 4), optimizer)
    )
    with pytest.raises(UsageError, match="took no batch from the loader"):
        prober().probe(own, up_to=8)
    with pytest.raises(UsageError, match="train= loop cannot be split"):
        hb.check(None, workload(mlp(), DATA, train=epoch), 8, too_big="split")


def test_a_bug_in_the_loop_is_the_workloads_error():
    def train(model, loader, optimizer):
        for inputs, _ in loader:
            model(inputs[:, :3])

    with pytest.raises(hb.WorkloadError, match="cannot be multiplied"):
        prober().probe(workload(mlp(), DATA, train=train), up_to=8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train": epoch, "loss": classify}, "exactly one"),
        ({"train": classify}, r"function of \(model, loader, optimizer\)"),
        ({"validate": classify, "evaluate": classify}, "not both"),
        ({"eval_data": DATA}, "eval_data needs"),
        ({"multiple_of": 0}, "positive whole number"),
        ({"keeps_outputs": "no"}, "True or False"),
    ],
)
def test_arguments_that_cannot_be_used_are_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        workload(**options)


@pytest.mark.parametrize("keeps_outputs", [True, False])
def test_outputs_are_held_as_the_loop_holds_them(keeps_outputs):
    def script(size):
        model = mlp(16, 16, 2000)
        optimizer = ADAM(model.parameters())
        for inputs, labels in itertools.islice(DataLoader(DATA, size), 3):
            optimizer.zero_grad()
            output = model(inputs)
            loss = F.cross_entropy(output, labels)
            if not keeps_outputs:
                del output
            loss.backward()
            optimizer.step()

    limit = prober().probe(workload(mlp(16, 16, 2000), DATA, keeps_outputs=keeps_outputs))
    assert 0.85 * BUDGET < peak_of(lambda: script(limit.max_batch)) <= BUDGET


def test_an_optimizer_with_modes_is_switched_to_training():
    class ScheduleFree(torch.optim.SGD):
        is_training = False

        def train(self):
            self.is_training = True

        def eval(self):
            self.is_training = False

        def step(self):
            assert self.is_training
            super().step()

    assert prober().probe(workload(optimizer=ScheduleFree, evaluate=classify), up_to=8).eval_batch == 8


def test_lbfgs_is_measured_with_its_full_history():
    def step(model, batch, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = classify(model, batch)
            loss.backward()
            return loss

        optimizer.step(closure)

    model = mlp()
    work = workload(model, step=step, optimizer=lambda parameters: torch.optim.LBFGS(parameters, max_iter=2))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert 200 * weights < prober().probe(work, up_to=8).breakdown.optimizer < 205 * weights


def test_a_loss_that_a_dispatch_mode_makes_heavier_still_fills_the_budget():
    def script(size):
        model = nn.Linear(16, 500)
        optimizer = ADAM(model.parameters())
        for _ in range(3):
            loss = top_three(model, labelled(size))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def top_three(model, batch):
        return model(batch[0]).topk(3).values.square().mean()

    limit = prober().probe(workload(nn.Linear(16, 500), loss=top_three, keeps_outputs=False))
    assert 0.85 * BUDGET < peak_of(lambda: script(limit.max_batch)) <= BUDGET
