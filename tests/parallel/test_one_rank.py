"""One process stands for a rank. `benchmarks/ranks.py` runs every model under every strategy."""

import ctypes
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hpo_batch as hb
from hpo_batch._torch.distributed import as_first_rank
from hpo_batch.device import nccl
from hpo_batch.device.cuda import Cuda
from hpo_batch.memory.gpus import NCCL_BYTES
from hpo_batch.patching import patched
from hpo_batch.probe.request import Request
from hpo_batch.units import MIB
from tests.parallel import workloads
from tests.parallel.workloads import PAIRS, mlp, workload

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")


@pytest.mark.parametrize(("name", "strategy"), PAIRS)
def test_the_peak_is_that_of_the_larger_of_two_real_ranks(ranks, name, strategy):
    prober = hb.Prober(budget=10 * MIB)
    limit = prober.probe(workload(name, strategy))

    real = max(ranks(workloads.peak_of_rank, name, strategy, limit.max_batch))
    assert limit.peak_bytes == pytest.approx(real, rel=0.03)
    assert 0.85 * 10 * MIB <= real <= 10 * MIB


def test_a_split_on_real_ranks_stays_within_the_budget(ranks):
    plan = hb.check(None, workload(), 1500, "split", hb.Prober(budget=10 * MIB))

    assert plan.accumulation_steps > 2
    assert max(ranks(workloads.peak_of_rank, "mlp", "ddp", 1500, plan)) <= 10 * MIB


def test_the_strategy_and_the_world_size_are_in_the_key_and_in_queries():
    prober, small = hb.Prober(), partial(workload, model=partial(mlp, 8))
    works = [small(parallel=None), small(), small(world_size=4), small(strategy="fsdp"), small(world_size=4)]

    limits = [prober.probe(work, up_to=4) for work in works]

    assert [bool(limit.attempts) for limit in limits] == [True, True, True, True, False]
    shown = {row["model_class"] for row in hb.Store().results()}
    assert shown == {"Sequential", *(f"Sequential under {how}" for how in ("DDP(2)", "DDP(4)", "FSDP(2)"))}


def test_the_estimate_shards_what_no_gpu_holds_and_leaves_room_for_nccl():
    def build():
        return nn.Sequential(nn.Linear(64, 2**15), *(nn.Linear(2**15, 2**15) for _ in range(2)))

    alone, sharded = (
        hb.estimate(workload(model=build, parallel=parallel), gpu="A100-40GB", up_to=4)
        for parallel in (None, hb.FSDP(8, wrap=nn.Linear))
    )

    assert (alone.max_batch, sharded.max_batch) == (0, 4)
    assert sharded.breakdown.optimizer == pytest.approx(2 * alone.breakdown.weights / 8, rel=0.01)
    assert alone.budget_bytes - sharded.budget_bytes == pytest.approx(0.95 * NCCL_BYTES, abs=64 * MIB)


@pytest.mark.parametrize(
    ("wrap", "line"),
    [
        (
            partial(DistributedDataParallel, gradient_as_bucket_view=True),
            r"model.module, ..., parallel=hb.DDP\(4, gradient_as_bucket_view=True\)",
        ),
        (lambda model: fully_shard(model[0]) and fully_shard(model), r"hb.FSDP\(4, wrap=\[Linear\]\)"),
    ],
)
def test_a_wrapped_model_is_refused_with_the_line_to_write(wrap, line):
    with as_first_rank(4), pytest.raises(hb.WorkloadError, match=line):
        workload(model=wrap(mlp(8)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: hb.DDP(0), "world size"),
        (lambda: hb.DDP(2, bucket_views=True), "no option 'bucket_views'.*gradient_as_bucket_view"),
        (lambda: hb.DDP(2, nccl_reserve="10%"), "must be a size"),
        (lambda: hb.FSDP(2, mesh=object()), "Tensor and pipeline parallelism are not supported"),
        (lambda: hb.FSDP(2, wrap="Linear"), "classes of the layers"),
        (lambda: workload(parallel="ddp"), r"must be hb.DDP\(n\)"),
        (lambda: hb.Prober().probe(workload(parallel=hb.FSDP(2, wrap=nn.LSTM))), "matches no module"),
    ],
)
def test_a_strategy_that_cannot_be_probed_is_refused(call, words):
    with pytest.raises(hb.Error, match=words):
        call()


@pytest.mark.null_gpu(mib=4096, shared=True)
class TestOnAGpu:
    def test_room_is_left_for_nccl(self):
        def budget_bytes(parallel):
            work = workload(model=partial(mlp, 8), parallel=parallel)
            return hb.Prober(margin=0).probe(work, up_to=2).budget_bytes

        whole = budget_bytes(hb.DDP(2, nccl_reserve=0))
        assert whole - budget_bytes(hb.DDP(2)) == NCCL_BYTES
        assert whole - budget_bytes(hb.DDP(2, nccl_reserve="512MiB")) == 512 * MIB

    def test_a_live_nccl_is_measured_and_is_no_neighbour(self):
        """The null GPU has no NCCL. This stands in for it: memory beside the allocator, at the first use."""

        def all_reduce(tensor):
            if not taken.value:
                runtime.cudaMalloc(ctypes.byref(taken), ctypes.c_size_t(1536 * MIB))

        def decide(**request):
            return hb.Prober(margin=0)._answer(work, Request(up_to=2, **request))

        runtime, taken, work = ctypes.CDLL(None), ctypes.c_void_p(), workload(model=workloads.shallow)
        torch.cuda.synchronize()
        before_bytes = decide(nccl_bytes=0).limit.budget_bytes
        with as_first_rank(2), patched(torch.distributed, "all_reduce", all_reduce):
            measured_bytes = nccl.start(Cuda(0))
        try:
            assert measured_bytes == 1536 * MIB
            assert decide(nccl_bytes=measured_bytes).limit.budget_bytes == before_bytes - measured_bytes
            work = workload(model=partial(mlp, 5000))  # which an idle GPU holds, so a neighbour is waited for
            assert decide(nccl_bytes=measured_bytes).outcome == "too_big"
        finally:
            runtime.cudaFree(taken)
