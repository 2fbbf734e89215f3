"""The values of ``--param``, each read as its parameter's distribution has it."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from optuna.trial import FixedTrial

from hpo_batch.errors import UsageError
from hpo_batch.paths import unquoted


class TypedTrial(FixedTrial):
    """A fixed trial whose values are text until they are suggested."""

    def __init__(self, typed: Mapping[str, str]) -> None:
        self._typed = typed
        self._values: dict[str, Any] = {}
        super().__init__(self._values)

    def suggest_float(self, name: str, *args: Any, **kwargs: Any) -> float:
        self._values[name] = float(self._typed_number(name, kwargs.get("log", False)))
        return super().suggest_float(name, *args, **kwargs)

    def suggest_int(self, name: str, *args: Any, **kwargs: Any) -> int:
        number = self._typed_number(name, kwargs.get("log", False))
        if number != int(number):
            raise UsageError(f"--param {name}={self._typed[name]} must be a whole number.")
        self._values[name] = int(number)
        return super().suggest_int(name, *args, **kwargs)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        typed = self._typed_text(name)
        exact = [choice for spell in (repr, str) for choice in choices if spell(choice) == typed]
        near = [choice for choice in choices if _normalized(typed) in map(_normalized, _spellings(choice))]
        if not exact and len(near) != 1:
            raise UsageError(f"--param {name}={typed} must be one of {', '.join(map(repr, choices))}.")
        self._values[name] = (exact or near)[0]
        return super().suggest_categorical(name, choices)

    def _typed_text(self, name: str) -> str:
        if name not in self._typed:
            raise UsageError(f"The trial asks for {name!r}. Give it with --param {name}=VALUE.")
        return self._typed[name]

    def _typed_number(self, name: str, log: bool) -> Decimal:
        number = _normalized(self._typed_text(name))
        if not isinstance(number, Decimal):
            raise UsageError(f"--param {name}={self._typed[name]} must be a number, such as 1024 or 1e-3.")
        if log and float(number) <= 0:
            raise UsageError(f"--param {name}={self._typed[name]} must be above 0: its scale is logarithmic.")
        return number


def _spellings(choice: object) -> list[str]:
    return [str(choice), json.dumps(choice, default=str), getattr(choice, "__name__", repr(choice))]


def _normalized(text: str) -> Decimal | str:
    """A finite number with all its digits, or else the text without case, spaces and quotes."""
    text = unquoted(text)
    with suppress(ValueError, ArithmeticError):
        if math.isfinite(float(text)):
            return Decimal(text)
    return "".join(text.split()).casefold()
