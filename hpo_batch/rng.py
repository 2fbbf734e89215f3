"""Seed, compare and restore the random generators of Python, NumPy and torch."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from hpo_batch.user_code import reachable

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def own_generators(*roots: object) -> list[Any]:
    """The generators that the roots can reach."""
    found = (item for item in reachable(*roots) if isinstance(item, GENERATORS))
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def host_generators(*roots: object) -> list[Any]:
    """Python's and NumPy's global generators, and those of their kinds that the roots can reach."""
    return [random, np.random, *(g for g in own_generators(*roots) if not isinstance(g, torch.Generator))]


def states_of(generators: list[Any]) -> bytes:
    """The generators' states, in a form that compares."""
    states = [_accessors(generator)[0]() for generator in generators]
    return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])


def preserve_rng_state(*roots: object) -> AbstractContextManager[None]:
    """Put the global generators back as they were, and those that the roots can reach."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return preserve_generators([torch.default_generator, *gpus, random, np.random, *own_generators(*roots)])


@contextmanager
def preserve_generators(generators: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for generator in generators:
            read, write = _accessors(generator)
            stack.callback(write, read())
        yield


def replay_of(generators: list[Any]) -> Callable[[], AbstractContextManager[None]]:
    """Within the result, the generators draw again what they are about to draw now."""
    states = [(write, read()) for read, write in map(_accessors, generators)]

    @contextmanager
    def replay() -> Iterator[None]:
        with preserve_generators(generators):
            for write, state in states:
                write(state)
            yield

    return replay


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    return partial(generator.get_state, legacy=False), generator.set_state
