"""Real ways of saving. Each gets a folder with an earlier run's files, and reads back what it can."""

import csv
import hashlib
import json
import logging
import os
import pickle
import shutil
import sqlite3
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from glob import glob
from os import replace

import numpy as np
import pandas as pd
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from timm.utils import CheckpointSaver
from torch import nn

import hpo_batch as hb
from tests.models import classify, mlp, workload

OLD = "a week of training"
OLD_FILES = (
    "best.pt last.pth.tar epoch-1.pt model.safetensors scores.npy log.txt run/weights.pt dcp/__0_0.distcp"
)


def fill(folder):
    for name in OLD_FILES.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(OLD)
    (folder / "latest").symlink_to("best.pt")
    (folder / "table.bin").write_bytes(bytes(16))
    with closing(sqlite3.connect(folder / "results.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE runs (x); INSERT INTO runs VALUES (1)")
    return folder


def hashes(folder):
    """Of every name, content, link, mode and time of change."""

    def of(path):
        content = os.readlink(path).encode() if path.is_symlink() else path.is_file() and path.read_bytes()
        return hashlib.sha256(content or b"").hexdigest(), path.lstat().st_mode, path.lstat().st_mtime_ns

    return {path: of(path) for path in [folder, *folder.rglob("*")]}


def epoch(save, model, loader, optimizer):
    """It saves after each step, where the probe passes over no error."""
    for batch in loader:
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()
        save(model)


def attempts_with(save, isolation):
    work = workload(mlp(16, 4), train=lambda *args: epoch(save, *args), optimizer=torch.optim.SGD)
    return hb.Prober(budget="16MiB", isolation=isolation).probe(work, up_to=8).attempts


def by_path(folder, model):
    torch.save(model.state_dict(), folder / "best.pt")
    assert torch.load(folder / "best.pt", map_location="cpu").keys() == model.state_dict().keys()


def through_a_link(folder, model, save=torch.save):
    save({"step": 1}, folder / "latest")
    assert torch.load(folder / "best.pt") == {"step": 1}


def into_an_open_file(folder, model):
    with open(folder / "best.pt", "wb") as file:
        torch.save(model.state_dict(), file)


def atomically(folder, model):
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        torch.save(model.state_dict(), file)
        os.fsync(file.fileno())
    replace(file.name, folder / "best.pt")
    assert not os.path.exists(file.name)


def from_a_temporary_folder(folder, model):
    with tempfile.TemporaryDirectory() as temporary:
        torch.save(model.state_dict(), f"{temporary}/new.pt")
        shutil.move(f"{temporary}/new.pt", folder / "best.pt")


def only_the_newest(folder, model, remove=os.remove):
    torch.save(model.state_dict(), folder / "epoch-2.pt")
    for old in sorted(glob(f"{folder}/epoch-*.pt"))[:-1]:
        remove(old)
    assert [path.name for path in folder.glob("epoch-*")] == ["epoch-2.pt"]


def as_a_copy(folder, model):
    torch.save(model.state_dict(), folder / "last.pt")
    shutil.copy2(folder / "last.pt", folder / "best.pt")


def by_turning_over_a_folder(folder, model):
    shutil.rmtree(folder / "previous", ignore_errors=True)
    (folder / "run").rename(folder / "previous")
    (folder / "run").mkdir()
    torch.save(model.state_dict(), folder / "run" / "weights.pt")
    assert os.listdir(folder / "previous") == os.listdir(folder / "run") == ["weights.pt"]


def with_timm(folder, model):
    optimizer = torch.optim.SGD(model.parameters())
    saver = CheckpointSaver(model, optimizer, checkpoint_dir=str(folder), max_history=1)
    for number in range(2):
        saver.save_checkpoint(number, metric=number)
    assert torch.load(folder / "model_best.pth.tar")["epoch"] == 1


def as_a_distributed_checkpoint(folder, model):
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp", no_dist=True)
    assert (
        dcp.FileSystemReader(folder / "dcp").read_metadata().state_dict_metadata.keys()
        == model.state_dict().keys()
    )


def with_safetensors(folder, model):
    save_file(
        {name: value.clone() for name, value in model.state_dict().items()}, folder / "model.safetensors"
    )
    safetensors.torch.save_model(model, str(folder / "run" / "model.safetensors"))
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        assert set(file.keys()) == set(model.state_dict())


def as_pretrained(folder, model):
    from transformers import GPT2Config, GPT2LMHeadModel

    if not hasattr(model, "save_pretrained"):
        model = GPT2LMHeadModel(
            GPT2Config(
                n_embd=4, n_layer=1, n_head=1, vocab_size=8, n_positions=4, bos_token_id=0, eos_token_id=0
            )
        )
    model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == model.config.model_type


def with_pickle(folder, model):
    (folder / "best.pt").write_bytes(pickle.dumps(next(model.parameters())))
    assert isinstance(pickle.loads((folder / "best.pt").read_bytes()), nn.Parameter)


def with_numpy(folder, model):
    np.save(folder / "scores.npy", np.arange(3))
    np.savez(folder / "more", scores=np.arange(3))
    np.arange(3).tofile(folder / "raw.bin")
    np.memmap(folder / "table.bin", np.uint8)[0] = 7
    assert np.load(folder / "scores.npy").sum() == np.fromfile(folder / "raw.bin", int).sum() == 3
    assert (folder / "table.bin").read_bytes() == bytes([7, *[0] * 15])


def with_sqlite(folder, model):
    with closing(sqlite3.connect(folder / "results.db")) as database, database:
        database.execute("INSERT INTO runs VALUES (2)")
    with closing(sqlite3.connect(f"file:{folder}/results.db?mode=ro", uri=True)) as database:
        assert database.execute("SELECT DISTINCT x FROM runs").fetchall() == [(1,), (2,)]


def with_pandas(folder, model):
    pd.DataFrame({"loss": [1]}).to_csv(folder / "scores.csv")
    pd.DataFrame({"loss": [1]}).to_parquet(folder / "scores.parquet")
    assert len(pd.read_parquet(folder / "scores.parquet")) == 1


def as_a_log(folder, model):
    with open(folder / "log.txt", "a") as file:
        csv.writer(file).writerow(["loss", 1])
    with closing(logging.FileHandler(folder / "log.txt")) as handler:
        handler.handle(logging.makeLogRecord({"msg": "done"}))
    assert (text := (folder / "log.txt").read_text()).startswith(OLD + "loss,1") and text.endswith("done\n")


def as_an_archive(folder, model):
    with tarfile.open(folder / "run.tar.gz", "w:gz") as archive:
        archive.add(folder / "run", "run")


def in_the_background(folder, model):
    thread = threading.Thread(target=torch.save, args=({"step": 2}, folder / "best.pt"))
    thread.start()
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.load, folder / "best.pt").result() == {"step": 2}


WAYS = [
    *(by_path, through_a_link, into_an_open_file, atomically, from_a_temporary_folder, only_the_newest),
    *(as_a_copy, by_turning_over_a_folder, with_timm, as_a_distributed_checkpoint, with_safetensors),
    *(as_pretrained, with_pickle, with_numpy, with_sqlite, with_pandas, as_a_log, as_an_archive),
    in_the_background,
]
