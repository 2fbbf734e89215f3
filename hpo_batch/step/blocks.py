"""Find a model's repeated blocks, which are what checkpointing and FSDP are applied to."""

from collections import Counter
from collections.abc import Callable, Collection

from torch import nn


def repeated_blocks(model: nn.Module) -> list[str]:
    """The names of the outermost modules that are made of layers, and of whose kind there are several.

    >>> block = lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    >>> repeated_blocks(nn.Sequential(nn.Linear(2, 2), nn.Sequential(block(), block())))
    ['1.0', '1.1']
    """
    counts = Counter(kind_of(module) for module in model.modules() if _is_block(module))
    return outermost(model, lambda module: _is_block(module) and counts[kind_of(module)] > 1)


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
