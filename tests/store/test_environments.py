"""GPUs of one model share their rows, although their capacities differ by a few MiB."""

from dataclasses import replace

import pytest

import hpo_batch as hb
from hpo_batch.store import schema
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements
from hpo_batch.units import MIB
from tests.store import lab
from tests.store.reports import A100, SIGNATURE, hit, measured, observation, report, stored
from tests.store.troubles import dead_server


def h100(capacity_mib, **changes):
    return replace(A100, device="NVIDIA H100 80GB HBM3", capacity_bytes=capacity_mib * MIB, **changes)


SMALLER, LARGER = h100(81_079), h100(81_090)


@pytest.mark.parametrize(("first", "second"), [(SMALLER, LARGER), (LARGER, SMALLER)])
def test_they_find_and_list_each_others_rows_as_one(store_url, first, second):
    cache = ProbeCache(store_url)
    with cache.lease(SIGNATURE, first, 0) as is_held, cache.lease(SIGNATURE, second, 0) as is_also_held:
        assert (is_held, is_also_held) == (True, False)
        cache.save(report(environment=first))
    assert cache.lookup(SIGNATURE, second) == report().learned
    assert cache.elsewhere(SIGNATURE, second) == Measurements()
    cache.save(hit(environment=second))
    assert len(stored(store_url, schema.environments)) == len(hb.Store(store_url).results()) == 1


def test_another_size_model_or_setting_shares_nothing(tmp_path):
    cache = ProbeCache(tmp_path / "store.db")
    cache.save(report(environment=SMALLER))
    for other in (h100(76_000), replace(SMALLER, device="H800"), h100(81_079, settings={"torch": "2.8.0"})):
        assert cache.lookup(SIGNATURE, other) == Measurements()
        assert cache.elsewhere(SIGNATURE, other) == report().learned


def test_no_stored_capacity_puts_a_boundary_between_two_of_them(tmp_path):
    cache = ProbeCache(tmp_path / "store.db")
    for distance_mib in (0, 395, 400, 405, 410, 800, 805, 810, 815):
        signature, settings = f"{distance_mib:064}", {"case": str(distance_mib)}
        cache.save(report("ff" * 32, h100(81_079 - distance_mib, settings=settings)))
        cache.save(report(signature, replace(SMALLER, settings=settings)))
        assert cache.lookup(signature, replace(LARGER, settings=settings)) == report().learned


def test_they_share_what_waits_in_the_spool():
    with dead_server("postgresql", is_silent=False) as url, pytest.warns(UserWarning, match="refused"):
        ProbeCache(url).save(report(environment=SMALLER))
        assert ProbeCache(url).lookup(SIGNATURE, LARGER) == report().learned


def test_rows_that_were_stored_apart_are_read_together(store_url):
    """As an earlier release left them, or as an import of several nodes' stores does."""
    store = hb.Store(store_url)
    lab.save(store, report(environment=SMALLER), host="node-1")
    lab.save(store, measured(observation(40), environment=LARGER), host="node-2")
    lab.save(store, hit(environment=LARGER, name="alias"), host="node-2")

    for gpu in (SMALLER, LARGER, h100(81_085)):
        assert [seen.batch_size for seen in ProbeCache(store).lookup(SIGNATURE, gpu).observations] == [40, 64]
    (shown,) = store.show("net")
    assert [seen.host for seen in shown.observations] == ["node-2", "node-1"]
    assert [gpu.basis for gpu in store.fits("net", 64) if gpu.device == SMALLER.device] == ["measured"]

    lab.save(store, lab.late_oom(64, environment=SMALLER), host="faulty")
    assert [result.max_batch for result in store.results()] == [40, 40]
    store.forget(host="faulty", yes=True)
    assert [result.max_batch for result in store.results()] == [64, 64]
    store.forget(host="node-1", yes=True)
    assert store.results() == []
