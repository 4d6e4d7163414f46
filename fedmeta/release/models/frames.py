"""What an estimator makes of a data frame's labels and types."""

import warnings
from collections.abc import Mapping
from typing import Any

from fedmeta.core import series
from fedmeta.core.errors import printable
from fedmeta.privacy.errors import PrivacyError


def in_order_of(X: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings, with those that are given by column name put in the order of `X`."""
    bounds, ordered = settings["bounds_X"], dict(settings)
    names = list(X.columns) if hasattr(X, "columns") else None
    if series.is_pandas(bounds) and bounds.ndim == 2:  # a row of lower bounds, and one of upper
        by_row = names is not None and set(names) <= set(bounds.index)
        bounds = [row for _, row in (bounds.T if by_row else bounds).iterrows()]
    if isinstance(bounds, tuple | list):
        ends = bounds if names else series.aligned(*bounds)
        ordered["bounds_X"] = tuple(_by_name("bounds_X", end, names) for end in ends)
    if "bandwidth" in settings:
        ordered["bandwidth"] = _by_name("bandwidth", settings["bandwidth"], names)
    return ordered


def _by_name(setting: str, value: Any, names: list[Any] | None) -> Any:
    if names is None or not (series.has_index(value) or isinstance(value, Mapping)):
        return value
    if not (absent := [name for name in names if name not in value]):
        return [value[name] for name in names]
    if list(value.keys()) == list(range(len(value))):  # it has no names
        return value
    raise PrivacyError(
        f"{setting} has nothing for the column {printable(repr(absent[0]))} of X. Name each "
        "column in it, or give a plain list in their order."
    )


def warn_of_doubts(X: Any, y: Any) -> None:
    """Name the two ways in which scikit-learn's conventions depart from pandas'."""
    if series.is_reordered(X, y):
        warnings.warn(
            "X and y have their index in different orders, and their rows are paired by position. "
            "To pair them by index, pass y.loc[X.index].",
            stacklevel=3,
        )
    columns = X.items() if series.is_pandas(X) and X.ndim == 2 else [("X", X)]
    if coded := [
        n for n, each in columns if series.is_categorical(each) and not each.dtype.ordered
    ]:
        warnings.warn(
            f"The categories of {printable(coded)} are taken as amounts. If they are codes, "
            "encode them with pandas.get_dummies.",
            stacklevel=3,
        )
