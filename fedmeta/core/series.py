"""What pandas objects mean beyond their values. Only a caller that has one has loaded pandas."""

import math
import sys
import warnings
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        value,
        pandas.Series | pandas.DataFrame | pandas.Index | pandas.api.extensions.ExtensionArray,
    )


def is_missing(value: object) -> bool:
    """Tell whether a value is None, or a missing value of NumPy or pandas. No text is."""
    if isinstance(value, float | np.floating | Decimal):
        return math.isnan(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return True
    return value is None or value is np.ma.masked


def has_index(value: object) -> bool:
    return is_pandas(value) and hasattr(value, "index")


def is_categorical(value: Any) -> bool:
    return is_pandas(value) and str(getattr(value, "dtype", "")) == "category"


def objects(value: Any, missing: object = None) -> NDArray[Any]:
    """Return a pandas object's own scalars, with `missing` for each kind of missing value."""
    array = np.array(value.astype(object), object)
    array[np.asarray(value.isna())] = missing
    return array


def as_mask(value: Any) -> Any:
    """In a nullable mask, pandas takes a missing value for False."""
    dtype = getattr(value, "dtype", None)
    is_nullable = is_pandas(value) and str(dtype) in ("boolean", "bool[pyarrow]")
    return value.to_numpy(bool, na_value=False) if is_nullable else value


def is_reordered(first: Any, other: Any) -> bool:
    """Tell whether two objects have the same rows, by their index, in another order."""
    if not (has_index(first) and has_index(other)) or first.index.equals(other.index):
        return False
    same = len(first) == len(other) and first.index.is_unique and other.index.is_unique
    return bool(same and first.index.isin(other.index).all())


def aligned(*values: Any) -> list[Any]:
    """Put Series and frames into the order of the first one, as pandas pairs them."""
    first: Any = next(filter(has_index, values), None)
    paired = [each.reindex(first.index) if is_reordered(first, each) else each for each in values]
    if any(has_index(each) and not each.index.equals(first.index) for each in paired):
        warnings.warn(
            "These Series have different or repeated labels in their index, so their rows are "
            "paired by position. If that is meant, reset each index.",
            stacklevel=3,
        )
    return paired
