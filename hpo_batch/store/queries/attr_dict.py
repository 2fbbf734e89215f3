"""What a query returns."""

from typing import Any


class AttrDict(dict[str, Any]):
    """A dictionary of JSON's values, whose keys also read as attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"This record has no {key!r}. It has: {', '.join(self)}.") from None
