"""The null GPU: the real CUDA build of torch runs on it, memory is counted, and kernels do nothing.

It is not a GPU: values are zero or stale, and time means nothing. README.md says how far to trust it.

A command, on new GPUs with a new store and new locks:

    python -m tests.null_gpu --gpu T4 --mib 4096 python script.py

A test, or with `pytestmark = ...` a whole file. Fixtures, parameters and failures work as usual, and the
default device is `cuda`:

    @pytest.mark.null_gpu(gpu="T4", mib=4096, count=2)
    def test_something(tmp_path): ...

    @pytest.mark.parametrize("gpu", null_gpu.EACH_CAPABILITY)  # a parameter `gpu` chooses the model
    @pytest.mark.null_gpu(mib=4096)
    def test_on_each(gpu): ...

The marker takes the settings of `variables`; one on a test adds to its file's. Each test runs in a new
fork of a process that has imported its file, so it has new GPUs and CUDA has not started. Processes that
the test starts share its GPUs. The file must not start CUDA when it is imported. The marker also takes:

    shared=True   Consecutive tests of a file with equal settings share one process, its GPUs and its
                  fixtures.
    imports=[...] Slow modules that the test imports as it runs. They are imported once, before the forks.
    env={...}     Variables that must be set before torch is imported. Each set costs an import.

A subprocess, from a benchmark or from a test that is not itself on the null GPU:

    subprocess.run(command, env=null_gpu.environment(folder, gpu="H100"))
"""

import ctypes
import os
from pathlib import Path

from tests.null_gpu.build import library_folder, missing

__all__ = [
    "EACH_CAPABILITY",
    "GPUS",
    "active",
    "contexts_made",
    "environment",
    "missing",
    "stage_device_assert",
    "variables",
]

GPUS = {
    "T4": {"cc": 75, "sms": 40, "mib": 14913},
    "A100": {"cc": 80, "sms": 108, "mib": 40326},
    "RTX3090": {"cc": 86, "sms": 82, "mib": 24080},
    "H100": {"cc": 90, "sms": 132, "mib": 81079, "context_mib": 526, "kernels_mib": 240, "conv_ws": 1},
}
DEFAULT_GPU = "RTX3090"
# These differ in their attention kernels, their cuBLAS workspaces and their support for bfloat16.
EACH_CAPABILITY = ("T4", "A100", "H100")
SETTINGS = {
    *("name", "cc", "sms", "mib", "count", "exclusive", "integrated", "nvml", "mig", "slices"),
    *("context_mib", "kernels_mib", "context_ms", "reserve_mib", "handle_mib", "conv_ws", "rnn_ws"),
    *("pid_offset", "nvml_processes", "bool", "copy_max", "log"),
}


def variables(folder, gpu=DEFAULT_GPU, **settings):
    """The variables that describe the GPUs. Processes with one `folder` share GPUs, a store and locks.

    `gpu` is a key of GPUS. The settings are README.md's in lower case, such as `mib`, `count` and `conv_ws`.
    """
    if unknown := settings.keys() - SETTINGS:
        raise TypeError(f"The null GPU has no setting {min(unknown)!r}. It has {sorted(SETTINGS)}.")
    settings = {"name": f"Null {gpu}"} | GPUS[gpu] | settings
    folder = Path(folder).absolute()
    (folder / "driver").mkdir(parents=True, exist_ok=True)
    return {
        "NULLGPU_STATE": str(folder / "driver" / "gpus"),
        "CUDA_CACHE_PATH": str(folder / "driver"),  # a worker may write to the driver's own cache
        "HPO_BATCH_STORE": str(folder / "store.db"),
        "HPO_BATCH_LOCK_DIR": str(folder / "locks"),
    } | {
        f"NULLGPU_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
        for name, value in settings.items()
    }


def environment(folder, gpu=DEFAULT_GPU, **settings):
    """This process's environment, changed so that a subprocess runs on the null GPU. See `variables`."""
    libraries = library_folder()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("CUDA_VISIBLE_DEVICES", "HPO_BATCH_DEVICE")
    }
    search_path = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    return (
        inherited
        | variables(folder, gpu, **settings)
        | {
            "LD_PRELOAD": str(libraries / "libnullgpu.so"),
            "LD_LIBRARY_PATH": search_path,
            "TRITON_LIBCUDA_PATH": str(libraries),
        }
    )


def active():
    """Whether this process runs on the null GPU."""
    return os.name == "posix" and hasattr(ctypes.CDLL(None), "nullgpu_assert")


def contexts_made():
    """How many CUDA contexts all processes have made on this process's GPUs."""
    tally = Path(os.environ["NULLGPU_STATE"] + ".contexts")
    return tally.stat().st_size if tally.exists() else 0


def stage_device_assert():
    """Make every later CUDA call of this process fail, as after a device-side assert."""
    ctypes.CDLL(None).nullgpu_assert()
