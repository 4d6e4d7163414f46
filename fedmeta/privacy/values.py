"""Checks on private values. No message quotes one."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmeta.core import series
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.rational import Exact

Floats = NDArray[np.float64]
Seed = int | np.random.Generator


def _exact(name: str, value: object) -> Exact:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float | Fraction | Decimal):
        raise PrivacyError(f"{name} must hold only real numbers, not {type(value).__name__}.")
    if isinstance(value, int | Fraction):
        return value
    if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
        raise _not_finite(name)
    return Fraction(value) if isinstance(value, Decimal) else value


def _not_finite(name: str) -> PrivacyError:
    return PrivacyError(
        f"{name} must hold no NaN or infinity. Put a public value in the place of each."
    )


def array_of(name: str, values: Any, dtype: type | None = None) -> NDArray[Any]:
    """Return the values as an array, refusing one that is empty, ragged or masked."""
    if np.ma.isMaskedArray(values):
        raise PrivacyError(f"{name} must not be a masked array. Fill it with a public value.")
    try:
        array: NDArray[Any] = np.asarray(values, dtype=dtype)
        if array.dtype == object and series.is_pandas(values):
            array = series.objects(values, math.nan)
    except (TypeError, ValueError):
        raise PrivacyError(f"{name} must be an array whose rows have one length.") from None
    if not array.size:
        raise PrivacyError(f"{name} must not be empty.")
    return array


def exact_values(name: str, values: object) -> tuple[list[Exact], tuple[int, ...]]:
    """Return a number or an array, flat and unrounded, and its shape.

    As floats, two integers past 2^53 could be further apart than the sensitivity.
    """
    array = array_of(name, values, object)
    return [_exact(name, each) for each in array.flat], array.shape


def exact_value(mechanism: str, value: object) -> Exact:
    """Return one number, for a mechanism that pays its whole ε for each entry that moves."""
    (first, *_), shape = exact_values("value", value)
    if shape:
        raise PrivacyError(
            f"{mechanism} releases one number: in an array, each entry that a row can move would "
            "cost ε again. Split ε among the entries, or use Laplace or Geometric."
        )
    return first


def floats(name: str, values: ArrayLike, *, nan: bool = False) -> Floats:
    """Return finite floats. `nan` also admits missing values, which become NaN."""
    array = array_of(name, values)
    if array.dtype == object:
        array = np.where(np.vectorize(series.is_missing)(array), math.nan, array)
        for each in array.flat:
            if not isinstance(each, float | bool | np.bool_):
                _exact(name, each)
    elif array.dtype.kind not in "biuf":
        raise PrivacyError(f"{name} must hold only real numbers.")
    try:
        array = array.astype(np.float64)
    except OverflowError:
        raise PrivacyError(f"{name} must hold only numbers that fit in a float.") from None
    if np.isinf(array).any() or (not nan and np.isnan(array).any()):
        raise _not_finite(name)
    return array


def flat(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim != 1:
        raise PrivacyError(f"{name} must be a flat list, not of shape {array.shape}.")
    return array


def column(name: str, values: ArrayLike, *, nan: bool = False) -> Floats:
    """Return one float for each row."""
    return flat(name, floats(name, values, nan=nan))


def shaped(released: list[Any], shape: tuple[int, ...]) -> Any:
    """Give results the shape of their input. Integers past 64 bits stay Python's own."""
    if not shape:
        return released[0]
    wide = any(isinstance(each, int) and each.bit_length() > 63 for each in released)
    return np.array(released, dtype=object if wide else None).reshape(shape)
