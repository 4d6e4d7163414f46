"""Moving between floats and exact numbers without weakening a guarantee."""

import math
import sys
from fractions import Fraction
from functools import lru_cache

LARGEST = sys.float_info.max
Exact = int | float | Fraction


def decimal(number: float) -> Fraction:
    """Return the number as it is printed: 1/10 for 0.1."""
    return Fraction(repr(number))


@lru_cache(typed=True)
def strictest(epsilon: float) -> Fraction:
    """Return an ε above neither the float nor the decimal that a ledger is charged for it."""
    return min(Fraction(epsilon), decimal(epsilon))


def intended(number: float) -> Fraction:
    """Return the simpler reading of a float: 1/10 for 0.1, and 2^-40 for itself."""
    if abs(number) < sys.float_info.min:  # it prints too few digits to stand for its value
        return Fraction(number)
    return min(Fraction(number), decimal(number), key=lambda reading: reading.denominator)


def nearest(number: Exact) -> float:
    """Round to the nearest finite float."""
    try:
        return max(-LARGEST, min(LARGEST, float(number)))
    except OverflowError:
        return LARGEST if number > 0 else -LARGEST


def above(number: Fraction) -> float:
    """Round up to a float, which may be infinite."""
    rounded = nearest(number)
    return rounded if rounded >= number else math.nextafter(rounded, math.inf)


def cell(number: Exact, step: Fraction) -> int:
    """Round to a multiple of `step`, and return the multiplier.

    Every tie goes up, so numbers Δ apart land at most ⌈Δ/step⌉ cells apart. `round` sends ties
    both ways, which would add a cell.
    """
    top, bottom = number.as_integer_ratio()
    top, bottom = top * step.denominator, bottom * step.numerator
    return (2 * top + bottom) // (2 * bottom)
