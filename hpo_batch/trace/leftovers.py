"""A worker that has traced may run real steps too, if it has kept nothing. That spares a CUDA context."""

import gc

from hpo_batch._torch_fake import FakeTensor
from hpo_batch.errors import Error
from hpo_batch.worker.pickler import CachedFunction
from hpo_batch.workload.references import home_of, is_users


class Leftovers(Error):
    """Traces have left something in this worker, so real steps need a new one."""


def clear_users_caches() -> None:
    """What they cache must be made again, as it is when training starts."""
    for item in gc.get_objects():
        if type(item) is CachedFunction and (home := home_of(item)) and is_users(home):
            item.cache_clear()


def refuse_fakes() -> None:
    """A real step that met a fake tensor would go on with fakes, and seem to need no memory."""
    if _has_fakes():
        gc.collect()
        if _has_fakes():
            raise Leftovers


def _has_fakes() -> bool:
    return FakeTensor in set(map(type, gc.get_objects()))
