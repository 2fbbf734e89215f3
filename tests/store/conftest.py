import pytest

from hpo_batch.store import failsafe


@pytest.fixture(autouse=True)
def no_outage_outlives_its_test(monkeypatch):
    """Or the retry at exit would call on servers that are long gone."""
    monkeypatch.setattr(failsafe, "_databases", {})
