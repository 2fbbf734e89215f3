"""The prober: where to probe, under what budget, and where to remember."""

import numbers
import os
from typing import TYPE_CHECKING, Literal

import torch

from hpo_batch import defaults
from hpo_batch.errors import UsageError
from hpo_batch.probe.probe import Inquiry
from hpo_batch.probe.session import Settings, find_eval_batch, find_within_data, inquire
from hpo_batch.records import Limit, Origin
from hpo_batch.store.cache import ProbeCache
from hpo_batch.units import parse_budget, positive_int
from hpo_batch.workload.loop import Task
from hpo_batch.workload.workload import Workload

if TYPE_CHECKING:
    from hpo_batch.store.store import Store


class Prober:
    """Finds a workload's largest safe batch. It is cheap to make, pickles, and can be shared by threads.

    Args:
        store: A URL, a path or a ``Store``; else ``$HPO_BATCH_STORE``; else SQLite in the cache folder.
        device: Else ``$HPO_BATCH_DEVICE``; else the current GPU; else ``"cpu"``.
        budget: Bytes, ``"12GiB"``, or ``"80%"`` of the capacity; else ``$HPO_BATCH_BUDGET``; else what is
            free on the GPU, or half of the host's available memory.
        margin: The share of the budget that is left unused.
        isolation: ``"process"`` runs steps in a throwaway process. ``"inline"`` probes a copy in this one.
        timeout: Seconds for one attempt in a process.
    """

    def __init__(
        self,
        *,
        store: "str | os.PathLike[str] | Store | None" = None,
        device: str | int | torch.device | None = None,
        budget: float | str | None = None,
        margin: float = defaults.MARGIN,
        isolation: Literal["process", "inline"] = "process",
        timeout: float = defaults.TIMEOUT_S,
    ) -> None:
        if not (_is_number(margin) and 0 <= margin < 1):
            raise UsageError(
                f"margin is a share of the budget, from 0 to below 1 (0.05 is 5%), not {margin!r}."
            )
        if isolation not in ("process", "inline"):
            raise UsageError(f'isolation must be "process" or "inline", not {isolation!r}.')
        if not (_is_number(timeout) and timeout > 0):
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        source = "budget"
        if budget is None:
            source, budget = "HPO_BATCH_BUDGET", os.environ.get("HPO_BATCH_BUDGET") or None
        self._settings = Settings(
            ledger=ProbeCache(store),
            device_name=device,
            budget=None if budget is None else parse_budget(budget, source),
            margin=float(margin),
            inline=isolation == "inline",
            timeout_s=float(timeout),
        )
        if device is not None:
            self._settings.device()  # an absent GPU is an error now, not in the first trial

    @property
    def device(self) -> torch.device:
        """The device that is probed. Train on this one."""
        return torch.device(self._settings.device().name)

    def probe(self, work: Workload, up_to: int | None = None) -> Limit:
        """The largest batch size, at most ``up_to``, that is safe by measurement.

        Args:
            up_to: By default the data set's length, and at most 65,536.

        Raises:
            WorkloadError: The workload is at fault, whatever the size.
            DeviceBusy: Others held the memory for longer than we wait.
        """
        return find_limit(self, work, up_to, Origin())


def find_limit(prober: Prober, work: Workload, up_to: int | None, origin: Origin) -> Limit:
    chosen = None if up_to is None else positive_int(up_to, "up_to")

    def ask(inquiry: Inquiry) -> Limit:
        ceiling = chosen or inquiry.executor.default_up_to
        finding = find_within_data(inquiry, Task(), ceiling, is_required=False)
        limit = inquiry.limit(finding, find_eval_batch(inquiry, work, finding, ceiling))
        (inquiry.accept if limit.max_batch else inquiry.refuse)(limit, limit.peak_bytes)
        return limit

    return inquire(settings_of(prober), work, origin, ask)


def checked_prober(prober: object) -> Prober:
    if prober is None:
        return Prober()
    if not isinstance(prober, Prober):
        raise UsageError(f"prober must be a hb.Prober(...) or None, not a {type(prober).__name__}.")
    return prober


def settings_of(prober: Prober | None) -> Settings:
    return checked_prober(prober)._settings


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
