"""Notice a step that counts, and so may do something else at a later step."""

import itertools
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hpo_batch.workload.references import closure_of, reachable

# Their schedules, scalers and progress meters count every step, and change no shape.
_FRAMEWORKS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "hpo_batch")
_MOST_VALUES = 64


def counts_near(*roots: object) -> list[object]:
    """The integers and lengths that the roots can reach. Compare the result with a later one."""
    return [count for item in reachable(*roots) for count in _counts_in(item)]


def _counts_in(item: Any) -> Iterator[object]:
    values: Any = ()
    if isinstance(item, itertools.count):
        yield repr(item)
    elif isinstance(item, list | dict | deque):
        yield len(item)
        values = itertools.islice(item.values() if isinstance(item, dict) else item, _MOST_VALUES)
    elif isinstance(item, FunctionType):
        values = [*map(item.__globals__.get, item.__code__.co_names), *closure_of(item).values()]
    elif isinstance(item, nn.Module | Optimizer) or type(item).__module__.split(".")[0] not in _FRAMEWORKS:
        values = list(getattr(item, "__dict__", {}).values())
    yield from (value for value in values if type(value) is int)
