import pytest

from hpo_batch.store import link


@pytest.fixture(autouse=True)
def no_outage_outlives_its_test(monkeypatch):
    """Or the retry at exit would call on servers that are long gone."""
    monkeypatch.setattr(link, "_links", {})
