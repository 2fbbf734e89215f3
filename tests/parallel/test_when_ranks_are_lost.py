"""What breaks the ranks' group. The file comes last, since a test after it needs new ranks."""

import os
import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hpo_batch as hb
from hpo_batch.patching import patched
from hpo_batch.study import ranks as exchanges
from hpo_batch.study.ranks import RankFailed, Ranks
from tests.parallel.ranks import outcome_of
from tests.parallel.test_together import prober, search, small
from tests.parallel.workloads import batch_of, classify, shallow

TIMEOUT_S = 3


def restart(rank, path):
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{path}", timedelta(seconds=TIMEOUT_S), 2, rank)


def test_a_slow_rank_is_waited_for_and_one_that_is_stuck_absent_or_dead_is_an_error(ranks, tmp_path):
    def slow(rank):
        return Ranks.of(None, is_parallel=True).each(lambda: time.sleep(rank * (TIMEOUT_S + 1)) or rank)

    def absent(rank):
        return rank or outcome_of(lambda: hb.check(None, small(), 8, prober=prober(rank)))

    def stuck(rank, trial):
        hb.check(trial, small(), 8, prober=prober(rank))
        model = DistributedDataParallel(shallow())
        if not rank:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        classify(model, batch_of("mlp", 8)).backward()

    def impatient(rank):
        with patched(exchanges, "PATIENCE_S", 0.5):
            return outcome_of(partial(search, rank, stuck, 1))

    def dying(rank):
        work = small(data=lambda size: os._exit(1) if rank else batch_of("mlp", size))
        return outcome_of(lambda: hb.check(None, work, 8, prober=prober(rank)))

    def unconnected(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        return outcome_of(lambda: hb.check(None, small(), 8, prober=prober(rank)))

    ranks.close()  # TorchDistributedTrial keeps the group of an earlier test, which a restart destroys
    try:
        ranks(restart, tmp_path / "first")
        assert ranks(slow) == [[0, 1]] * 2
        (kind, message), _ = ranks(absent)
        assert kind is RankFailed and "every rank must check" in message

        ranks(restart, tmp_path / "unconnected")
        for kind, message in ranks(unconnected):
            assert kind is RankFailed and "Set GLOO_SOCKET_IFNAME" in message and "died" not in message

        ranks(restart, tmp_path / "second")
        (kind, message), _ = ranks(impatient)
        assert kind is RankFailed and "ran out of memory" in message and "out of step" in message

        ranks(restart, tmp_path / "third")
        (kind, message), last = ranks(dying)
        assert (kind, last) == (RankFailed, "died") and "has died" in message
    finally:
        ranks.close()
