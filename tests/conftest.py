import pytest

pytest_plugins = ["tests.servers"]


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test reads or writes the user's own store, spool or settings."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HPO_BATCH_STORE", str(tmp_path / "default-store.db"))
    monkeypatch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("HPO_BATCH_DEVICE", "cpu")
    monkeypatch.delenv("HPO_BATCH_BUDGET", raising=False)
