"""Keep a probe's steps out of the user's experiment trackers."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from hpo_batch.sandbox.intercept import intercepted, on_import
from hpo_batch.sandbox.state import Current, current, within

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
# By module, or by module and class: the functions that report to a tracker.
_REPORTERS = {
    "wandb": "init login log save watch unwatch log_artifact log_model alert define_metric finish",
    "wandb.sdk.wandb_config:Config": "__setitem__ update setdefaults",
    "wandb.sdk.wandb_summary:SummaryDict": "__setitem__ __delitem__ update",
    "mlflow": "start_run active_run last_active_run end_run set_experiment autolog set_tag "
    "set_tags log_metric log_metrics log_param log_params log_artifact log_artifacts log_dict log_text "
    "log_figure log_image log_table log_input get_artifact_uri",
    "mlflow.pytorch": "log_model log_state_dict autolog",
    "trackio": "init log finish",
    "ray.tune": "report",
    "ray.train": "report",
    "accelerate.accelerator:Accelerator": "init_trackers log end_training",
    "lightning.fabric.fabric:Fabric": "log log_dict",
    "lightning_fabric.fabric:Fabric": "log log_dict",
}
# A logger's subclasses are defined only once its whole package is imported.
_MODULES = {*_LOGGERS, *(path.partition(":")[0] for path in _REPORTERS), "lightning", "pytorch_lightning"}
# What a run says of itself through properties.
_FACTS = {
    "wandb": "id name dir project entity group step",
    "mlflow": "run_id run_name experiment_id artifact_uri",
}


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
        """As a run's folder, it is a temporary one."""
        sandbox = current.sandbox
        with within(None):
            return sandbox.overlay.temporary_folder() if sandbox else os.devnull


class _Config(dict[str, Any]):
    """A wandb run's hyperparameters, which may steer the step."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, values: Any = (), /, allow_val_change: object = None) -> None:  # type: ignore[override]
        super().update(getattr(values, "__dict__", None) or values)


def reduce_logger(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle a logger, one of its methods, or a hook that `wandb.watch` has put on a model."""
    if isinstance(obj, FunctionType):
        is_hook = (obj.__module__ or "").startswith("wandb.") and "<locals>" in obj.__qualname__
        return (partial, (_ignore,)) if is_hook and "torch" in obj.__module__ else None
    if isinstance(obj, MethodType) and _is_logger(obj.__self__):
        return SilentLogger, ()
    if _is_a(obj, "wandb.sdk.wandb_config", "Config"):
        return _Config, (dict(obj),)
    if _is_a(obj, "wandb.sdk.wandb_summary", "Summary"):
        return SilentLogger, ()
    if _is_a(obj, "mlflow.tracking.fluent", "ActiveRun"):
        return SilentLogger, (_describe_mlflow(obj),)
    return (SilentLogger, (_describe(obj),)) if _is_logger(obj) else None


def describe_runs() -> dict[str, Any]:
    """The caller's active runs, for the loop to read."""
    runs = {}
    if _is_logger(run := getattr(sys.modules.get("wandb"), "run", None)):
        runs["wandb"] = _describe(run)
    if (fluent := sys.modules.get("mlflow.tracking.fluent")) and (run := fluent.active_run()):
        runs["mlflow"] = _describe_mlflow(run)
    return runs


def mute_trackers(stack: ExitStack) -> None:
    """Only for the threads that are in a sandbox."""
    muted: set[object] = set()

    def mute(function: object, replacement: Callable[..., Any], stack: ExitStack) -> None:
        if isinstance(function, FunctionType) and function not in muted:
            muted.add(function)
            stack.enter_context(intercepted(function, partial(_in_sandbox, replacement)))

    def mute_module(module: ModuleType, stack: ExitStack) -> None:
        for path, names in _REPORTERS.items():
            module_name, _, class_name = path.partition(":")
            if module_name == module.__name__:
                owner = getattr(module, class_name, None) if class_name else module
                for name in names.split():
                    mute(getattr(owner, name, None), _STAND_INS.get(name, SilentLogger()), stack)
        for path, name in _LOGGERS.items():
            if path.partition(".")[0] in (module.__name__.partition(".")[0], "lightning_fabric"):
                for kind in _family(getattr(sys.modules.get(path), name, None)):
                    for method_name, method in list(vars(kind).items()):
                        if method_name == "__init__" or not method_name.startswith("_"):
                            mute(
                                method, _become_silent if method_name == "__init__" else SilentLogger(), stack
                            )
        if module.__name__ == "wandb" and Current.sandbox and "wandb" in Current.sandbox.trackers:
            _publish(SilentLogger(Current.sandbox.trackers["wandb"]))

    stack.enter_context(on_import(_MODULES, mute_module))


def _in_sandbox(
    replacement: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    return (original if current.sandbox is None else replacement)(*args, **named)


def _is_a(obj: object, module: str, name: str) -> bool:
    return (type(obj).__module__, type(obj).__name__) == (module, name)


def _is_logger(obj: object) -> bool:
    return any(_LOGGERS.get(kind.__module__) == kind.__name__ for kind in type(obj).__mro__)


def _describe(logger: Any) -> dict[str, Any]:
    package = type(logger).__module__.partition(".")[0]
    values = vars(logger) | {
        name: getattr(logger, name, None) for name in _FACTS["wandb"].split() if package == "wandb"
    }
    plain = {name: value for name, value in values.items() if isinstance(value, str | int | os.PathLike)}
    return plain | ({"config": _Config(dict(logger.config))} if package in ("wandb", "trackio") else {})


def _describe_mlflow(run: Any) -> dict[str, Any]:
    return {"info": SilentLogger({name: getattr(run.info, name) for name in _FACTS["mlflow"].split()})}


def _family(kind: Any) -> list[type]:
    """The class and its subclasses, but for Lightning's dummy, with which our own trainer runs."""
    if kind is None or kind.__name__ == "DummyLogger":
        return []
    return [kind, *(member for child in kind.__subclasses__() for member in _family(child))]


def _ignore(*_: object) -> None:
    """As a hook, it changes nothing."""


def _become_silent(logger: object, /, *args: Any, **named: Any) -> None:
    """In place of `__init__`, which opens files and connections. Only a subclass has a layout that fits."""
    silent = SilentLogger()
    is_writer = any(kind.__name__ == "SummaryWriter" for kind in type(logger).__mro__)
    if is_writer and (folder := args[0] if args else named.get("log_dir") or named.get("logdir")):
        os.makedirs(folder, exist_ok=True)  # the loop may save its checkpoints there
        silent = SilentLogger({"log_dir": os.fspath(folder), "logdir": os.fspath(folder)})
    members = {"__getattribute__": lambda _, name: getattr(silent, name)}
    logger.__class__ = type(type(logger).__name__, (type(logger),), members)


def _start_run(*args: object, config: Any = None, **named: object) -> SilentLogger:
    """In place of `wandb.init`."""
    settings = _Config(getattr(config, "__dict__", None) or config or {})
    run = SilentLogger({"config": settings, "id": "probe", "name": "probe", "dir": os.fspath(SilentLogger())})
    if Current.sandbox:
        _publish(run)
    return run


def _publish(run: SilentLogger) -> None:
    """Only in a worker, where no other thread has a real run."""
    if wandb := sys.modules.get("wandb"):
        vars(wandb).update(run=run, config=run.config, summary=SilentLogger())


def _active_run(*args: object, **named: object) -> SilentLogger:
    """In place of mlflow's: the caller's run, or a made-up one."""
    assert current.sandbox is not None
    made_up = {"info": SilentLogger(dict.fromkeys(_FACTS["mlflow"].split(), "probe"))}
    return SilentLogger(current.sandbox.trackers.get("mlflow", made_up))


_STAND_INS: dict[str, Callable[..., Any]] = {
    "init": _start_run,
    **dict.fromkeys(("start_run", "active_run", "last_active_run"), _active_run),
}
