"""An inline probe shares its process with the user's real training."""

import logging
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hpo_batch as hb
from hpo_batch.sandbox.lifecycle import sandboxed_thread
from tests.sandbox.savers import OLD, attempts_with, hashes


def test_another_thread_writes_for_real_and_a_task_of_the_probes_does_not(folder):
    probing, saved = threading.Event(), threading.Event()

    def train(log):
        probing.wait()
        torch.save(1, folder / "new.pt")
        os.replace(folder / "new.pt", folder / "epoch-1.pt")
        print("real", file=log, end="")
        saved.set()

    with open(folder / "log.txt", "w") as log, ThreadPoolExecutor(2) as pool:
        other = pool.submit(train, log)
        with sandboxed_thread([]):
            probing.set()
            print("probed", file=log)
            pool.submit((folder / "best.pt").write_text, "probed").result()
            saved.wait()
            assert (folder / "best.pt").read_text() == "probed"
        other.result()
        assert (folder / "best.pt").read_text() == OLD
        pool.submit((folder / "best.pt").write_text, "real").result()
    assert torch.load(folder / "epoch-1.pt") == 1
    assert (folder / "log.txt").read_text() == (folder / "best.pt").read_text() == "real"


def test_a_thread_that_outlives_the_probe_is_refused(folder):
    is_over, before = threading.Event(), hashes(folder)

    def save_late():
        is_over.wait()
        with pytest.raises(hb.WorkloadError, match="outlived"):
            torch.save(1, folder / "best.pt")

    with sandboxed_thread([]):
        (thread := threading.Thread(target=save_late, daemon=True)).start()
    is_over.set()
    thread.join()
    assert hashes(folder) == before and os.replace.__self__ is sys.modules[os.name]


def test_nothing_is_left_patched(folder):
    import safetensors.torch

    def state():
        builtins = [(hash(f), f.__self__, pickle.dumps(f)) for f in (open, os.stat, os.replace, os.write)]
        codes = [
            f.__code__ for f in (torch.save, torch.load, threading.Thread.start, safetensors.torch.save_file)
        ]
        return builtins, codes, safetensors.torch.safe_open, [*sys.meta_path], [*logging.root.handlers]

    def save(model):
        assert os.stat in os.supports_dir_fd and pickle.loads(pickle.dumps(os.replace)) is os.replace
        logging.root.addHandler(logging.FileHandler(folder / "log.txt"))

    before = state()
    assert attempts_with(save, "inline") == (8,)
    assert state() == before and os.stat in os.supports_dir_fd


def test_files_that_another_thread_opens_and_closes_meanwhile_do_no_harm(folder):
    is_over, lines = threading.Event(), []

    def keep_logging():
        while not is_over.is_set():
            with open(folder / "busy.log", "a") as log:
                lines.append(log.write("x\n"))

    (thread := threading.Thread(target=keep_logging)).start()
    try:
        for _ in range(20):
            with sandboxed_thread([]):
                (folder / "best.pt").write_text("probed")
    finally:
        is_over.set()
        thread.join()
    assert len((folder / "busy.log").read_text()) == sum(lines) and (folder / "best.pt").read_text() == OLD
