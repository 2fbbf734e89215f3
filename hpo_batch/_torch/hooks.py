"""Private ways to see what autograd and the compiler do. `tests/test_torch_hooks.py` notices a change."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from hpo_batch.patching import patched_in_this_thread


def watching_gradients(watch: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Shows each result of `torch.autograd.grad` in this thread, under whatever name it was imported."""
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    def run_and_watch(*args: Any, **kwargs: Any) -> Any:
        gradients = run_backward(*args, **kwargs)
        if not torch._C._are_functorch_transforms_active():  # their tensors must not outlive the transform
            watch(gradients)
        return gradients

    return patched_in_this_thread(torch.autograd, "_engine_run_backward", run_and_watch)


def graphs_compiled() -> int:
    """How many graphs Inductor has compiled in this process, rather than loaded from its cache."""
    from torch._dynamo.utils import counters

    return sum(counters["inductor"][name] for name in ("fxgraph_cache_miss", "fxgraph_cache_bypass"))
