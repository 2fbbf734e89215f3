"""One allocation's bytes as a polynomial in the batch size, of at most the third degree."""

import math
from collections.abc import Sequence
from fractions import Fraction

# A byte for each set of three samples. Anything less is rounding, or a bend.
_LEAST_CUBIC = 1 / 6

Polynomial = tuple[float, ...]


def through(sizes: tuple[int, ...], values: tuple[int, ...]) -> Polynomial:
    return _through(_ends(sizes), _ends(values))


def _ends(values: tuple[int, ...]) -> tuple[int, ...]:
    """The first two and the last two, which are enough for a cubic."""
    return values if len(values) <= 4 else (*values[:2], *values[-2:])


def follows(polynomial: Polynomial, sizes: Sequence[int], column: Sequence[int]) -> bool:
    """A tensor has bytes at every size. What has none at the smallest is scratch that sets in later."""
    return (column[0] > 0 or not any(column)) and all(
        round(value(polynomial, size)) == traced for size, traced in zip(sizes, column, strict=True)
    )


def value(polynomial: Polynomial, size: int) -> float:
    constant, linear, quadratic, cubic = polynomial if len(polynomial) == 4 else (*polynomial, 0.0)
    return constant + size * (linear + size * (quadratic + size * cubic))


def _through(sizes: Sequence[int], values: Sequence[float]) -> Polynomial:
    """Newton's form through two to four points; a parabola that would turn down becomes a line."""
    if len(sizes) == 4:
        points = list(zip(sizes, values, strict=True))
        cubic = float(
            sum(Fraction(y) / math.prod(x - other for other in sizes if other != x) for x, y in points)
        )
        cubic = cubic if cubic >= _LEAST_CUBIC else 0.0
        del points[2]
        rest = _through([x for x, _ in points], [y - cubic * x**3 for x, y in points])
        return (*rest, cubic) if cubic else rest
    slope = (values[1] - values[0]) / (sizes[1] - sizes[0])
    curvature = 0.0
    if len(sizes) == 3:
        curvature = ((values[2] - values[1]) / (sizes[2] - sizes[1]) - slope) / (sizes[2] - sizes[0])
        if curvature < 0:
            slope, curvature = (values[2] - values[0]) / (sizes[2] - sizes[0]), 0.0
    constant = values[0] - slope * sizes[0] + curvature * sizes[0] * sizes[1]
    return constant, slope - curvature * (sizes[0] + sizes[1]), curvature
