"""The folders that a probe may fill, as training would: those of downloads, compilers and CUDA's driver."""

import getpass
import importlib.util
import os
import re
import tempfile
from contextlib import suppress
from functools import cache


def cache_folders() -> list[str]:
    """The cache folders that exist, since Landlock can allow no others. A compiler's is made if missing."""
    setting = os.environ.get
    home = os.path.expanduser("~")
    shared = setting("XDG_CACHE_HOME") or f"{home}/.cache"
    hugging_face = setting("HF_HOME") or f"{shared}/huggingface"
    inductor = f"{tempfile.gettempdir()}/torchinductor_{_user()}"  # its precompiled headers are always here
    compilers = [inductor, setting("TORCHINDUCTOR_CACHE_DIR") or inductor]
    if _has_triton():
        compilers.append(setting("TRITON_CACHE_DIR") or f"{setting('TRITON_HOME') or home}/.triton/cache")
    for folder in compilers:
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    folders = [
        *compilers,
        f"{setting('TORCH_HOME') or shared + '/torch'}/hub",
        setting("PYTORCH_KERNEL_CACHE_PATH") or f"{shared}/torch/kernels",
        setting("TORCH_EXTENSIONS_DIR") or f"{shared}/torch_extensions",
        *(
            setting(f"HF_{part.upper()}_CACHE") or f"{hugging_face}/{part}"
            for part in ("hub", "datasets", "modules", "xet", "assets")
        ),
        setting("CUDA_CACHE_PATH") or f"{home}/.nv/ComputeCache",
        setting("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps",
        setting("CUPY_CACHE_DIR") or f"{home}/.cupy",
        setting("NUMBA_CACHE_DIR") or f"{shared}/numba",
        f"{shared}/flashinfer",
    ]
    existing = [
        os.path.realpath(folder) for folder in map(os.path.expanduser, folders) if os.path.isdir(folder)
    ]
    # A variable may name a folder that holds the user's work as well.
    shared_with_user = [home, tempfile.gettempdir()]
    with suppress(FileNotFoundError):
        shared_with_user.append(os.getcwd())
    others = [os.path.join(os.path.realpath(folder), "") for folder in shared_with_user] if existing else []
    return [
        folder
        for folder in existing
        if not any(other.startswith(os.path.join(folder, "")) for other in others)
    ]


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _user() -> str:
    """As torch's compiler names them."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
