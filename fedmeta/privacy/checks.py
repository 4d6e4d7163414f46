"""Checks on public parameters. Messages may quote these, and never quote data."""

import math
from collections.abc import Collection
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from fedmeta.core.errors import printable
from fedmeta.privacy.errors import PrivacyError


def refusal(name: str, wanted: str, value: object) -> PrivacyError:
    # Python will not print an integer of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 1024
    given = "an integer too large for a float" if huge else printable(repr(value), 60)
    return PrivacyError(f"{name} must be {wanted}, not {given}.")


def as_float(value: object) -> float:
    """Return NaN, which fails every comparison, for all but a real number that a float can hold."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return math.nan
    try:
        return float(value)
    except (OverflowError, ValueError):
        return math.nan


def finite(name: str, value: object) -> float:
    if not math.isfinite(number := as_float(value)):
        raise refusal(name, "a finite number", value)
    return number


def positive(name: str, value: object) -> float:
    if not 0 < (number := as_float(value)) < math.inf:
        raise refusal(name, "a finite number above 0", value)
    return number


def not_negative(name: str, value: object) -> float:
    if not 0 <= (number := as_float(value)) < math.inf:
        raise refusal(name, "a finite number, 0 or more", value)
    return abs(number)


def share(name: str, value: object, *, zero: bool = False, one: bool = False) -> float:
    """Check a number between 0 and 1. The keywords admit each end."""
    number = as_float(value)
    if not (0 < number < 1 or (zero and number == 0) or (one and number == 1)):
        wanted = f"{'at least' if zero else 'above'} 0 and {'at most' if one else 'below'} 1"
        raise refusal(name, wanted, value)
    return abs(number)


def price(epsilon: object, delta: object) -> tuple[float, float]:
    """Check the ε and δ of a charge or of a budget. δ may be 0."""
    return positive("epsilon", epsilon), share("delta", delta, zero=True)


def whole(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise refusal(name, "a whole number", value)
    if not least <= int(value) <= most:
        raise refusal(name, f"from {least:,} to {most:,}", value)
    return int(value)


def sensitivity(value: Any) -> float:
    """Check a sensitivity, and never round it down."""
    number = positive("sensitivity", value)
    if isinstance(value, Integral):
        return int(value)
    return positive("sensitivity", math.nextafter(number, math.inf) if number < value else number)


def bounds(value: Any) -> tuple[float, float]:
    try:
        lower, upper = value
    except (TypeError, ValueError):
        raise refusal("bounds", "a pair (lower, upper)", value) from None
    lower, upper = finite("The lower bound", lower), finite("The upper bound", upper)
    if not 0 < upper - lower < math.inf:
        raise refusal("bounds", "a lower and then a higher number, a finite way apart", value)
    return lower, upper


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, f"one of {', '.join(choices)}", value)
    return value


def settle(instance: object, **fields: object) -> None:
    """Replace a frozen dataclass's fields with their checked values."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
