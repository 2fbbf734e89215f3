import ctypes

import pytest

from hpo_batch.device.nvml import GpuState, read_gpu
from hpo_batch.units import GIB
from tests.gpu.neighbour import Neighbour

FIRST, SECOND = (f"{start}111111-1111-1111-1111-111111111111" for start in ("a0", "a1"))
OLD_STYLE_SLICE = "MIG-GPU-ab/1/0"


def on_null_gpu(**settings):
    return pytest.mark.null_gpu(mib=7168, reserve_mib=1024, **settings)


def nvml_users():
    return ctypes.c_int.in_dll(ctypes.CDLL(None), "nullgpu_nvml_users").value


def test_this_machines_own_library_or_the_lack_of_one_knows_no_such_gpu():
    assert read_gpu(FIRST) is None


@pytest.mark.parametrize(
    ("asked", "free_gib"),
    [
        pytest.param(FIRST, 5, marks=on_null_gpu(count=2)),
        pytest.param(SECOND, 7, marks=on_null_gpu(count=2)),
        pytest.param(FIRST, 5, marks=on_null_gpu(mig=f"MIG-{FIRST}", slices=7), id="slice"),
        pytest.param(OLD_STYLE_SLICE, 5, marks=on_null_gpu(mig=OLD_STYLE_SLICE, slices=7)),
    ],
)
def test_a_gpu_or_a_slice_is_found_by_its_uuid(asked, free_gib):
    users = nvml_users()
    with Neighbour(leaving=5 * GIB):
        assert read_gpu(asked) == GpuState(total_bytes=8 * GIB, free_bytes=free_gib * GIB, exclusive=False)
    assert nvml_users() == users


@pytest.mark.parametrize(
    "asked", [pytest.param(FIRST, marks=on_null_gpu(nvml=False)), pytest.param(SECOND, marks=on_null_gpu())]
)
def test_no_driver_or_an_unknown_gpu_is_no_error(asked):
    users = nvml_users()
    assert read_gpu(asked) is None
    assert nvml_users() == users


@on_null_gpu(integrated=True, exclusive=True)
def test_a_gpu_with_no_memory_of_its_own_still_tells_its_mode():
    assert read_gpu(FIRST) == GpuState(total_bytes=None, free_bytes=None, exclusive=True)
