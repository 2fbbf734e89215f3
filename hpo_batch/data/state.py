"""Run the user's data sets and hooks in the calling process, and put back what they change."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import Dataset, Sampler

from hpo_batch.rng import preserve_rng_state
from hpo_batch.user_code import LEAVES, reachable


@contextmanager
def preserve_state(*roots: object) -> Iterator[None]:
    with preserve_rng_state(*roots), preserve_attributes(*roots):
        yield


@contextmanager
def preserve_attributes(*roots: object) -> Iterator[None]:
    """Put back the attributes of the roots, data sets and transforms, and their lists' and dicts' items."""
    owners = [getattr(root, "__self__", root) for root in roots]
    with ExitStack() as stack:
        for item in reachable(*roots):
            is_stateful = (
                isinstance(item, Dataset | Sampler)
                or callable(item)
                or any(item is owner for owner in owners)
            )
            if is_stateful and not isinstance(item, LEAVES) and type(getattr(item, "__dict__", None)) is dict:
                for container in (vars(item), *vars(item).values()):
                    if type(container) in (list, dict):
                        stack.callback(_refill, container, container.copy())
        yield


def can_be_used_up(item: Any) -> bool:
    """Whether it is an open iterator, whose place cannot be put back."""
    if not issubclass(type(item), Iterator):
        return False
    if hasattr(item, "readable"):  # a log's stream is an iterator too
        return not item.closed and item.readable() and not item.writable()
    return getattr(item, "gi_frame", True) is not None


def _refill(container: list[Any] | dict[Any, Any], saved: Any) -> None:
    """Write only what changed, since another thread may be reading."""
    if isinstance(container, list):
        if len(container) != len(saved) or not all(map(operator.is_, container, saved)):
            container[:] = saved
        return
    container.update(saved)
    for key in container.keys() - saved.keys():
        del container[key]
