"""Let a step save fake tensors and load them again. The files hold their shapes and no values."""

import json
import math
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from hpo_batch._torch.compat import storage_id, without_modes
from hpo_batch._torch.fake import FakeTensor, fake_parameter
from hpo_batch.patching import patched
from hpo_batch.sandbox.intercept import Wrapper, intercepted, intercepted_attribute, on_import
from hpo_batch.trace.unknown_numbers import Unknown

# These savers read tensors' addresses only to find tied weights.
_COMPARING_ADDRESSES = ("safetensors.torch", "transformers.modeling_utils")
_SAVERS = ("safetensors.torch", "huggingface_hub.serialization._torch", "accelerate.utils.modeling")

_loading = threading.local()


@contextmanager
def saving_fakes() -> Iterator[None]:
    with (
        patched(FakeTensor, "__reduce_ex__", _reduce),
        torch.serialization.safe_globals([_blank, Unknown]),
        intercepted(torch.load, _load),
        patched(FakeTensor, "data_ptr", _address),
        on_import(_SAVERS, _accept_fakes),
    ):
        yield


def _reduce(fake: FakeTensor, protocol: int) -> tuple[Any, ...]:
    layout = tuple(fake.shape), fake.stride(), fake.dtype, str(fake.device)
    with without_modes():  # an optimizer reads its step count
        value = None if fake.constant is None or fake.ndim else fake.constant.item()
    return _blank, (*layout, value, fake.requires_grad, isinstance(fake, nn.Parameter))


def _blank(
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    dtype: torch.dtype,
    device: Any,
    value: float | None,
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    """The trace records it, since to load a real tensor allocates too."""
    if (wanted := getattr(_loading, "map_location", None)) is not None:
        device = (
            wanted.get(device, device) if isinstance(wanted, dict) else "cpu" if callable(wanted) else wanted
        )
    if value is None:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    else:
        tensor = torch.tensor(value, dtype=dtype, device=device)
    return fake_parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _load(load: Callable[..., Any], /, f: Any, map_location: Any = None, *args: Any, **named: Any) -> Any:
    with patched(_loading, "map_location", map_location):
        return load(f, map_location, *args, **named)


def _accept_fakes(module: ModuleType, stack: ExitStack) -> None:
    wrappers: dict[str, Wrapper] = {
        "storage_ptr": _storage_address,
        "id_tensor_storage": _storage_key,
        "save_file": _save_file,
    }
    for name, wrapper in wrappers.items():
        stack.enter_context(intercepted_attribute(module, name, wrapper))


def _address(fake: FakeTensor) -> int:
    """Anyone else, who may launch a kernel on it, gets torch's error."""
    if sys._getframe(1).f_globals.get("__name__") not in _COMPARING_ADDRESSES:
        return torch.Tensor.data_ptr(fake)
    return storage_id(fake.untyped_storage()) + int(fake.storage_offset()) * fake.itemsize


def _storage_address(original: Callable[..., Any], /, tensor: torch.Tensor) -> Any:
    return storage_id(tensor.untyped_storage()) if isinstance(tensor, FakeTensor) else original(tensor)


def _storage_key(original: Callable[..., Any], /, tensor: torch.Tensor) -> Any:
    if not isinstance(tensor, FakeTensor):
        return original(tensor)
    return tensor.device, storage_id(tensor.untyped_storage()), tensor.untyped_storage().nbytes()


def _save_file(
    save: Callable[..., None], /, tensors: dict[str, Any], filename: Any, metadata: Any = None
) -> None:
    """A safetensors file of zeros, which takes no room on the disk."""
    if not any(isinstance(tensor, FakeTensor) for tensor in tensors.values()):
        save(tensors, filename, metadata)
        return
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in sorted(
        tensors.items(), key=lambda item: -item[1].itemsize
    ):  # so that all are aligned
        start, end = end, end + math.prod(tensor.shape) * tensor.itemsize
        header[name] = {
            "dtype": _dtype_name(tensor.dtype),
            "shape": [*tensor.shape],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)


def _dtype_name(dtype: torch.dtype) -> str:
    """
    >>> _dtype_name(torch.bfloat16), _dtype_name(torch.uint8), _dtype_name(torch.float8_e4m3fn)
    ('BF16', 'U8', 'F8_E4M3')
    """
    name = str(dtype).removeprefix("torch.").removesuffix("fn")
    return name.replace("float", "f").replace("uint", "u").replace("int", "i").replace("complex", "c").upper()
