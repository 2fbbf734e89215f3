"""Conversions that make anything a user supplies fit a column of every database."""

import hashlib
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from hpo_batch.errors import tolerating
from hpo_batch.store.schema import LABEL_LENGTH

TEXT_LENGTH = 4000
MOST_ITEMS = 1000
_DEEPEST = 4
LARGEST_INT = 2**63 - 1


def digest(*parts: object) -> str:
    """A row's id. Stored ids depend on this, so it never changes."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def text(value: object, length: int = TEXT_LENGTH) -> str:
    """``value`` with no NUL and no lone surrogate. If it is cut, a digest keeps it apart from its like."""
    whole = f"<{type(value).__name__}>"
    with tolerating(Exception, doing="calling a value's own __str__"):
        whole = str(value)
    clean = whole.encode(errors="replace").decode().replace("\0", "\ufffd")
    return clean if len(clean) <= length else f"{clean[: length - 11]}...{digest(whole)[:8]}"


def label(value: object) -> str:
    """A name, as it is stored. Pass a filter's value through this too."""
    return text(value, LABEL_LENGTH)


def optional_label(value: object) -> str | None:
    return None if value is None else label(value)


def whole_number(value: Any) -> int:
    return max(min(int(value), LARGEST_INT), -LARGEST_INT)


def seconds(value: float) -> float:
    return float(value) if math.isfinite(value) else 0.0


def json_text(values: Mapping[Any, Any]) -> str:
    """Strict JSON. What JSON cannot hold, such as NaN or a class, becomes a string."""
    return json.dumps(_plain(values, _DEEPEST), ensure_ascii=False, allow_nan=False)


def parameter_value(value: object) -> tuple[str, float | None]:
    """The ``value`` and ``number`` columns for a value from ``answers.params``."""
    if isinstance(value, str):
        return label(value), None
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e308
    return label(json.dumps(value, ensure_ascii=False)), float(value) if is_number else None  # type: ignore[arg-type]


def _plain(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 1e308 else text(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational) and math.isfinite(value):
        return float(value)
    if depth and isinstance(value, Mapping):
        return {label(key): _plain(item, depth - 1) for key, item in list(value.items())[:MOST_ITEMS]}
    if depth and isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value[:MOST_ITEMS]]
    return text(value)
