"""An error is a limit only if the batch size is to blame, and the store holds nothing else."""

import errno
import multiprocessing
import os
import resource
import signal
from concurrent.futures import ProcessPoolExecutor

import optuna
import psutil
import pytest
import torch
from torch.utils.data import TensorDataset

import hpo_batch as hb
from hpo_batch.errors import UsageError
from tests.models import MIB, classify, failing_above, labelled, mlp, workload
from tests.oracle import training_peak
from tests.sandbox.escape import really_write

BUDGET = 4 * MIB


def probe(work, up_to=None, budget=BUDGET):
    return hb.Prober(budget=budget).probe(work, up_to)


def is_real(batch):
    return type(batch[0]) is torch.Tensor


def once(flag):
    """True for the first worker that asks."""
    if is_first := not flag.exists():
        really_write(flag)
    return is_first


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), RuntimeError("Timed out")]
)
def test_an_error_that_passes_is_no_limit(tmp_path, error):
    def loss(model, batch):
        if is_real(batch) and once(tmp_path / "failed"):
            raise error
        return classify(model, batch)

    assert probe(workload(loss=loss), 64).max_batch == 64
    assert probe(workload(loss=loss), 64).attempts == ()


def test_an_error_of_the_system_that_stays_is_the_workloads_and_leaves_no_limit():
    def loss(model, batch):
        if is_real(batch) and len(batch[0]) > 8:
            raise OSError(errno.EIO, "Input/output error")
        return classify(model, batch)

    with pytest.raises(hb.WorkloadError, match="Input/output error"):
        probe(workload(loss=loss), 64)
    assert probe(workload(), 64).attempts == (64,)


def test_one_bad_label_is_the_workloads_error_and_leaves_no_limit():
    inputs, labels = labelled(64)
    bad = labels.clone()
    bad[20] = 99
    with pytest.raises(hb.WorkloadError, match=r"(?s)bad label.*Target 99 is out of bounds"):
        probe(workload(data=lambda size: (inputs[:size], bad[:size])), 64)
    with pytest.raises(hb.WorkloadError, match="Target 99 is out of bounds"):
        probe(workload(data=TensorDataset(inputs, bad)))
    assert probe(workload(data=lambda size: (inputs[:size], labels[:size])), 64).max_batch == 64


def limits_under_a_ulimit_and_after():
    work = workload(mlp(16, 4096, 4))  # 8,192 samples take about 400 MiB
    before = resource.getrlimit(resource.RLIMIT_DATA)
    prober = hb.Prober(budget="1GiB", isolation="inline")
    prober.probe(work, 8)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 250 * MIB, before[1]))
    try:
        tight = prober.probe(work, 8192)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    return tight, prober.probe(work, 8192)


def test_a_ulimit_bounds_this_answer_alone():
    # In a new process: the free heap that earlier tests leave would serve the steps within any ulimit.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tight, later = pool.submit(limits_under_a_ulimit_and_after).result()
    assert tight.max_batch < 8192
    assert "ulimit" in tight.message
    assert later.max_batch == 8192


@pytest.mark.parametrize(("version", "later_limit"), [("0.1.0", 64), (hb.__version__, 20)])
def test_a_failure_that_the_first_release_stored_is_a_hint(monkeypatch, version, later_limit):
    with monkeypatch.context() as older:
        older.setattr("hpo_batch.store.rows.__version__", version)
        assert probe(failing_above(20, lambda: 1 / 0), 64).max_batch == 20
    assert [row.max_batch for row in hb.Store().results()] == [20]
    assert probe(workload(), 64).max_batch == later_limit


def test_a_bad_sample_that_looks_like_a_lack_of_memory_is_the_workloads_error_too():
    def loss(model, batch):
        if is_real(batch) and batch[0].isnan().any():
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
        return classify(model, batch)

    inputs, labels = labelled(32)
    inputs[20] = torch.nan
    with pytest.raises(hb.WorkloadError, match="bad label or value"):
        probe(workload(data=lambda size: (inputs[:size], labels[:size]), loss=loss), 32)


def test_a_limit_above_a_stored_pass_is_stored_too():
    work = failing_above(8, lambda: 1 / 0)
    assert probe(work, 8).max_batch == probe(work, 12).max_batch == 8
    assert probe(work, 12).attempts == ()


def test_a_tracer_that_is_killed_once_changes_nothing(tmp_path):
    def loss(model, batch):
        if once(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(model, batch)

    assert probe(workload(loss=loss), 16).signature == probe(workload(), 16).signature


def test_models_that_crash_every_tracer_do_not_share_a_signature():
    def loss(model, batch):
        if not is_real(batch):
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(model, batch)

    assert len({probe(workload(mlp(16, width, 4), loss=loss), 4).signature for width in (8, 16)}) == 2


def test_a_step_that_cannot_be_traced_is_still_run_until_its_heaviest_turn():
    def loss(model, batch):
        model.calls = getattr(model, "calls", 0) + 1
        batch[1].numpy()
        return sum(classify(model, batch) for _ in range(4 if model.calls % 8 == 0 else 1))

    limit = probe(workload(loss=loss))
    assert 0.8 * BUDGET < training_peak(workload(loss=loss), limit.max_batch, steps=9) <= BUDGET


def asserting(multiple, is_traceable=True):
    def loss(model, batch):
        if not is_traceable:
            batch[1].numpy()
        assert len(batch[0]) % multiple == 0, "The batch size must be a multiple."
        return classify(model, batch)

    return loss


@pytest.mark.parametrize(("multiple", "is_traceable"), [(2, True), (2, False), (8, True)])
@pytest.mark.parametrize("budget", [300_000, 303_000])
def test_an_assertion_on_the_size_does_not_collapse_the_answer(multiple, is_traceable, budget):
    limit = probe(workload(loss=asserting(multiple, is_traceable)), budget=budget)
    assert limit.max_batch % multiple == 0
    assert limit.max_batch >= 0.85 * probe(workload(), budget=budget).max_batch


def test_a_failure_at_a_size_that_nobody_offered_prunes_nothing():
    def loss(model, batch):
        assert len(batch[0]) in (2, 16, 32, 4096)
        return classify(model, batch)

    prober = hb.Prober(budget=BUDGET)
    assert hb.suggest_batch(None, workload(loss=loss), choices=[16, 32, 4096], prober=prober).batch_size == 32


def test_with_multiple_of_only_multiples_are_tried_answered_or_used_as_micro_batches():
    work, prober = workload(loss=asserting(24), multiple_of=24), hb.Prober(budget=BUDGET)
    limit = prober.probe(work)
    assert limit.peak_bytes > 0.9 * limit.budget_bytes
    assert not any(size % 24 for size in (limit.max_batch, *limit.attempts))
    assert hb.estimate(work, budget="256MiB").max_batch % 24 == 0
    assert hb.check(None, work, 100, too_big="shrink", prober=prober).batch_size == 96
    trial = optuna.trial.FixedTrial({"batch_size_request": 10})
    assert hb.suggest_batch(trial, work, 8, 64, too_big="prune", prober=prober).batch_size == 24
    plan = hb.check(None, work, 24 * 127, too_big="split", prober=prober)
    assert plan.accumulation_steps > 1
    assert plan.backward(mlp(), labelled(24 * 127)) > 0
    with pytest.raises(UsageError, match="100 is not a multiple"):
        hb.check(None, work, 100, prober=prober)
