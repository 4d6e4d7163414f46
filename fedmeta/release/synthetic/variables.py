"""A column of the real table and of its copies, in one coding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fedmeta.core import series
from fedmeta.core.arrays import Rng
from fedmeta.core.errors import DataError
from fedmeta.privacy.checks import whole
from fedmeta.tables.errors import quoted

Reals = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

LARGEST = 1e100  # squares must not overflow
_EXACT = 2**53  # larger whole numbers lose digits as floats, and are codes in practice
_TIME_STEPS = ("1D", "1h", "1min", "1s", "1ms", "1us")


class Columns(Protocol):
    """Columns by name: a dict of arrays or lists, or a data frame."""

    def __getitem__(self, name: str, /) -> Any: ...

    def __contains__(self, name: object, /) -> bool: ...


class Clock:
    """Converts a pandas column of times or durations to days, and back.

    Drawn times are rounded as coarsely as the real ones, and are in their time zone.
    """

    def __init__(self, column: Any) -> None:
        import pandas as pd

        self._kind: Any = pd.to_datetime if column.dtype.kind == "M" else pd.to_timedelta
        self._real: Any = self._kind(series.objects(column)).dropna().unique()
        self._zero, self._day = self._real.min(), pd.Timedelta(days=1)
        self._zone = getattr(self._real, "tz", None)
        real: Any = self._real
        local = real.tz_localize(None) if self._zone else real
        self._step = next((each for each in _TIME_STEPS if local.equals(local.round(each))), "1ns")
        self._spans: Any = pd.to_timedelta

    @classmethod
    def of(cls, column: Any) -> Self | None:
        is_timed = series.is_pandas(column) and column.dtype.kind in "Mm"
        return cls(column) if is_timed and not column.isna().all() else None

    def days(self, name: str, values: NDArray[Any]) -> Reals:
        try:
            return np.asarray((self._kind(values) - self._zero) / self._day, np.float64)
        except (TypeError, ValueError):
            raise DataError(
                f"Column {quoted(name)} holds times in the real table, and something else in "
                "another. Give it the same type in both."
            ) from None

    def times(self, days: Reals) -> NDArray[Any]:
        # Where the clocks change, an hour occurs twice or not at all.
        changes = {"ambiguous": np.ones(len(days), bool), "nonexistent": "shift_forward"}
        exact = self._zero + self._spans(days, unit="D")
        drawn = series.objects(exact.round(self._step, **(changes if self._zone else {})))
        # A float is too coarse for nanoseconds, and a real value must come back as it was.
        real = dict(zip((self._real - self._zero) / self._day, self._real, strict=True))
        return np.fromiter(map(real.get, days.tolist(), drawn), object, len(days))


@dataclass(frozen=True)
class Variable:
    """Numbers with NaN where one is missing, or indices into `labels`, where None is missing."""

    name: str
    labels: list[Any] | None
    real: Reals
    copies: list[Reals]
    clock: Clock | None = None  # if the numbers are pandas' times, in days

    @property
    def parts(self) -> list[Reals]:
        """The real column, and then each copy's."""
        return [self.real, *self.copies]

    def rows(self, real: Mask, copies: Mask | slice = slice(None)) -> Self:
        return replace(self, real=self.real[real], copies=[each[copies] for each in self.copies])

    def decode(self, values: Reals) -> NDArray[Any]:
        if self.labels is None:
            return self.clock.times(values) if self.clock else values.copy()
        return np.fromiter(self.labels, object, len(self.labels))[values.astype(np.intp)]


def encode(
    real: Columns, copies: Sequence[Columns], names: Iterable[str], categorical: Iterable[str] = ()
) -> list[Variable]:
    """Code these columns alike in every table. Text and booleans are categories."""
    variables, categorical = [], set(categorical)
    for name in (names := list(names)):
        if not all(name in table for table in (real, *copies)):
            raise DataError(f"There is no column {quoted(name)}. Check its spelling.")
    tables = [series.aligned(*(table[name] for name in names)) for table in (real, *copies)]
    for name, *columns in zip(names, *tables, strict=True):
        arrays = [as_column(name, each) for each in columns]
        is_code = name in categorical or series.is_categorical(columns[0])
        if clock := None if is_code else Clock.of(columns[0]):
            arrays = [clock.days(name, each) for each in arrays]
        labels, (first, *rest) = _coded(arrays, is_code)
        if any((abs(part) > LARGEST).any() for part in (first, *rest)):
            raise DataError(
                f"Column {quoted(name)} has a number that is infinite or beyond {LARGEST:g}. "
                "Correct it, or make it missing."
            )
        variables.append(Variable(name, labels, first, rest, clock))
    if len({tuple(map(len, each.parts)) for each in variables}) > 1:
        raise DataError("The columns differ in length. Give each one value for every row.")
    return variables


def as_column(name: str, values: Any) -> NDArray[Any]:
    # Left to itself, NumPy would turn a list's NaN beside text into the text "nan".
    array = np.asarray(values, None if hasattr(values, "dtype") else object)
    if array.ndim != 1 or not len(array):
        raise DataError(f"Column {quoted(name)} must be one-dimensional, with at least one row.")
    if series.is_pandas(values) and not _is_plain(values.dtype):
        array = series.objects(values)
    elif array.dtype.kind == "M":
        array = np.where(np.isnat(array), np.array(None), array.astype(str))
    elif array.dtype.kind == "f" and array.itemsize < 8:  # 0.1 must stay 0.1, and keep its decimals
        array = array.astype(str).astype(np.float64)
    if np.ma.is_masked(values):  # what lies under a mask must not be released
        array = np.where(np.ma.getmaskarray(values), np.array(None), array)
    return array


def factorize(arrays: Sequence[NDArray[Any]]) -> tuple[list[Any], list[Indices]]:
    """Return the sorted labels, and each row's index among them. None, for missing, comes last."""
    lists = [array.tolist() for array in arrays]
    distinct = dict.fromkeys(value for each in lists for value in set(each))
    labels = sorted((value for value in distinct if not series.is_missing(value)), key=_order)
    index = dict.fromkeys(distinct, len(labels)) | {label: i for i, label in enumerate(labels)}
    codes = [np.fromiter(map(index.__getitem__, each), np.intp, len(each)) for each in lists]
    return [*labels, None] if len(labels) < len(distinct) else labels, codes


def row_codes(columns: Iterable[Reals | Indices]) -> Indices:
    """Number the distinct rows from 0. Two missing values are equal."""
    codes = np.zeros(1, np.intp)  # broadcast to the first column's length
    for column in columns:
        values, inverse = np.unique(column, return_inverse=True)
        codes = np.unique(codes * len(values) + inverse, return_inverse=True)[1]
    return codes


def group_codes(variables: Sequence[Variable]) -> tuple[Indices, Indices]:
    """Number the distinct rows alike in the real table and in all its copies, one after another."""
    codes = row_codes(np.concatenate(each.parts) for each in variables)
    return codes[: len(variables[0].real)], codes[len(variables[0].real) :]


def real_matches(variables: Sequence[Variable]) -> tuple[Indices, Indices]:
    """Count the real rows that equal each real row, and those that equal each synthetic one."""
    real, drawn = group_codes(variables)
    counts = np.bincount(real, minlength=drawn.max() + 1)
    return counts[real], counts[drawn]


def generator(seed: int | None) -> Rng:
    return np.random.default_rng(seed if seed is None else whole("seed", seed, 0, 2**128))


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _coded(arrays: list[NDArray[Any]], categorical: bool) -> tuple[list[Any] | None, list[Reals]]:
    if not categorical and all(array.dtype.kind == "f" for array in arrays):
        return None, [array.astype(np.float64, copy=False) for array in arrays]
    labels, codes = factorize(arrays)
    present = [label for label in labels if label is not None]
    if categorical or not present or not all(map(_is_quantity, present)):
        return labels, [each.astype(np.float64) for each in codes]
    return None, [np.array(labels, np.float64)[each] for each in codes]


def _is_plain(dtype: Any) -> bool:
    """Tell whether NumPy keeps the values of a pandas column as they are."""
    return bool(dtype.kind == "f" or (isinstance(dtype, np.dtype) and dtype.kind in "biu"))


def _is_quantity(value: Any) -> bool:
    if isinstance(value, Integral):
        return not isinstance(value, bool) and abs(int(value)) <= _EXACT
    return isinstance(value, Real)


def _order(label: Any) -> tuple[bool, Any]:
    return (False, label) if isinstance(label, Real) else (True, str(label))
