"""Load the dice for one step, so that a path that chance takes only now and then is taken for sure."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from hpo_batch.device.failures import Failure, classify
from hpo_batch.patching import patched

# The quantile at which a step's choices fall, from 0 to below 1. None leaves them to chance.
Quantile = float | None
# A luck for each of the first steps. At least that many are run.
Quantiles = tuple[Quantile, ...]
_Rules = dict[str, Callable[..., Any]]

# A loop that draws until it gets another number must end.
_MOST_LOADED_DRAWS = 1000
_MOST_LAYERS = 256


def run_with_fixed_draws(step: Callable[[], None], luck: Quantile) -> None:
    """A step that cannot bear such luck, with every layer dropped say, is run again with fair dice."""
    if luck is not None:
        try:
            with _loaded_dice(luck):
                return step()
        except Exception as error:
            if classify(error) is not Failure.OTHER:
                raise
    return step()


def may_choose_a_path(drawn: torch.Tensor, *, in_place: bool) -> bool:
    """One number, or the `empty(layers).uniform_()` with which LayerDrop draws for all layers at once."""
    is_for_layers = in_place and drawn.ndim == 1 and drawn.numel() <= _MOST_LAYERS
    return (drawn.numel() == 1 or is_for_layers) and not drawn.requires_grad


@contextmanager
def _loaded_dice(luck: float) -> Iterator[None]:
    turns = list(range(_MOST_LOADED_DRAWS))
    bystanders = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

    def loaded(owner: Any, name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
        fair = getattr(owner, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            drawn = fair(*args, **kwargs)
            if turns and threading.get_ident() not in bystanders:
                with suppress(TypeError):  # a rule takes only the forms that draw one number
                    value = rule(*args, **kwargs)
                    turns.pop()
                    is_torch = owner in (torch, torch.Tensor)
                    return _filled(drawn, value, in_place=name.endswith("_")) if is_torch else value
            return drawn

        return draw

    with ExitStack() as stack:
        stack.callback(turns.clear)  # an import during the step may keep a loaded function
        for owner, rules in _rules(luck).items():
            for name, rule in rules.items():
                stack.enter_context(patched(owner, name, loaded(owner, name, rule)))
        yield


def _filled(drawn: torch.Tensor, value: float, *, in_place: bool) -> torch.Tensor:
    if not may_choose_a_path(drawn, in_place=in_place):
        return drawn
    if in_place or drawn.device.type != "cpu":
        return drawn.fill_(value)
    return torch.tensor(value, dtype=drawn.dtype).reshape(drawn.shape)  # a fake keeps a constant's value


def _rules(luck: float) -> dict[Any, _Rules]:
    tensor_luck = min(luck, 0.99)  # a half-precision number must stay below 1

    def pick(options: Sequence[Any]) -> Any:
        return options[int(luck * len(options))]

    def uniform(low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * luck

    def below(low: int, high: int | None = None) -> Any:
        return pick(range(low) if high is None else range(low, high))

    def among(a: Any) -> Any:
        return pick(range(a) if np.ndim(a) == 0 else list(np.asarray(a)))

    def torch_below(*args: Any, low: int = 0, high: int | None = None, **_: Any) -> Any:
        bounds = [low, *(arg for arg in (*args, high) if isinstance(arg, int))]
        return below(*bounds[-2:])

    python: _Rules = {
        "random": lambda: luck,
        "uniform": lambda a, b: uniform(a, b),
        "choice": lambda seq: pick(seq),
        "randint": lambda a, b: below(a, b + 1),
        "randrange": lambda *bounds: pick(range(*bounds)),
    }
    numpy: _Rules = {
        "rand": lambda: luck,
        "random": lambda: luck,
        "uniform": uniform,
        "choice": among,
        "randint": below,
    }
    functions: _Rules = {"rand": lambda *_, **__: tensor_luck, "randint": torch_below}
    methods: _Rules = {"uniform_": lambda _, low=0.0, high=1.0: low + (high - low) * tensor_luck}
    return {random: python, np.random: numpy, torch: functions, torch.Tensor: methods}
