"""NVIDIA's Multi-Process Service, as far as its variables can stand in for it. No daemon runs."""

import math
import signal
import socket
import time

import pytest
import torch

import hpo_batch as hb
from hpo_batch.device import mps
from hpo_batch.units import GIB, MIB
from tests.device.test_cuda import inline, is_real, mean_output, workload


@pytest.mark.parametrize(
    ("text", "limit_bytes"),
    [("0=1G,1=512MB", 512 * MIB), ("'1=2GB'", 2 * GIB), ("GPU-ab12=3g", 3 * GIB), ("0=1G,11=1G", math.inf)],
)
def test_the_limit_is_that_of_the_gpu_in_use(text, limit_bytes, monkeypatch):
    monkeypatch.setenv(mps.LIMIT_VARIABLE, text)
    assert mps.client_limit_bytes(1, "ab12-cd34") == limit_bytes


@pytest.mark.parametrize("budget", [None, "4GiB"])
@pytest.mark.null_gpu(mib=8192, shared=True)
def test_a_clients_limit_less_its_context_bounds_the_budget(budget, monkeypatch):
    monkeypatch.setenv(mps.LIMIT_VARIABLE, "0=2G")
    assert inline(budget=budget, margin=0).probe(workload(), up_to=2).budget_bytes == 2 * GIB - 640 * MIB


class SlowKernels:
    """A step that outlasts the timeout. It leaves its mark in a socket, since its files are private."""

    def __init__(self, address):
        self.address = address

    def __call__(self, model, batch):
        if is_real(batch):
            torch.cuda.synchronize = self.finish
            time.sleep(600)
        return mean_output(model, batch)

    def finish(self, index):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"finished", self.address)


@pytest.mark.null_gpu(mib=8192)
def test_a_worker_that_times_out_waits_for_its_kernels_before_it_ends(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        with pytest.raises(hb.Error, match="timeout"):
            work = workload(loss=SlowKernels(listener.getsockname()))
            hb.Prober(budget="64MiB", timeout=4).probe(work, up_to=1)
        assert listener.recv(16, socket.MSG_DONTWAIT) == b"finished"


def test_one_that_does_not_stop_is_given_a_while_and_one_outside_mps_is_not_asked(monkeypatch):
    asked = []
    monkeypatch.setattr(mps.os, "kill", lambda *arguments: asked.append(arguments))
    monkeypatch.setattr(mps, "PATIENCE_S", 0.02)
    for is_in_use in (False, True):
        monkeypatch.setattr(mps, "is_in_use", lambda is_in_use=is_in_use: is_in_use)
        mps.ask_to_stop(123, has_ended=bool)
        assert asked == [(123, signal.SIGTERM)] * is_in_use
