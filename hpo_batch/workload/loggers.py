"""Keep a probe's steps out of the user's checkpoints and experiment logs."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from hpo_batch.errors import tolerating
from hpo_batch.patching import patched
from hpo_batch.workload.references import names_in, reachable

# By module: the classes of experiment loggers. Their subclasses count too.
_LOGGERS = {
    "torch.utils.tensorboard.writer": "SummaryWriter",
    "tensorboardX.writer": "SummaryWriter",
    "wandb.sdk.wandb_run": "Run",
    "mlflow.tracking.client": "MlflowClient",
    "trackio.run": "Run",
    "accelerate.tracking": "GeneralTracker",
    "lightning.fabric.loggers.logger": "Logger",
    "lightning_fabric.loggers.logger": "Logger",
}
# By module, or by module and class: the functions that save a checkpoint or report to a logger.
_WRITERS = {
    "torch": "save",
    "safetensors.torch": "save_file save_model",
    "wandb": "init log save watch log_artifact log_model alert define_metric finish",
    "mlflow": "start_run end_run set_tag set_tags log_metric log_metrics log_param log_params log_artifact "
    "log_artifacts log_dict log_text log_figure log_image",
    "mlflow.pytorch": "log_model log_state_dict",
    "trackio": "init log finish",
    "ray.tune": "report",
    "ray.train": "report",
    "accelerate.accelerator:Accelerator": "init_trackers log save save_model save_state end_training",
    "lightning.fabric.fabric:Fabric": "log log_dict save",
    "lightning_fabric.fabric:Fabric": "log log_dict save",
    "transformers.modeling_utils:PreTrainedModel": "save_pretrained",
    "peft.peft_model:PeftModel": "save_pretrained",
}
_IMPORTED_BY_LOOPS = {"torch.utils.tensorboard", "tensorboardX", "wandb", "mlflow", "trackio"}


class SilentLogger:
    """Stands in for a logger, and for whatever one returns. It takes any call and does nothing."""

    def __init__(self, attributes: Mapping[str, Any] | None = None) -> None:
        vars(self).update(attributes or {})

    def __getattr__(self, name: str) -> "SilentLogger":
        if name.startswith("_"):
            raise AttributeError(name)
        return SilentLogger()

    def __call__(self, /, *args: object, **kwargs: object) -> "SilentLogger":
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *_: object) -> None:
        """An error in the block goes on."""

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __fspath__(self) -> str:
        """As a run's folder, it is one under which nothing can be written."""
        return os.devnull


class _Config(dict[str, Any]):
    """A wandb run's hyperparameters, which may steer the step."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def reduce_logger(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle a logger, one of its methods, or a function that `from torch import save` has bound."""
    if isinstance(obj, FunctionType):
        name = obj.__name__
        for path, names in _WRITERS.items():
            if name in names.split() and getattr(sys.modules.get(path), name, None) is obj:
                return partial, (_call_by_name, path, name)
    elif isinstance(obj, MethodType) and _is_logger(obj.__self__):
        return SilentLogger, ()
    elif (type(obj).__module__, type(obj).__name__) == ("wandb.sdk.wandb_config", "Config"):
        return _Config, (dict(obj),)
    elif _is_logger(obj):
        plain = {
            name: value for name, value in vars(obj).items() if isinstance(value, str | int | os.PathLike)
        }
        has_config = type(obj).__module__.startswith(("wandb.", "trackio."))
        return SilentLogger, (plain | ({"config": obj.config} if has_config else {}),)
    return None


@contextmanager
def muted_outputs(function: object) -> Iterator[None]:
    """While the function runs, checkpoints and logs go nowhere. Other threads' go where they did."""
    functions = [item for item in reachable(function) if isinstance(item, FunctionType)]
    for name in _IMPORTED_BY_LOOPS & {name for each in functions for name in names_in(each.__code__)}:
        with tolerating(ImportError, doing=f"importing {name} ahead of the loop that names it"):
            importlib.import_module(name)
    with ExitStack() as stack:
        for path, names in _WRITERS.items():
            owner = _loaded(*path.split(":"))
            for name in names.split():
                if hasattr(owner, name):
                    muted = _start_run if name == "init" else SilentLogger()
                    stack.enter_context(replaced_in_this_thread(owner, name, muted))
        for kind in {kind for path, name in _LOGGERS.items() for kind in _family(_loaded(path, name))}:
            stack.enter_context(replaced_in_this_thread(kind, "__init__", _become_silent))
            # An inline probe reaches the real logger through the user's modules.
            for name, method in list(vars(kind).items()):
                if isinstance(method, FunctionType) and not name.startswith("_"):
                    stack.enter_context(replaced_in_this_thread(kind, name, SilentLogger()))
        yield


@contextmanager
def replaced_in_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    thread, original = threading.get_ident(), getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    with patched(owner, name, either):
        yield


def _is_logger(obj: object) -> bool:
    return any(_LOGGERS.get(kind.__module__) == kind.__name__ for kind in type(obj).__mro__)


def _loaded(module_name: str, class_name: str | None = None) -> Any:
    """None if the module was never imported."""
    module = sys.modules.get(module_name)
    return getattr(module, class_name, None) if class_name else module


def _family(kind: Any) -> list[type]:
    """The class and all of its subclasses."""
    return [kind, *(member for child in kind.__subclasses__() for member in _family(child))] if kind else []


def _become_silent(logger: object, /, *args: object, **kwargs: object) -> None:
    """In place of `__init__`, which opens files and connections. Only a subclass has a layout that fits."""
    silent = {"__getattribute__": lambda _, name: getattr(SilentLogger(), name)}
    logger.__class__ = type(type(logger).__name__, (type(logger),), silent)


def _start_run(*args: object, config: Any = None, **kwargs: object) -> SilentLogger:
    """In place of `wandb.init`."""
    return SilentLogger({"config": _Config(getattr(config, "__dict__", None) or config or {})})


def _call_by_name(module_name: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """It is looked up at each call, so that it is muted only while a loop runs."""
    return getattr(importlib.import_module(module_name), name)(*args, **kwargs)
