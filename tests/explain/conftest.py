import pytest

from hpo_batch.predict.explain.options import Options


@pytest.fixture
def on_this_device(monkeypatch):
    """Skip FSDP and the other GPUs, which take most of the time."""
    monkeypatch.setattr(Options, "on_other_devices", lambda *_: {})
