"""The changes that `explain` tries on a copy of the training loop, in a worker."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from hpo_batch._torch.compat import batch_norms
from hpo_batch.patching import patched
from hpo_batch.records import Change
from hpo_batch.step.blocks import code_for, code_for_all, kind_of, outermost, repeated_blocks
from hpo_batch.step.parallel import models_in
from hpo_batch.step.training_loop import TrainingLoop
from hpo_batch.step.workload import Workload, parameters_of

# A transformers model has its own switch, which also turns its key-value cache off. The newer name is first.
_CHECKPOINTING_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")


@runtime_checkable
class TrainerStep(Protocol):
    """A trainer's step, in which a change is a setting of the trainer."""

    def code_for_changes(self) -> Mapping[Change, str]:
        """What to write, where that is not what a plain loop needs."""

    def obstacles(self) -> Mapping[Change, str]:
        """Why the trainer would refuse a change."""

    def use_bf16(self) -> None:
        """Switch to mixed precision, once the step has been started."""


def trainer_step_of(work: Workload) -> TrainerStep | None:
    owner = getattr(work.optimizer, "__self__", None)
    return owner if isinstance(owner, TrainerStep) else None


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a model and its optimizers offer for a change. The caller may have only functions that build them.

    Attributes:
        blocks: The names of the repeated blocks.
        blocks_code: The expression that lists them.
        unit_kinds: Those of the modules that FSDP would gather one at a time, which `units_code` lists.
        switches_code: The calls with which the model checkpoints itself.
        unfused: The classes of the optimizers that could be fused, and are not.
    """

    blocks: tuple[str, ...]
    blocks_code: str
    unit_kinds: tuple[str, ...]
    units_code: str
    blocks_have_batch_norm: bool
    switches_code: tuple[str, ...]
    optimizer_count: int
    unfused: tuple[str, ...]
    is_fused: bool

    @classmethod
    def of(cls, loop: TrainingLoop) -> "Parts":
        model, names = loop.model, repeated_blocks(loop.model)
        blocks = list(map(model.get_submodule, names))
        units = names or (_layers(model) if isinstance(model, nn.Sequential) else [])
        groups = [(type(each).__name__, group) for each in loop.optimizers for group in each.param_groups]
        return cls(
            blocks=tuple(names),
            unit_kinds=tuple(dict.fromkeys(kind_of(model.get_submodule(name)) for name in units)),
            units_code=code_for_all(model, units) if units else "",
            blocks_code=code_for_all(model, names) if names else "",
            blocks_have_batch_norm=any(map(batch_norms, blocks)),
            switches_code=tuple(f"{code_for(name)}.{switch}()" for name, switch in _switches(model)),
            optimizer_count=len(loop.optimizers),
            unfused=tuple(dict.fromkeys(name for name, group in groups if _can_be_fused(group))),
            is_fused=any(group.get("fused") for _, group in groups),
        )


def changed(loop: TrainingLoop, change: Change | None) -> AbstractContextManager[object]:
    """Make a change to a new loop, and train it within the result."""
    if change == "accumulation":
        return _accumulating(loop)
    if change == "bf16":
        return _in_bf16(loop)
    if change == "checkpointing":
        _checkpoint(loop.model)
    elif change == "fused_optimizer":
        _fuse(loop)
    return nullcontext()


@contextmanager
def _accumulating(loop: TrainingLoop) -> Iterator[None]:
    """For the user's own step: each pass adds to gradients that are there, as in most of its passes."""
    kept: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def keep(*_: object) -> None:
        kept[:] = [(p, p.grad) for optimizer in loop.optimizers for p in parameters_of(optimizer)]

    def put_back(backward: Callable[[], None]) -> None:
        for parameter, gradient in kept:
            parameter.grad = gradient
        backward()

    with register_optimizer_step_pre_hook(keep), _around_backward(put_back):
        yield


@contextmanager
def _in_bf16(loop: TrainingLoop) -> Iterator[None]:
    kind = loop.device.type

    def switch_on(*_: object) -> None:
        """The step may have an `autocast(enabled=use_amp)` of its own, which the user would switch on."""
        torch.set_autocast_enabled(kind, True)
        torch.set_autocast_dtype(kind, torch.bfloat16)

    def after_autocast(backward: Callable[[], None]) -> None:
        """The user's whole step runs under our autocast, and theirs would end before each backward pass."""
        torch.clear_autocast_cache()
        with torch.autocast(kind, enabled=False):
            backward()

    with ExitStack() as stack:
        if step := trainer_step_of(loop.work):
            step.use_bf16()
        else:
            loop.work = replace(loop.work, autocast=torch.bfloat16)
            for model in models_in(loop.model):
                stack.enter_context(nn.Module.register_forward_pre_hook(model, switch_on))
            stack.enter_context(_around_backward(after_autocast))
        yield


def _around_backward(run: Callable[[Callable[[], None]], None]) -> AbstractContextManager[object]:
    backward = torch.autograd.backward
    return patched(
        torch.autograd, "backward", lambda *args, **kwargs: run(partial(backward, *args, **kwargs))
    )


def _layers(model: nn.Sequential) -> list[str]:
    """They run one after another, so each can be gathered alone."""
    return [name for name, layer in model.named_children() if any(True for _ in layer.parameters())]


def _checkpoint(model: nn.Module) -> None:
    if switches := _switches(model):
        for name, switch in switches:
            getattr(model.get_submodule(name), switch)()
        return
    for block in map(model.get_submodule, repeated_blocks(model)):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _switches(model: nn.Module) -> list[tuple[str, str]]:
    """The modules that checkpoint themselves, each with the name of its method."""
    names = outermost(model, lambda module: getattr(module, "supports_gradient_checkpointing", None) is True)
    found = ((name, checkpointing_switch(model.get_submodule(name))) for name in names)
    return [(name, switch) for name, switch in found if switch]


def checkpointing_switch(model: nn.Module) -> str:
    if getattr(model, "supports_gradient_checkpointing", None) is not True:
        return ""
    return next((switch for switch in _CHECKPOINTING_SWITCHES if hasattr(model, switch)), "")


def _fuse(loop: TrainingLoop) -> None:
    for optimizer in loop.optimizers:
        for group in filter(_can_be_fused, optimizer.param_groups):
            group.update(fused=True, foreach=None)
            for parameter in group["params"]:  # a fused optimizer keeps its step counts on the device
                optimizer.state.pop(parameter, None)


def _can_be_fused(group: dict[str, Any]) -> bool:
    return "fused" in group and not group["fused"] and not group.get("differentiable")
