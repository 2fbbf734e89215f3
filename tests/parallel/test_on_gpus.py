from contextlib import closing

import pytest

from tests.parallel import on_gpus
from tests.parallel.ranks import RealRanks


@pytest.mark.null_gpu(count=2, mib=4096)
def test_ranks_on_gloo_have_room_for_the_copies_that_gloo_makes():
    with closing(RealRanks()) as ranks:
        for strategy in ("fsdp-kept", "ddp"):
            for _, reserved_bytes in ranks(on_gpus.probe_and_train, "convnet", strategy):
                assert 0.85 * on_gpus.BUDGET < reserved_bytes <= on_gpus.BUDGET
