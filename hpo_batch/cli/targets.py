"""The user's function, as a command names it: ``file.py:function`` or ``module:function``."""

import contextlib
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import cloudpickle
from optuna import TrialPruned
from optuna.trial import BaseTrial

from hpo_batch.cli.params import TypedTrial
from hpo_batch.errors import Error, UsageError, WorkloadError
from hpo_batch.paths import parse_path, unquoted
from hpo_batch.step.workload import Workload

_FORMS = "Write it as file.py:function or module:function."


class Target:
    """A workload, a function that returns one, or a function ``workload(trial)``."""

    def __init__(self, text: str) -> None:
        self.text = text
        where, _, name = unquoted(text).rpartition(":")
        where = unquoted(where)
        if not where or not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"{text!r} names no function. {_FORMS}")
        is_file = where.endswith(".py") or os.sep in where or "/" in where
        with _as_users_code(f"Importing {where}", argv=[where]):
            module = _import_file(parse_path(where, "The target")) if is_file else _import_module(where)
        self._found: Any = module
        for part in name.split("."):
            if not hasattr(self._found, part):
                raise UsageError(f"{where} has no {name!r}. {_functions_of(module, name)}")
            self._found = getattr(self._found, part)
        if not callable(self._found) and not isinstance(self._found, Workload):
            raise UsageError(f"{text} is a {type(self._found).__name__}, not a function or an hb.Workload.")

    def accepts(self, *arguments: object) -> bool:
        if isinstance(self._found, Workload):
            return not arguments
        try:
            inspect.signature(self._found).bind(*arguments)
        except (TypeError, ValueError):
            return False
        return True

    def objective(self) -> Callable[..., Any]:
        if not self.accepts("a trial"):
            raise UsageError(
                f"{self.text} must be an Optuna objective: a function of one argument, the trial."
            )
        return cast(Callable[..., Any], self._found)

    def at(self, typed: dict[str, str]) -> tuple[Workload, dict[str, Any]]:
        """The workload and its parameters' values, from those that were typed."""
        if self.accepts() and not typed:
            return self.workload(), {}
        if not self.accepts("a trial"):
            rule = "takes no trial, so --param has no use" if self.accepts() else "needs more arguments"
            raise UsageError(f"{self.text} {rule}. It may take none, or one: the trial.")
        trial = TypedTrial(typed)
        try:
            made = self.workload(trial)
        except TrialPruned:
            raise UsageError(f"{self.text} prunes the trial at these parameters. Give others.") from None
        if unused := [name for name in typed if name not in trial.params]:
            raise UsageError(f"{self.text} never asks for {unused[0]!r}. It asks for {list(trial.params)}.")
        return made, trial.params

    def workload(self, *trial: BaseTrial | int) -> Workload:
        if isinstance(self._found, Workload):
            return self._found
        with _as_users_code(self.text, argv=[self.text]):
            made = self._found(*trial)
        if not isinstance(made, Workload):
            raise UsageError(f"{self.text} returned a {type(made).__name__}. It must return an hb.Workload.")
        return made


@contextlib.contextmanager
def _as_users_code(what: str, argv: list[str]) -> Iterator[None]:
    """Hide our arguments from the user's own parser, and report a failure by the user's frames alone."""
    ours, sys.argv = sys.argv, argv
    try:
        yield
    except (Error, TrialPruned):
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename not in (__file__, contextlib.__file__, importlib.__file__)
            and not frame.filename.startswith("<frozen")
        ]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise WorkloadError(f"{what} failed:\n{''.join(lines).rstrip()}") from error
    finally:
        sys.argv = ours


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"There is no module {name!r} in this folder or on Python's path. {_FORMS}"
        ) from None


def _import_file(given: Path) -> ModuleType:
    path = given.resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {given}. {_FORMS}")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root), os.getcwd()])
    package = ".".join(path.parent.relative_to(root).parts)
    stem = path.stem.replace(".", "_")
    name = f"{package}.{stem}" if package else stem
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"{name}_target"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{given} is not a Python file. {_FORMS}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As with a script, its classes travel by value, so the worker does not run the file again.
    cloudpickle.register_pickle_by_value(module)
    spec.loader.exec_module(module)
    return module


def _functions_of(module: ModuleType, wanted: str) -> str:
    names = [
        name
        for name, value in vars(module).items()
        if isinstance(value, Workload) or (inspect.isfunction(value) and value.__module__ == module.__name__)
    ]
    if close := difflib.get_close_matches(wanted, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"It has: {', '.join(names)}." if names else "It defines no function."
