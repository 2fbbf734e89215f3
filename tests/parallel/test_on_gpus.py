from contextlib import closing

import pytest

from tests.parallel import on_gpus
from tests.parallel.ranks import RealRanks


@pytest.mark.null_gpu(count=2, mib=4096)
def test_fsdp_over_gloo_has_room_for_the_copies_that_gloo_makes():
    with closing(RealRanks()) as ranks:
        for _, reserved_bytes in ranks(on_gpus.probe_and_train, "convnet", "fsdp"):
            assert 0.85 * on_gpus.BUDGET < reserved_bytes <= on_gpus.BUDGET
