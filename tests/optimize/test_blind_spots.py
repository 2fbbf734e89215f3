"""Each kind of memory that docs/safety.md lists as unseen costs a trial, and its retry trains."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch

import hpo_batch as hb
from tests.gpu.neighbour import Neighbour
from tests.optimize.helpers import loss, new_study, states, until, workload

MIB = 2**20
pytestmark = pytest.mark.null_gpu(mib=4096, shared=True)


def batch(plan, length=64):
    return torch.zeros(plan.batch_size, length, 4, device=plan.device)


@contextmanager
def tensors_that_the_loop_keeps(model, plan):
    """An EMA, a callback's tensors, a batch that is fetched ahead, or outputs that pile up."""
    kept = torch.empty(800 * MIB, dtype=torch.uint8, device=plan.device)
    yield batch(plan)
    del kept


@contextmanager
def a_heavier_step(model, plan):
    """A stage that no counter shows, a larger crop, a busier router, or longer generated text."""
    yield batch(plan, length=96)


@contextmanager
def validation_that_was_left_out(model, plan):
    with torch.no_grad():
        model(batch(plan, length=192))
    yield batch(plan)


@contextmanager
def memory_outside_the_allocator(model, plan):
    runtime, address = ctypes.CDLL(None), ctypes.c_void_p()
    torch.cuda.empty_cache()
    assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(800 * MIB)) == 0
    try:
        yield batch(plan)
    finally:
        runtime.cudaFree(address)


def run(unseen, too_big, size=16384):
    def objective(trial):
        trial.suggest_float("lr", 0.1, 1)
        work = workload()
        plan = hb.check(trial, work, size, too_big=too_big)
        optimizer = torch.optim.AdamW(work.model.to(plan.device).parameters())
        for is_late in (False, True):
            with unseen(work.model, plan) if is_late else ExitStack() as late_batch:
                optimizer.zero_grad()
                loss(work.model, late_batch if is_late else batch(plan)).backward()
                optimizer.step()
        trial.study.stop()
        return plan.batch_size

    hb.optimize(study := new_study(), objective, 3 if too_big == "shrink" else 2, workers=1)
    return study


@pytest.mark.parametrize(
    "unseen",
    [
        tensors_that_the_loop_keeps,
        a_heavier_step,
        validation_that_was_left_out,
        memory_outside_the_allocator,
    ],
)
def test_the_point_is_retried_and_trains(unseen):
    assert_retried(run(unseen, "shrink"))


def test_so_is_one_that_a_process_arrives_beside(tmp_path):
    asked, arrived = tmp_path / "asked", tmp_path / "arrived"

    @contextmanager
    def crowded(model, plan):
        torch.cuda.empty_cache()
        asked.touch()
        until(arrived.exists)
        yield batch(plan)

    def arrive():
        until(asked.exists)
        stack.enter_context(Neighbour(leaving=2560 * MIB))
        arrived.touch()

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        pool.submit(arrive)
        assert_retried(run(crowded, "shrink"))


def assert_retried(study):
    first, *_, last = study.trials
    assert (first.state.name, last.state.name, last.params) == ("PRUNED", "COMPLETE", first.params)
    assert last.value > 1000


def test_a_batch_that_may_not_be_lowered_is_pruned_and_the_study_goes_on():
    assert set(states(run(a_heavier_step, "prune", size=3500))) == {"PRUNED"}
