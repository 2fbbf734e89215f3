"""The names in pickles of earlier releases that have since moved.

Unpickling any name of ours imports the package first, and so the old modules are there in time.
"""

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    # A pickled sampler holds the user's function, and with it the public names that this has imported.
    "hpo_batch.probe.estimate": {name: f"hpo_batch:{name}" for name in ("Estimate", "estimate")},
    "hpo_batch.probe.explain": {"explain": "hpo_batch:explain"},
    "hpo_batch.workload.parallel": {name: f"hpo_batch:{name}" for name in ("DDP", "FSDP")},
    "hpo_batch.workload.workload": {"Workload": "hpo_batch:Workload"},
    "hpo_batch.probe.session": {"Settings": f"{__name__}:_Settings"},
    "hpo_batch.store.address": {"Address": "hpo_batch.store.url:Address"},
    "hpo_batch.store.ledger": {"Ledger": "hpo_batch.store.cache:ProbeCache"},
    "hpo_batch.store.queries.record": {"Record": "hpo_batch.store.queries.attr_dict:AttrDict"},
    "hpo_batch.study.recipe": {"_unpickled": f"{__name__}:_as_tuple"},
    "hpo_batch.study.report": {"Report": "hpo_batch.study.attrs:TrialReport"},
    "hpo_batch.study.teaching": {"InformedSampler": "hpo_batch.study.history:InformedSampler"},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED[self.__name__][name])

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle takes a module along if a function that it sends uses the parts of its name."""
        return importlib.import_module, (self.__name__,)


class _Settings:
    """What a prober held."""

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that make the same prober."""
        held = vars(self)
        if (budget := held["budget"]) is not None:
            budget = f"{budget.amount:.10%}" if budget.is_share else f"{budget.amount}B"
        return {
            "store": held["ledger"].database.address.with_password(),
            "device": held["device_name"],
            "budget": budget,
            "margin": held["margin"],
            "isolation": "inline" if held["inline"] else "process",
            "timeout": held["timeout_s"],
        }


def _as_tuple(*arguments: Any) -> tuple[Any, ...]:
    return arguments


def register_moved_modules() -> None:
    sys.modules.update({name: _MovedModule(name) for name in _MOVED})
