"""The changes that `explain` tries in a worker. Each takes a new training loop, which then runs within it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hpo_batch._torch.compat import batch_norms
from hpo_batch.patching import patched
from hpo_batch.step.blocks import kind_of, repeated_blocks
from hpo_batch.step.checkpointing import checkpoint_blocks, checkpointing_switches
from hpo_batch.step.parallel import models_in
from hpo_batch.step.training_loop import TrainingLoop
from hpo_batch.step.workload import Workload, parameters_of

Change = Literal["accumulation", "bf16", "checkpointing", "fused_optimizer", "fsdp", "gpu"]


@runtime_checkable
class ChangeableStep(Protocol):
    """A trainer's step, in which a change is a setting of the trainer."""

    def code_for_changes(self) -> Mapping[Change, str]:
        """What to write, where that is not what a plain loop needs."""

    def obstacles(self) -> Mapping[Change, str]:
        """Why the trainer would refuse a change."""

    def use_bf16(self) -> None:
        """Switch to mixed precision, once the step has been started."""


def trainer_step_of(work: Workload) -> ChangeableStep | None:
    owner = getattr(work.optimizer, "__self__", None)
    return owner if isinstance(owner, ChangeableStep) else None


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
            switches_code=tuple(
                f"{code_for(name)}.{switch}()" for name, switch in checkpointing_switches(model).items()
            ),
            optimizer_count=len(loop.optimizers),
            unfused=tuple(dict.fromkeys(name for name, group in groups if _can_be_fused(group))),
            is_fused=any(group.get("fused") for _, group in groups),
        )


@contextmanager
def accumulating(loop: TrainingLoop) -> Iterator[None]:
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
def in_bf16(loop: TrainingLoop) -> Iterator[None]:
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
    """A `Sequential`'s layers run one after another, so FSDP can gather each alone."""
    return [name for name, layer in model.named_children() if any(True for _ in layer.parameters())]


@contextmanager
def checkpointed(loop: TrainingLoop) -> Iterator[None]:
    checkpoint_blocks(loop.model)
    yield


@contextmanager
def fused(loop: TrainingLoop) -> Iterator[None]:
    for optimizer in loop.optimizers:
        for group in filter(_can_be_fused, optimizer.param_groups):
            group.update(fused=True, foreach=None)
            for parameter in group["params"]:  # a fused optimizer keeps its step counts on the device
                optimizer.state.pop(parameter, None)
    yield


def _can_be_fused(group: dict[str, Any]) -> bool:
    return "fused" in group and not group["fused"] and not group.get("differentiable")


def code_for(name: str) -> str:
    """The expression for a module of this name.

    >>> code_for("encoder.layers.0")
    'model.encoder.layers[0]'
    """
    steps = (f"[{part}]" if part.isdecimal() else f".{part}" for part in name.split(".") if part)
    is_plain = all(part.isdecimal() or part.isidentifier() for part in name.split(".") if part)
    return f"model{''.join(steps)}" if is_plain else f"model.get_submodule({name!r})"


def code_for_all(model: nn.Module, names: list[str]) -> str:
    """The expression for a list of modules. A container stands for its members, if they are all in it."""
    parts = []
    for name in names:
        home = name.rpartition(".")[0]
        parent = model.get_submodule(home)
        places = [
            place for place, (child, _) in enumerate(parent.named_children()) if _join(home, child) in names
        ]
        if not isinstance(parent, nn.Sequential | nn.ModuleList) or len(places) < 2:
            parts.append(code_for(name))
        elif len(places) == len(parent):
            parts.append(f"*{code_for(home)}")
        elif places[-1] - places[0] == len(places) - 1:
            parts.append(f"*list({code_for(home)})[{places[0]}:{places[-1] + 1}]")
        else:
            parts.append(code_for(name))
    first, *others = dict.fromkeys(parts)
    return first[1:] if first[0] == "*" and not others else f"[{', '.join([first, *others])}]"


def _join(home: str, child: str) -> str:
    return f"{home}.{child}" if home else child
