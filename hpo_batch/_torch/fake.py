"""The private APIs of torch's fake tensors. `tests/test_torch_fake.py` notices when one changes."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)

from hpo_batch.patching import patched

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "unset_fake_temporarily",
]

_META = torch.device("meta")
_layout_of = torch.Tensor.layout.__get__  # type: ignore[attr-defined]


def new_fake_mode() -> FakeTensorMode:
    """A mode whose fakes raise if asked for their address, so that no custom kernel is launched on one."""
    import torch._functorch.config as config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    mode.cache_enabled = False  # it would see only what our own cache has missed, and slows that by half
    return mode


def fake_view(
    mode: FakeTensorMode,
    device: torch.device,
    dtype: torch.dtype,
    storage: torch.UntypedStorage,
    offset: int,
    shape: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    """A fake tensor over a meta storage."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        meta = torch.empty(0, dtype=dtype, device=_META).set_(storage, offset, shape, stride)
        return _as_fake(mode, meta, device)


def new_fake(
    mode: FakeTensorMode,
    device: torch.device,
    dtype: torch.dtype,
    shape: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return _as_fake(mode, torch.empty_strided(shape, stride, dtype=dtype, device=_META), device)


def _as_fake(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    """What `FakeTensor(mode, meta, device)` gives, in a tenth of the time."""
    device, attributes = _fake_attributes(mode, device)
    fake = torch.Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device)
    torch._C._set_throw_on_mutable_data_ptr(fake)
    fake.__dict__.update(attributes)
    return fake


@cache
def _fake_attributes(mode: FakeTensorMode, device: torch.device) -> tuple[torch.device, dict[str, Any]]:
    fake = FakeTensor(mode, torch.empty(0, device=_META), device)
    return fake.fake_device, vars(fake)


def constant_fake(mode: FakeTensorMode, number: torch.Tensor) -> torch.Tensor:
    """What the fake mode makes of `torch.tensor(0.0)`, only sooner. Adam has one for each weight."""
    converter, fake = mode.fake_tensor_converter, new_fake(mode, number.device, number.dtype, (), ())
    assert isinstance(fake, FakeTensor)
    with torch._C._DisableTorchDispatch():
        fake.constant = number.clone()
        storages = converter.meta_converter
        storage_key = storages.describer.get_storage_id(fake.constant.untyped_storage())
        storages.storage_memo[storage_key] = fake.untyped_storage()
        converter.set_tensor_memo(fake.constant, fake)
        converter.add_constant_storage_mapping(fake)
    return fake


def run_on_constant(op: Any, fake: FakeTensor, *args: Any, **kwargs: Any) -> Any:
    """Read or change the one number that a fake knows, such as an optimizer's step count."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        result = op(fake.constant, *args, **kwargs)
    return fake if result is fake.constant else result


def fake_parameter(fake: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """What `nn.Parameter(fake)` gives, with no weak reference to it left in the fake mode."""
    fake._is_param = True  # type: ignore[attr-defined]
    return fake.requires_grad_(requires_grad)


def is_plain_fake(fake: FakeTensor, or_constant: bool = False) -> bool:
    """Whether dtype, device, shape and strides say all there is."""
    # `fake.layout` is slow, and differs from the tensor's own only where the fake has dispatch keys.
    layout = _layout_of(fake) if fake.dispatch_keys is None else fake.layout
    is_flipped = fake.is_conj() or fake.is_neg()
    return layout is torch.strided and not is_flipped and (or_constant or fake.constant is None)


def device_of_fake(fake: FakeTensor) -> torch.device:
    """The answer to `prim.device`, which C++ asks several times in every operation."""
    return _META if fake.fake_mode.in_kernel_invocation else fake.fake_device


def device_of(tensor: torch.Tensor) -> torch.device:
    """The same as `tensor.device`, with no dispatch for a fake."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


@contextmanager
def foreach_on_fakes(device_type: str) -> Iterator[None]:
    """Let optimizers and gradient clipping choose their multi-tensor kernels, as they do for real tensors."""
    optimizers, clipping = sys.modules["torch.optim.optimizer"], sys.modules["torch.utils._foreach_utils"]
    with ExitStack() as stack:
        for module in (optimizers, clipping):
            module._foreach_supported_types.append(FakeTensor)  # in place, as DTensor's import adds itself
            stack.callback(module._foreach_supported_types.remove, FakeTensor)
        devices = [*optimizers._get_foreach_kernels_supported_devices(), device_type]
        stack.enter_context(patched(optimizers, "_get_foreach_kernels_supported_devices", lambda: devices))
        yield
