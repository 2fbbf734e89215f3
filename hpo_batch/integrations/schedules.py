"""Keep a learning-rate schedule on its course when smaller batches make an epoch longer."""

import weakref
from collections.abc import Callable, Sized
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from hpo_batch.integrations.patches import Patches


def length_of(loader: DataLoader[Any]) -> int:
    """The loader's number of batches, or 0 for a stream, by which no schedule can have been sized."""
    return len(loader) if isinstance(loader.dataset, Sized) else 0


def stretch(patches: Patches, scheduler: Any, planned: int, position: Callable[[], tuple[int, int]]) -> None:
    """Let only `planned` of an epoch's updates step the scheduler, evenly spread.

    The last update is always one of them, so a scheduler that steps between epochs misses no step.

    Args:
        position: Gives the index of the running update in its epoch, and the epoch's number of updates.
    """
    if isinstance(scheduler, ReduceLROnPlateau):  # it follows a metric, and has no course
        return
    reference = weakref.ref(scheduler)

    def step_if_due(step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        index, updates = position()
        if (index + 1) * planned // updates > index * planned // updates and not _has_ended(reference()):
            step(*args, **kwargs)

    patches.wrap(scheduler, "step", step_if_due)
    patches.wrap(scheduler, "state_dict", _without_wrappers)


def _has_ended(scheduler: object) -> bool:
    """OneCycleLR raises beyond its end, which a run that was resumed within an epoch can reach."""
    return isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps


def _without_wrappers(state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in state_dict().items() if name not in ("step", "state_dict")}
