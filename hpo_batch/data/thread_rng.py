"""Give one thread random generators of its own, in place of the global ones that all threads share.

To seed the global generators and put them back would make other threads draw the same numbers twice.
"""

import pkgutil
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from hpo_batch.rng import own_generators, preserve_generators, preserve_rng_state, seed_generators
from hpo_batch.user_code import reachable

Seed = Callable[[int], None]

# The functions and tensor methods of torch that take `generator=`.
_TORCH_DRAWS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "log_normal_", "cauchy_"),
    *("_standard_gamma", "_sample_dirichlet"),
}
_FILLS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_TORCH_METHODS = {"manual_seed": "manual_seed", "get_rng_state": "get_state", "set_rng_state": "set_state"}
_LARGEST_SCOPE = 10_000  # a larger dict holds data

_patching = threading.RLock()


@contextmanager
def private_generators(*roots: object) -> Iterator[Seed]:
    """What this thread draws in the block leaves no trace. Yields the function that seeds its generators.

    They start from seed 0. Generators that the roots hold are put back afterwards.
    """
    with _patching:
        if threading.active_count() == 1:
            with preserve_rng_state(*roots):
                seed_generators(0)
                yield seed_generators
            return
        python, numpy, host = random.Random(0), np.random.RandomState(0), torch.Generator().manual_seed(0)

        def seed(value: int) -> None:
            python.seed(value)
            numpy.seed(value)
            host.manual_seed(value)

        with (
            _redirected(_scopes(roots), python, numpy, host),
            preserve_generators(own_generators(*roots)),
            _TorchDraws(host),
        ):
            yield seed


def _scopes(roots: tuple[object, ...]) -> list[dict[Any, Any]]:
    """Where the user's code may keep a function, as `from random import randint` does."""
    scopes = {}
    for item in reachable(*roots):
        scope = item.__globals__ if isinstance(item, FunctionType) else getattr(item, "__dict__", item)
        if type(scope) is dict and not isinstance(item, ModuleType) and len(scope) <= _LARGEST_SCOPE:
            scopes[id(scope)] = scope
    return list(scopes.values())


class _RedirectedDraw:
    """A function of a global generator, which one thread calls on another generator."""

    __slots__ = ("_name", "_private", "_shared", "thread")  # so that `reachable` finds no generator in it

    def __init__(self, name: str, shared: Callable[..., Any], private: Callable[..., Any]) -> None:
        self._name, self._shared, self._private = name, shared, private
        self.thread: int | None = threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._private if threading.get_ident() == self.thread else self._shared)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


@contextmanager
def _redirected(
    scopes: list[dict[str, Any]], python: Any, numpy: Any, host: torch.Generator
) -> Iterator[None]:
    places = [(torch, name, getattr(host, method)) for name, method in _TORCH_METHODS.items()]
    for module, generator in ((random, python), (np.random, numpy)):
        places += [(module, n, getattr(generator, n)) for n in module.__all__ if hasattr(generator, n)]
    places += [(np.random, alias, numpy.random_sample) for alias in ("ranf", "sample")]
    redirects = {
        id(shared := getattr(module, name)): _RedirectedDraw(f"{module.__name__}:{name}", shared, private)
        for module, name, private in places
    }
    with ExitStack() as stack:
        for redirect in redirects.values():  # an import in the block may keep one
            stack.callback(setattr, redirect, "thread", None)
        for scope in (*map(vars, (random, np.random, torch, torch.random)), *scopes):
            for name, value in list(scope.items()):
                if id(value) in redirects:
                    stack.callback(scope.__setitem__, name, value)
                    scope[name] = redirects[id(value)]
        yield


class _TorchDraws(TorchFunctionMode):
    """Passes a generator to every draw that has none. A mode applies only to the thread that enters it."""

    def __init__(self, host: torch.Generator) -> None:
        super().__init__()
        self._generators = {torch.device("cpu"): host}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if name in _FILLS:
            bounds = [kwargs.pop(bound) for bound in ("low", "high") if bound in kwargs]
            blank = torch.empty_like(args[0], **kwargs)
            return getattr(blank, _FILLS[name])(*args[1:], *bounds, generator=self._on(blank.device))
        if name in _TORCH_DRAWS:
            devices = [arg.device for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
            device = kwargs.get("device") or next(iter(devices), torch.get_default_device())
            kwargs = {**kwargs, "generator": self._on(torch.device(device))}
        elif "dropout" in name and args:  # it takes no generator, and changes no shape
            return args[0]
        return func(*args, **kwargs)

    def _on(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device)
        return self._generators[device]
