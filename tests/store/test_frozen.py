"""What earlier releases wrote must stay readable. Add a dump for each revision, and never edit one."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from hpo_batch.store import schema
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements
from hpo_batch.store.url import cache_folder
from tests.store.processes import until
from tests.store.reports import A100, SIGNATURE, T4, curve, hit, measured, observation, report, stored

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")

FROZEN = Path(__file__).parent / "frozen"
VIEW_COLUMNS = """
signature name kind device capacity_bytes max_batch bound eval_batch peak_bytes budget_bytes weights_bytes
gradients_bytes optimizer_bytes activations_bytes other_bytes late_oom_batch message model_class
parameter_count optimizer autocast sample_shapes study trial params host username version created_at
environment settings
"""


@pytest.fixture(params=schema.REVISIONS)
def old_store(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((FROZEN / f"{request.param}.sql").read_text())
    return tmp_path / "old.db"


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
    store_digest = hashlib.sha256(f'["{old_store}"]'.encode()).hexdigest()
    folder = cache_folder() / f"spool-{store_digest[:16]}" / "group"
    folder.mkdir(parents=True)
    shutil.copy(FROZEN / "spooled.0001.json", folder)
    until(lambda: ProbeCache(old_store).lookup(SIGNATURE, T4) == report().learned)
