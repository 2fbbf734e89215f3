"""A program written against a release keeps working. Lines may be added to the frozen list, never changed."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import typer

import hpo_batch as hb
from hpo_batch import cli
from hpo_batch.predict.explain.peak import Tensors
from hpo_batch.predict.explain.result import Option
from hpo_batch.study.summary import Summary
from hpo_batch.web.app import create_app

FROZEN = Path(__file__).with_name("public_api.txt")


def parameters(name, function):
    """One line for each, with its place if it can be passed by position."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else place
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"{name}({where}: {parameter.name}{default})"


def members(name, item):
    if not isinstance(item, type):
        yield from parameters(name, item)
    elif issubclass(item, Exception):
        yield f"{name} < {'Error' if issubclass(item, hb.Error) else 'Exception'}"
    else:
        is_result = item in (hb.Limit, hb.Plan, hb.Estimate, hb.Explanation, Option, Tensors, Summary)
        if is_result:
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(item) if not f.name.startswith("_"))
        else:
            yield from (line for line in parameters(name, item.__init__) if "keyword: _" not in line)
        for member, value in vars(item).items():
            if not member.startswith("_") and inspect.isfunction(value):
                yield from parameters(f"{name}.{member}", value)
            elif not member.startswith("_") and isinstance(value, property):
                yield f"{name}.{member}"


def surface(store):
    for name in hb.__all__:
        yield from members(name, getattr(hb, name))
    yield from members("summary()", Summary)
    yield from members("Explanation.options[]", Option)
    yield from members("Explanation.tensors[]", Tensors)
    for framework in ("lightning", "ray", "transformers"):
        module = importlib.import_module(f"hpo_batch.integrations.{framework}")
        for name in module.__all__:
            yield from members(f"integrations.{framework}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"hpo-batch {name} {flag}" for option in command.params for flag in option.opts)
    yield from (f"GET {path}" for path in create_app(store).openapi()["paths"])


def test_the_public_surface_is_the_frozen_one(tmp_path):
    found = set(surface(hb.Store(tmp_path / "s.db")))
    frozen = set(FROZEN.read_text().splitlines())
    assert frozen - found == set(), "This breaks programs that were written against a release."
    assert found - frozen == set(), f"If these are meant to stay for good, add them to {FROZEN.name}."


def test_importing_the_package_imports_neither_torch_nor_optuna():
    code = "import sys, hpo_batch as hb; hb.Store, hb.Error; print({'torch', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
