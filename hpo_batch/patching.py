"""Replace an attribute of someone else's object for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """An attribute that the owner only inherited is inherited again afterwards.

    >>> import math
    >>> with patched(math, "pi", 3):
    ...     math.pi
    3
    """
    is_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def patched_in_this_thread(
    owner: object, name: str, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Other threads, which may be training, go on calling the original function."""
    thread, original = threading.get_ident(), getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (function if threading.get_ident() == thread else original)(*args, **kwargs)

    return patched(owner, name, choose)


class UnsavedHook:
    """A hook of ours on the user's model. If their code pickles the model, the saved hook does nothing."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: object) -> None:
        if self._hook:
            self._hook(*args)

    def __deepcopy__(self, memo: object) -> "UnsavedHook":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return UnsavedHook, ()
