"""A real gloo rank with a GPU of its own."""

import torch
import torch.distributed as dist

import hpo_batch as hb
from hpo_batch.units import MIB
from tests.gpu import truth
from tests.parallel import workloads

BUDGET = 512 * MIB


def probe_and_train(rank, name, strategy, store=None):
    """The limit of a model eight times as wide, and what two epochs at it reserve under that budget."""
    torch.cuda.set_device(rank)
    build = workloads.wider(name, 8)
    prober = hb.Prober(store=store, budget=BUDGET)
    limits = [prober.probe(workloads.workload(name, strategy, model=build))] * 2
    dist.all_gather_object(limits, limits[0])
    limit = min(limits, key=lambda limit: (limit.max_batch, not limit.attempts))  # one rank may hit
    with truth.capped(BUDGET):
        sizes = [*[limit.max_batch] * 4, max(limit.max_batch // 3, 2)] * 2
        workloads.train(name, strategy, sizes, "cuda", build=build)
        return limit, torch.cuda.max_memory_reserved()
