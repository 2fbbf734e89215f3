"""However the user's code saves, a miss and a hit pass and leave the folder as it was."""

import atexit
import csv
import gc
import importlib
import os
import pickle
import sqlite3
import sys
import weakref
from contextlib import closing
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch

import hpo_batch as hb
from tests.models import mlp, workload
from tests.sandbox.savers import OLD, WAYS, attempts_with, epoch, fill, hashes


@pytest.mark.parametrize("save", WAYS)
def test_a_plain_loop(folder, save, isolation):
    before = hashes(folder)
    assert [attempts_with(partial(save, folder), isolation) for _ in range(2)] == [(8,), ()]
    assert hashes(folder) == before


def save_in_every_way(folder, model):
    for save in WAYS:
        save(folder / save.__name__, model)


@pytest.fixture
def folders(tmp_path):
    """One for each way, since a trainer takes long to check."""
    for save in WAYS:
        fill(tmp_path / "work" / save.__name__)
    return tmp_path / "work"


def test_a_lightning_modules_hook(folders, isolation):
    from hpo_batch.integrations.lightning import check
    from tests.integrations.lightning_models import Tagger, loader, trainer

    class Saving(Tagger):
        def on_train_batch_end(self, *_):
            save_in_every_way(folders, self.net)
            self.trainer.save_checkpoint(folders / "last.ckpt")

    before, prober = hashes(folders), hb.Prober(budget="64MiB", isolation=isolation)
    plans = [check(None, trainer(accelerator="cpu"), Saving(8), loader(8), prober=prober) for _ in range(2)]
    assert [bool(plan.limit.attempts) for plan in plans] == [True, False]
    assert hashes(folders) == before


def test_a_transformers_trainers_step(folders, isolation):
    from transformers import Trainer

    from hpo_batch.integrations.transformers import check
    from tests.integrations.transformers_models import bert, collate_with_classes, trainer

    class Saving(Trainer):
        def training_step(self, model, *args):
            save_in_every_way(folders, model)
            self.save_model()
            return super().training_step(model, *args)

    saving = trainer(folders / "by_path", bert(), Saving, data_collator=collate_with_classes)
    before, prober = hashes(folders), hb.Prober(budget="64MiB", isolation=isolation)
    assert [bool(check(None, saving, prober=prober).limit.attempts) for _ in range(2)] == [True, False]
    assert hashes(folders) == before


def test_files_that_were_open_before_the_check(folder, isolation):
    with (
        open(folder / "log.txt", "a") as log,
        open(folder / "new.csv", "w", newline="") as table,
        closing(sqlite3.connect(folder / "results.db")) as database,
    ):
        rows, cursor = csv.DictWriter(table, ["loss"], delimiter=";"), database.cursor()
        log.write(", and not flushed")

        def save(model):
            print("loss", file=log, flush=True)
            rows.writerow({"loss": 1})
            table.flush()
            cursor.execute("INSERT INTO runs VALUES (2)")
            database.commit()
            assert (folder / "log.txt").read_text().endswith("loss\n")

        before = hashes(folder)
        assert [attempts_with(save, isolation) for _ in range(2)] == [(8,), ()]
        after = hashes(folder)
        assert {path.name for path in before | after if before.get(path) != after.get(path)} <= {
            *("work", "results.db-shm", "results.db-wal")  # the open connection's, which any read makes
        }
        save(None)
        assert database.execute("SELECT x FROM runs").fetchall() == [(1,), (2,)]
    assert (folder / "log.txt").read_text() == f"{OLD}, and not flushedloss\n"
    assert (folder / "new.csv").read_bytes() == b"1\r\n"


def test_a_module_that_holds_open_files(folder, isolation, module):
    logs = module(
        f"""
        import csv, logging, os
        log = open("{folder}/log.txt", "a", buffering=1)
        rows = csv.writer(log)
        raw = os.open("{folder}/best.pt", os.O_WRONLY | os.O_APPEND)
        logger = logging.Logger("training")
        logger.addHandler(logging.FileHandler("{folder}/late.log", delay=True))

        class Log:
            def __call__(self, model):
                print("printed", file=log)
                rows.writerow(["row"])
                logger.warning("logged")
        """
    )
    save, before = logs.Log(), hashes(folder)
    assert attempts_with(save, isolation) == (8,)
    assert attempts_with(lambda _: os.write(logs.raw, b"raw"), "inline") == ()
    assert hashes(folder) == before
    save(None)
    assert (folder / "log.txt").read_bytes() == f"{OLD}printed\nrow\r\n".encode()
    assert (folder / "late.log").read_text() == "logged\n"
    os.close(logs.raw), logs.log.close(), logs.logger.handlers[0].close()


def test_a_module_that_the_loop_imports_is_right_during_the_check_and_after_it(folder, isolation, module):
    name = module(
        f"""
        from os import makedirs, replace
        from torch import ones, save
        makedirs("{folder}/new")
        SCALE = ones(1)

        def keep(model):
            save(SCALE, "{folder}/new/next.pt")
            replace("{folder}/new/next.pt", "{folder}/best.pt")
        """,
        imported=False,
    )
    save, before = lambda model: importlib.import_module(name).keep(model), hashes(folder)
    assert [attempts_with(save, isolation) for _ in range(2)] == [(8,), ()]
    assert hashes(folder) == before
    save(None)
    assert torch.load(folder / "best.pt").tolist() == [1]


def test_each_trace_and_attempt_starts_from_the_real_files_and_folder(folder, isolation, monkeypatch):
    monkeypatch.chdir(folder)

    def build():
        assert Path("best.pt").read_text() == OLD
        os.remove("best.pt")
        os.chdir("run")
        os.mkdir("new")
        os.chdir("new")
        Path("../weights.pt").write_text("probed")
        assert Path.cwd() == folder / "run" / "new"
        return mlp(16, 4)

    before = hashes(folder)
    assert hb.Prober(budget="8MiB", isolation=isolation).probe(workload(build), up_to=8).attempts == (8,)
    assert hashes(folder) == before and Path.cwd() == folder


def test_a_finalizer_of_the_probes_copy_saves_nothing(folder, isolation):
    class Saver:
        is_used = False

        def __call__(self, model):
            self.is_used, self.itself = True, self
            atexit.register(save)
            weakref.finalize(torch, save)

        def __del__(self):
            if self.is_used:
                save()

    def save():
        (folder / "best.pt").write_text("probed")

    before, callbacks = hashes(folder), atexit._ncallbacks()
    assert attempts_with(Saver(), isolation) == (8,)
    gc.collect()
    assert hashes(folder) == before and atexit._ncallbacks() <= callbacks + 1  # weakref's own


def test_a_real_tensor_is_pickled(isolation):
    table = torch.arange(3)

    def step(model):
        assert pickle.loads(pickle.dumps([torch.ones(2), table]))[1].shape == (3,)

    assert [attempts_with(step, isolation) for _ in range(2)] == [(8,), ()]


def test_an_accelerator_and_a_fabric_save_a_state_that_can_be_loaded(folder):
    from accelerate import Accelerator
    from lightning.fabric import Fabric

    accelerator, fabric = Accelerator(cpu=True), Fabric(accelerator="cpu")

    def save(model):
        accelerator.save_state(folder / "run")
        accelerator.save_model(model, folder)
        fabric.save(folder / "best.pt", {"model": model})
        fabric.load(folder / "best.pt", {"model": model})

    before = hashes(folder)
    assert [attempts_with(save, "inline") for _ in range(2)] == [(8,), ()]
    assert hashes(folder) == before


def test_a_tokenizer_is_saved(folder, isolation):
    from tokenizers import Tokenizer, models

    def save(model):
        Tokenizer(models.BPE()).save(str(folder / "best.pt"))
        Tokenizer.from_file(str(folder / "best.pt"))

    before = hashes(folder)
    assert attempts_with(save, isolation) == (8,)
    assert hashes(folder) == before


SCRIPT = """
import pickle, torch

class Net(torch.nn.Linear):
    pass

def save(model):
    pickle.dumps(model)
    torch.save({"model": model, "function": save}, "best.pt")
    assert type(torch.load("best.pt", weights_only=False)["model"]) is Net
"""


def test_a_whole_model_of_the_scripts_own_class_is_saved(folder, isolation, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    exec(SCRIPT, vars(script))
    before, work = hashes(folder), workload(script.Net(16, 4), train=partial(epoch, script.save))
    assert hb.Prober(budget="8MiB", isolation=isolation).probe(work, up_to=8).attempts == (8,)
    assert hashes(folder) == before


@pytest.mark.null_gpu(mib=2048, shared=True)
def test_tensors_on_a_gpu_are_saved(folders):
    def train(model, loader, optimizer):
        batches = ([part.cuda() for part in batch] for batch in loader)
        epoch(
            lambda model: [save(folders / save.__name__, model) for save in ways], model, batches, optimizer
        )

    ways = [
        save for save in WAYS if save.__name__ in ("by_path", "atomically", "with_safetensors", "with_timm")
    ]
    before, work = hashes(folders), workload(mlp(16, 4), train=train)
    assert [hb.Prober(budget="64MiB").probe(work, up_to=8).attempts for _ in range(2)] == [(8,), ()]
    assert hashes(folders) == before
