"""A write that cannot be redirected ends the check, and what fills a cache of its own does not."""

import io
import multiprocessing
import os
import shelve
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader

import hpo_batch as hb
from hpo_batch.errors import WorkerLost
from hpo_batch.sandbox import landlock
from tests.models import classify, labelled, mlp, workload
from tests.sandbox.savers import attempts_with, epoch, hashes

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="the kernel has no Landlock")


def write_natively(path):
    pa.csv.write_csv(pa.table({"loss": [1.0]}), str(path))


def spawn(path):
    multiprocessing.get_context("spawn").Process(target=os.remove, args=[path], name=str(path)).start()


UNFORESEEN = {
    "raw file": lambda path: io.FileIO(path, "w"),
    "connection": lambda path: sqlite3.Connection(path),
    "subprocess": lambda path: subprocess.run(["rm", path], check=True),
    "shell": lambda path: os.system(f"echo > {path}"),
    "spawned process": spawn,
    "shelf": lambda path: shelve.open(str(path), "n"),  # noqa: SIM115
    "parquet": lambda path: pa.parquet.write_table(pa.table({"loss": [1.0]}), path),
}


@pytest.mark.parametrize("kind", UNFORESEEN)
def test_a_refusal_names_the_path_though_the_loop_swallows_it(folder, isolation, kind):
    def save(model, write=UNFORESEEN[kind]):
        with suppress(BaseException):
            write(folder / "best.pt")

    before = hashes(folder)
    with pytest.raises(hb.WorkloadError, match=str(folder / "best.pt")):
        attempts_with(save, isolation)
    assert hashes(folder) == before


def test_a_refusal_in_real_steps_alone_is_not_stored(folder, isolation):
    def save(model):
        if type(next(model.parameters())) is torch.nn.Parameter:
            with suppress(Exception):
                io.FileIO(folder / "best.pt", "w")

    with pytest.raises(hb.WorkloadError, match=r"best\.pt"):
        attempts_with(save, isolation)
    assert attempts_with(lambda model: None, isolation) == (8,)


@needs_landlock
@pytest.mark.parametrize("where", ["step", "real step", "after the epoch", "new folder", "model"])
def test_an_unknown_native_writer_is_refused(folder, where):
    def write(path=folder / "scores.npy"):
        if where == "new folder":
            (path := folder / "new" / path.name).parent.mkdir(exist_ok=True)
        write_natively(path)

    def loss(model, batch):
        if where == "step" or type(batch[0]) is torch.Tensor:
            write()
        return classify(model, batch)

    if where == "model":
        work = workload(lambda: write() or mlp())
    elif "step" in where:
        work = workload(loss=loss)
    else:
        work = workload(train=lambda *args: epoch(id, *args) or write())
    before = hashes(folder)
    with pytest.raises(hb.WorkloadError, match=r"native code.*scores\.npy"):
        hb.Prober(budget="8MiB").probe(work, up_to=8)
    assert hashes(folder) == before


def test_a_connection_that_an_inline_probe_shares_is_refused_and_works_afterwards(folder, module):
    results = module(f"import sqlite3\ndatabase = sqlite3.connect('{folder}/results.db')")

    def save(model):
        with results.database:
            results.database.execute("INSERT INTO runs VALUES (2)")

    save(None)
    with pytest.raises(hb.WorkloadError, match=r"results\.db"):
        attempts_with(save, "inline")
    save(None)
    assert results.database.execute("SELECT x FROM runs").fetchall() == [(1,), (2,), (2,)]
    results.database.close()


def test_the_data_fills_its_own_cache_in_any_way(folder, isolation):
    def data(size):
        (folder / "cache").mkdir(exist_ok=True)
        if not (path := folder / "cache" / f"{size}.csv").exists():
            write_natively(path)
            subprocess.run(["cp", path, path.with_suffix(".copy")], check=True)
        return labelled(size)

    assert hb.Prober(budget="8MiB", isolation=isolation).probe(workload(data=data), up_to=8).attempts == (8,)
    assert {"8.csv", "8.copy"} <= set(os.listdir(folder / "cache"))


def test_a_model_is_downloaded_into_any_cache(folder, isolation, tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "remote.pt")

    def build():
        (folder / "models").mkdir(exist_ok=True)
        torch.hub.load_state_dict_from_url(
            (tmp_path / "remote.pt").as_uri(), folder / "models", progress=False
        )
        assert os.listdir(folder / "models") == ["remote.pt"]
        return mlp()

    assert hb.Prober(budget="8MiB", isolation=isolation).probe(workload(build), up_to=8).attempts == (8,)
    assert os.listdir(folder / "models") == ["remote.pt"]


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": "2"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"16")


def test_a_file_is_downloaded_from_a_hugging_face_hub(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("DO_NOT_TRACK", "1")

    def build():
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(
            "lab/net", "width.txt", cache_dir=folder / "hub", endpoint=address, token=False
        )
        return mlp(int(Path(path).read_text()), 4)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        assert hb.Prober(budget="8MiB").probe(workload(build), up_to=8).attempts == (8,)
        server.shutdown()
    assert [path.read_text() for path in folder.glob("hub/*/snapshots/*/width.txt")] == ["16"]


def test_devices_shared_memory_and_temporary_files_work(isolation):
    def step(model):
        with (
            open(os.devnull, "w") as file,
            tempfile.TemporaryDirectory() as temporary,
            tempfile.TemporaryFile(),
        ):
            file.write("nothing")
            write_natively(f"{temporary}/scores.csv")
        memory = SharedMemory(create=True, size=8)
        memory.close(), memory.unlink()

    def train(*args):
        assert len(list(DataLoader(range(2), num_workers=1, collate_fn=list))) == 2
        epoch(step, *args)

    assert hb.Prober(budget="8MiB", isolation=isolation).probe(workload(train=train), up_to=8).attempts == (
        8,
    )


@pytest.mark.parametrize("end", [lambda: None, lambda: os.kill(os.getpid(), signal.SIGKILL)])
def test_the_private_copies_are_removed_also_when_the_worker_is_killed(folder, tmp_path, monkeypatch, end):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def save(model):
        (folder / "best.pt").write_text("probed")
        assert list(temporary.glob("hpo-batch-*/*/best.pt"))
        end()

    with suppress(WorkerLost):
        assert attempts_with(save, "process") == (8,)
    assert not list(temporary.glob("hpo-batch-*"))


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no compiler")
def test_a_compiler_runs_and_fills_its_cache(tmp_path, monkeypatch):
    """The build of one small file, as `torch.compile` runs it. A whole compilation takes half a minute."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "inductor"))

    def build():
        from torch._inductor.cpp_builder import run_compile_cmd

        (cache / "kernel.cpp").write_text("int kernel() { return 1; }")
        run_compile_cmd("g++ -c kernel.cpp -o kernel.o", str(cache))
        return mlp()

    assert hb.Prober(budget="8MiB").probe(workload(build), up_to=8).attempts == (8,)
    assert (cache / "kernel.o").exists()
