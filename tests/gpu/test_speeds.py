"""`Prober.speeds` has the GPU to itself. The null GPU's times mean nothing, so none is looked at."""

import threading
import warnings

import pytest

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.units import GIB, MIB
from tests.gpu.neighbour import Neighbour
from tests.models import workload

pytestmark = pytest.mark.null_gpu(gpu="T4", mib=8192)


def stored():
    return [row.batch_size for row in hb.Store().show("net")[0].speeds]


def test_times_are_stored_only_if_no_other_process_had_the_gpu():
    prober, work = hb.Prober(budget=256 * MIB), workload(name="net")
    with Neighbour(leaving=4 * GIB), pytest.warns(HpoBatchWarning, match="not stored"):
        assert prober.speeds(work, 2)
    assert stored() == []

    warnings.simplefilter("error", HpoBatchWarning)
    speeds = prober.speeds(work, 2)
    assert stored() == [row.batch_size for row in speeds] == [1, 2]
    assert prober.speeds(work, 2) == speeds


def test_it_waits_for_a_running_trial_and_two_that_wait_do_not_block_each_other(caplog):
    prober, work, results = hb.Prober(budget=256 * MIB), workload(name="net"), []
    is_waiting = threading.Event()

    def notice(record):
        if "is waiting for" in record.getMessage():
            is_waiting.set()
        return True

    def other_trial():
        with hb.check(None, work, 2, prober=prober):
            results.append(prober.speeds(work, 2))

    caplog.set_level("INFO", "hpo_batch.probe")
    caplog.handler.addFilter(notice)
    with hb.check(None, work, 2, prober=prober):
        (other := threading.Thread(target=other_trial)).start()
        assert is_waiting.wait(120) and not results
        results.append(prober.speeds(work, 2))
    other.join()
    assert len(results) == 2 and stored() == [1, 2]
