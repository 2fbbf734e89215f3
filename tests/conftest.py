import gc
import sys

import pytest

pytest_plugins = ["tests.servers", "tests.null_gpu.plugin"]


def pytest_configure(config):
    # xdist would run the files with the fewest tests last. They are slow ones, and leave a core idle.
    config.option.loadscopereorder = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing the frameworks makes millions of objects and next to no garbage
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """The package calls `gc.collect` often. It need not walk what imports and earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_folders(request, tmp_path, monkeypatch):
    """No test reads or writes the user's own store, spool or settings."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HPO_BATCH_STORE", str(tmp_path / "default-store.db"))
    monkeypatch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path / "locks"))
    if request.node.get_closest_marker("null_gpu"):
        monkeypatch.delenv("HPO_BATCH_DEVICE", raising=False)
    else:
        monkeypatch.setenv("HPO_BATCH_DEVICE", "cpu")
    monkeypatch.delenv("HPO_BATCH_BUDGET", raising=False)


@pytest.fixture(autouse=True)
def no_reservation_is_left():
    """A test may ask for a trial and never tell it. The next one must not wait for that trial."""
    yield
    if trial_end := sys.modules.get("hpo_batch.study.trial_end"):
        trial_end._callbacks.clear()  # their stores may be gone
        if trial_log := sys.modules.get("hpo_batch.study.trial_log"):
            trial_log._logs.clear()
        for key in list(trial_end._running):
            trial_end.end(*key, state=None)
    if reservations := sys.modules.get("hpo_batch.scheduler.reservations"):
        reservations.release(reservations.holds())
