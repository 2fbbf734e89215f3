"""Compile the null GPU against the installed torch's own CUDA headers, once for each torch and source."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent / "src"
CACHE = Path(__file__).parents[2] / "build" / "null-gpu"
COMPILER = os.environ.get("CC", "cc")
# Links, not copies: a copy would be loaded again, with a state of its own.
ALIASES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")
TORCH_LIBRARIES = ("c10_cuda", "torch_cuda", "torch_python", "torch_cpu", "caffe2_nvrtc", "torch_cuda_linalg")
# These need no device, so NVIDIA's own libraries answer them.
LEFT_TO_NVIDIA = re.compile(r"GetError(String|Name)$|cudnnGetVersion|cudnnGetProperty|cublasLtGetVersion")


def missing():
    """What this machine lacks to build the null GPU, or None."""
    if not (_site() / "torch/lib/libtorch_cuda.so").exists() or not all(map(Path.is_dir, _headers())):
        return "PyPI's CUDA build of torch for Linux"
    if not (shutil.which(COMPILER) and shutil.which("nm")):
        return "a C compiler"
    return None


@functools.cache
def library_folder():
    """The folder with the library and its aliases. The first caller builds it, and others wait."""
    if reason := missing():
        raise RuntimeError(f"The null GPU needs {reason}.")
    digest = hashlib.sha256(f"{_site()} {importlib.metadata.version('torch')}".encode())
    for source in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(source.read_bytes())
    folder = CACHE / digest.hexdigest()[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _build(Path(scratch)).rename(folder)
    return folder


def _build(scratch):
    compiler = [COMPILER, "-fPIC", "-D_GNU_SOURCE", *(f"-isystem{folder}" for folder in _headers())]
    _run(*compiler, "-O1", "-c", *SOURCES.glob("*.c"), cwd=scratch)
    objects = list(scratch.glob("*.o"))

    imported = _symbols(
        "-D", "--undefined-only", *(_site() / f"torch/lib/lib{n}.so" for n in TORCH_LIBRARIES)
    )
    wanted = {name for name in imported if re.match(r"(cuda|cublas|cudnn)[A-Z]", name)}
    # The driver's functions are not imported but looked up, so any of them may be wanted.
    driver = _run(*compiler, "-E", "-P", "-xc", "-", input="#include <cuda.h>")
    wanted.update(re.findall(r"CUresult\s+(cu\w+)", driver))
    unwritten = sorted(wanted - _symbols("--defined-only", *objects))
    stubs = [_stub(name) for name in unwritten if not LEFT_TO_NVIDIA.search(name)]
    (scratch / "stubs.c").write_text("int nullgpu_stub(const char *, int);\n" + "".join(stubs))

    built = scratch / "lib"
    built.mkdir()
    link = ["-shared", "-Wl,-Bsymbolic", "-Wl,-soname,libcuda.so.1", "-o", built / "libnullgpu.so"]
    _run(*compiler, *link, scratch / "stubs.c", *objects, "-ldl", "-lpthread")
    for alias in ALIASES:
        (built / alias).symlink_to("libnullgpu.so")
    return built


def _stub(name):
    """A function that succeeds and does nothing, but for making a context where the runtime would."""
    makes_context = re.match(r"cuda[A-Z]", name) and not re.search(r"^cudaThreadExchange|Destroy$", name)
    return f'int {name}(void) {{ return nullgpu_stub("{name}", {1 if makes_context else 0}); }}\n'


def _site():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


def _headers():
    cuda = (
        ["cu13"] if (_site() / "nvidia/cu13").is_dir() else ["cuda_runtime", "cublas"]
    )  # 12 has a folder each
    folders = [*(f"nvidia/{name}/include" for name in (*cuda, "cudnn")), "triton/backends/nvidia/include"]
    return [_site() / folder for folder in folders]


def _symbols(*arguments):
    return set(re.findall(r" [A-Z] (\w+)", _run("nm", *arguments)))


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"The null GPU did not build: {command[0]} failed.\n{done.stderr}")
    return done.stdout
