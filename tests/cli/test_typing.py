"""Arguments as people type them, and input that is too large."""

import os
import resource
import subprocess
import sys
from dataclasses import replace

import pytest

import hpo_batch as hb
from hpo_batch.units import MIB
from hpo_batch.web import server
from tests.store import lab


@pytest.mark.parametrize("typed", ["A100 40G", "a100-40g", "A100 40 GiB", "A100 40 GB"])
def test_a_gpu_is_found_however_its_memory_is_spelt(cli, typed):
    lab.save(None, lab.probed(lab.TINY, lab.LONG_GPU, 8, name="net"))
    for command in (["list"], ["show", "net"], ["forget", "net"]):
        (found,) = cli(*command, "--gpu", typed, "--format", "json").json
        assert found["device"] == lab.LONG_GPU.device
    assert cli("list", "--gpu", typed.replace("40", "80"), "--format", "json").json == []
    assert len(hb.Store().results(gpu=typed)) == len(cli("list", "A100", "40G", "--format", "json").json) == 1


def test_a_gpu_whose_name_leaves_its_memory_out_is_found_with_it():
    lab.save(None, lab.probed(lab.TINY, replace(lab.LONG_GPU, device="NVIDIA GeForce RTX 4090"), 8))
    assert [len(hb.Store().results(gpu=typed)) for typed in ("RTX 4090 24G", "4090 48G")] == [1, 0]


@pytest.mark.parametrize(
    ("typed", "host"),
    [
        ('"127.0.0.1"', "127.0.0.1"),
        ("http://localhost:8000/", "localhost"),
        ("[::1]", "::1"),
        ("::1", "::1"),
    ],
)
def test_the_dashboards_addresses_may_be_urls(cli, monkeypatch, typed, host):
    asked = []

    class Server:
        url, is_private = "", True

        def __init__(self, store, *address):
            asked.append(address)

        def run(self):
            pass

    monkeypatch.setattr(server, "Server", Server)
    assert cli("serve", "--host", typed, "--allow-host", "https://lab.example.org:443/memory").code == 0
    assert asked == [(host, 8000, ["lab.example.org"])]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve --host localhost:9000", "--host localhost --port 9000"),
        ("serve --allow-host a,b", "one host"),
        ("export postgresql://lab:hunter2@db/lab", "is a URL"),
        ("import postgresql://lab:hunter2@db/lab", "is a URL"),
        ("export loop", "loop"),
        ("estimate a.py:f --budget 1e308T", "more memory than"),
        (f"estimate a.py:f --gpu A100-{'9' * 5000}G", "not in the catalogue"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_input_is_one_message_and_makes_no_file(cli, tmp_path, monkeypatch, command, cause):
    lab.fill(None)
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    os.symlink("loop", "loop")
    ran = cli(*command.split())
    assert ran.code and cause in ran.err and len(ran.err.splitlines()) == 1
    assert "hunter2" not in ran.err
    assert os.listdir() == ["loop"]


@pytest.mark.parametrize(
    ("piece", "mib", "cause"), [("[],", 31, "more than 1,000,000 arrays"), ("x", 33, "the most is 32.0 MiB")]
)
def test_an_import_past_the_limits_is_refused_under_a_cap_of_512_mib(piece, mib, cause):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 * MIB, 512 * MIB))

    line = "[" + piece * (mib * MIB // len(piece))
    command = [sys.executable, "-m", "hpo_batch", "import", "-"]
    ran = subprocess.run(command, input=line, preexec_fn=cap, capture_output=True, text=True)
    assert ran.returncode == 1 and cause in ran.stderr and len(ran.stderr.splitlines()) == 1
