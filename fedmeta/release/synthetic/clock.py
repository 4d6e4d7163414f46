"""A pandas column of times or durations as numbers of days, and back."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedmeta.core import series
from fedmeta.core.errors import DataError
from fedmeta.tables.errors import quoted

_STEPS = ("1D", "1h", "1min", "1s", "1ms", "1us")


class Clock:
    """Drawn times are rounded as coarsely as the real ones, and are in their time zone."""

    def __init__(self, column: Any) -> None:
        import pandas as pd

        self._kind: Any = pd.to_datetime if column.dtype.kind == "M" else pd.to_timedelta
        self._real: Any = self._kind(series.objects(column)).dropna().unique()
        self._zero, self._day = self._real.min(), pd.Timedelta(days=1)
        self._zone = getattr(self._real, "tz", None)
        real: Any = self._real
        local = real.tz_localize(None) if self._zone else real
        self._step = next((each for each in _STEPS if local.equals(local.round(each))), "1ns")
        self._spans: Any = pd.to_timedelta

    @classmethod
    def of(cls, column: Any) -> Self | None:
        is_timed = series.is_pandas(column) and column.dtype.kind in "Mm"
        return cls(column) if is_timed and not column.isna().all() else None

    def days(self, name: str, values: NDArray[Any]) -> NDArray[np.float64]:
        try:
            return np.asarray((self._kind(values) - self._zero) / self._day, np.float64)
        except (TypeError, ValueError):
            raise DataError(
                f"Column {quoted(name)} holds times in the real table, and something else in "
                "another. Give it the same type in both."
            ) from None

    def times(self, days: NDArray[np.float64]) -> NDArray[Any]:
        # Where the clocks change, an hour occurs twice or not at all.
        changes = {"ambiguous": np.ones(len(days), bool), "nonexistent": "shift_forward"}
        exact = self._zero + self._spans(days, unit="D")
        drawn = series.objects(exact.round(self._step, **(changes if self._zone else {})))
        # A float is too coarse for nanoseconds, and a real value must come back as it was.
        real = dict(zip((self._real - self._zero) / self._day, self._real, strict=True))
        return np.fromiter(map(real.get, days.tolist(), drawn), object, len(days))
