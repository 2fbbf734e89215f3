"""Pages that repeat no row while others write: each starts after the last row of the one before."""

import json
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

from hpo_batch.errors import UsageError, tolerating
from hpo_batch.store import text

T = TypeVar("T")

# Added to a time, it puts a row before all others.
FIRST_US = 2**62


@dataclass(frozen=True)
class Cursor:
    """A row's place in an order.

    Attributes:
        as_of_us: The store's latest time when the first page was read.
        is_backward: Whether the page wanted ends before this row.
    """

    key: int | str
    id: str
    as_of_us: int = 0
    is_backward: bool = False

    def __str__(self) -> str:
        return json.dumps(astuple(self), separators=(",", ":"))

    @classmethod
    def parse(cls, written: str | None, key_type: type) -> "Cursor | None":
        if not written:
            return None
        with tolerating(ValueError, TypeError, OverflowError, RecursionError, doing="reading a cursor"):
            key, row_id, as_of_us, is_backward = json.loads(written)
            if type(key) is key_type:
                key = text.text(key) if key_type is str else text.whole_number(key)
                return cls(key, text.text(row_id), text.whole_number(as_of_us), bool(is_backward))
        raise UsageError("The cursor is cut short, or belongs to another order. Start from the first page.")


@dataclass(frozen=True)
class Page:
    records: list[Any]
    next: Cursor | None = None
    previous: Cursor | None = None


def page_of(rows: Iterable[T], place: Callable[[T], tuple[int, str]], cursor: str | None, size: int) -> Page:
    """A page of rows that are all at hand, from the highest place down."""
    after = Cursor.parse(cursor, int)
    rest = [row for row in rows if after is None or place(row) < (after.key, after.id)]
    shown = sorted(rest, key=place, reverse=True)[:size]
    return Page(shown, Cursor(*place(shown[-1])) if len(rest) > size else None)
