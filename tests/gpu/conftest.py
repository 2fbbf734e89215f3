"""These tests hold on any GPU. `make test` runs them on the null GPU, and `make test-gpu` on a real one.

A test with a parameter `gpu` runs on a null T4, A100 and H100, or once on the real GPU.
"""

import pytest
import torch

from tests import null_gpu
from tests.gpu import truth


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        models = ["real"] if metafunc.config.getoption("--real-gpu") else null_gpu.EACH_CAPABILITY
        metafunc.parametrize("gpu", models, scope="module")  # one model's tests then run together


@pytest.fixture(autouse=True)
def empty_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.fail("There is no GPU. `make test` runs these tests on the null GPU.", pytrace=False)
    monkeypatch.delenv("HPO_BATCH_DEVICE", raising=False)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    truth.clear_gpu()
