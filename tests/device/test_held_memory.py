"""What the caller already holds on the GPU is counted exactly once."""

import gc
import threading

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from tests import null_gpu
from tests.gpu import truth
from tests.models import GIB, MIB

pytestmark = pytest.mark.null_gpu(mib=3072, shared=True)


def build(width=1024):
    return nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, 4))


def mean_output(model, batch):
    return model(batch).square().mean()


def workload(model=build, data=lambda size: torch.zeros(size, 256, 4), loss=mean_output):
    return hb.Workload(model, data, loss=loss, optimizer=torch.optim.AdamW)


def trains(work, size, model=None):
    """On the GPU as it is, beside all that this process holds."""
    model = (model or work.model()).cuda()
    optimizer = work.optimizer(model.parameters())
    try:
        for _ in range(3):
            loss = work.loss(model, work.data(size).cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    except torch.OutOfMemoryError:
        return False
    return True


def limit_beside(size_bytes):
    """The limit of the plain workload, when a tensor that it cannot reach takes so much."""
    unrelated = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
    limit = hb.Prober().probe(workload())
    del unrelated
    return limit.max_batch


@pytest.fixture(autouse=True)
def empty_gpu():
    truth.free_bytes()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_data_function_over_gpu_tensors_takes_its_bytes_once():
    expected = limit_beside(GIB)
    table = torch.empty(GIB // 4096, 256, 4, device="cuda")
    work = workload(data=lambda size: table[torch.arange(size, device="cuda")])
    limit = hb.Prober().probe(work)
    assert limit.max_batch >= 0.97 * expected > 0
    assert trains(work, limit.max_batch)


def test_a_table_that_the_loss_reads_too_stays_on_the_gpu():
    table = torch.empty(4096, 256, 4, device="cuda")
    work = workload(
        data=lambda size: torch.arange(size) % len(table),
        loss=lambda model, rows: mean_output(model, table[rows]),
    )
    limit = hb.Prober().probe(work)
    assert limit.peak_bytes > 0.9 * limit.budget_bytes
    assert trains(work, limit.max_batch)


def test_a_table_that_the_loss_can_reach_and_does_not_read_is_counted_too():
    class Task:
        def __init__(self):
            self.table = torch.empty(1300 * MIB // 4096, 256, 4, device="cuda")  # there is no room for two

        def data(self, size):
            return self.table[:size]

        def loss(self, model, batch):
            return mean_output(model, batch)

    hb.Prober().probe(workload())  # the same steps without the table
    expected, task = limit_beside(1300 * MIB), Task()
    limit = hb.Prober().probe(work := workload(data=task.data, loss=task.loss))
    assert limit.max_batch >= 0.8 * expected > 0  # the margin is now a share of the table too
    assert trains(work, limit.max_batch)


def test_a_teacher_in_a_closure_takes_its_bytes_once():
    expected = limit_beside(GIB)
    teacher = nn.Embedding(GIB // 16, 4, device="cuda").requires_grad_(False)
    work = workload(loss=lambda model, batch: mean_output(model, batch + teacher.weight[:256]))
    limit = hb.Prober().probe(work)
    assert limit.max_batch >= 0.9 * expected
    assert trains(work, limit.max_batch)
    assert teacher.weight.untyped_storage().nbytes() == GIB


def test_a_teacher_that_another_thread_may_be_using_is_never_moved():
    teacher = nn.Embedding(GIB // 64, 4, device="cuda").requires_grad_(False)
    work = workload(loss=lambda model, batch: mean_output(model, batch + teacher.weight[:256]))
    sizes, is_done = set(), threading.Event()

    def use():
        while not is_done.wait(0.01):
            sizes.add(teacher.weight.untyped_storage().nbytes())

    other = threading.Thread(target=use)
    other.start()
    try:
        assert trains(work, hb.Prober().probe(work).max_batch)
    finally:
        is_done.set()
        other.join()
    assert sizes == {GIB // 4}


def test_old_gradients_are_room_for_the_new_ones():
    model = nn.Sequential(build(), nn.Linear(4, 4))
    model[1].unused = nn.Parameter(torch.empty(32 * MIB))
    work = workload(model.cuda(), loss=lambda model, batch: mean_output(model, batch) + model[1].unused.sum())
    before = hb.Prober().probe(work)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    after = hb.Prober().probe(work)
    assert (after.budget_bytes, after.max_batch) == (before.budget_bytes, before.max_batch)
    assert trains(work, after.max_batch, model)


def test_a_new_model_does_not_keep_the_last_trials_segments():
    first = hb.Prober().probe(workload(build(1024).cuda()))
    torch.empty(GIB, dtype=torch.uint8, device="cuda")  # cached, as the last trial's activations are
    model = build(1024).cuda()
    model.register_buffer("cut_from_that_segment", torch.empty(2 * MIB, dtype=torch.uint8, device="cuda"))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= GIB
    limit = hb.Prober().probe(work := workload(model))
    assert limit.max_batch >= 0.9 * first.max_batch
    assert trains(work, limit.max_batch, model)


@pytest.mark.parametrize("budget", [None, "50%"])
def test_tensors_under_the_callers_own_memory_fraction_leave_less_of_it(budget):
    torch.cuda.set_per_process_memory_fraction(0.5)
    table = torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    limit = hb.Prober(budget=budget).probe(workload())
    assert 0.85 * GIB < limit.budget_bytes <= 1.5 * GIB - table.nbytes
    assert trains(workload(), limit.max_batch)


def test_the_host_running_out_of_memory_does_not_lower_the_gpus_limit():
    sizes = []

    def objective(trial):
        sizes.append(hb.check(trial, workload(), 128, too_big="shrink").batch_size)
        raise errors[trial.number]

    errors = [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        RuntimeError("Caught RuntimeError in pin memory thread for device 0.\nCUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        MemoryError(),
    ]
    study = optuna.create_study()
    study.optimize(hb.guard(objective), len(errors))
    assert sizes == [128, 128, 128, 128, 102]
    assert {trial.state for trial in study.trials} == {optuna.trial.TrialState.PRUNED}


@pytest.mark.parametrize(
    "message",
    [
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_INTERNAL_ERROR when calling `cublasSgemm`",
        "Expected mha_graph->execute(handle, variant_pack, workspace_ptr.get()).is_good() to be true",
    ],
)
def test_a_librarys_vague_error_is_an_oom_only_on_a_full_gpu(message):
    def objective(trial, size_bytes):
        held = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
        raise RuntimeError(message, held.nbytes)

    with pytest.raises(optuna.TrialPruned):
        hb.guard(objective)(optuna.trial.FixedTrial({}), truth.free_bytes() - 64 * MIB)
    gc.collect()
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match=message[:12]):
        hb.guard(objective)(optuna.trial.FixedTrial({}), MIB)


def test_a_tracer_is_not_used_again_after_a_sticky_error():
    def spoils_the_trace(model, batch):
        if type(batch) is not torch.Tensor:
            null_gpu.stage_device_assert()
        return mean_output(model, batch)

    limit = hb.Prober(budget="256MiB").probe(workload(loss=spoils_the_trace), up_to=16)
    assert (limit.max_batch, limit.attempts) == (16, (16,))
