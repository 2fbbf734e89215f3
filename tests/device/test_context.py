"""What lies outside the allocator is measured, for one process alone. On the null GPU, with NCCL mocked."""

import ctypes

import pytest
import torch
import torch.distributed as dist

import hpo_batch as hb
from hpo_batch.device import nccl
from hpo_batch.device.cuda import Cuda
from hpo_batch.study.ranks import Ranks
from hpo_batch.units import GIB, MIB
from tests.device.test_cuda import WAIT_S, workload
from tests.gpu import truth
from tests.gpu.neighbour import Neighbour

pytestmark = pytest.mark.null_gpu(mib=8192)
IN_A_CONTAINER = pytest.mark.null_gpu(pid_offset=5_000_000)


@pytest.mark.parametrize(
    "context_mib",
    [
        pytest.param(846, marks=pytest.mark.null_gpu(context_mib=846), id="from the start"),
        pytest.param(1126, marks=pytest.mark.null_gpu(context_mib=526, kernels_mib=600), id="after a kernel"),
        pytest.param(846, marks=[pytest.mark.null_gpu(context_mib=526, kernels_mib=320), IN_A_CONTAINER]),
    ],
)
def test_a_gpu_with_little_free_memory_is_used_whatever_a_context_takes(context_mib):
    with Neighbour(leaving=1600 * MIB):
        prober = hb.Prober(timeout=10 * WAIT_S)
        limit, again = prober.probe(workload()), prober.probe(workload())
        assert (again.max_batch, again.attempts) == (limit.max_batch, ())
        peak_bytes = truth.peak_within(workload(), limit.max_batch, None)
        assert peak_bytes >= 0.7 * (1600 - context_mib) * MIB


@pytest.mark.null_gpu(context_mib=526, kernels_mib=320, nvml_processes=False)
def test_so_it_is_where_nvml_lists_no_processes():
    with Neighbour(leaving=1600 * MIB):
        limit = hb.Prober(timeout=10 * WAIT_S).probe(workload())
        assert truth.peak_within(workload(), limit.max_batch, None) >= 400 * MIB


@pytest.mark.parametrize("where", ["host", pytest.param("container", marks=IN_A_CONTAINER)])
def test_nccls_share_leaves_out_a_neighbour_that_arrives_meanwhile(where, monkeypatch):
    neighbours = []

    def collectives(device, size_bytes):
        if not neighbours:
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(500 * MIB))
            neighbours.append(Neighbour(leaving=2 * GIB))
        torch.empty(size_bytes, dtype=torch.uint8, device=device.name)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(nccl, "_run_collectives", collectives)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert nccl.start(Cuda(0)) == 500 * MIB
    neighbours.pop().leave()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="a back end of newer versions")
def test_ranks_exchange_results_beside_a_back_end_that_counts_no_collectives(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl-lazy", store=dist.HashStore(), rank=0, world_size=1)
    assert nccl.is_live() and Ranks(dist.group.WORLD).each(lambda: 7) == [7]
