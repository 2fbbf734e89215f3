"""How to pickle what torch, Optuna or Python would refuse, or would pickle with parts missing."""

import contextvars
import inspect
import io
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hpo_batch._torch import compat as _torch_compat
from hpo_batch.errors import InvalidWorkload
from hpo_batch.sandbox.open_files import reduce_open_file
from hpo_batch.sandbox.trackers import reduce_logger
from hpo_batch.user_code import closure_of, is_users_code
from hpo_batch.worker.snapshot import TrialSnapshot, is_trial


def reduce_special(obj: Any) -> tuple[Any, ...] | None:
    if reduced := reduce_logger(obj) or reduce_open_file(obj):
        return reduced
    if isinstance(obj, FunctionType):
        return (_apply, parts) if (parts := _torch_compat.compiled_parts(obj)) else None
    if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _reduce_script(obj)
    if isinstance(obj, nn.Module):
        return _reduce_module(obj)
    if type(obj).__module__.startswith("accelerate.") and (reduced := _reduce_accelerate(obj)):
        return reduced
    if isinstance(obj, Optimizer):
        return _restored(type(obj), _torch_compat.optimizer_state(obj), _torch_compat.restore_optimizer)
    if isinstance(obj, torch.distributed.ProcessGroup):
        return _default_group, ()
    if isinstance(obj, contextvars.ContextVar):
        return _context_variable, (obj.name, *_values_of(obj))
    if _torch_compat.is_loader_iterator(obj):  # a loader keeps one for its persistent workers
        return type(None), ()
    if isinstance(obj, weakref.ref) and isinstance(obj(), DataLoader | None):
        return type(None), ()  # accelerate's note of a loader that was left within its epoch
    if type(obj) in (weakref.ref, weakref.WeakMethod):
        return _reference, (obj(),)
    if is_trial(obj):
        return TrialSnapshot, (obj.number, obj.params, obj.user_attrs)
    return None if isinstance(obj, type | ModuleType | torch.Tensor) else _reduce_instance(obj)


def reduce_wrapper(function: FunctionType) -> tuple[Any, ...] | None:
    """A function that a library has made, such as a decorator's wrapper, keeps the library's own globals.

    cloudpickle would copy them. The `step` of a user's optimizer would then have its own table of hooks.
    """
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if home is None or vars(home) is not function.__globals__ or is_users_code(home):
        return None
    names = (
        "__name__",
        "__qualname__",
        "__module__",
        "__doc__",
        "__defaults__",
        "__kwdefaults__",
        "__dict__",
    )
    state = {name: getattr(function, name) for name in names}, closure_of(function)
    return _blank_function, (function.__code__, home), state, None, None, _fill_function


def _reduce_instance(obj: Any) -> tuple[Any, ...] | None:
    """Objects that pickle would write, and would then fail to read or would read with their ties lost."""
    kind: Any = type(obj)
    if kind.__getstate__ is not object.__getstate__:
        # A trainer may pickle its model apart from the rest, as skorch's does.
        is_trainer = any(isinstance(part, Optimizer) for part in getattr(obj, "__dict__", {}).values())
        return _restored(kind, dict(vars(obj)), _adopt_attributes) if is_trainer else None
    has_new = isinstance(kind.__new__, FunctionType) and not hasattr(kind, "__getnewargs_ex__")
    has_getattr = hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")
    if not ((has_new or has_getattr) and is_pickled_by_default(kind)):
        return None
    try:
        make, arguments, state, *items = obj.__reduce_ex__(5)
        if has_new and not _takes(kind.__new__, *arguments):
            return obj.__reduce_ex__(1)  # type: ignore[no-any-return]  # which goes around __new__
    except TypeError:  # pickle will raise it again
        return None
    # Pickle would ask the blank object for __setstate__, on which such a __getattr__ may recurse.
    return (
        (make, arguments, state, *items, _adopt_attributes)
        if has_getattr and isinstance(state, dict)
        else None
    )


def is_pickled_by_default(kind: Any) -> bool:
    names = ("__reduce__", "__reduce_ex__", "__getstate__")
    is_registered = kind in cloudpickle.Pickler.dispatch_table
    return not is_registered and all(getattr(kind, name) is getattr(object, name) for name in names)


def _takes(function: Callable[..., Any], *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


class _KeptReference(weakref.ref):  # type: ignore[type-arg]
    """What keeps the target alive in the user's process may not have been sent."""

    target: object


def _reference(target: object) -> _KeptReference:
    reference = _KeptReference(target)
    reference.target = target
    return reference


def _blank_function(code: CodeType, home: ModuleType) -> FunctionType:
    return FunctionType(code, vars(home), closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, closure = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]


def _reduce_module(module: nn.Module) -> tuple[Any, ...] | None:
    if parametrize.is_parametrized(module):
        kind: Any = parametrize.type_before_parametrizations(module)
        return _restored(kind, kind.__getstate__(module), _torch_compat.restore_parametrized)
    if decorator := _torch_compat.compiled_in_place(module):
        return _restored(type(module), (module.__getstate__(), decorator), _restore_compiled)
    return None


def _reduce_accelerate(obj: Any) -> tuple[Any, ...] | None:
    """What `Accelerator.prepare` returns or leaves behind."""
    kind = type(obj)
    if isinstance(obj, Optimizer):
        kept = _torch_compat.optimizer_state(obj).keys() & obj.__getstate__().keys()
        return _restored(kind, {name: vars(obj)[name] for name in kept}, kind.__setstate__)
    if kind.__name__ == "ConvertOutputsToFp32":  # the forward pass under mixed precision
        return kind, (obj.model_forward,)
    if kind.__name__ == "Accelerator":  # a step needs no data sets, and must not log
        return _restored(kind, vars(obj) | {"_dataloaders": [], "trackers": []}, _adopt_attributes)
    if hasattr(kind, "_shared_state"):  # instances share one dictionary, and their copies share its copy
        return _restored(kind, vars(obj), _adopt_shared_state)
    return None


def _adopt_attributes(obj: object, attributes: dict[str, Any]) -> None:
    object.__setattr__(obj, "__dict__", attributes)


def _adopt_shared_state(obj: Any, state: dict[str, Any]) -> None:
    obj.__dict__ = state
    if not obj._shared_state:  # a worker, where no Accelerator was made
        obj._shared_state.update(state)


def _reduce_script(script: Any) -> tuple[Any, ...]:
    """A script's tensors are bound again after loading, so that optimizers and ties still point at them."""
    saved = io.BytesIO()
    torch.jit.save(script, saved)
    tensors = None
    if isinstance(script, nn.Module):
        tensors = dict(script.named_parameters(remove_duplicate=False)) | dict(script.named_buffers())
    return _load_script, (saved.getvalue(),), tensors or None, None, None, _bind


def _restored(kind: type, state: object, restore: Callable[[Any, Any], None]) -> tuple[Any, ...]:
    return _blank, (kind,), state, None, None, restore


def _default_group() -> object:
    if not torch.distributed.is_initialized():
        raise InvalidWorkload("The workload uses a process group. Give it parallel=hb.DDP(n) or hb.FSDP(n).")
    return torch.distributed.group.WORLD


def _values_of(variable: contextvars.ContextVar[Any]) -> list[object]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _context_variable(name: str, *value: object) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=value[0]) if value else contextvars.ContextVar(name)


def _apply(decorator: Callable[[Any], Any], function: Any) -> Any:
    return decorator(function)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _restore_compiled(module: nn.Module, state: tuple[dict[str, Any], Any]) -> None:
    module.__setstate__(state[0])
    _torch_compat.compile_in_place(module, state[1])


def _load_script(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved), map_location=None if torch.cuda.is_available() else "cpu")


def _bind(script: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    modules = dict(script.named_modules(remove_duplicate=False))
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        setattr(modules[owner], name, tensor)
