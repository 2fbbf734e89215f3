"""One rank of DDP or FSDP on the GPU."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpo_batch as hb
from hpo_batch._torch.distributed import as_first_rank
from hpo_batch.device import nccl
from hpo_batch.device.cuda import Cuda
from hpo_batch.memory.gpus import NCCL_BYTES
from hpo_batch.units import MIB
from tests import null_gpu
from tests.gpu import truth
from tests.parallel import workloads
from tests.parallel.workloads import PAIRS, workload

pytestmark = [
    pytest.mark.null_gpu(mib=4096, shared=True),
    pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning"),
]
BUDGET = 256 * MIB


def probe(name, strategy, world_size):
    """The limit of a model four times as wide, and a rank's training at it."""
    build = workloads.wider(name, 4)
    limit = hb.Prober(budget=BUDGET).probe(workload(name, strategy, world_size, model=build))
    return partial(workloads.train, name, strategy, [limit.max_batch] * 4, "cuda", build=build)


def assert_fills_the_budget(train):
    with truth.capped(BUDGET):
        train()
        assert torch.cuda.max_memory_reserved() > 0.85 * BUDGET


@pytest.mark.parametrize(("name", "strategy"), PAIRS)
def test_a_rank_trains_at_the_answer(name, strategy):
    train = probe(name, strategy, 2)
    with as_first_rank(2):
        assert_fills_the_budget(train)


@pytest.mark.parametrize(("name", "strategy"), PAIRS)
def test_so_does_a_live_nccl_group_of_one(name, strategy):
    if null_gpu.active():
        pytest.skip("Only for a real GPU (make test-gpu): the null GPU has no NCCL")
    train = probe(name, strategy, 1)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert nccl.is_live() and nccl.start(Cuda(0)) <= NCCL_BYTES
        assert_fills_the_budget(train)
    finally:
        dist.destroy_process_group()


def test_fsdp_is_probed_within_less_than_the_whole_model():
    def build():
        return nn.Sequential(nn.Linear(64, 2048), *(nn.Linear(2048, 2048) for _ in range(16)))

    work = workload(model=build, parallel=hb.FSDP(32, wrap=nn.Linear))
    limit = hb.Prober(budget=240 * MIB).probe(work, up_to=8)  # the weights take 256 MiB

    assert (limit.max_batch, limit.attempts) == (8, (8,))
