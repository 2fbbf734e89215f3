"""What earlier releases wrote must stay readable. Add a folder for each release, and never edit one.

The files of 0.2.0 hold two guarded studies. In ``sweep``, on the CPU, one trial each fits, shrinks, splits
and is refused. In ``heavy``, on a null T4, three trials run out of memory in training. The spool holds a
third study, ``offline``.
"""

import hashlib
import io
import json
import shutil
from dataclasses import replace

import optuna
import pytest
import sqlalchemy as sa
from optuna.storages.journal import JournalFileBackend, JournalStorage

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.store import schema
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements, TrialRecord
from hpo_batch.store.queries.trials import trials_of
from hpo_batch.store.url import cache_folder
from tests.store.processes import FORK, finish, spawn, until
from tests.store.releases import FROZEN, REVISIONS_RUN, restore
from tests.store.reports import A100, SIGNATURE, T4, curve, hit, measured, observation, report, stored
from tests.store.troubles import read_only_login, revision_of
from tests.study import space

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")

TRIAL = TrialRecord(study="new", trial=0, run="", params={}, grant=None, outcome="device_busy")
VIEW_COLUMNS = """
signature name kind device capacity_bytes max_batch bound eval_batch peak_bytes budget_bytes weights_bytes
gradients_bytes optimizer_bytes activations_bytes other_bytes late_oom_batch message model_class
parameter_count optimizer autocast sample_shapes study trial params host username version created_at
environment settings
"""


@pytest.fixture
def old_store(tmp_path):
    return restore("0.1.0", tmp_path / "old.db")


def spool_for(store, release):
    store_digest = hashlib.sha256(f'["{store}"]'.encode()).hexdigest()
    return shutil.copytree(FROZEN / release / "spool", cache_folder() / f"spool-{store_digest[:16]}")


def exported(url):
    hb.Store(url).export(stream := io.StringIO())
    return [json.loads(line) for line in stream.getvalue().splitlines()]


def assert_holds_all_of_0_2_0(url):
    lines = (FROZEN / "0.2.0" / "export.jsonl").read_text().splitlines()
    for then, now in zip(map(json.loads, lines), exported(url), strict=True):
        del then["format"]
        assert then.items() <= now.items()
    store = hb.Store(url)
    with store.database.reading() as connection:
        trials = trials_of(connection, "sweep")
    assert [one.outcome for one in trials] == ["fits", "shrunk", "split", "too_big"]
    assert {result.name for result in store.results()} == {"mlp-256", "mlp-512", "mlp-768", "mlp-2048"}
    assert store.stats().late_ooms == 3


def test_an_old_store_still_answers(old_store):
    hint = replace(observation(70, "oom"), exact=False)  # a ulimit may have caused it in that version
    observations = (observation(40), observation(64), observation(64, "late_oom"), hint)
    cache = ProbeCache(old_store)
    assert cache.lookup(SIGNATURE, A100) == Measurements(
        curves={("train", ""): curve()}, observations=observations
    )
    with cache.database.reading() as connection:
        rows = connection.execute(sa.text(f"SELECT * FROM {schema.VIEW} ORDER BY name")).all()
    assert [(row.name, row.max_batch, row.late_oom_batch) for row in rows] == [
        ("alias", 32, None),
        ("net", 40, 64),
    ]
    assert set(VIEW_COLUMNS.split()) <= set(rows[0]._fields)


def test_new_rows_merge_with_an_old_stores(old_store, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node-1")
    monkeypatch.setattr("getpass.getuser", lambda: "worker")
    monkeypatch.setattr("hpo_batch.store.rows.__version__", "0.1.0")
    ProbeCache(old_store).save(measured(observation(40)))
    ProbeCache(old_store).save(hit(36, "ceiling", name="alias"))

    assert len(stored(old_store, schema.observations)) == 4
    assert sorted(row["max_batch"] for row in stored(old_store, schema.results)) == [36, 40]


def test_an_old_spool_is_still_sent(old_store):
    spool_for(old_store, "0.1.0")
    until(lambda: ProbeCache(old_store).lookup(SIGNATURE, T4) == report().learned)


def test_a_store_of_0_2_0_opens_whole(store_url):
    assert_holds_all_of_0_2_0(restore("0.2.0", store_url))


@pytest.mark.parametrize("release", REVISIONS_RUN)
def test_a_query_reads_an_old_store_as_it_is_and_the_first_write_migrates_it(store_url, release):
    store = hb.Store(restore(release, store_url))
    rows, results = exported(store_url), store.results()
    assert results
    assert revision_of(store_url) == "0001"

    ProbeCache(store_url).save_trial(TRIAL)
    assert revision_of(store_url) == schema.REVISIONS[-1]
    assert store.results() == results
    assert [row for row in exported(store_url) if row.get("study") != TRIAL.study] == rows
    assert len(exported(store_url)) == len(rows) + 1


def save_when_all_are_ready(url, barrier, number):
    barrier.wait()
    ProbeCache(url).save_trial(replace(TRIAL, trial=number))


def test_workers_that_start_together_migrate_an_old_store_once(store_url):
    restore("0.2.0", store_url)
    barrier = FORK.Barrier(4)
    finish(*(spawn(save_when_all_are_ready, store_url, barrier, number) for number in range(4)))
    assert [row["trial"] for row in stored(store_url, schema.trials) if row["study"] == "new"] == [0, 1, 2, 3]


def test_a_login_that_may_not_migrate_stores_its_results_and_keeps_its_trials_for_later(server):
    url = restore("0.1.0", server.new_database())
    worker = read_only_login(server, url, "SELECT, INSERT, UPDATE, DELETE")
    with pytest.warns(HpoBatchWarning, match="login that owns the store's tables"):
        ProbeCache(worker).save_trial(TRIAL)
    ProbeCache(worker).save(report(environment=T4))
    assert len(hb.Store(url).results(gpu="T4")) == 1
    assert list(cache_folder().glob("spool-*/hits/*.json"))


def test_an_export_of_0_2_0_is_imported_whole(store_url):
    hb.Store(store_url).import_(FROZEN / "0.2.0" / "export.jsonl")
    assert_holds_all_of_0_2_0(store_url)


def test_a_spool_of_0_2_0_is_sent_whole(tmp_path):
    path = tmp_path / "store.db"
    spool = spool_for(path, "0.2.0")
    until(lambda: ProbeCache(path).lookup(SIGNATURE, T4) and not list(spool.glob("*/*")))
    (result,), (trial,) = hb.Store(path).results(study="offline"), stored(path, schema.trials)
    assert (result.name, result.max_batch) == ("mlp-256", 256)
    assert (trial["outcome"], json.loads(trial["params"])["lr"]) == ("fits", 0.5)
    assert len(stored(path, schema.curves)) == len(stored(path, schema.observations)) == 1


def test_the_trials_of_0_2_0_are_summarized_and_their_study_goes_on(tmp_path):
    journal = shutil.copy(FROZEN / "0.2.0" / "optuna.journal", tmp_path)
    storage = JournalStorage(JournalFileBackend(str(journal)))
    heavy = hb.summary(optuna.load_study(study_name="heavy", storage=storage))
    assert (heavy.outcomes["late_oom"], heavy.retries, heavy.hits, len(heavy.peak_bytes)) == (3, 2, 2, 3)
    assert "at batch 51" in heavy.prunes[1]

    def objective(trial):
        return hb.check(trial, space.work(space.SMALL), 8, prober=prober).batch_size

    prober = hb.Prober(budget=space.BUDGET, isolation="inline")
    sweep = optuna.load_study(study_name="sweep", storage=storage)
    sweep.optimize(hb.guard(objective), n_trials=1)
    assert space.outcomes(sweep) == ["fits", "shrunk", "split", "too_big", "fits"]
    assert (hb.summary(sweep).admitted, list(hb.summary(sweep).prunes)) == (4, [3])
