import json
import sys

import pynvml
import pytest

from hpo_batch.cli import doctor
from tests.store import lab


@pytest.fixture
def examine(cli, monkeypatch):
    """The doctor's findings by check, less the slow one."""
    monkeypatch.setattr(doctor, "_worker", lambda device: ("skipped", "", None))

    def run(*options):
        ran = cli("doctor", "--format", "json", *options)
        found = {check["check"]: check for check in json.loads(ran.out)}
        assert ran.code == any(check["status"] == "failed" for check in found.values())
        assert all(check["cure"] for check in found.values() if check["status"] in ("failed", "warning"))
        return found

    return run


def test_a_sound_machine_passes_and_keeps_no_trace(cli, tmp_path):
    ran = cli("doctor")
    assert ran.code == 0, ran.out
    statuses = dict(line.split()[:2] for line in ran.out.splitlines() if not line.startswith(" "))
    assert list(statuses) == ["device", "NVML", "worker", "store"]
    assert {statuses[check] for check in ("device", "worker", "store")} == {"ok"}
    assert not (tmp_path / "default-store.db").exists()


def test_a_worker_that_cannot_train_fails_with_a_fix(cli, monkeypatch):
    monkeypatch.setenv("HPO_BATCH_BUDGET", "16B")
    ran = cli("doctor")
    assert ran.code == 1
    assert "worker  failed" in ran.out and "Fix: Raise or unset $HPO_BATCH_BUDGET" in ran.out


def test_one_fault_does_not_hide_another(examine, tmp_path, monkeypatch):
    (tmp_path / "corrupt.db").write_text("no database " * 100)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    found = examine("--device", "cuda:99", "--store", tmp_path / "corrupt.db")
    assert [found[check]["status"] for check in ("device", "NVML", "store")] == ["failed"] * 3
    assert "corrupt" in found["store"]["detail"]


def test_a_gpu_that_torch_cannot_see_is_noticed(examine, monkeypatch):
    replies = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 2,
        "nvmlSystemGetDriverVersion": "1",
    }
    for name, reply in replies.items():
        monkeypatch.setattr(pynvml, name, lambda reply=reply: reply)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    nvml = examine()["NVML"]
    assert (nvml["status"], "2 GPUs, but torch sees none" in nvml["detail"]) == ("warning", True)


def test_a_store_that_cannot_be_made_or_lies_on_nfs(examine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert examine("--store", tmp_path / "file" / "store.db")["store"]["status"] == "failed"
    assert "s3cret" not in str(examine("--store", "postgresql:/lab:s3cret@host"))
    monkeypatch.setattr(doctor, "network_file_system", lambda path: "nfs4")
    assert "nfs4" in examine()["store"]["detail"]


def test_a_read_only_login_is_a_warning(examine, postgresql_server):
    url = postgresql_server.new_database()
    lab.fill(url)
    assert examine("--store", url)["store"]["status"] == "ok"
    found = examine("--store", lab.read_only(postgresql_server, url))["store"]
    assert (found["status"], "4 results, read-only" in found["detail"]) == ("warning", True)
