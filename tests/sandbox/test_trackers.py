"""What a probed loop reports to an experiment tracker goes nowhere."""

import os
import socket
import sys
import threading
from functools import partial

import pytest
import torch
from torch import save
from torch.utils.tensorboard import SummaryWriter

import hpo_batch as hb
from hpo_batch.sandbox.lifecycle import sandboxed_thread
from tests.models import classify, mlp, workload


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
            save(loss, folder / "inner" / "best.pt")

    writer.flush()
    before = files_in(folder)
    assert [attempts_with(log, isolation) for _ in range(2)] == [(8,), ()]
    assert files_in(folder) == before
    log(0.5)
    writer.close()
    assert len(files_in(folder)) == 4 and b"again" in files_in(folder)[next(iter(before))]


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


def test_a_logger_that_the_loop_imports_is_muted_too(tmp_path, monkeypatch):
    (tmp_path / "trackio.py").write_text("def log(values):\n    raise ConnectionError\n")
    monkeypatch.syspath_prepend(tmp_path)

    def log():
        import trackio

        trackio.log({})

    try:
        with sandboxed_thread([]):
            log()
        with pytest.raises(ConnectionError):
            log()
    finally:
        del sys.modules["trackio"]


def test_a_real_writer_is_muted_in_the_loops_thread_alone(tmp_path):
    is_probing = threading.Event()
    with SummaryWriter(tmp_path / "runs") as writer:
        other = threading.Thread(
            target=lambda: is_probing.wait() and writer.add_scalar("from_another_trial", 1)
        )
        other.start()
        with sandboxed_thread([]):
            writer.add_scalar("from_the_probe", 1)
            is_probing.set()
            other.join()
    (events,) = files_in(tmp_path / "runs").values()
    assert b"from_another_trial" in events and b"from_the_probe" not in events


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Neither library reports to its makers, nor writes to the home folder."""
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    } | {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CONFIG_", "CACHE_", "DATA_")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    connect = socket.socket.connect

    def connect_locally(self, address):
        assert self.family == socket.AF_UNIX or address[0] in ("127.0.0.1", "localhost")
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_locally)


def test_wandb_gets_only_the_real_training(tmp_path, offline):
    import wandb

    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off"
    )
    run = wandb.init(mode="offline", name="first", config={"views": 3}, settings=settings)
    model, log = mlp(16, 4), wandb.log

    def report(tag, loss):
        assert wandb.config.views == run.config["views"] == 3 and wandb.run.name == run.name == "first"
        for write in (log, wandb.log, run.log, wandb.run.summary.update):
            write({tag: loss})
        run.summary[tag] = loss
        wandb.config.update({tag: 1})
        save(loss, os.path.join(wandb.run.dir, f"{tag}.pt"))

    try:
        wandb.watch(model, log="all", log_freq=1)
        work = workload(model, train=partial(logging_epoch, partial(report, "from_the_probe")))
        found = [
            hb.Prober(budget="8MiB", isolation=way).probe(work, up_to=8) for way in ("process", "inline")
        ]
        assert [limit.attempts for limit in found] == [(8,), ()]
        assert run.step == 0
        report("from_training", 0.5)
    finally:
        run.finish()
        wandb.teardown()
    written = repr(files_in(tmp_path / "wandb"))
    assert "from_training" in written and "from_the_probe" not in written and "gradients/" not in written


def test_a_run_that_the_loop_starts_is_never_made(tmp_path, offline):
    def report(loss):
        import wandb

        with wandb.init(mode="offline", config={"views": 3}) as run:
            wandb.log({"loss": loss})
            assert wandb.config.views == run.config["views"] == 3

    assert attempts_with(report, "process") == (8,)
    assert not (tmp_path / "wandb").exists()


def test_mlflow_gets_only_the_real_training(tmp_path, offline, isolation):
    import mlflow
    from mlflow import log_metric

    with mlflow.start_run() as run:

        def report(loss):
            assert mlflow.active_run().info.run_id == run.info.run_id
            log_metric("loss", loss)
            mlflow.MlflowClient().log_metric(run.info.run_id, "loss", loss)
            with mlflow.start_run(nested=True) as inner:
                mlflow.log_text(inner.info.run_id, "notes.txt")

        before = files_in(tmp_path / "mlruns")
        assert [attempts_with(report, isolation) for _ in range(2)] == [(8,), ()]
        assert files_in(tmp_path / "mlruns") == before
        report(0.5)
    assert [metric.value for metric in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")] == [
        0.5
    ] * 2
