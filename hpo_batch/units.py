"""Byte counts as people type and read them."""

import math
import numbers
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

from hpo_batch.errors import UsageError

KIB = 2**10
MIB = 2**20
GIB = 2**30

_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%|b?|[kmgt](?:i?b?))", re.IGNORECASE)
_EXAMPLES = 'Write it as "12GiB", "500 MB", "80%" or a number of bytes.'
# A bare number below this was meant in GiB or MiB.
_FEWEST_BARE_BYTES = 64 * KIB
_MOST_BYTES = 2**62  # torch and the store count bytes in 64 bits


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a share of a device's capacity."""

    amount: float
    is_share: bool = False

    def bytes_of(self, capacity_bytes: int) -> int:
        return int(self.amount * capacity_bytes if self.is_share else self.amount)


def parse_budget(budget: object, source: str = "budget") -> Budget:
    """Read a size. ``GB`` is decimal; ``GiB`` and a bare ``g`` are binary, as in Slurm and Docker.

    >>> parse_budget("1.5gib").bytes_of(0), parse_budget("80%").bytes_of(1000)
    (1610612736, 800)
    """
    given = f"{source}={budget!r}"
    if isinstance(budget, str) and (match := _SIZE.fullmatch(budget.strip().strip("\"'"))):
        number, unit = float(match[1]), match[2].lower()
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        number, unit = float(budget), ""
    else:
        raise UsageError(f"{given} is not a size. {_EXAMPLES}")
    if not 0 < number < math.inf:
        raise UsageError(f"{given} must be positive and finite, not negative or zero. {_EXAMPLES}")
    if unit == "%":
        if number > 100:
            raise UsageError(f'{given} is more than the whole device. The most is "100%".')
        return Budget(number / 100, is_share=True)
    if not unit and number < _FEWEST_BARE_BYTES:
        meant = f"{number:.0%}" if number < 1 else f"{number:g}{'GiB' if number < KIB else 'MiB'}"
        raise UsageError(f'{given} has no unit, so it means {number:g} bytes. Did you mean "{meant}"?')
    if unit not in ("", "b"):
        base = 1000 if unit[1:] == "b" else 1024
        number *= base ** ("kmgt".index(unit[0]) + 1)
    if number > _MOST_BYTES:
        raise UsageError(f"{given} is more memory than any device has. {_EXAMPLES}")
    return Budget(number)


def unit_for(size_bytes: float) -> tuple[str, int]:
    """The largest binary unit of which there is at least one, and its size."""
    for name, unit_bytes in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size_bytes) >= unit_bytes:
            return name, unit_bytes
    return "B", 1


def format_bytes(size_bytes: float) -> str:
    """A size in the largest binary unit that it fills.

    >>> format_bytes(1536 * MIB), format_bytes(12)
    ('1.5 GiB', '12 B')
    """
    name, unit_bytes = unit_for(size_bytes)
    return f"{size_bytes / unit_bytes:.{0 if unit_bytes == 1 else 1}f} {name}"


def round_budget_up(size_bytes: float) -> int:
    """To three digits of its unit."""
    unit_bytes = unit_for(size_bytes)[1]
    scale = 100 if size_bytes < 10 * unit_bytes else 10 if size_bytes < 100 * unit_bytes else 1
    return int(math.ceil(size_bytes / unit_bytes * scale) / scale * unit_bytes)


def format_budget(budget_bytes: int) -> str:
    """A rounded budget, as text that `parse_budget` reads as the same bytes.

    >>> format_budget(round_budget_up(27.31 * MIB)), format_budget(round_budget_up(1.101 * GIB))
    ('27.4 MiB', '1.11 GiB')
    """
    name, unit_bytes = unit_for(budget_bytes)
    return f"{round(budget_bytes / unit_bytes, 2):g} {name}"


def positive_int(value: object, name: str) -> int:
    """A batch size or a count, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")
    return int(value)


def typed_count(typed: object, name: str) -> int:
    """A positive whole number as someone has typed it.

    >>> [typed_count(typed, "The batch size") for typed in ("1e3", "1,000", "1_000", "1000.0")]
    [1000, 1000, 1000, 1000]
    """
    digits = re.sub(r",(?=\d{3}\b)", "", str(typed))
    with suppress(ArithmeticError):
        number = Decimal(digits)
        if 1 <= number < 10**100 and number == int(number):
            return int(number)
    raise UsageError(f"{name} must be a positive whole number, such as 64 or 1e3, not {typed!r}.")
