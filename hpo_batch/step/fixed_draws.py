"""Fix one step's random draws at a quantile, so that a path that is seldom taken is taken for sure."""

import logging
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from hpo_batch.device.failures import classify
from hpo_batch.patching import patched
from hpo_batch.records import Failure

logger = logging.getLogger(__name__)

# The quantile at which a step's choices fall, from 0 to below 1. None leaves them to chance.
Quantile = float | None
_Rules = dict[str, Callable[..., Any]]

# A loop that draws until it gets another number must end.
_MOST_FIXED_DRAWS = 1000
_MOST_LAYERS = 256


def run_with_fixed_draws(step: Callable[[], None], quantile: Quantile) -> None:
    """A step that raises at that quantile, with every layer dropped say, is run again with random draws."""
    if quantile is not None:
        try:
            with fixed_draws(quantile):
                return step()
        except Exception as error:
            if classify(error) is not Failure.OTHER:
                raise
            logger.debug("With its draws at quantile %s the step raised %r", quantile, error)
    return step()


def may_choose_a_path(drawn: torch.Tensor, *, in_place: bool) -> bool:
    """One number, or the `empty(layers).uniform_()` with which LayerDrop draws for all layers at once."""
    is_for_layers = in_place and drawn.ndim == 1 and drawn.numel() <= _MOST_LAYERS
    return (drawn.numel() == 1 or is_for_layers) and not drawn.requires_grad


@contextmanager
def fixed_draws(quantile: float) -> Iterator[None]:
    """Single draws from the global generators of Python, NumPy and torch fall at the quantile."""
    turns = list(range(_MOST_FIXED_DRAWS))
    other_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

    def fixed(owner: Any, name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            drawn = original(*args, **kwargs)
            if turns and threading.get_ident() not in other_threads:
                with suppress(TypeError):  # a rule takes only the forms that draw one number
                    value = rule(*args, **kwargs)
                    turns.pop()
                    is_torch = owner in (torch, torch.Tensor)
                    return _filled(drawn, value, in_place=name.endswith("_")) if is_torch else value
            return drawn

        return draw

    with ExitStack() as stack:
        stack.callback(turns.clear)  # an import during the step may keep one of these functions
        for owner, rules in _rules(quantile).items():
            for name, rule in rules.items():
                stack.enter_context(patched(owner, name, fixed(owner, name, rule)))
        yield


def _filled(drawn: torch.Tensor, value: float, *, in_place: bool) -> torch.Tensor:
    if not may_choose_a_path(drawn, in_place=in_place):
        return drawn
    if in_place or drawn.device.type != "cpu":
        return drawn.fill_(value)
    return torch.tensor(value, dtype=drawn.dtype).reshape(drawn.shape)  # a fake keeps a constant's value


def _rules(quantile: float) -> dict[Any, _Rules]:
    tensor_quantile = min(quantile, 0.99)  # a half-precision number must stay below 1

    def pick(options: Sequence[Any]) -> Any:
        return options[int(quantile * len(options))]

    def uniform(low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * quantile

    def below(low: int, high: int | None = None) -> Any:
        return pick(range(low) if high is None else range(low, high))

    def among(a: Any) -> Any:
        return pick(range(a) if np.ndim(a) == 0 else list(np.asarray(a)))

    def torch_below(*args: Any, low: int = 0, high: int | None = None, **_: Any) -> Any:
        bounds = [low, *(arg for arg in (*args, high) if isinstance(arg, int))]
        return below(*bounds[-2:])

    python: _Rules = {
        "random": lambda: quantile,
        "uniform": lambda a, b: uniform(a, b),
        "choice": lambda seq: pick(seq),
        "randint": lambda a, b: below(a, b + 1),
        "randrange": lambda *bounds: pick(range(*bounds)),
    }
    numpy: _Rules = {
        "rand": lambda: quantile,
        "random": lambda: quantile,
        "uniform": uniform,
        "choice": among,
        "randint": below,
    }
    functions: _Rules = {"rand": lambda *_, **__: tensor_quantile, "randint": torch_below}
    methods: _Rules = {"uniform_": lambda _, low=0.0, high=1.0: low + (high - low) * tensor_quantile}
    return {random: python, np.random: numpy, torch: functions, torch.Tensor: methods}
