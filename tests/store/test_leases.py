import random
import threading
from collections import Counter

import pytest

from hpo_batch.store import cache as cache_module
from hpo_batch.store import failsafe, schema
from hpo_batch.store.cache import ProbeCache
from tests.store.processes import FORK, finish, spawn, until
from tests.store.reports import A100, SIGNATURE, T4, measured, observation, report, stored

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")

KEYS = [f"{number:064x}" for number in range(40)]


def work_through(url, seed, gate, log):
    cache = ProbeCache(url)
    # Half start on the same key, for the fiercest race; the others spread out.
    keys = KEYS if seed % 2 else random.Random(seed).sample(KEYS, len(KEYS))
    gate.wait()
    for key in keys:
        if not cache.lookup(key, A100).observations:
            with cache.lease(key, A100, wait_s=200) as is_held:
                assert is_held
                if not cache.lookup(key, A100).observations:
                    with open(log, "a") as lines:
                        lines.write(f"{key}\n")
                    cache.save(report(key))


def test_32_processes_on_an_empty_store_work_on_each_of_40_keys_once(store_url, tmp_path, monkeypatch):
    # The machine may be far more crowded than any node, and this is no test of the time limits.
    monkeypatch.setattr(failsafe, "DEADLINE_S", 120)
    monkeypatch.setattr(cache_module, "LEASE_S", 120)
    gate, log = FORK.Barrier(32), tmp_path / "log"
    finish(*[spawn(work_through, store_url, seed, gate, log) for seed in range(32)])

    assert Counter(log.read_text().split()) == Counter(KEYS)
    assert [row["signature"] for row in stored(store_url, schema.observations)] == KEYS


def test_a_waiter_enters_when_the_holder_is_done_and_sees_its_result(store_url):
    cache, seen = ProbeCache(store_url), []

    def wait_and_look():
        with cache.lease(SIGNATURE, A100, 60) as is_held:
            seen.append((is_held, cache.lookup(SIGNATURE, A100)))

    waiter = threading.Thread(target=wait_and_look)
    with cache.lease(SIGNATURE, A100, 0) as is_held:
        waiter.start()
        with cache.lease(SIGNATURE, T4, 0) as other_gpu, cache.lease(SIGNATURE, A100, 0.2) as impatient:
            assert (is_held, other_gpu, impatient) == (True, True, False)
        assert not seen
        cache.save(report())
    waiter.join()
    assert seen == [(True, report().learned)]


def test_an_error_releases_the_lease(store_url):
    cache = ProbeCache(store_url)
    with pytest.raises(KeyboardInterrupt), cache.lease(SIGNATURE, A100, 0):
        raise KeyboardInterrupt
    with cache.lease(SIGNATURE, A100, 0) as is_held:
        assert is_held


def hold(url, holding, resume):
    with ProbeCache(url).lease(SIGNATURE, A100, 0):
        holding.release()
        resume.acquire()
        ProbeCache(url).save(measured(observation(8)))


def test_a_lease_is_renewed_while_its_holder_lives_and_passes_on_after_kill_9(store_url, monkeypatch):
    monkeypatch.setattr(cache_module, "LEASE_S", 0.5)
    holding, cache = FORK.Semaphore(0), ProbeCache(store_url)
    holder = spawn(hold, store_url, holding, FORK.Semaphore(0))
    holding.acquire()
    (first,) = stored(store_url, schema.leases)
    until(lambda: stored(store_url, schema.leases)[0]["expires_ms"] > first["expires_ms"])
    holder.kill()
    with cache.lease(SIGNATURE, A100, 60) as is_held:
        assert is_held
        assert not cache.lookup(SIGNATURE, A100).observations


def test_a_holder_that_lost_its_lease_still_saves_but_cannot_release_its_successor(store_url, monkeypatch):
    holding, resume, cache = FORK.Semaphore(0), FORK.Semaphore(0), ProbeCache(store_url)
    with monkeypatch.context() as frozen:
        frozen.setattr(cache_module, "LEASE_S", 0.1)
        frozen.setattr(cache_module, "_keep_renewing", lambda *_: None)
        holder = spawn(hold, store_url, holding, resume)
    holding.acquire()
    with cache.lease(SIGNATURE, A100, 60) as is_held:
        resume.release()
        finish(holder)
        with cache.lease(SIGNATURE, A100, 0) as third:
            assert (is_held, third) == (True, False)
    assert cache.lookup(SIGNATURE, A100).observations == (observation(8),)


def test_a_clock_that_is_set_back_does_not_prolong_a_dead_lease(store_url, monkeypatch):
    monkeypatch.setattr(cache_module, "_keep_renewing", lambda *_: None)
    cache = ProbeCache(store_url)
    with cache.lease(SIGNATURE, A100, 0):
        with cache.database.writing() as connection:
            connection.execute(
                schema.leases.update().values(expires_ms=schema.leases.c.expires_ms + 3_600_000)
            )
        with cache.lease(SIGNATURE, A100, 0) as is_held:
            assert is_held
