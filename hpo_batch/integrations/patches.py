"""Attributes that we set on a user's trainer, and take back before it is checked again."""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Patches:
    """A record of changed attributes. It holds their owners weakly, so a dropped trainer is freed at once."""

    def __init__(self) -> None:
        self._log: list[tuple[weakref.ref[Any], str, object, object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()

    @classmethod
    def reset(cls, trainer: Any, purpose: str = "plan") -> "Patches":
        """The trainer's record for a purpose, with all that was in it taken back."""
        patches: Patches = vars(trainer).setdefault(f"_hpo_batch_{purpose}", cls())
        patches.undo()
        return patches

    def set(self, owner: object, name: str, value: object) -> None:
        self._log.append((weakref.ref(owner), name, vars(owner).get(name, _ABSENT), value))
        vars(owner)[name] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by `wrapper`, which gets the method as its first argument."""
        self.set(owner, name, _WrappedMethod(owner, name, wrapper))

    def undo(self) -> None:
        while self._log:
            reference, *change = self._log.pop()
            if (owner := reference()) is not None:
                _take_back(owner, *change)


class _WrappedMethod:
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = weakref.ref(owner), name, wrapper
        self._replaced = vars(owner).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's workers may be sent the trainer, and need none of our wrappers."""
        return partial, (self._method(),)

    def _method(self) -> Any:
        return self._replaced or partial(getattr(type(self._owner()), self._name), self._owner())


def unpatched_copy(trainer: Any) -> Any:
    twin = copy.copy(trainer)
    for name, patches in vars(trainer).items():
        if isinstance(patches, Patches):
            del vars(twin)[name]
            for reference, *change in reversed(patches._log):
                if reference() is trainer:
                    _take_back(twin, *change)
    return twin


def _take_back(owner: object, name: Any, before: object, ours: object) -> None:
    if vars(owner).get(name) is not ours:  # the user has set it since
        return
    if before is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = before
