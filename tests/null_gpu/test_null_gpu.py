"""The null GPU and its marker do what the other tests count on."""

import os
import subprocess
import sys

import pytest
import torch

from tests import null_gpu
from tests.models import MIB

pytestmark = pytest.mark.null_gpu(mib=2048)

CAPABILITIES = {"T4": (7, 5), "A100": (8, 0), "H100": (9, 0)}


@pytest.mark.parametrize("gpu", null_gpu.EACH_CAPABILITY)
@pytest.mark.null_gpu(count=2)
def test_each_test_starts_cuda_on_the_gpus_that_it_chose(gpu):
    assert null_gpu.active()
    assert not torch.cuda.is_initialized() and null_gpu.contexts_made() == 0
    assert torch.cuda.device_count() == 2
    assert torch.cuda.get_device_capability() == CAPABILITIES[gpu]
    assert torch.cuda.get_device_properties(1).total_memory == 2048 * MIB


@pytest.mark.null_gpu(context_mib=300)
def test_memory_is_counted_and_runs_out():
    held = torch.empty(1000 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info() == (748 * MIB, 2048 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)


def test_the_suites_own_fixtures_apply(tmp_path):
    assert os.environ["HPO_BATCH_STORE"].startswith(str(tmp_path))


def test_a_subprocess_shares_the_gpu():
    torch.empty(1000 * MIB, dtype=torch.uint8, device="cuda")
    script = "from pynvml import *; nvmlInit(); "
    script += "print(nvmlDeviceGetMemoryInfo(nvmlDeviceGetHandleByIndex(0)).free)"
    assert int(subprocess.check_output([sys.executable, "-c", script])) == torch.cuda.mem_get_info()[0]


@pytest.fixture(scope="module")
def earlier():
    return []


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.null_gpu(shared=True)
def test_shared_tests_keep_a_files_fixtures(earlier, turn):
    assert earlier == [os.getpid()] * turn
    earlier.append(os.getpid())
