"""Replace an attribute of someone else's object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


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
