"""Run the user's data sets and hooks in the calling process, and put back what they change."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import Dataset

from hpo_batch.workload.references import LEAVES, reachable
from hpo_batch.workload.rng import preserve_rng_state


@contextmanager
def preserve_state(*roots: object) -> Iterator[None]:
    """Also put back the attributes of data sets and transforms, and what is in their lists and dicts."""
    owners = [getattr(root, "__self__", root) for root in roots]
    with preserve_rng_state(*roots), ExitStack() as stack:
        for item in reachable(*roots):
            is_stateful = (
                isinstance(item, Dataset) or callable(item) or any(item is owner for owner in owners)
            )
            if is_stateful and not isinstance(item, LEAVES) and type(getattr(item, "__dict__", None)) is dict:
                for container in (vars(item), *vars(item).values()):
                    if type(container) in (list, dict):
                        stack.callback(_refill, container, container.copy())
        yield


def _refill(container: list[Any] | dict[Any, Any], saved: Any) -> None:
    """Write only what changed, since another thread may be reading."""
    if isinstance(container, list):
        if len(container) != len(saved) or not all(map(operator.is_, container, saved)):
            container[:] = saved
        return
    container.update(saved)
    for key in container.keys() - saved.keys():
        del container[key]
