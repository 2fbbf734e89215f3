"""`pytest -m gpu tests/gpu` needs a card. With HPO_BATCH_TEST_DEVICE=cpu the same logic runs, small."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from hpo_batch.units import GIB, MIB

_NEIGHBOUR = """
import sys, torch
held = torch.ones(int(sys.argv[2]) // 8, dtype=torch.int64, device=sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
sys.exit(not held.min() == held.max() == 1)
"""


@pytest.fixture
def device():
    if os.environ.get("HPO_BATCH_TEST_DEVICE") == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        pytest.fail("There is no CUDA card. HPO_BATCH_TEST_DEVICE=cpu runs the logic alone.", pytrace=False)
    return "cuda:0"


@pytest.fixture
def card(device):
    if device == "cpu":
        pytest.skip("only a card has this")
    return device


@pytest.fixture
def budget(device):
    return 16 * MIB if device == "cpu" else 4 * GIB


@pytest.fixture
def neighbour(device):
    """Another process that holds memory on the device, and must find it unharmed at the end."""

    @contextmanager
    def holding(size_bytes):
        command = [sys.executable, "-c", _NEIGHBOUR, device, str(size_bytes)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "ready\n"
            yield
        assert process.returncode == 0

    return holding
