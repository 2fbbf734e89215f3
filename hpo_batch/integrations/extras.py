"""Say which extra to install when a framework is missing."""

from importlib import import_module
from importlib.util import find_spec

from hpo_batch.errors import Error


class MissingExtra(Error, ImportError):
    """An integration was imported without its framework."""


def require(extra: str, *packages: str, oldest: tuple[int, int] | None = None) -> None:
    """Any one of the packages will do."""
    needs = f"hpo_batch.integrations.{extra} needs {packages[0]}"
    cure = f"Run: pip install 'hpo-batch[{extra}]'"
    found = next(filter(find_spec, packages), None)
    if found is None:
        raise MissingExtra(f"{needs}, which is not installed. {cure}")
    if oldest and tuple(map(int, (version := import_module(found).__version__).split(".")[:2])) < oldest:
        raise MissingExtra(f"{needs} {oldest[0]}.{oldest[1]} or later, and {version} is installed. {cure}")
