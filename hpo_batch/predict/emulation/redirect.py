"""Let a step that names CUDA run without it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hpo_batch._torch.compat import also_in_backward
from hpo_batch._torch.fake import FakeTensor
from hpo_batch.patching import patched

# With a GPU at hand, torch would make a context there for each optimizer step, were it "available".
_REPLIES = {"is_available": False, "current_device": 0, "device": nullcontext()} | dict.fromkeys(
    ["synchronize", "empty_cache", "set_device", "reset_peak_memory_stats"]
)
_PLAIN = {torch.Tensor, torch.nn.Parameter, FakeTensor}


@contextmanager
def cuda_means_cpu() -> Iterator[None]:
    """Covers `.cuda()`, `.to("cuda")`, `device="cuda"`, pinned memory and `torch.autocast("cuda")`."""
    start_autocast, is_autocast_enabled = torch.autocast.__init__, torch.is_autocast_enabled

    def start_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        start_autocast(self, device_type, dtype, *args, **kwargs)

    def is_enabled_on_cpu(device_type: str = "cuda") -> bool:
        return is_autocast_enabled("cpu" if device_type == "cuda" else device_type)

    with ExitStack() as stack:
        stack.enter_context(patched(torch, "is_autocast_enabled", is_enabled_on_cpu))
        stack.enter_context(patched(torch.overrides, "has_torch_function", _has_a_subclass))
        stack.enter_context(patched(torch.autocast, "__init__", start_on_cpu))
        for name, reply in _REPLIES.items():
            stack.enter_context(patched(torch.cuda, name, lambda *_, reply=reply, **__: reply))
        stack.enter_context(also_in_backward(_CudaToCpu()))
        stack.enter_context(_CudaToCpu())
        yield


class _CudaToCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        # A model that is being built on `meta` stays there, and so costs no memory.
        if function is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], "meta" if args[0].is_meta else "cpu", *args[2:])
        elif _is_cuda(kwargs.get("device")):
            is_meta = args[0].is_meta if function is torch.Tensor.to else torch.empty(0).is_meta
            kwargs["device"] = "meta" if is_meta else "cpu"
        return function(*args, **kwargs)


def _has_a_subclass(values: Iterable[object]) -> bool:
    """Attention leaves its fast path for any `__torch_function__`, and our own mode's must not count."""
    return any(hasattr(kind, "__torch_function__") for kind in set(map(type, values)) - _PLAIN)


def _is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
