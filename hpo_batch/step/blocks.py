"""Find a model's repeated blocks, which are what checkpointing and FSDP are applied to."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

# A transformers model has its own switch, which also turns its key-value cache off. The newer name is first.
_CHECKPOINTING_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")


def repeated_blocks(model: nn.Module) -> list[str]:
    """The names of the outermost modules that are made of layers, and of whose kind there are several.

    >>> block = lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    >>> repeated_blocks(nn.Sequential(nn.Linear(2, 2), nn.Sequential(block(), block())))
    ['1.0', '1.1']
    """
    counts = Counter(kind_of(module) for module in model.modules() if _is_block(module))
    return outermost(model, lambda module: _is_block(module) and counts[kind_of(module)] > 1)


def checkpoint_blocks(model: nn.Module) -> None:
    """Switch on activation checkpointing, with the model's own methods if it has any."""
    if switches := checkpointing_switches(model):
        for name, switch in switches:
            getattr(model.get_submodule(name), switch)()
        return
    for block in map(model.get_submodule, repeated_blocks(model)):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def checkpointing_switches(model: nn.Module) -> list[tuple[str, str]]:
    """The modules that checkpoint themselves, each with the name of its method."""
    found = []
    for name in outermost(model, lambda part: getattr(part, "supports_gradient_checkpointing", None) is True):
        module = model.get_submodule(name)
        found += [(name, switch) for switch in _CHECKPOINTING_SWITCHES if hasattr(module, switch)][:1]
    return found


def outermost(model: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> list[str]:
    """The names of the wanted modules that lie in no other."""
    found: list[str] = []
    for name, module in model.named_modules():
        if not (found and is_inside(name, found[-1])) and is_wanted(module):
            found.append(name)
    return found


def is_inside(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def kind_of(module: nn.Module) -> str:
    """A module's class or, since any two `Sequential` have the same, the classes of its layers."""
    if type(module) is nn.Sequential:
        return f"Sequential({', '.join(type(child).__name__ for child in module)})"
    return type(module).__name__


def is_of_kind(kinds: Collection[str], module: nn.Module) -> bool:
    return kind_of(module) in kinds


def _is_block(module: nn.Module) -> bool:
    children = list(module.children())
    if len(children) < 2 or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    # A ResNet's stage is a `Sequential` of blocks, and no block itself.
    is_stage = isinstance(module, nn.Sequential) and len(set(map(kind_of, children))) == 1
    return not (is_stage and _is_block(children[0])) and any(True for _ in module.parameters())
