"""Logins that have grants for each table, and a table that a migration adds."""

import re
import secrets

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.store import schema
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import TrialRecord
from hpo_batch.web.app import create_app
from tests.store.releases import REVISIONS_RUN, restore
from tests.store.reports import T4, report, stored

pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")

TRIAL = TrialRecord(study="new", trial=0, run="", params={}, grant=None, outcome="late_oom")


def login_for_the_first_tables(server, url):
    database, user = sa.make_url(url).database, f"u{secrets.token_hex(4)}"
    password = "PASSWORD" if server.scheme == "postgresql" else "IDENTIFIED BY"
    tables = {*schema.metadata.tables, schema.VERSION_TABLE} - {schema.trials.name}
    grants = [f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}" for table in tables]
    server.execute(f"CREATE USER {user} {password} 'only'", *grants, database=database)
    return server.url(database, user, "only")


@pytest.mark.parametrize("release", REVISIONS_RUN)
def test_the_migration_lets_it_use_the_trials(server, release):
    url = restore(release, server.new_database())
    worker = login_for_the_first_tables(server, url)
    if (server.scheme, release) == ("postgresql", "0.2.0"):  # there, that release gave the grants itself
        grant = f"GRANT ALL ON {schema.trials.name} TO {sa.make_url(worker).username}"
        server.execute(grant, database=sa.make_url(url).database)
    before = hb.Store(url).stats().late_ooms
    assert len(hb.Store(worker).results()) == len(hb.Store(url).results())

    ProbeCache(url).save(report())
    ProbeCache(worker).save_trial(TRIAL)
    assert hb.Store(worker).stats().late_ooms == before + 1


def test_where_nobody_could_grant_it_all_else_works_and_the_advice_mends_it(server, tmp_path):
    url = server.new_database()
    ProbeCache(url).save(report())
    worker = login_for_the_first_tables(server, url)
    with pytest.warns(HpoBatchWarning, match="GRANT SELECT, INSERT, UPDATE ON") as warned:
        ProbeCache(worker).save_trial(TRIAL)
    ProbeCache(worker).save(report(environment=T4))
    with pytest.warns(HpoBatchWarning, match="may not read the store's trials"):
        assert len(hb.Store(worker).results()) == 2
        with pytest.raises(hb.Error, match="would not be whole"):
            hb.Store(worker).export(tmp_path / "export.jsonl")
        page = TestClient(create_app(hb.Store(worker))).get("/")
    assert "<code>GRANT SELECT ON " in page.raise_for_status().text

    server.execute(re.search("`(GRANT .*)`", str(warned[0].message))[1], database=sa.make_url(url).database)
    ProbeCache(worker).save_trial(TRIAL)
    assert len(stored(worker, schema.trials)) == hb.Store(worker).stats().late_ooms == 1
