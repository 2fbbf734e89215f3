"""Find each Optuna trial's largest safe batch before it trains, and remember it.

Names load on first use, so that a query of the store imports neither torch nor Optuna.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpo_batch._released_pickles import register_moved_modules
from hpo_batch.version import __version__ as __version__

if TYPE_CHECKING:
    from hpo_batch.errors import DeviceBusy as DeviceBusy
    from hpo_batch.errors import DoesNotFit as DoesNotFit
    from hpo_batch.errors import Error as Error
    from hpo_batch.errors import WorkloadError as WorkloadError
    from hpo_batch.predict.estimate import Estimate as Estimate
    from hpo_batch.predict.estimate import estimate as estimate
    from hpo_batch.predict.explain import Explanation as Explanation
    from hpo_batch.predict.explain import explain as explain
    from hpo_batch.probe.plan import Plan as Plan
    from hpo_batch.probe.prober import Prober as Prober
    from hpo_batch.records import Limit as Limit
    from hpo_batch.step.parallel import DDP as DDP
    from hpo_batch.step.parallel import FSDP as FSDP
    from hpo_batch.step.workload import Workload as Workload
    from hpo_batch.store.store import Store as Store
    from hpo_batch.study.check import check as check
    from hpo_batch.study.check import suggest_batch as suggest_batch
    from hpo_batch.study.guard import guard as guard
    from hpo_batch.study.optimize import optimize as optimize
    from hpo_batch.study.pruner import MemoryPruner as MemoryPruner
    from hpo_batch.study.sampler import MemorySampler as MemorySampler
    from hpo_batch.study.summary import summary as summary

_HOMES = {
    "DDP": "step.parallel",
    "DeviceBusy": "errors",
    "DoesNotFit": "errors",
    "Error": "errors",
    "Estimate": "predict.estimate",
    "Explanation": "predict.explain",
    "FSDP": "step.parallel",
    "Limit": "records",
    "MemoryPruner": "study.pruner",
    "MemorySampler": "study.sampler",
    "Plan": "probe.plan",
    "Prober": "probe.prober",
    "Store": "store.store",
    "Workload": "step.workload",
    "WorkloadError": "errors",
    "check": "study.check",
    "estimate": "predict.estimate",
    "explain": "predict.explain",
    "guard": "study.guard",
    "optimize": "study.optimize",
    "suggest_batch": "study.check",
    "summary": "study.summary",
}

__all__ = list(_HOMES)

register_moved_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
