"""Inside `train=`, checkpoints and experiment logs go nowhere."""

import os
import sys
import threading
from functools import partial
from types import ModuleType

import cloudpickle
import pytest
import torch
from torch import save
from torch.utils.tensorboard import SummaryWriter

import hpo_batch as hb
from hpo_batch.worker.pickler import StepPickler, StorageTable
from hpo_batch.workload.loggers import muted_outputs
from tests.models import classify, mlp, workload

in_each_isolation = pytest.mark.parametrize("isolation", ["process", "inline"])


def logging_epoch(log, model, loader, optimizer):
    for batch in loader:
        optimizer.zero_grad()
        (loss := classify(model, batch)).backward()
        optimizer.step()
        log(loss.item())


def attempts_with(log, isolation):
    work = workload(mlp(16, 4), train=partial(logging_epoch, log), optimizer=torch.optim.SGD)
    return hb.Prober(budget="8MiB", isolation=isolation).probe(work, up_to=8).attempts


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sent(value):
    pickler = StepPickler(StorageTable(), None)
    pickler.dump(value)
    return cloudpickle.loads(pickler.buffer.getvalue())


@in_each_isolation
def test_a_writer_that_is_held_or_made_writes_nothing_and_works_afterwards(tmp_path, isolation):
    folder = tmp_path / "runs"
    writer = SummaryWriter(folder)
    add_scalar = writer.add_scalar

    def log(loss):
        writer.add_scalar("loss", loss)
        add_scalar("again", loss)
        writer.flush()
        save(loss, os.path.join(writer.log_dir, "best.pt"))
        with SummaryWriter(folder / "inner") as inner:
            inner.add_scalar("loss", loss)

    writer.flush()
    before = files_in(folder)
    assert [attempts_with(log, isolation) for _ in range(2)] == [(8,), ()]
    assert files_in(folder) == before
    log(0.5)
    writer.close()
    assert len(files_in(folder)) == 3 and b"again" in files_in(folder)[next(iter(before))]


def test_fabric_and_its_loggers_write_nothing(tmp_path):
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import CSVLogger, TensorBoardLogger

    folder = tmp_path / "runs"
    board = TensorBoardLogger(folder)
    board.experiment.flush()
    fabric = Fabric(accelerator="cpu", loggers=[board, CSVLogger(folder, "csv", flush_logs_every_n_steps=1)])

    def log(loss):
        fabric.log("loss", loss)
        fabric.save(folder / "last.ckpt", {"loss": loss})
        board.experiment.add_scalar("loss", loss)
        board.finalize("success")
        TensorBoardLogger(folder, "inner").experiment.add_scalar("loss", loss)

    before = files_in(folder)
    assert attempts_with(log, "inline") == (8,)
    assert files_in(folder) == before
    board.finalize("success")


def test_an_accelerator_saves_no_state(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    assert attempts_with(lambda _: accelerator.save_state(tmp_path / "state"), "inline") == (8,)
    assert not (tmp_path / "state").exists()


def test_a_real_writer_is_muted_in_the_loops_thread_alone(tmp_path):
    with SummaryWriter(tmp_path) as writer, muted_outputs(None):
        writer.add_scalar("from_the_probe", 1)
        other = threading.Thread(target=writer.add_scalar, args=("from_another_trial", 1))
        other.start()
        other.join()
    writer.close()
    (events,) = files_in(tmp_path).values()
    assert b"from_another_trial" in events and b"from_the_probe" not in events


def test_a_logger_that_the_loop_imports_is_muted_too(tmp_path, monkeypatch):
    (tmp_path / "trackio.py").write_text("def log(values):\n    raise ConnectionError\n")
    monkeypatch.syspath_prepend(tmp_path)

    def log():
        import trackio

        trackio.log({})

    try:
        with muted_outputs(log):
            log()
        with pytest.raises(ConnectionError):
            log()
    finally:
        del sys.modules["trackio"]


def test_a_run_keeps_the_configuration_that_may_steer_the_step(monkeypatch):
    config = type("Config", (dict,), {"__module__": "wandb.sdk.wandb_config"})(views=3)
    run = type("Run", (), {"__module__": "wandb.sdk.wandb_run", "config": config})()
    run.lock = threading.Lock()
    wandb = ModuleType("wandb")
    wandb.init = pytest.fail
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    with muted_outputs(None):
        made = wandb.init(project="digits", config={"views": 3})
    for copy in (sent(run), made):
        copy.summary["best"] = copy.log({"loss": 0.5})
        assert copy.config.views == copy.config["views"] == 3
