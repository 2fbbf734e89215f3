"""Switch on activation checkpointing in a model's blocks. The check, its worker and `explain` all do so."""

import copy
import inspect
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from hpo_batch._torch.compat import batch_norms, is_in_backward
from hpo_batch.data.containers import tensors_of
from hpo_batch.rng import GENERATORS, replay_of
from hpo_batch.step.blocks import is_inside, outermost, repeated_blocks

# A transformers model has its own switch, which also turns its key-value cache off. The newer name is first.
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
# The attribute through which that switch reaches each layer.
_FLAG = "gradient_checkpointing"

# The modules whose flag was off until we called a switch.
_switched_on: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def checkpointing_switches(model: nn.Module) -> dict[str, str]:
    """By name, the modules that checkpoint themselves, each with the name of its method.

    Those with BatchNorm are left out, since their way would update its statistics twice.
    """
    names = outermost(model, lambda part: getattr(part, "supports_gradient_checkpointing", None) is True)
    return {
        name: switch
        for name, module in zip(names, map(model.get_submodule, names), strict=True)
        for switch in reversed(_SWITCHES)
        if hasattr(module, switch) and not batch_norms(module)
    }


def checkpointable_blocks(model: nn.Module) -> list[str]:
    """The names of the blocks that can be checkpointed one by one, in the model's order."""
    switches = checkpointing_switches(model)
    names = {
        name
        for name in repeated_blocks(model)
        if not any(is_inside(name, owner) or is_inside(owner, name) for owner in switches)
        and not isinstance(model.get_submodule(name), torch.jit.ScriptModule)
    }
    for owner in switches:
        parts = model.get_submodule(owner).named_modules(prefix=owner)
        layers = [name for name, part in parts if sum(map(_has_flag, part.modules())) == _has_flag(part) == 1]
        names.update(layers or [owner])
    return [name for name, _ in model.named_modules() if name in names]


def checkpoint_blocks(model: nn.Module, count: int | None = None) -> None:
    """Checkpoint the first blocks, whose activations live longest; by default all. None is switched off."""
    if count == 0:
        return
    blocks, switches = checkpointable_blocks(model), checkpointing_switches(model)
    wanted = blocks[:count]
    for owner, switch in switches.items():
        if any(is_inside(name, owner) for name in wanted):
            spared = [model.get_submodule(name) for name in blocks[len(wanted) :]]
            _call_switch(model.get_submodule(owner), switch, spared)
    for name in wanted:
        block = model.get_submodule(name)
        if not (any(is_inside(name, owner) for owner in switches) or _is_ours(block)):
            vars(block)["forward"] = _CheckpointedForward(block, vars(block).get("forward"))


def undo_checkpointing(model: nn.Module) -> None:
    """Switch off what `checkpoint_blocks` has switched on, and leave what the user has."""
    for module in model.modules():
        if module in _switched_on:
            _switched_on.remove(module)
            setattr(module, _FLAG, False)
        if _is_ours(module) and (replaced := vars(module).pop("forward").replaced):
            vars(module)["forward"] = replaced


def _has_flag(module: nn.Module) -> bool:
    return hasattr(module, _FLAG)


def _call_switch(owner: nn.Module, switch: str, spared: list[nn.Module]) -> None:
    were_off = [part for part in owner.modules() if _has_flag(part) and not getattr(part, _FLAG)]
    enable = getattr(owner, switch)
    takes_options = any(
        name.endswith("checkpointing_kwargs") for name in inspect.signature(enable).parameters
    )
    # Older versions default to the reentrant kind, which DDP and frozen layers cannot always take.
    enable(*([{"use_reentrant": False}] if takes_options else []))
    for part in were_off:
        if part in spared:
            setattr(part, _FLAG, False)
        else:
            _switched_on.add(part)


def _is_ours(block: nn.Module) -> bool:
    return isinstance(vars(block).get("forward"), _CheckpointedForward)


class _CheckpointedForward:
    """Stands in for one block's `forward`, so the model's modules and its `state_dict` stay as they are.

    A deep copy and a spawned process get it too. A model that is saved whole is saved without it, and so
    loads where this package is not installed.
    """

    def __init__(self, block: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self._block = weakref.ref(block)  # a cycle would keep a finished trial's weights alive
        self.replaced = replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        block: Any = self._block()
        return self.replaced or MethodType(type(block).forward, block)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block: Any = self._block()
        forward = self.replaced or partial(type(block).forward, block)  # the compiler cannot bind a method
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(
                partial(_under_the_compiler, block, forward), *args, use_reentrant=False, **kwargs
            )
        # Where the compiler has given up on this block, it must not try its parts.
        return torch.compiler.disable(_checkpointed)(block, forward, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CheckpointedForward":
        return _CheckpointedForward(*copy.deepcopy(self.arguments(), memo))

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A plain method where possible, since `torch.jit.script` takes nothing else.
        forward = self.__wrapped__
        return forward.__reduce__() if isinstance(forward, MethodType) else (partial, (forward,))

    def arguments(self) -> tuple[Any, Any]:
        return self._block(), self.replaced


ForkingPickler.register(_CheckpointedForward, lambda forward: (_CheckpointedForward, forward.arguments()))


def _checkpointed(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    as_it_was, first_args, first_kwargs = _replay_of(block), _copied(args), _copied(kwargs)
    has_run = False

    def run(*_: torch.Tensor) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return forward(*args, **kwargs)
        with as_it_was():
            return forward(*_copied(first_args), **_copied(first_kwargs))

    # From its positional arguments alone, torch tells which device's generator to restore for dropout.
    on_device = torch.empty(0, device=next(block.parameters()).device)
    return checkpoint(run, on_device, *tensors_of([args, kwargs]), use_reentrant=False)


def _under_the_compiler(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A compiled graph repeats no side effects. But a block with a graph break runs eagerly, and twice."""
    if torch.compiler.is_compiling() or not is_in_backward():
        return forward(*args, **kwargs)
    with _replay_of(block)():
        return forward(*args, **kwargs)


def _copied(value: Any) -> Any:
    """A caller may add to a list after the block has seen it, as a DenseNet does with its features."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else value


def _replay_of(block: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Within the result, a second pass finds the buffers and generators as they are now, and changes none."""
    parts = list(block.modules())
    buffers = [
        (part, name, buffer.clone())
        for part in parts
        if part.training
        for name, buffer in part.named_buffers(recurse=False)
        if not (is_lazy(buffer) or buffer.requires_grad)
    ]
    own = [value for part in parts for value in vars(part).values() if isinstance(value, GENERATORS)]
    same_draws = replay_of([random, np.random, *own])

    @contextmanager
    def as_it_was() -> Iterator[None]:
        with ExitStack() as stack, same_draws():
            for part, name, before in buffers:
                stack.callback(setattr, part, name, getattr(part, name))
                setattr(part, name, before.clone())
            yield

    return as_it_was
