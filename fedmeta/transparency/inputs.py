"""Checking a caller's masses, rules and groups, and arithmetic group by group."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmeta.core import series
from fedmeta.core.arrays import Indices
from fedmeta.core.errors import FedmetaError, printable
from fedmeta.tables.cells import BLANKS

Reals = NDArray[np.float64]
Mask = NDArray[np.bool_]


class TransparencyError(FedmetaError):
    """Records, a rule or a setting cannot be used as asked."""


@dataclass(frozen=True, eq=False)
class Groups:
    """A partition of records, with sums and extremes by group that take linear time."""

    codes: Indices
    count: int

    @classmethod
    def of(cls, labels: ArrayLike | None, size: int, name: str = "groups") -> "Groups":
        """Number the labels in sorted order. None puts every record in one group."""
        if labels is None:
            return cls(np.zeros(size, np.int64), 1)
        try:
            values = np.asarray(_numbered(labels) if series.is_pandas(labels) else labels)
            if values.shape != (size,):
                raise ValueError
            if values.dtype == object:
                known = np.array([not is_blank(label) for label in values])
                distinct, codes = np.unique(values[known], return_inverse=True)
                values = np.full(size, len(distinct))  # missing labels are one value, the last
                values[known] = codes
            if values.dtype.kind in "iu" and values.min() >= 0 and values.max() < 4 * size:
                numbers = np.cumsum(np.bincount(values.astype(np.int64, copy=False)) > 0) - 1
                return cls(numbers[values], int(numbers[-1]) + 1)
            distinct, codes = np.unique(values, return_inverse=True)
        except (TypeError, ValueError):
            raise TransparencyError(
                f"{name} must hold {size:,} labels, one a record: all numbers or all text."
            ) from None
        return cls(codes, len(distinct))

    def sum(self, values: Reals | Mask) -> Reals:
        if values.ndim == 2:
            return np.column_stack([self.sum(column) for column in values.T])
        return np.bincount(self.codes, values, self.count).astype(np.float64, copy=False)

    def max(self, values: Reals) -> Reals:
        if values.ndim == 2:
            return np.column_stack([self.max(column) for column in values.T])
        largest = np.full(self.count, -np.inf)
        np.maximum.at(largest, self.codes, values)
        return largest

    def min(self, values: Reals) -> Reals:
        return -self.max(-values)

    def mean(self, values: Reals, mass: Reals) -> Reals:
        weights = mass if values.ndim == 1 else mass[:, None]
        return ratio(self.sum(weights * values), self.sum(weights))

    def sizes(self) -> Indices:
        return np.bincount(self.codes, minlength=self.count)

    def members(self) -> Indices:
        """Return one record of each group."""
        member = np.zeros(self.count, np.int64)
        member[self.codes] = np.arange(len(self.codes))
        return member

    def split_by(self, other: "Groups") -> "Groups":
        return Groups.of(self.codes * other.count + other.codes, len(self.codes))

    def only(self, records: Mask) -> "Groups":
        return Groups.of(self.codes[records], int(records.sum()))


def is_blank(label: object) -> bool:
    """Tell whether a label is missing, or an empty text. The text NA is a label."""
    return label.strip().lower() in BLANKS if isinstance(label, str) else series.is_missing(label)


def _numbered(labels: Any) -> Any:
    """Number a Series' labels in sorted order, or an ordered category's, with missing ones last."""
    import pandas as pd

    if labels.ndim != 1:
        raise ValueError
    if series.is_categorical(labels) and not labels.dtype.ordered:
        labels = labels.astype(object)
    codes, distinct = pd.factorize(labels, sort=True)
    blank = np.array([*map(is_blank, distinct), True])  # a missing label has the code -1
    return np.where(blank[codes], len(distinct), codes)


def ratio(top: Reals, bottom: Reals, otherwise: float = 0.0) -> Reals:
    """Divide, with `otherwise` where `bottom` is zero."""
    result = np.full(np.broadcast_shapes(top.shape, bottom.shape), otherwise, np.float64)
    with np.errstate(over="ignore"):
        np.divide(top, bottom, out=result, where=bottom > 0)
    return result


def by_outcome(rule: Reals) -> Reals:
    """Return a rule as (records, outcomes). A binary rule's positive outcome comes first."""
    return np.column_stack([rule, 1 - rule]) if rule.ndim == 1 else rule


def check_choice(value: str, name: str, literal: Any) -> None:
    if value not in (choices := get_args(literal)):
        wanted = " or ".join(map(repr, choices))
        raise TransparencyError(f"{name} must be {wanted}, not {printable(value)!r}.")


def checked_share(value: float, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= value <= 1:
        raise TransparencyError(f"{name} must be a number from 0 to 1, not {printable(value)}.")
    return float(value)


def checked_numbers(values: ArrayLike, name: str, most: float = np.inf) -> Reals:
    """Return finite numbers from 0 to `most`."""
    try:
        if np.iscomplexobj(values):
            raise TypeError
        given = series.objects(values, np.nan) if series.is_pandas(values) else values
        array = np.asarray(given, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise TransparencyError(f"{name} must be a list or an array of real numbers.") from None
    if array.ndim == 0 or array.size == 0:
        raise TransparencyError(f"{name} must be a list with an entry for each record.")
    valid = np.isfinite(array) & (array >= 0) & (array <= most)
    if not valid.all():
        place = np.argwhere(~valid)[0].tolist()
        wanted = "finite and at least 0" if np.isinf(most) else f"from 0 to {most:g}"
        raise TransparencyError(f"{name}{place} is {array[tuple(place)]}, but must be {wanted}.")
    return array


def checked_rule(rule: ArrayLike, name: str = "rule") -> Reals:
    rates = checked_numbers(rule, name, 1)
    if rates.ndim == 1:
        return rates
    if rates.ndim > 2 or rates.shape[1] < 2:
        raise TransparencyError(
            f"{name} has the shape {rates.shape}. Give one rate a record, "
            "or one row a record with a column for each outcome."
        )
    totals = rates.sum(axis=1)
    if (wrong := np.flatnonzero(abs(totals - 1) > 1e-6)).size:
        raise TransparencyError(
            f"{name}[{wrong[0]}] sums to {totals[wrong[0]]:g}, but its outcomes must sum to 1."
        )
    return ratio(rates, totals[:, None])


def checked_mass(mass: ArrayLike | None, size: int, name: str = "mass") -> Reals:
    """Return the masses, or one for each record where none are given."""
    masses = np.ones(size) if mass is None else checked_numbers(mass, name)
    if masses.shape != (size,):
        raise TransparencyError(
            f"{name} has the shape {masses.shape}. Give one for each of the {size:,} records."
        )
    if not masses.any():
        raise TransparencyError("Every mass is 0. At least one record needs a positive mass.")
    return masses


def checked_records(
    mass: ArrayLike, rule: ArrayLike, groups: ArrayLike | None
) -> tuple[Reals, Reals, Groups]:
    """Return the records with each group's largest mass scaled to 1, so that no sum overflows."""
    mass, rule, groups = series.aligned(mass, rule, groups)
    rates = checked_rule(rule)
    masses, partition = checked_mass(mass, len(rates)), Groups.of(groups, len(rates))
    largest = partition.max(masses)[partition.codes]
    if not largest.all():
        raise TransparencyError(
            f"Every mass in the group of record {largest.argmin()} is 0. Leave that group out."
        )
    return masses / largest, rates, partition
