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
    """Its class or, since any two `Sequential` have the same, the classes of its layers."""
    if type(module) is nn.Sequential:
        return f"Sequential({', '.join(type(child).__name__ for child in module)})"
    return type(module).__name__


def is_of_kind(kinds: Collection[str], module: nn.Module) -> bool:
    return kind_of(module) in kinds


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


def _is_block(module: nn.Module) -> bool:
    children = list(module.children())
    if len(children) < 2 or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    # A ResNet's stage is a `Sequential` of blocks, and no block itself.
    is_stage = isinstance(module, nn.Sequential) and len(set(map(kind_of, children))) == 1
    return not (is_stage and _is_block(children[0])) and any(True for _ in module.parameters())
