"""What a query returns."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
PROVENANCE_FIELDS = ("study", "trial", "host", "user", "version", "created_at")


class Record(dict[str, Any]):
    """A dictionary of JSON's values, whose keys also read as attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"This record has no {key!r}. It has: {', '.join(self)}.") from None


def provenance(row: Mapping[Any, Any]) -> dict[str, Any]:
    labels = [row[column] for column in ("study", "trial", "host", "username", "version")]
    return dict(zip(PROVENANCE_FIELDS, [*labels, timestamp(row["created_us"])], strict=True))


def timestamp(microseconds: int) -> str:
    return (EPOCH + timedelta(microseconds=microseconds)).isoformat(timespec="seconds")
