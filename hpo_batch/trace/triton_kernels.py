"""Take a Triton kernel down in place of launching it. It writes only to tensors that its caller has made.

A fake tensor has no address, and a launch on a null pointer would spoil the CUDA context.
"""

import hashlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from hpo_batch.patching import patched_in_this_thread
from hpo_batch.trace.recorder import Recorder


def recording_triton_kernels(recorder: Recorder) -> AbstractContextManager[object]:
    """Torch's compiler has imported Triton, if it is installed."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return nullcontext()

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        return partial(recorder.launch, _identity(kernel))

    return patched_in_this_thread(jit.KernelInterface, "__getitem__", launcher)


def _identity(kernel: Any) -> tuple[object, ...]:
    """An autotuner takes memory to time its configurations, so the wrappers count too."""
    if hasattr(kernel, "src"):
        return (hashlib.sha256(kernel.src.encode()).hexdigest(),)
    return type(kernel).__name__, len(getattr(kernel, "configs", ())), *_identity(kernel.fn)
