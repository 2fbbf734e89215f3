"""Seed, compare and restore the random generators of Python, NumPy and torch."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from hpo_batch.workload.references import reachable


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def host_generators(*roots: object) -> list[Any]:
    """Python's and NumPy's global generators, and those that the roots can reach."""
    kinds = random.Random | np.random.RandomState | np.random.Generator
    own = [item for item in reachable(*roots) if isinstance(item, kinds)]
    return [random, np.random, *(item for item in own if not isinstance(item, random.SystemRandom))]


def states_of(generators: list[Any]) -> bytes:
    """The generators' states, in a form that compares."""
    states = [_accessors(generator)[0]() for generator in generators]
    return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])


@contextmanager
def preserve_rng_state(*roots: object) -> Iterator[None]:
    """Put the global generators back as they were, and those that the roots can reach."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    own = [item for item in reachable(*roots) if isinstance(item, torch.Generator)]
    with ExitStack() as stack:
        for generator in (torch.default_generator, *gpus, *own, *host_generators(*roots)):
            read, write = _accessors(generator)
            stack.callback(write, read())
        yield


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    return partial(generator.get_state, legacy=False), generator.set_state
