"""NVML's replies come from a fake, but for the first test."""

import pytest

from hpo_batch.device.nvml import GpuState, read_gpu
from hpo_batch.units import GIB
from tests.fake_gpu import UUID, FakeGpu


@pytest.fixture
def card(tmp_path, monkeypatch):
    def install(**options):
        gpu = FakeGpu(tmp_path, **options)
        gpu.install(monkeypatch.setattr)
        return gpu

    return install


def test_the_real_library_knows_no_such_card():
    assert read_gpu(UUID) is None


@pytest.mark.parametrize(
    ("asked", "known"), [(UUID, f"GPU-{UUID}"), (UUID, f"MIG-{UUID}"), ("MIG-GPU-ab/1/0", "MIG-GPU-ab/1/0")]
)
def test_a_card_or_a_slice_is_found_by_its_uuid(card, asked, known):
    gpu = card(nvml_names={"GPU-another": 3, known: 1})
    gpu.hold("neighbour", 3 * GIB)
    assert read_gpu(asked) == GpuState(total_bytes=8 * GIB, free_bytes=5 * GIB, exclusive=False)
    assert gpu.process.nvml_users == 0


@pytest.mark.parametrize("names", [None, {"GPU-another": 1}])
def test_no_library_or_an_unknown_card_is_no_error(card, names):
    gpu = card(nvml_names=names)
    assert read_gpu(UUID) is None
    assert gpu.process.nvml_users == 0


def test_a_card_with_no_memory_of_its_own_still_tells_its_mode(card):
    card(nvml_names={f"GPU-{UUID}": 1}, integrated=True, exclusive=True)
    assert read_gpu(UUID) == GpuState(total_bytes=None, free_bytes=None, exclusive=True)
