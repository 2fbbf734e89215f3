import math
import multiprocessing
import os
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import optuna
import pytest
import sqlalchemy as sa

from hpo_batch import Store
from hpo_batch.store import schema, text
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.database import Database
from hpo_batch.store.exchange import Measurements
from hpo_batch.store.threads import in_background
from tests.store.processes import finish, spawn
from tests.store.reports import A100, CPU, SIGNATURE, T4, curve, hit, measured, observation, report, stored

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")


def test_what_is_saved_is_found_under_its_key_alone(store_url):
    cache = ProbeCache(store_url)
    assert cache.lookup(SIGNATURE, A100) == Measurements()
    large = replace(curve(), events=(0, 1) * 100_000)
    learned = Measurements(
        curves={("train", ""): large, ("eval", "v"): curve(1), ("eval", "V"): curve(2)},
        observations=(observation(64), observation(80, "oom", exact=False, message="full")),
    )
    cache.save(report(learned=learned))

    assert ProbeCache(store_url).lookup(SIGNATURE, A100) == learned
    assert cache.lookup(SIGNATURE, T4) == cache.lookup("cd" * 32, A100) == Measurements()


def test_repeats_keep_the_largest_measurements_and_the_newest_curve(store_url):
    cache = ProbeCache(store_url)
    for peak_bytes, seconds in ((5, 9.0), (7, 1.0), (6, 2.0)):
        seen = observation(peak_bytes=peak_bytes, seconds=seconds)
        cache.save(
            report(learned=Measurements(curves={("train", ""): curve(peak_bytes)}, observations=(seen,)))
        )

    merged = observation(peak_bytes=7, seconds=9.0)
    assert cache.lookup(SIGNATURE, A100) == Measurements(
        curves={("train", ""): curve(6)}, observations=(merged,)
    )
    assert len(stored(store_url, schema.observations)) == 1


def test_nodes_keep_their_own_rows_and_a_lookup_merges_them(store_url, monkeypatch):
    for host, peak_bytes in (("node-1", 9), ("node-2", 8)):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        ProbeCache(store_url).save(measured(observation(peak_bytes=peak_bytes)))

    assert {row["host"] for row in stored(store_url, schema.observations)} == {"node-1", "node-2"}
    assert ProbeCache(store_url).lookup(SIGNATURE, A100).observations == (observation(peak_bytes=9),)


def test_elsewhere_is_the_newest_other_environment_of_the_same_kind(store_url):
    cache, h100 = ProbeCache(store_url), replace(A100, device="H100")
    assert cache.elsewhere(SIGNATURE, T4) == Measurements()
    for slope, environment in enumerate((A100, h100, T4, CPU), start=1):
        cache.save(
            report(environment=environment, learned=Measurements(curves={("train", ""): curve(slope)}))
        )

    assert cache.elsewhere(SIGNATURE, T4).curves == {("train", ""): curve(2)}
    assert cache.elsewhere(SIGNATURE, CPU) == cache.elsewhere("cd" * 32, T4) == Measurements()


def test_every_answer_is_logged_with_its_origin(store_url):
    cache = ProbeCache(store_url)
    cache.save(report(params={"lr": 1e-3, "act": "relu"}))
    cache.save(hit(name="alias", study="other"))

    answers = sorted(stored(store_url, schema.answers), key=lambda row: row["created_us"])
    assert [(row["name"], row["study"], row["hit"]) for row in answers] == [
        ("net", "search", False),
        ("alias", "other", True),
    ]
    found = {(row["name"], row["value"], row["number"]) for row in stored(store_url, schema.parameters)}
    assert found == {("lr", "0.001", 0.001), ("act", "relu", None), ("width", "128", 128)}
    with cache.database.reading() as connection:
        query = f"SELECT name, device, max_batch, created_at FROM {schema.VIEW} ORDER BY name"
        rows = connection.execute(sa.text(query)).all()
    assert [row[:3] for row in rows] == [("alias", "A100-80GB", 64), ("net", "A100-80GB", 64)]
    assert all(str(row.created_at).startswith("20") for row in rows)


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_no_text_or_value_makes_a_save_fail(store_url):
    loop = []
    loop.append(loop)
    params = {
        "nan": math.nan,
        "inf": -math.inf,
        "a\0b": "\0",
        "class": dict,
        "odd": Unprintable(),
        7: b"\xff",
    }
    params |= {
        "huge": 10**5000,
        "loop": loop,
        "numpy": np.float32(0.5),
        "x" * 999: "y" * 99_999,
        "a": 1,
        "a ": 2,
    }
    names = ["nul\0", "🙂" * 300, "🙂" * 300 + "!", "lone \udc80", "'; DROP TABLE x; -- %s :x", "", None]
    for name in names:
        ProbeCache(store_url).save(report(name=name, study=name, params=params, seconds=math.nan))
    ProbeCache(store_url).save(measured(observation(2, "kernel", message="\0" * 10**5, peak_bytes=2**70)))

    kept = [row["name"] for row in stored(store_url, schema.results)]
    assert len(set(kept)) == len(names)
    assert set(kept) == set(map(text.optional_label, names))
    assert len(ProbeCache(store_url).lookup(SIGNATURE, A100).observations) == 2


def test_damaged_rows_are_skipped(store_url):
    cache = ProbeCache(store_url)
    cache.save(report(learned=replace(report().learned, observations=tuple(map(observation, range(1, 6))))))
    damage = ["outcome = 'maybe'", "peak_bytes = -1", "mode = 'fly'", "allowed_bytes = -5"]
    if cache.database.path:
        damage[2:] = ["peak_bytes = 'many'", "exact = 'perhaps'"]
    with cache.database.writing() as connection:
        connection.execute(schema.curves.update().values(curve='{"format": 1'))
        for size, change in enumerate(damage, start=1):
            connection.execute(
                sa.text(f"UPDATE {schema.observations} SET {change} WHERE batch_size = {size}")
            )

    assert cache.lookup(SIGNATURE, A100) == Measurements(observations=(observation(5),))


@pytest.mark.parametrize("optuna_is_first", [True, False])
def test_it_shares_a_database_with_optuna(store_url, optuna_is_first):
    storage = Database(store_url).address.url.render_as_string(hide_password=False)
    steps = [
        lambda: ProbeCache(store_url).save(report()),
        lambda: optuna.create_study(storage=storage, study_name="s"),
    ]
    for step in reversed(steps) if optuna_is_first else steps:
        step()

    study = optuna.load_study(storage=storage, study_name="s")
    study.tell(study.ask(), 1.0)
    assert [trial.value for trial in study.trials] == [1.0]
    assert ProbeCache(store_url).lookup(SIGNATURE, A100) == report().learned


def save_and_find(cache, number):
    for size in range(1, 6):
        cache.save(measured(observation(size, digest=str(number)), signature=f"{number:x}"))
        found = cache.lookup(f"{number:x}", A100).observations
        assert [(seen.batch_size, seen.digest) for seen in found] == [
            (n + 1, str(number)) for n in range(size)
        ]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_get_their_own_answers(store_url):
    cache = pickle.loads(pickle.dumps(ProbeCache(store_url)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_find, [cache] * 4, range(4)))
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=save_and_find, args=(cache, number)) for number in range(4, 8)]
    for child in children:
        child.start()
    save_and_find(cache, 8)
    for child in children:
        child.join()

    assert [child.exitcode for child in children] == [0] * 4
    assert len(stored(store_url, schema.observations)) == 9 * 5


def test_a_fork_waits_for_a_thread_that_is_still_ending():
    """As OpenSSL's does, this thread's own data takes a lock when it is cleaned up."""
    lock, local = threading.Lock(), threading.local()

    class TakesTheLock:
        def __del__(self):
            with lock:
                is_ending.set()
                time.sleep(0.1)

    is_ending = threading.Event()
    in_background(lambda: setattr(local, "data", TakesTheLock())).result()
    is_ending.wait()
    finish(spawn(lambda: os._exit(lock.locked())))


def test_making_one_touches_nothing_and_a_store_object_serves_as_the_address(tmp_path):
    cache = ProbeCache(Store(tmp_path / "new" / "store.db"))
    assert cache.lookup(SIGNATURE, A100) == Measurements()
    assert not (tmp_path / "new").exists()
    cache.save(report())
    assert (tmp_path / "new" / "store.db").exists()


def test_the_global_random_generator_is_left_alone(store_url):
    cache, before = ProbeCache(store_url), random.getstate()
    with cache.lease(SIGNATURE, A100, 1), cache.lease(SIGNATURE, A100, 0.1):
        cache.save(report())
    assert random.getstate() == before
