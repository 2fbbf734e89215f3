"""The private APIs of torch that have no file of their own. `tests/test_torch_compat.py` notices a change."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hpo_batch.errors import UsageError
from hpo_batch.patching import patched

__all__ = [
    "TorchDispatchMode",
    "UninitializedTensorMixin",
]


# What a first traced step and a first real step import.
LATE_IMPORTS = ("torch._dynamo", "torch.fx.experimental.symbolic_shapes")

without_modes = _disable_current_modes
without_dispatch = torch._C._DisableTorchDispatch  # quicker, and for real tensors only
without_function_modes = torch._C.DisableTorchFunction
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention.default
math_attention = torch.ops.aten._scaled_dot_product_attention_math.default
softmax_kernel = torch.ops.aten._softmax.default
log_softmax_kernel = torch.ops.aten._log_softmax.default
read_scalar = torch.ops.aten._local_scalar_dense.default
unique = torch.ops.aten._unique2.default
check_all_true = torch.ops.aten._is_all_true.default
unscale_gradients = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
pin_memory = torch.ops.aten._pin_memory.default
pack_padded_sequence = torch.ops.aten._pack_padded_sequence.default
pad_packed_sequence = torch.ops.aten._pad_packed_sequence.default
fused_gru_cell = torch.ops.aten._thnn_fused_gru_cell.default
fused_encoder_layer = torch.ops.aten._transformer_encoder_layer_fwd.default
fused_lstm_cell = torch.ops.aten._thnn_fused_lstm_cell.default


class UncompiledMode(TorchDispatchMode):
    """For use with the compiler switched off: it spares each operation the guard against the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def inference_as_no_grad() -> AbstractContextManager[None]:
    """In inference mode a dispatch mode sees attention as one operation, and none of its temporaries."""
    return patched(torch._C, "_InferenceMode", lambda is_on: torch.set_grad_enabled(not is_on))


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operation changes in place."""
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_places(op)]


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    """In the order of its positional arguments. A higher-order operator has none."""
    return tuple(each.name for each in op._schema.arguments) if hasattr(op, "_schema") else ()


@cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    numbered = enumerate(op._schema.arguments)
    return [(place, each.name) for place, each in numbered if each.alias_info and each.alias_info.is_write]


def storage_id(storage: torch.UntypedStorage) -> int:
    """Tells storages apart, also fake and empty ones, which have no address."""
    return int(storage._cdata)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor under the wrappers of `torch.func.grad` and `vmap`, which have no storage."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a sparse one, coalesced or not."""
    with without_modes():
        return [tensor._indices(), tensor._values()] if tensor.is_sparse else []


def own_tensors(module: torch.nn.Module) -> list[dict[str, Any]]:
    """A module's tables of parameters and of buffers, which can be written with no checks or hooks."""
    return [module._parameters, module._buffers]


def batch_norms(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]


def allocator_settings() -> str:
    """The allocator's settings in effect. The older variable wins, even when it is empty."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return str(read())
    # Not before CUDA starts: to ask would fix the settings before the user has made them.
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])
    newer = os.environ.get("PYTORCH_ALLOC_CONF", "") if torch.__version__ >= "2.10" else ""
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF", newer)


def adopt_allocator_settings(settings: str) -> None:
    """Settings made by a call, or by a variable that was set too late, differ between two processes."""
    if settings != allocator_settings():
        write = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (write or torch.cuda.memory._set_allocator_settings)(
            f"expandable_segments:False,{settings}".rstrip(",")
        )


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """On exit the list holds the bytes of every CPU allocation and, negative, of every free, in order."""
    changes: list[int] = []
    if torch.autograd._profiler_enabled():
        raise UsageError(
            'An inline probe of the CPU cannot run under your profiler. Use isolation="process".'
        )
    if hasattr(torch.autograd, "_enable_profiler_legacy"):
        # The same events as from the newer profiler, which takes long to start and writes to standard error.
        torch.autograd._enable_profiler_legacy(_legacy_config())
        # A record of each operation would pin the heap between freed tensors, and it would grow severalfold.
        torch.autograd._enable_record_function(False)
        try:
            yield changes
        finally:
            torch.autograd._enable_record_function(True)
            threads: Any = torch.autograd._disable_profiler_legacy()
        events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
        changes.extend(event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us()))
        return
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield changes
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.extend(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))


def _legacy_config() -> Any:
    profiler = torch._C._profiler
    cpu = profiler.ProfilerState.CPU
    return profiler.ProfilerConfig(cpu, False, True, False, False, False, profiler._ExperimentalConfig())


@contextmanager
def compiler_switched_off(on_compiled_call: Callable[[str], None]) -> Iterator[None]:
    """Run compiled code eagerly, and report its backend with the options; or "" for one of the user's."""
    import torch._dynamo.eval_frame as frames

    def no_callback(callback: object) -> None:
        if callback not in (None, False):
            on_compiled_call(_backend_of(callback))

    with patched(frames, "_callback_from_stance", no_callback):
        yield


def _backend_of(callback: Any) -> str:
    while inner := vars(callback).get("_torchdynamo_orig_backend") or vars(callback).get(
        "_torchdynamo_orig_callable"
    ):
        callback = inner
    home = getattr(getattr(callback, "compiler_fn", type(callback)), "__module__", "")
    if not (hasattr(callback, "compiler_name") and home.partition(".")[0] == "torch"):
        return ""
    options = vars(callback).get("config") or vars(callback).get("kwargs") or {}
    return repr((callback.compiler_name, sorted(options.items()), callback.dynamic))


def nms_in_one_call() -> AbstractContextManager[object]:
    """For many boxes torchvision loops over their classes, and to a trace each box may be of another."""
    if not (boxes := sys.modules.get("torchvision.ops.boxes")):
        return nullcontext()
    return patched(boxes, "_batched_nms_vanilla", boxes._batched_nms_coordinate_trick)


def compiled_parts(function: Any) -> tuple[Any, Any] | None:
    """For a result of `torch.compile`: the decorator, with its options, and what it was applied to."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if function.__code__.co_name != "compile_wrapper" or "self" not in cells:
        return None
    return cells["self"].cell_contents, function._torchdynamo_orig_callable


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def compiled_in_place(module: torch.nn.Module) -> Any:
    """The decorator that `module.compile()` applied, which pickling drops; else None."""
    compiled = vars(module).get("_compiled_call_impl")
    parts = compiled and compiled_parts(compiled)
    return parts[0] if parts else None


def compile_in_place(module: torch.nn.Module, decorator: Any) -> None:
    module._compiled_call_impl = decorator(module._call_impl)


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """All attributes and hooks, but for the wrapper that a scheduler puts on `step`: it holds a weakref."""
    state = dict(vars(optimizer))
    if getattr(state.get("step"), "_wrapped_by_lr_sched", False):
        del state["step"]
    return state


def restore_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    vars(optimizer).update(state)
    if "_optimizer_step_pre_hooks" in state:
        optimizer._patch_step_function()


def tensor_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks on a tensor's gradient, before and after it is accumulated."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


Kernel = Callable[..., Any]


@contextmanager
def kernels_replaced(key: str, kernels: dict[str, Kernel | None]) -> Iterator[None]:
    """Replace the kernels of ATen operations, named as in "lstm.input", under one dispatch key.

    Unlike a patched function, a kernel is found however it is reached: from C++, or by a name imported
    earlier. ``None`` passes the call on to the next key.
    """
    with torch.library._scoped_library("aten", "IMPL", key) as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is overridden
        for name, kernel in kernels.items():
            library.impl(name, kernel or torch.library.fallthrough_kernel, allow_override=True)
        yield


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own C++ definition of an operation that is made of others."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@cache
def operations_with_kernel(key: str) -> frozenset[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


@contextmanager
def also_in_backward(mode: AbstractContextManager[object]) -> Iterator[None]:
    """A function mode is off inside `backward()`, where a checkpoint runs the user's code again."""
    run_backward = torch.autograd._engine_run_backward

    def run_in_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return run_backward(*args, **kwargs)

    with patched(torch.autograd, "_engine_run_backward", run_in_mode):
        yield


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return int(torch.autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """That of the node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def clear_cublas_workspaces() -> None:
    """They come from the caching allocator, and outlast `empty_cache()`."""
    if clear := getattr(torch._C, "_cuda_clearCublasWorkspaces", None):
        clear()


def global_hooks() -> list[tuple[Any, str, Any]]:
    """The tables of hooks on all modules and all optimizers that are in use, each with its place."""
    homes = [sys.modules[name] for name in ("torch.nn.modules.module", "torch.optim.optimizer")]
    return [
        (home, n, table)
        for home in homes
        for n, table in vars(home).items()
        if n.startswith("_global_") and table
    ]


def restore_parametrized(module: torch.nn.Module, state: dict[str, Any]) -> None:
    """Given an instance of the class from before it was parametrized, make the class that torch would."""
    module.__setstate__(state)
    torch.nn.utils.parametrize._inject_new_class(module)
    for name in state["_modules"]["parametrizations"]:
        torch.nn.utils.parametrize._inject_property(module, name)


def loader_copy(loader: Any, **attributes: object) -> Any:
    """A copy with other attributes, which a loader refuses once made, and without persistent workers."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def is_loader_iterator(value: object) -> bool:
    return isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter)


def has_own_iterator(loader: torch.utils.data.DataLoader[Any]) -> bool:
    """Whether a subclass may yield other batches than its collate function makes."""
    base, kind = torch.utils.data.DataLoader, type(loader)
    return kind.__iter__ is not base.__iter__ or kind._get_iterator is not base._get_iterator


def fill_lbfgs_history(optimizer: torch.optim.LBFGS) -> None:
    """Pad the history to its full length, as later steps will. Pairs of zeros change no direction."""
    for state in optimizer.state.values():
        if state.get("d") is not None:
            for _ in range(optimizer.param_groups[0]["history_size"] - len(state["ro"])):
                state["old_dirs"].insert(0, torch.zeros_like(state["d"]))
                state["old_stps"].insert(0, torch.zeros_like(state["d"]))
                state["ro"].insert(0, state["d"].new_zeros(()))
