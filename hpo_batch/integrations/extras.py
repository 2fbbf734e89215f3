"""Say which extra to install when a framework is missing."""

from importlib.util import find_spec

from hpo_batch.errors import Error


class MissingExtra(Error, ImportError):
    """An integration was imported without its framework."""


def require(extra: str, *packages: str) -> None:
    """Any one of the packages will do."""
    if not any(find_spec(package) for package in packages):
        raise MissingExtra(
            f"hpo_batch.integrations.{extra} needs {packages[0]}, which is not installed. "
            f"Run: pip install 'hpo-batch[{extra}]'"
        )
