"""Workers on one node wait for their bytes in order, and a trial's batch does not depend on the others."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from contextlib import ExitStack

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.scheduler import ledger, policy
from hpo_batch.units import GIB, MIB
from tests.gpu import truth
from tests.gpu.neighbour import Neighbour
from tests.sandbox.escape import really_write

pytestmark = pytest.mark.null_gpu(mib=8192)
two_gpus = pytest.mark.null_gpu(count=2, mib="6144,12288")
TOO_LARGE, PATIENCE_S = 16384, 60  # each sample takes 1 MiB


def loss(model, batch):
    return model(batch).square().mean()


def workload(model=None, loss=loss):
    model = model or nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 4))
    return hb.Workload(model, lambda size: torch.zeros(size, 64, 4), loss=loss, optimizer=torch.optim.AdamW)


def check(size, work=None, trial=None, **options):
    # Our own trials are waited for however short the timeout, which inline attempts do not otherwise have.
    prober = hb.Prober(**{"isolation": "inline", "timeout": 0.5, **options})
    return hb.check(trial, work or workload(), size, too_big="shrink", prober=prober)


def train(size, work=None, trial=None, **options):
    work = work or workload()
    plan = check(size, work, trial, **options)
    optimizer = torch.optim.AdamW(work.model.to(plan.device).parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss(work.model, work.data(plan.batch_size).to(plan.device)).backward()
        optimizer.step()
    return plan.batch_size, plan.device.index


def train_guarded(size, **options):
    results = []
    optuna.create_study().optimize(
        hb.guard(lambda trial: results.append(train(size, None, trial, **options)) or 0), 1
    )
    return results[0]


def train_with_large_model_on_gpu(size):
    model = nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 4)).cuda()
    model.register_buffer("table", torch.empty(GIB, dtype=torch.uint8, device="cuda"))
    return train(size, workload(model))


class Worker:
    """A process that calls what it is sent. With no trial, its reservation lasts until its next check."""

    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs,))
        self.process.start()

    def send(self, function, *args, **kwargs):
        self._pipe.send((function, args, kwargs))
        return self

    def has_answered(self, within_s=0):
        return self._pipe.poll(within_s)

    def answer(self):
        assert self.has_answered(PATIENCE_S)
        result, error = self._pipe.recv()
        assert not error, error
        return result

    def until_it_waits(self):
        give_up = time.monotonic() + PATIENCE_S
        while time.monotonic() < give_up and not self.has_answered(0.05):
            ledger.join()
            for process in ledger.processes():
                if process.pid == self.process.pid and any(entry.wants for entry in process.entries.values()):
                    return self
        raise AssertionError(f"It did not wait, and answered {self.answer()}")

    def _serve(self, pipe):
        warnings.simplefilter("error", HpoBatchWarning)
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send((function(*args, **kwargs), ""))
            except Exception:
                pipe.send((None, traceback.format_exc()))


@pytest.fixture
def start():
    """Call it before this process starts CUDA."""
    with ExitStack() as stack:

        def start_workers(count):
            workers = [Worker() for _ in range(count)]
            for worker in workers:
                stack.callback(worker.process.join)
                stack.callback(worker.process.kill)
            return workers

        yield start_workers


def test_a_trial_waits_for_a_neighbours_training_says_so_and_gets_the_batch_that_it_gets_alone(start, caplog):
    (neighbour,) = start(1)
    neighbour.send(train_guarded, 8).answer()
    train_guarded(8)
    alone = train_guarded(TOO_LARGE)
    neighbour.send(train, 3000).answer()
    threading.Timer(3, neighbour.send, (train_guarded, 8)).start()
    with (
        warnings.catch_warnings(action="error", category=HpoBatchWarning),
        caplog.at_level(logging.WARNING),
    ):
        assert train_guarded(TOO_LARGE) == alone
    assert f"behind a check in process {neighbour.process.pid}" in caplog.text


def test_the_line_is_served_in_order_and_a_killed_holder_frees_its_bytes(start):
    holder, large, small = start(3)
    holder.send(train, 3000).answer()
    large.send(train, TOO_LARGE).until_it_waits()
    # It would fit beside the holder. Beside the large one, only a few hundred MiB are left.
    small.send(train, 1000).until_it_waits()
    holder.process.kill()
    assert large.answer()[0] > 5000
    assert not small.has_answered(1)
    large.process.kill()
    assert small.answer()[0] == 1000


def test_models_that_wait_on_the_gpu_make_way_for_each_other(start):
    holder, first, second = start(3)
    for worker in (first, second):
        worker.send(train_guarded, 8).answer()
    holder.send(train, 2000).answer()
    first.send(train_with_large_model_on_gpu, TOO_LARGE).until_it_waits()
    second.send(train_with_large_model_on_gpu, TOO_LARGE).until_it_waits()
    holder.process.kill()
    size = first.answer()[0]
    first.send(train_guarded, 8)
    assert second.answer()[0] == size > 4500


def hangs_in_its_attempt(path):
    def hanging(model, batch):
        if type(batch) is torch.Tensor:
            really_write(path)
            time.sleep(PATIENCE_S)
        return loss(model, batch) * 2

    return check(64, workload(loss=hanging))


def test_a_hit_does_not_wait_for_another_workers_attempt(start, tmp_path):
    (other,) = start(1)
    train_guarded(64)
    other.send(hangs_in_its_attempt, tmp_path / "started")
    while not (tmp_path / "started").exists():
        assert not other.has_answered(0.05)
    assert check(64).limit.attempts == ()
    assert not other.has_answered()


def test_a_shrink_that_other_peoples_processes_cause_gets_a_warning():
    with (
        Neighbour(leaving=4 * GIB),
        pytest.warns(HpoBatchWarning, match="Other processes hold .* of cuda:0"),
    ):
        assert train(5000)[0] < 4000


@two_gpus
def test_small_trials_share_the_gpus_and_a_large_one_goes_to_the_gpu_that_holds_it(start):
    *small, large = start(4)
    places = [worker.send(train, 900, device="auto").answer() for worker in small]
    assert places == [(900, 0), (900, 1), (900, 0)]
    assert large.send(train, 6000, device="auto").answer() == (6000, 1)
    large.send(train, TOO_LARGE, device="auto").until_it_waits()
    small[1].process.kill()
    size, index = large.answer()
    assert index == 1 and size > 9000


@two_gpus
def test_auto_makes_one_context_and_restores_the_current_device():
    assert train_guarded(8000, device="auto", isolation="process", timeout=PATIENCE_S) == (8000, 1)
    assert torch.cuda.current_device() == 0
    assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [False, True]


@two_gpus
def test_auto_holds_a_trial_to_its_reservation_and_then_restores_the_cap():
    def objective(trial):
        index = train(500, trial=trial, device="auto")[1]
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB, dtype=torch.uint8, device=index)
        return index

    torch.cuda.set_per_process_memory_fraction(0.9, 0)
    study = optuna.create_study()
    study.optimize(hb.guard(objective), 1)
    assert [torch.cuda.get_per_process_memory_fraction(index) for index in (0, 1)] == pytest.approx([0.9, 1])


@two_gpus
def test_auto_judges_by_the_largest_gpu_unless_the_model_is_on_another():
    prober = hb.Prober(device="auto", budget="10GiB")
    assert prober.device == torch.device("cuda:0")
    assert 9 * GIB < prober.probe(workload()).budget_bytes <= 10 * GIB
    pinned = workload()
    pinned.model.to("cuda:0")
    plan = hb.check(None, pinned, TOO_LARGE, "shrink", hb.Prober(device="auto"))
    assert plan.device == torch.device("cuda:0") and plan.limit.budget_bytes < 6 * GIB


@two_gpus
@pytest.mark.parametrize("guard", [hb.guard, lambda objective: objective])
def test_each_thread_gets_a_gpu_of_its_own_or_waits(guard):
    training, together = [], threading.Barrier(2, timeout=PATIENCE_S)

    def objective(trial):
        index = train(64, trial=trial, device="auto", isolation="process", timeout=PATIENCE_S)[1]
        assert index not in training
        training.append(index)
        together.wait()
        training.remove(index)
        return index

    study = optuna.create_study()
    study.optimize(guard(objective), n_trials=4, n_jobs=3)
    assert sorted(trial.value for trial in study.trials) == [0, 0, 1, 1]


def test_a_probe_within_a_trial_leaves_its_reservation(start):
    (other,) = start(1)
    check(3000)
    hb.Prober(isolation="inline").probe(workload(), up_to=8)
    assert other.send(train, 5000).until_it_waits()


def test_with_no_guard_a_trials_end_lifts_the_cap_and_gives_the_cache_back():
    def objective(trial):
        train(3000, trial=trial, device="auto")
        return torch.cuda.get_per_process_memory_fraction()

    study = optuna.create_study()
    study.optimize(objective, 1)
    assert study.best_value < 1 == torch.cuda.get_per_process_memory_fraction()
    assert torch.cuda.memory_reserved() < 64 * MIB


def test_the_cache_goes_back_although_an_exception_held_the_last_trials_tensors():
    def objective(trial):
        check(1000, trial=trial)
        activations = torch.empty(GIB, dtype=torch.uint8, device="cuda")
        raise optuna.TrialPruned(len(activations))

    optuna.create_study().optimize(objective, 1)
    give_up = time.monotonic() + PATIENCE_S
    while torch.cuda.memory_reserved() > 64 * MIB:
        assert time.monotonic() < give_up
        time.sleep(0.1)


def test_reserved_bytes_covers_what_the_driver_sees_of_a_training():
    free_bytes, work = truth.free_bytes(), workload()
    with check(1000, work, device="auto") as plan:
        loss(work.model.cuda(), work.data(1000).cuda()).backward()
        assert plan.reserved_bytes / 2 < 8 * GIB - torch.cuda.mem_get_info()[0] <= plan.reserved_bytes
    assert truth.free_bytes() > free_bytes - GIB
    assert 7 * GIB < check(TOO_LARGE).reserved_bytes <= 8 * GIB


def test_a_later_check_does_not_cap_an_earlier_model():
    trial, teacher, student = optuna.create_study().ask(), workload(), workload(nn.Linear(4, 4))
    first, second = (check(3000, work, trial, device="auto") for work in (teacher, student))
    loss(teacher.model.cuda(), teacher.data(3000).cuda()).backward()
    assert first.reserved_bytes <= second.reserved_bytes < 1.2 * first.reserved_bytes
    assert torch.cuda.get_per_process_memory_fraction() < 1


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_every_fold_gets_the_size_of_the_first_and_none_is_refused_it(device):
    trial, options = optuna.create_study().ask(), {"device": device, "isolation": "process", "timeout": 60}
    (size,) = {train(TOO_LARGE, trial=trial, **options)[0] for _ in range(2)}
    last_fold = torch.empty(200 * MIB if device == "auto" else GIB, dtype=torch.uint8, device="cuda")
    assert hb.check(trial, workload(), size, prober=hb.Prober(**options)).batch_size == size
    if device == "cuda":
        assert train(TOO_LARGE, trial=trial, **options)[0] < size - len(last_fold) // MIB


def check_and_fill_the_cache():
    policy.IDLE_S = 1
    return train(TOO_LARGE, device="auto")


def cap_and_cache():
    return torch.cuda.get_per_process_memory_fraction(), torch.cuda.memory_reserved() // (64 * MIB)


def test_an_idle_process_gives_up_its_cap_and_cache_when_another_waits(start):
    (notebook,) = start(1)
    notebook.send(check_and_fill_the_cache).answer()
    assert notebook.send(cap_and_cache).answer()[1] > 50
    assert train(5000)[0] == 5000
    assert notebook.send(cap_and_cache).answer() == (1, 0)


def test_a_stopped_waiter_loses_its_place_and_a_stopped_holder_counts_as_a_stranger(start):
    holder, waiter = start(2)
    holder.send(train, 3000).answer()
    waiter.send(train, TOO_LARGE).until_it_waits()
    os.kill(waiter.process.pid, signal.SIGSTOP)
    assert train_guarded(500)[0] == 500
    os.kill(holder.process.pid, signal.SIGSTOP)
    with pytest.warns(HpoBatchWarning, match="Other processes hold"):
        assert train(TOO_LARGE)[0] < 4000


def keep_training(how):
    """Next to none of the CPU time is this process's own."""
    policy.IDLE_S = 1.5
    if how == "in a child":
        subprocess.run(
            [sys.executable, "-c", "import time\nend = time.time() + 5\nwhile time.time() < end: pass"],
            check=True,
        )
    for _ in range(50 if how == "by allocations" else 0):
        torch.empty(1, device="cuda")
        time.sleep(0.1)
    return any(entry.is_training for entry in ledger.processes()[0].entries.values())


@pytest.mark.parametrize("how", ["by allocations", "in a child"])
def test_a_training_that_uses_little_cpu_time_keeps_its_reservation(start, how):
    holder, waiter = start(2)
    holder.send(train, 3000).answer()
    holder.send(keep_training, how)
    waiter.send(train, 5000).until_it_waits()
    assert holder.answer()
